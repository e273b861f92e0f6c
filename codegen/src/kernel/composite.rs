//! Describes an attention or a selection as a single operation, beside the loops that compute it tile by tile.
//!
//! A GPU pipelines its loads across all the entries of a KV cache, so it needs the whole operation. A CPU runs the
//! loops.

use dsc_ir::{Products, Real, Select};

use super::{Address, Index, Statement, Strided, Var, Window};

/// An attention or a selection in two equivalent forms. A back end translates either `setup` and `whole`, or `parts`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Composite {
    /// The statements that define the indices which `whole` uses.
    pub(crate) setup: Vec<Statement>,
    pub(crate) whole: Whole,
    /// The operation of `whole`, spelled out as loops over tiles.
    pub(crate) parts: Vec<Statement>,
    /// Whether a work item runs this just once and has no other hero, so that several thread blocks may share it.
    pub(crate) is_alone: bool,
}

/// The operation that the `parts` of a [`Composite`] compute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Whole {
    Attention(Box<Attention>),
    Search(Box<Search>),
}

/// An attention with one softmax over all `sets`, for the queries of `rows` consecutive positions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Attention {
    /// The queries of each row, as `[heads, key_width]`.
    pub(crate) queries: Strided,
    pub(crate) rows: Index,
    /// The position of the first row. A row sees no entry at a later position than its own.
    pub(crate) position: Index,
    pub(crate) scale: Real,
    pub(crate) products: Products,
    pub(crate) sets: Vec<EntrySet>,
    /// The attention sink of each head, as `[heads]`.
    pub(crate) sink: Option<Window>,
    pub(crate) value_width: usize,
    /// Where the result goes, laid out as for [`Statement::AttendEnd`].
    pub(crate) output: Strided,
}

/// The entries that one KV cache brings to an [`Attention`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EntrySet {
    pub(crate) count: Index,
    pub(crate) keys: Entries,
    /// The values, unless each is the start of its key.
    pub(crate) values: Option<Entries>,
    /// The position of the key with the number `keys.nth`. Positions are consecutive within each page's worth of
    /// entries.
    pub(crate) position: Index,
}

/// A [`Select`] for one row, which scores the keys that the row sees and keeps the best.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Search {
    pub(crate) options: Select,
    /// The row's queries, as `[heads, width]`.
    pub(crate) queries: Window,
    /// The weight of each head's product in a key's score.
    pub(crate) weights: Address,
    pub(crate) keys: Entries,
    /// How many of the keys the row sees.
    pub(crate) seen: Index,
    /// The list of the pool's older blocks, if the selection is within a pool that has any.
    pub(crate) listed: Option<Address>,
    pub(crate) output: Address,
}

/// The entries of a KV cache, as a function of their index. Once `nth` holds an index and `steps` have run, that
/// entry's `len` numbers lie at `address`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entries {
    pub(crate) nth: Var,
    pub(crate) steps: Vec<Statement>,
    pub(crate) address: Address,
    pub(crate) len: usize,
}
