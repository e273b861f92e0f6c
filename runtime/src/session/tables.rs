//! Describes a step's rows to its kernels.

use std::ops::Range;

use super::batch::Segment;
use super::extent::Extent;
use super::layout::Layout;
use super::ledger::Ledger;
use crate::error::Result;
use crate::executable::{Argument, Executable, Field, Limits, Space};
use crate::region::{Paging, Region};

/// Room for the tables of any one plan. Plans take turns in it, so a table's address depends on the plan.
pub(crate) struct Tables {
    /// One for each plan.
    layouts: Vec<Layout>,
    entries: Region<i32>,
    /// One for each segment.
    extents: Vec<Extent>,
    /// For each space: the first row of each segment, and then the number of rows.
    bounds: Vec<Vec<usize>>,
}

/// The size of the entries of [`Tables`].
pub(crate) fn table_bytes(executable: &Executable, limits: Limits) -> usize {
    Layout::all(executable, limits).iter().map(Layout::entries).max().unwrap_or(0).saturating_mul(size_of::<i32>())
}

impl Tables {
    pub(crate) fn new(executable: &Executable, limits: Limits) -> Result<Self> {
        let layouts = Layout::all(executable, limits);
        let spaces = layouts.iter().map(|layout| layout.spaces.len()).max().unwrap_or(0);
        Ok(Self {
            layouts,
            entries: Region::new(table_bytes(executable, limits) / size_of::<i32>(), Paging::Small, "tables")?,
            extents: Vec::with_capacity(limits.max_batch),
            bounds: (0..spaces).map(|_| Vec::with_capacity(limits.max_batch + 1)).collect(),
        })
    }

    /// The entries of an [`Argument::Runs`] over this many sequences.
    pub(crate) fn runs_len(sequences: usize) -> usize {
        sequences.saturating_add(3)
    }

    pub(crate) fn layout(&self, plan: usize) -> &Layout {
        &self.layouts[plan]
    }

    pub(crate) fn entries(&self) -> &Region<i32> {
        &self.entries
    }

    /// The entries that `argument` points to in `plan`.
    pub(crate) fn table(&self, plan: usize, argument: Argument) -> &[i32] {
        let layout = self.layout(plan);
        &self.entries()[layout.offset(argument) / size_of::<i32>()..][..layout.stride]
    }

    pub(super) fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// Stretches of the entries, in order, outside which the step that was filled in for `plan` reads nothing.
    pub(crate) fn in_use(&self, plan: usize) -> impl Iterator<Item = Range<usize>> {
        let (layout, rows) = (&self.layouts[plan], self.extents.iter().map(|extent| extent.len).sum());
        (0..layout.entries()).step_by(layout.stride).map(move |start| start..start + Self::runs_len(rows))
    }

    /// Does to a copy of the entries what a device does to its own once it has chosen these tokens.
    pub(crate) fn advance(&self, plan: usize, chosen: &[u32], copy: &mut [i32]) {
        let layout = &self.layouts[plan];
        let mut tables = copy.chunks_mut(layout.stride);
        for table in tables.by_ref().take(layout.token_tables()) {
            table.iter_mut().zip(chosen).for_each(|(entry, token)| *entry = token.cast_signed());
        }
        for table in tables.take(layout.position_tables()) {
            table[..chosen.len()].iter_mut().for_each(|position| *position = position.wrapping_add(1));
        }
    }

    /// Describes a step that `ledger` has not yet committed.
    pub(crate) fn fill(&mut self, plan: usize, segments: &[Segment<'_>], ledger: &Ledger) {
        self.extents.clear();
        self.extents.extend(segments.iter().map(|segment| Extent::new(segment, ledger)));
        let (layout, extents) = (&self.layouts[plan], &self.extents[..]);
        for (&space, bounds) in layout.spaces.iter().zip(&mut self.bounds) {
            bounds.clear();
            bounds.push(0);
            bounds.extend(extents.iter().scan(0, |rows, extent| {
                *rows += extent.tokens_in(space).len();
                Some(*rows)
            }));
        }
        for (&argument, table) in layout.tables.iter().zip(self.entries.chunks_mut(layout.stride)) {
            match argument {
                Argument::Table(space, field) => fill_table(table, space, field, segments, extents),
                Argument::Runs(space) => fill_runs(table, space, extents),
                _ => unreachable!("a layout lists only tables"),
            }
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

fn fill_runs(table: &mut [i32], space: Space, extents: &[Extent]) {
    let (mut rows, mut runs) = (0, 0);
    for len in extents.iter().map(|extent| extent.tokens_in(space).len()).filter(|&len| len > 0) {
        table[2 + runs] = rows;
        (rows, runs) = (rows + len as i32, runs + 1);
    }
    (table[0], table[1], table[2 + runs]) = (rows, runs as i32, rows);
}

fn fill_table(table: &mut [i32], space: Space, field: Field, segments: &[Segment<'_>], extents: &[Extent]) {
    let mut entries = table.iter_mut();
    // The rows that earlier segments have in the space that `Field::RowIn` names.
    let mut other_rows = 0;
    for (segment, extent) in segments.iter().zip(extents) {
        let others = if let Field::RowIn(other) = field { extent.tokens_in(other) } else { 0..0 };
        for (token, entry) in extent.tokens_in(space).zip(&mut entries) {
            *entry = match field {
                Field::Token => segment.tokens[token] as i32,
                Field::Position => (extent.start + token) as i32,
                Field::FirstPage => extent.first_page as i32,
                Field::Slot => extent.slot as i32,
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
    use crate::session::ledger::Allotment;

    #[test]
    fn tables_describe_a_ragged_batch() {
        let limits = Limits { max_context: 200, max_batch: 3, max_rows: 8, max_wanted: 8 };
        let mut ledger = Ledger::new(limits, Allotment::OnDemand { pages: 12 }).unwrap();
        let [a, b, c] = [(); 3].map(|()| ledger.open().unwrap());
        ledger.commit(a, 70);
        let segments = [
            Segment { sequence: c, tokens: &[10, 11, 12], wanted: 2 },
            Segment { sequence: a, tokens: &[20], wanted: 1 },
            Segment { sequence: b, tokens: &[30, 31], wanted: 0 },
        ];
        ledger.history_mut(b).announce(4);
        let extents = segments.map(|segment| Extent::new(&segment, &ledger));
        let cases: [(Space, Field, &[i32]); 17] = [
            (Space::Tokens, Field::Slot, &[2, 2, 2, 0, 1, 1]),
            (Space::Reach(0), Field::Token, &[11, 12, 20]),
            (Space::Reach(2), Field::Token, &[10, 11, 12, 20]),
            (Space::Reach(3), Field::Position, &[0, 1, 2, 70, 1]),
            (Space::Reach(3), Field::Slot, &[2, 2, 2, 0, 1]),
            (Space::Reach(usize::MAX), Field::Token, &[10, 11, 12, 20, 30, 31]),
            (Space::Reach(3), Field::RowIn(Space::Reach(0)), &[-1, 0, 1, 2, -1]),
            (Space::Tokens, Field::RowIn(Space::Reach(3)), &[0, 1, 2, 3, -1, 4]),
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
            fill_table(&mut table, space, field, &segments, &extents);
            assert_eq!(&table[..expected.len()], expected, "{space:?} {field:?}");
            assert!(table[expected.len()..].iter().all(|&entry| entry == i32::MIN));
        }
        let runs: [(Space, &[i32]); 5] = [
            (Space::Reach(0), &[3, 2, 0, 2, 3]),
            (Space::Reach(3), &[5, 3, 0, 3, 4, 5]),
            (Space::Tokens, &[6, 3, 0, 3, 4, 6]),
            (Space::Long(2), &[5, 2, 0, 3, 5]),
            (Space::Long(4), &[0, 0, 0]),
        ];
        for (space, expected) in runs {
            let mut table = vec![i32::MIN; expected.len()];
            fill_runs(&mut table, space, &extents);
            assert_eq!(table, expected, "{space:?}");
        }
    }
}
