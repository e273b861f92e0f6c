//! What a run of statements does as a whole.
//!
//! A back end that pipelines its loads has to see a whole stream of entries, where the statements show it a tile at a
//! time.

use dsc_ir::{Real, Select};

use super::{Address, Index, Statement, Strided, Var, Window};

/// A back end carries out either `setup` and `whole`, or `parts`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Composite {
    pub(crate) setup: Vec<Statement>,
    pub(crate) whole: Whole,
    pub(crate) parts: Vec<Statement>,
    /// Whether a work item runs it just once, and has no other anchor.
    pub(crate) is_alone: bool,
}

/// What the parts of a [`Composite`] come to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Whole {
    Attention(Box<Attention>),
    Search(Box<Search>),
}

/// One softmax over all `sets`, for `rows` consecutive positions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Attention {
    /// `[heads, key_width]`.
    pub(crate) queries: Strided,
    pub(crate) rows: Index,
    /// That of the first row. A row sees no entry at a later position than its own.
    pub(crate) position: Index,
    pub(crate) scale: Real,
    pub(crate) sets: Vec<EntrySet>,
    /// `[heads]`.
    pub(crate) sink: Option<Window>,
    pub(crate) value_width: usize,
    /// As for [`Statement::AttendEnd`].
    pub(crate) output: Strided,
}

/// The entries that one cache brings to an [`Attention`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EntrySet {
    pub(crate) count: Index,
    pub(crate) keys: Entries,
    /// If they are not the starts of the keys.
    pub(crate) values: Option<Entries>,
    /// That of the key with the number `keys.nth`. Positions are consecutive within each page's worth of entries.
    pub(crate) position: Index,
}

/// One row's [`Select`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Search {
    pub(crate) options: Select,
    /// `[heads, width]`.
    pub(crate) queries: Window,
    pub(crate) weights: Address,
    pub(crate) keys: Entries,
    /// How many of the keys the row sees.
    pub(crate) seen: Index,
    /// The older blocks of a pool.
    pub(crate) listed: Option<Address>,
    pub(crate) output: Address,
}

/// Rows of a cache. After `steps`, the one with the number `nth` lies at `address`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entries {
    pub(crate) nth: Var,
    pub(crate) steps: Vec<Statement>,
    pub(crate) address: Address,
    pub(crate) len: usize,
}
