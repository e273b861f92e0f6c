//! Which spaces and tables a plan uses.

use crate::executable::{Argument, Code, Executable, Field, Space};

/// The spaces and tables of one plan, in the order in which [`super::Tables`] holds them.
///
/// The tables that differ between one decode step and the next come first: those of tokens, then those of positions.
#[derive(Default)]
pub(crate) struct Layout {
    pub(super) spaces: Vec<Space>,
    /// Each is an [`Argument::Table`] or an [`Argument::Runs`].
    pub(super) tables: Vec<Argument>,
}

/// What the choice of tokens on a device reads. It takes the first table of positions for that of the wanted rows.
const CHOICE_TABLES: [Argument; 2] = [Argument::Table(Space::Wanted, Field::Position), Argument::Runs(Space::Wanted)];

impl Layout {
    /// One for each plan.
    pub(super) fn all(executable: &Executable) -> Vec<Self> {
        let plans = executable.plans.iter().map(|plan| plan.launches.iter().flatten());
        match &executable.code {
            Code::Cpu(_) => plans
                .map(|calls| Self::new(calls.clone().map(|call| call.space), calls.flat_map(|call| &call.arguments)))
                .collect(),
            Code::Cuda(code) => (code.launches.iter())
                .map(|plan| Self::new([], CHOICE_TABLES.iter().chain(plan.iter().flat_map(|launch| &launch.arguments))))
                .collect(),
        }
    }

    fn new<'a>(spaces: impl IntoIterator<Item = Space>, arguments: impl Iterator<Item = &'a Argument>) -> Self {
        let mut layout = Self::default();
        spaces.into_iter().for_each(|space| insert(&mut layout.spaces, space));
        let tables = arguments.filter(|argument| matches!(argument, Argument::Table(..) | Argument::Runs(_)));
        tables.for_each(|&table| insert(&mut layout.tables, table));
        layout.tables.sort_by_key(Decoding::of);
        layout
    }

    /// The number by which [`super::Tables::bounds`] knows the space of one of the plan's calls.
    pub(super) fn space(&self, space: Space) -> usize {
        self.spaces.iter().position(|&known| known == space).expect("the layout has the space of every call")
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

fn insert<T: PartialEq>(set: &mut Vec<T>, item: T) {
    if !set.contains(&item) {
        set.push(item);
    }
}
