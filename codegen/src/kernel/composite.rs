//! What a run of statements does as a whole.
//!
//! A back end that pipelines its loads has to see a whole stream of entries, where the statements show it a tile at a
//! time.

use dsc_ir::{Products, Real, Select};

use super::{Address, Index, Statement, Strided, Var, Window};

/// An attention or a selection in two equal forms. A back end carries out either `setup` and `whole`, or `parts`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Composite {
    pub(crate) setup: Vec<Statement>,
    pub(crate) whole: Whole,
    pub(crate) parts: Vec<Statement>,
    /// Whether a work item runs it just once, and has no other hero.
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

/// One row's [`Select`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Search {
    pub(crate) options: Select,
    /// The row's queries, as `[heads, width]`.
    pub(crate) queries: Window,
    pub(crate) weights: Address,
    pub(crate) keys: Entries,
    /// How many of the keys the row sees.
    pub(crate) seen: Index,
    /// The list of the pool's older blocks, if the selection is within a pool that has any.
    pub(crate) listed: Option<Address>,
    pub(crate) output: Address,
}

/// The entries of a KV cache, by number. After `steps` have run, the entry with the number `nth` lies at `address`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entries {
    pub(crate) nth: Var,
    pub(crate) steps: Vec<Statement>,
    pub(crate) address: Address,
    pub(crate) len: usize,
}
