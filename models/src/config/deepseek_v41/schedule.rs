//! Which layers write long-range entries, which select among them, and which reuse a selection.

/// What a layer attends to besides its window.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LayerMode {
    /// Nothing.
    Window,
    /// Its own selection from entries that it writes, one for every `ratio` positions.
    Full { ratio: usize, picks_candidates: bool },
    /// Its own selection from the entries of the last `Full` layer, within the candidates if an earlier layer picked
    /// any.
    Reindex { picks_candidates: bool },
    /// The selection of the last `Full` or `Reindex` layer.
    Reuse,
}

/// The blocks of entries that one layer picks for the indexers after it. No `Full` layer comes after that one.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Candidates {
    /// The newest block is among them.
    pub blocks: usize,
    pub block_size: usize,
}
