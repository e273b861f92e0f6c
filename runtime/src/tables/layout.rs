//! Works out which token dimensions and tables a plan uses, and where each table lies.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use dsc_abi::executable::{Argument, Code, Executable, Field, Plan};
use dsc_abi::{Entry, Limits, TokenDim};

/// The alignment of each table, in entries.
const ALIGNMENT: usize = 64 / size_of::<i32>();

/// The token dimensions and tables of one plan, in the order in which [`super::Tables`] holds them.
///
/// The tables that differ between one decode step and the next come first: those of tokens, then those of positions.
pub(crate) struct TableLayout {
    pub(crate) entry: Entry,
    pub(crate) dims: Vec<TokenDim>,
    /// The tables, each an [`Argument::Table`] or an [`Argument::Runs`].
    pub(crate) tables: Vec<Argument>,
    /// The number of entries from one table to the next. A small plan's tables lie close together, so they are cheap to
    /// send.
    pub(crate) stride: usize,
    /// The plan's shortest [`TokenDim::Reach`] above 0, which is the first to skip rows that a later token may need. A
    /// reach of 0 does not count, as no token needs its earlier rows.
    pub(crate) shortest_reach: Option<usize>,
    dim_numbers: HashMap<TokenDim, usize>,
    table_numbers: HashMap<Argument, usize>,
}

/// The tables that the sampling kernel reads. It assumes that the first table of positions is that of the output rows.
const SAMPLING_TABLES: [Argument; 2] =
    [Argument::Table(TokenDim::Outputs, Field::Position), Argument::Runs(TokenDim::Outputs)];

impl TableLayout {
    /// The table layout of each plan.
    pub(crate) fn all(executable: &Executable, limits: Limits) -> Vec<Self> {
        let layout = |(number, plan): (usize, &Plan)| {
            let calls = executable.cpu_calls(plan);
            let rows = plan.max_rows.min(executable.limits_of(plan.entry, limits).max_rows);
            let (dims, arguments) = (calls.clone().map(|call| call.dim), calls.flat_map(|call| &call.arguments));
            match &executable.code {
                Code::Cpu(_) => Self::new(plan.entry, dims, arguments, rows),
                Code::Cuda(code) => {
                    let launched = code.launches.get(number).into_iter().flatten().flat_map(|launch| &launch.arguments);
                    Self::new(plan.entry, dims, SAMPLING_TABLES.iter().chain(launched).chain(arguments), rows)
                }
            }
        };
        executable.plans.iter().enumerate().map(layout).collect()
    }

    fn new<'a>(
        entry: Entry,
        dims: impl IntoIterator<Item = TokenDim>,
        arguments: impl Iterator<Item = &'a Argument>,
        max_rows: usize,
    ) -> Self {
        let dims = distinct(dims);
        let mut tables = distinct(arguments.copied().filter(|&argument| dim_of(argument).is_some()));
        tables.sort_by_key(Decoding::of);
        let all_dims = dims.iter().copied().chain(tables.iter().copied().filter_map(dim_of));
        let reaches =
            all_dims.filter_map(|dim| if let TokenDim::Reach(reach @ 1..) = dim { Some(reach) } else { None });
        Self {
            entry,
            // The longest table is that of the runs of a step in which each row has a sequence of its own.
            stride: runs_len(max_rows).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX),
            shortest_reach: reaches.min(),
            dim_numbers: dims.iter().copied().zip(0..).collect(),
            table_numbers: tables.iter().copied().zip(0..).collect(),
            dims,
            tables,
        }
    }

    /// The number by which [`super::Tables::bounds`] knows the dimension of one of the plan's calls.
    pub(crate) fn dim(&self, dim: TokenDim) -> usize {
        self.dim_numbers[&dim]
    }

    /// Where one of the plan's tables starts among the entries, in bytes.
    pub(crate) fn offset(&self, table: Argument) -> usize {
        self.table_numbers[&table] * self.stride * size_of::<i32>()
    }

    /// The total number of entries in the plan's tables.
    pub(crate) fn entries(&self) -> usize {
        self.stride.saturating_mul(self.tables.len())
    }

    pub(crate) fn token_tables(&self) -> usize {
        self.tables.iter().filter(|table| Decoding::of(table) == Decoding::TakesToken).count()
    }

    pub(crate) fn position_tables(&self) -> usize {
        self.tables.iter().filter(|table| Decoding::of(table) == Decoding::CountsUp).count()
    }
}

/// The number of entries of an [`Argument::Runs`] over this many sequences.
pub(crate) fn runs_len(sequences: usize) -> usize {
    sequences.saturating_add(3)
}

/// How a table changes from one decode step to the next.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Decoding {
    TakesToken,
    CountsUp,
    Stays,
}

impl Decoding {
    fn of(table: &Argument) -> Self {
        match table {
            // A sequence that brings one token has no row in these.
            Argument::Table(TokenDim::Long(2..) | TokenDim::Short(..=1), _) => Self::Stays,
            Argument::Table(_, Field::Token) => Self::TakesToken,
            Argument::Table(_, Field::Position) => Self::CountsUp,
            _ => Self::Stays,
        }
    }
}

/// The token dimension that an argument describes, if it is a table.
fn dim_of(argument: Argument) -> Option<TokenDim> {
    match argument {
        Argument::Table(dim, _) | Argument::Runs(dim) => Some(dim),
        _ => None,
    }
}

/// The distinct `items`, in order of first appearance.
fn distinct<T: Copy + Eq + Hash>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = HashSet::new();
    items.into_iter().filter(|&item| seen.insert(item)).collect()
}
