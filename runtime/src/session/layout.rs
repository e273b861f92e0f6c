//! Which spaces and tables a plan uses.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use super::tables::Tables;
use crate::executable::{Argument, Code, Executable, Field, Limits, Plan, Space};

/// Every table starts at a multiple of this many entries.
const ALIGNMENT: usize = 64 / size_of::<i32>();

/// The spaces and tables of one plan, in the order in which [`super::Tables`] holds them.
///
/// The tables that differ between one decode step and the next come first: those of tokens, then those of positions.
pub(crate) struct Layout {
    pub(super) spaces: Vec<Space>,
    /// Each is an [`Argument::Table`] or an [`Argument::Runs`].
    pub(super) tables: Vec<Argument>,
    /// The entries from one table to the next. A small plan's tables lie close together, so they are cheap to send.
    pub(crate) stride: usize,
    /// That of the [`Space::Reach`] which is the first to skip rows that a later token may need. No token needs earlier
    /// rows of a reach of 0.
    pub(super) shortest_reach: Option<usize>,
    space_numbers: HashMap<Space, usize>,
    table_numbers: HashMap<Argument, usize>,
}

/// What the choice of tokens on a device reads. It takes the first table of positions for that of the wanted rows.
const CHOICE_TABLES: [Argument; 2] = [Argument::Table(Space::Wanted, Field::Position), Argument::Runs(Space::Wanted)];

impl Layout {
    /// One for each plan.
    pub(super) fn all(executable: &Executable, limits: Limits) -> Vec<Self> {
        let layout = |(number, plan): (usize, &Plan)| {
            let (calls, rows) = (executable.cpu_calls(plan), plan.max_rows.min(limits.max_rows));
            let (spaces, arguments) = (calls.clone().map(|call| call.space), calls.flat_map(|call| &call.arguments));
            match &executable.code {
                Code::Cpu(_) => Self::new(spaces, arguments, rows),
                Code::Cuda(code) => {
                    let launched = code.launches.get(number).into_iter().flatten().flat_map(|launch| &launch.arguments);
                    Self::new(spaces, CHOICE_TABLES.iter().chain(launched).chain(arguments), rows)
                }
            }
        };
        executable.plans.iter().enumerate().map(layout).collect()
    }

    fn new<'a>(
        spaces: impl IntoIterator<Item = Space>,
        arguments: impl Iterator<Item = &'a Argument>,
        max_rows: usize,
    ) -> Self {
        let spaces = distinct(spaces);
        let mut tables = distinct(arguments.copied().filter(|&argument| space_of(argument).is_some()));
        tables.sort_by_key(Decoding::of);
        let all_spaces = spaces.iter().copied().chain(tables.iter().copied().filter_map(space_of));
        let reaches =
            all_spaces.filter_map(|space| if let Space::Reach(reach @ 1..) = space { Some(reach) } else { None });
        Self {
            // The longest table is that of the runs of a step in which each row has a sequence of its own.
            stride: Tables::runs_len(max_rows).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX),
            shortest_reach: reaches.min(),
            space_numbers: spaces.iter().copied().zip(0..).collect(),
            table_numbers: tables.iter().copied().zip(0..).collect(),
            spaces,
            tables,
        }
    }

    /// The number by which [`super::Tables::bounds`] knows the space of one of the plan's calls.
    pub(super) fn space(&self, space: Space) -> usize {
        self.space_numbers[&space]
    }

    /// Where one of the plan's tables starts among the entries, in bytes.
    pub(crate) fn offset(&self, table: Argument) -> usize {
        self.table_numbers[&table] * self.stride * size_of::<i32>()
    }

    /// The entries that all its tables take.
    pub(super) fn entries(&self) -> usize {
        self.stride.saturating_mul(self.tables.len())
    }

    pub(crate) fn token_tables(&self) -> usize {
        self.tables.iter().filter(|table| Decoding::of(table) == Decoding::TakesToken).count()
    }

    pub(crate) fn position_tables(&self) -> usize {
        self.tables.iter().filter(|table| Decoding::of(table) == Decoding::CountsUp).count()
    }
}

/// What becomes of a table from one decode step to the next.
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
            Argument::Table(Space::Long(2..) | Space::Short(..=1), _) => Self::Stays,
            Argument::Table(_, Field::Token) => Self::TakesToken,
            Argument::Table(_, Field::Position) => Self::CountsUp,
            _ => Self::Stays,
        }
    }
}

/// The space that an argument describes, if it is a table.
fn space_of(argument: Argument) -> Option<Space> {
    match argument {
        Argument::Table(space, _) | Argument::Runs(space) => Some(space),
        _ => None,
    }
}

/// In order of first appearance.
fn distinct<T: Copy + Eq + Hash>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = HashSet::new();
    items.into_iter().filter(|&item| seen.insert(item)).collect()
}
