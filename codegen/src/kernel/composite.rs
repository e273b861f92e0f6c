//! What a run of statements does as a whole.
//!
//! A back end that pipelines its loads has to see a whole stream of entries, where the statements show it a tile at a time.

use dsc_ir::{Real, Select};

use super::{Address, Index, Statement, Strided, Var, Window};

/// A back end carries out either `setup` and `whole`, or `parts`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Composite {
    pub setup: Vec<Statement>,
    pub whole: Whole,
    pub parts: Vec<Statement>,
    /// Whether a work item runs it just once, and has no other anchor.
    pub is_alone: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Whole {
    Attention(Box<Attention>),
    Search(Box<Search>),
}

/// One softmax over all `sets`, for `rows` consecutive positions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attention {
    /// `[heads, key_width]`.
    pub queries: Strided,
    pub rows: Index,
    /// That of the first row. A row sees no entry at a later position than its own.
    pub position: Index,
    pub scale: Real,
    pub sets: Vec<EntrySet>,
    /// `[heads]`.
    pub sink: Option<Window>,
    pub value_width: usize,
    /// As for [`Statement::AttendEnd`].
    pub output: Strided,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntrySet {
    pub count: Index,
    pub keys: Entries,
    /// If they are not the starts of the keys.
    pub values: Option<Entries>,
    /// That of the key with the number `keys.nth`. Positions are consecutive within each page's worth of entries.
    pub position: Index,
}

/// One row's [`Select`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Search {
    pub options: Select,
    /// `[heads, width]`.
    pub queries: Window,
    pub weights: Address,
    pub keys: Entries,
    /// How many of the keys the row sees.
    pub seen: Index,
    /// The older blocks of a pool.
    pub listed: Option<Address>,
    pub output: Address,
}

/// Rows of a cache. After `steps`, the one with the number `nth` lies at `address`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entries {
    pub nth: Var,
    pub steps: Vec<Statement>,
    pub address: Address,
    pub len: usize,
}
