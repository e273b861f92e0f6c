//! Describes a step's rows to its kernels.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::batch::Segment;
use super::extent::Extent;
use super::layout::Layout;
use super::ledger::Ledger;
use crate::error::Result;
use crate::executable::{Argument, Executable, Field, Limits, Space};
use crate::region::{Paging, Region};

/// All that any rank has to know of a step.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    /// One for each segment.
    pub(crate) extents: Vec<Extent>,
    /// Those of each segment in turn.
    tokens: Vec<u32>,
}

impl Step {
    /// The segments that have rows in `space` for a rank of `group`, with their tokens.
    fn segments(&self, space: Space, group: usize) -> impl Iterator<Item = (&Extent, &[u32])> {
        let mut rest = &self.tokens[..];
        let all = self.extents.iter().map(move |extent| (extent, rest.split_off(..extent.len).unwrap_or_default()));
        all.filter(move |(extent, _)| extent.group == group || matches!(space, Space::Pooled(_)))
    }
}

/// Room for the tables of any one plan. Plans take turns in it, so a table's address depends on the plan.
pub(crate) struct Tables {
    /// One for each plan.
    layouts: Vec<Layout>,
    entries: Region<i32>,
    /// That of the rank whose kernels read them.
    group: usize,
    step: Step,
    /// For each space: the first row of each segment, and then the number of rows.
    bounds: Vec<Vec<usize>>,
}

/// The size of the entries of [`Tables`].
pub(crate) fn table_bytes(executable: &Executable, limits: Limits) -> usize {
    Layout::all(executable, limits).iter().map(Layout::entries).max().unwrap_or(0).saturating_mul(size_of::<i32>())
}

impl Tables {
    pub(crate) fn new(executable: &Executable, limits: Limits, group: usize) -> Result<Self> {
        let groups = executable.layout.dp;
        let layouts = Layout::all(executable, limits);
        let spaces = layouts.iter().map(|layout| layout.spaces.len()).max().unwrap_or(0);
        Ok(Self {
            layouts,
            entries: Region::new(table_bytes(executable, limits) / size_of::<i32>(), Paging::Small, "tables")?,
            group,
            step: Step {
                extents: Vec::with_capacity(groups * limits.max_batch),
                tokens: Vec::with_capacity(groups * limits.max_rows),
            },
            bounds: (0..spaces).map(|_| Vec::with_capacity(groups * limits.max_batch + 1)).collect(),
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

    pub(crate) fn step(&self) -> &Step {
        &self.step
    }

    /// The rows that `group` brings to `space`.
    pub(crate) fn rows_of(&self, group: usize, space: Space) -> usize {
        let own = self.step.extents.iter().filter(|extent| extent.group == group);
        own.map(|extent| extent.tokens_in(space).len()).sum()
    }

    /// The rows that this rank has in `space`.
    pub(crate) fn count(&self, space: Space) -> usize {
        self.step.segments(space, self.group).map(|(extent, _)| extent.tokens_in(space).len()).sum()
    }

    /// Stretches of the entries, in order, outside which the step that was filled in for `plan` reads nothing.
    pub(crate) fn in_use(&self, plan: usize) -> impl Iterator<Item = Range<usize>> {
        let (layout, rows) = (&self.layouts[plan], self.count(Space::Tokens).max(1));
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

    /// Describes a step that `ledgers`, one for each group, have not yet committed.
    pub(crate) fn fill(&mut self, plan: usize, segments: &[Segment<'_>], ledgers: &[Ledger]) {
        let Step { extents, tokens } = &mut self.step;
        extents.clear();
        extents.extend(segments.iter().map(|segment| Extent::new(segment, &ledgers[segment.sequence.group()])));
        tokens.clear();
        segments.iter().for_each(|segment| tokens.extend(segment.tokens));
        self.describe(plan);
    }

    /// Describes a step that the first rank has filled its own tables for.
    pub(crate) fn adopt(&mut self, plan: usize, step: Step) {
        self.step = step;
        self.describe(plan);
    }

    fn describe(&mut self, plan: usize) {
        let (layout, segments) = (&self.layouts[plan], |space| self.step.segments(space, self.group));
        for (&space, bounds) in layout.spaces.iter().zip(&mut self.bounds) {
            bounds.clear();
            bounds.push(0);
            bounds.extend(segments(space).scan(0, |rows, (extent, _)| {
                *rows += extent.tokens_in(space).len();
                Some(*rows)
            }));
        }
        for (&argument, table) in layout.tables.iter().zip(self.entries.chunks_mut(layout.stride)) {
            let lens = |space| segments(space).map(move |(extent, _)| extent.tokens_in(space).len());
            match argument {
                Argument::Table(space, field) => fill_table(table, space, field, segments(space)),
                // Nothing tells the sequences of pooled rows apart.
                Argument::Runs(space @ Space::Pooled(_)) => fill_runs(table, [lens(space).sum()]),
                Argument::Runs(space) => fill_runs(table, lens(space)),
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

fn fill_runs(table: &mut [i32], lens: impl IntoIterator<Item = usize>) {
    let (mut rows, mut runs) = (0, 0);
    for len in lens.into_iter().filter(|&len| len > 0) {
        table[2 + runs] = rows;
        (rows, runs) = (rows + len as i32, runs + 1);
    }
    (table[0], table[1], table[2 + runs]) = (rows, runs as i32, rows);
}

fn fill_table<'a>(
    table: &mut [i32],
    space: Space,
    field: Field,
    segments: impl Iterator<Item = (&'a Extent, &'a [u32])>,
) {
    let mut entries = table.iter_mut();
    // The rows that earlier segments have in the space that `Field::RowIn` names.
    let mut other_rows = 0;
    for (extent, tokens) in segments {
        let others = if let Field::RowIn(other) = field { extent.tokens_in(other) } else { 0..0 };
        for (token, entry) in extent.tokens_in(space).zip(&mut entries) {
            *entry = match field {
                Field::Token => tokens[token] as i32,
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
            fill_table(&mut table, space, field, extents.iter().zip(segments.map(|segment| segment.tokens)));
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
            fill_runs(&mut table, extents.map(|extent| extent.tokens_in(space).len()));
            assert_eq!(table, expected, "{space:?}");
        }
    }
}
