//! Describes a step's rows to its kernels.

use super::batch::Segment;
use super::ledger::Ledger;
use crate::error::Result;
use crate::executable::{Argument, Executable, Field, Limits, Plan, Space};
use crate::region::{Address, Paging, Region};

/// Room for the tables of any one plan. Plans take turns in it, so a table's address depends on the plan.
pub(super) struct Tables {
    /// `max_rows` entries for each table.
    entries: Region<i32>,
    max_rows: usize,
    /// For each space: the first row of each segment, and then the number of rows.
    bounds: Vec<Vec<usize>>,
}

/// The spaces and tables that one plan uses, in the order in which [`Tables`] holds them.
#[derive(Default)]
pub(super) struct Layout {
    spaces: Vec<Space>,
    tables: Vec<(Space, Field)>,
}

impl Layout {
    pub(super) fn of(plan: &Plan) -> Self {
        let mut layout = Self::default();
        for call in plan.launches.iter().flatten() {
            insert(&mut layout.spaces, call.space);
            for argument in &call.arguments {
                if let Argument::Table(space, field) = *argument {
                    insert(&mut layout.tables, (space, field));
                }
            }
        }
        layout
    }

    /// The number by which [`Tables::bounds`] knows the space of one of the plan's calls.
    pub(super) fn space(&self, space: Space) -> usize {
        self.spaces.iter().position(|&known| known == space).expect("the layout has the space of every call")
    }
}

fn insert<T: PartialEq>(set: &mut Vec<T>, item: T) {
    if !set.contains(&item) {
        set.push(item);
    }
}

/// The size of the entries of [`Tables`].
pub(crate) fn table_bytes(executable: &Executable, limits: Limits) -> usize {
    let tables = executable.plans.iter().map(|plan| Layout::of(plan).tables.len()).max().unwrap_or(0);
    limits.max_rows.saturating_mul(tables * size_of::<i32>())
}

impl Tables {
    pub(super) fn new(executable: &Executable, limits: Limits) -> Result<Self> {
        let spaces = executable.plans.iter().map(|plan| Layout::of(plan).spaces.len()).max().unwrap_or(0);
        Ok(Self {
            entries: Region::new(table_bytes(executable, limits) / size_of::<i32>(), Paging::Small, "tables")?,
            max_rows: limits.max_rows,
            bounds: (0..spaces).map(|_| Vec::with_capacity(limits.max_batch + 1)).collect(),
        })
    }

    pub(super) fn address(&self, layout: &Layout, space: Space, field: Field) -> Address {
        let table = layout.tables.iter().position(|&known| known == (space, field));
        let table = table.expect("the layout has every table that is an argument");
        self.entries.address().plus(table * self.max_rows * size_of::<i32>())
    }

    /// Describes a step that `ledger` has not yet committed.
    pub(super) fn fill(&mut self, layout: &Layout, segments: &[Segment<'_>], ledger: &Ledger) {
        for (&space, bounds) in layout.spaces.iter().zip(&mut self.bounds) {
            bounds.clear();
            bounds.push(0);
            bounds.extend(segments.iter().scan(0, |rows, segment| {
                *rows += segment.tokens_in(space).len();
                Some(*rows)
            }));
        }
        for (&(space, field), table) in layout.tables.iter().zip(self.entries.chunks_mut(self.max_rows)) {
            fill_table(table, space, field, segments, ledger);
        }
    }

    /// The first row of each segment in a space, and then the number of rows.
    pub(super) fn bounds(&self, space: usize) -> &[usize] {
        &self.bounds[space]
    }

    pub(super) fn rows(&self, space: usize) -> usize {
        self.bounds[space].last().copied().unwrap_or(0)
    }
}

fn fill_table(table: &mut [i32], space: Space, field: Field, segments: &[Segment<'_>], ledger: &Ledger) {
    let mut entries = table.iter_mut();
    // The rows that earlier segments have in the space that `Field::RowIn` names.
    let mut other_rows = 0;
    for segment in segments {
        let length = ledger.length(segment.sequence);
        let others = if let Field::RowIn(other) = field { segment.tokens_in(other) } else { 0..0 };
        for (token, entry) in segment.tokens_in(space).zip(&mut entries) {
            *entry = match field {
                Field::Token => segment.tokens[token] as i32,
                Field::Position => (length + token) as i32,
                Field::FirstPage => ledger.first_page(segment.sequence) as i32,
                Field::RowIn(_) if others.contains(&token) => (other_rows + token - others.start) as i32,
                Field::RowIn(_) => -1,
            };
        }
        other_rows += others.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_describe_a_ragged_batch() {
        let mut ledger = Ledger::new(Limits { max_context: 200, max_batch: 3, max_rows: 8, max_wanted: 8 }).unwrap();
        let [a, b, c] = [(); 3].map(|()| ledger.open().unwrap());
        ledger.commit(a, 70);
        let segments = [
            Segment { sequence: c, tokens: &[10, 11, 12], wanted: 2 },
            Segment { sequence: a, tokens: &[20], wanted: 1 },
            Segment { sequence: b, tokens: &[30, 31], wanted: 0 },
        ];
        let cases: [(Space, Field, &[i32]); 9] = [
            (Space::Tokens, Field::Token, &[10, 11, 12, 20, 30, 31]),
            (Space::Tokens, Field::Position, &[0, 1, 2, 70, 0, 1]),
            (Space::Tokens, Field::FirstPage, &[8, 8, 8, 0, 4, 4]),
            (Space::Tokens, Field::RowIn(Space::Wanted), &[-1, 0, 1, 2, -1, -1]),
            (Space::Wanted, Field::RowIn(Space::Tokens), &[1, 2, 3]),
            (Space::Wanted, Field::RowIn(Space::Short(2)), &[-1, -1, 0]),
            (Space::Long(2), Field::RowIn(Space::Tokens), &[0, 1, 2, 4, 5]),
            (Space::Short(3), Field::Position, &[70, 0, 1]),
            (Space::Long(4), Field::Token, &[]),
        ];
        for (space, field, expected) in cases {
            let mut table = [i32::MIN; 8];
            fill_table(&mut table, space, field, &segments, &ledger);
            assert_eq!(&table[..expected.len()], expected, "{space:?} {field:?}");
            assert!(table[expected.len()..].iter().all(|&entry| entry == i32::MIN));
        }
    }
}
