//! The tables that describe a step's rows to its kernels, such as each row's token and position.

mod extent;
mod layout;

use std::ops::Range;

use dsc_abi::executable::{Argument, Executable, Field};
use dsc_abi::vision::Slot;
use dsc_abi::{Entry, Limits, TokenDim};
use serde::{Deserialize, Serialize};

use self::extent::Extent;
use self::layout::TableLayout;
pub(crate) use self::layout::runs_len;
use crate::error::Result;
use crate::images::{Embeddings, Span};
use crate::kv::{KvCacheManager, Segment};
use crate::region::{Paging, Region};

/// The description of a step that every rank is sent.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    /// The extent of each segment.
    pub(crate) extents: Vec<Extent>,
    /// The tokens of all segments, one segment after another.
    tokens: Vec<u32>,
    /// The embeddings of the positions that lie in images.
    embedded: Vec<EmbeddedRows>,
}

/// Consecutive rows of one group that are cells of an image.
#[derive(Clone, Serialize, Deserialize)]
struct EmbeddedRows {
    group: usize,
    rows: Range<usize>,
    bytes: Vec<u8>,
}

impl Step {
    /// The group of each output row.
    pub(crate) fn output_groups(&self) -> impl Iterator<Item = usize> {
        self.extents.iter().flat_map(|extent| std::iter::repeat_n(extent.group, extent.outputs))
    }

    /// Replaces the tokens of the latest segment that lie in an image's `span` by their markers, and records their
    /// embeddings.
    fn merge(&mut self, span: &Span, vocabulary: usize) {
        let Some(&Extent { group, start, len, .. }) = self.extents.last() else { return };
        let Embeddings { cells, numbers } = &*span.embeddings;
        let first_row = self.extents.iter().filter(|it| it.group == group).map(|it| it.len).sum::<usize>() - len;
        let (first_token, mut embeddings) = (self.tokens.len() - len, numbers.chunks(numbers.len() / cells.count()));
        for (position, slot) in (span.start..start + len).zip(cells.slots()) {
            let embedding = if slot == Slot::Cell { embeddings.next() } else { None };
            let Some(nth) = position.checked_sub(start) else { continue };
            self.tokens[first_token + nth] = slot.token(vocabulary);
            let (Some(embedding), row) = (embedding, first_row + nth) else { continue };
            let bytes = embedding.iter().flat_map(|number| number.to_le_bytes());
            match self.embedded.last_mut().filter(|run| (run.group, run.rows.end) == (group, row)) {
                Some(run) => {
                    run.rows.end += 1;
                    run.bytes.extend(bytes);
                }
                None => self.embedded.push(EmbeddedRows { group, rows: row..row + 1, bytes: bytes.collect() }),
            }
        }
    }

    fn clear(&mut self) {
        self.extents.clear();
        self.tokens.clear();
        self.embedded.clear();
    }

    /// The segments that have rows in `dim` for a rank of `group`, with their tokens.
    fn segments(&self, dim: TokenDim, group: usize) -> impl Iterator<Item = (&Extent, &[u32])> {
        let mut rest = &self.tokens[..];
        let all = self.extents.iter().map(move |extent| (extent, rest.split_off(..extent.len).unwrap_or_default()));
        all.filter(move |(extent, _)| extent.group == group || matches!(dim, TokenDim::Pooled(_)))
    }
}

/// The memory for the tables of any one plan. Plans take turns in it, so a table's address depends on the plan.
pub(crate) struct Tables {
    /// The table layout of each plan.
    layouts: Vec<TableLayout>,
    entries: Region<i32>,
    /// The group of the rank whose kernels read the tables.
    group: usize,
    vocabulary: usize,
    step: Step,
    /// The row bounds of each token dimension: the first row of each segment, and then the number of rows.
    bounds: Vec<Vec<usize>>,
}

/// The size in bytes of the entries of [`Tables`].
pub(crate) fn table_bytes(executable: &Executable, limits: Limits) -> usize {
    TableLayout::all(executable, limits)
        .iter()
        .map(TableLayout::entries)
        .max()
        .unwrap_or(0)
        .saturating_mul(size_of::<i32>())
}

impl Tables {
    pub(crate) fn new(executable: &Executable, limits: Limits, group: usize) -> Result<Self> {
        let groups = executable.layout.dp;
        let layouts = TableLayout::all(executable, limits);
        let dims = layouts.iter().map(|layout| layout.dims.len()).max().unwrap_or(0);
        Ok(Self {
            layouts,
            entries: Region::new(table_bytes(executable, limits) / size_of::<i32>(), Paging::Small, "tables")?,
            group,
            vocabulary: executable.vocabulary,
            step: Step {
                extents: Vec::with_capacity(groups * limits.max_batch),
                tokens: Vec::with_capacity(groups * limits.max_rows),
                embedded: Vec::new(),
            },
            bounds: (0..dims).map(|_| Vec::with_capacity(groups * limits.max_batch + 1)).collect(),
        })
    }

    pub(crate) fn layout(&self, plan: usize) -> &TableLayout {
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

    /// The number of rows that `group` contributes to `dim`.
    pub(crate) fn rows_of(&self, group: usize, dim: TokenDim) -> usize {
        let own = self.step.extents.iter().filter(|extent| extent.group == group);
        own.map(|extent| extent.tokens_in(dim).len()).sum()
    }

    /// The number of rows that this rank has in `dim`.
    pub(crate) fn count(&self, dim: TokenDim) -> usize {
        self.step.segments(dim, self.group).map(|(extent, _)| extent.tokens_in(dim).len()).sum()
    }

    /// The position of each of this rank's output rows.
    pub(crate) fn output_positions(&self) -> impl Iterator<Item = usize> {
        let extents = self.step.segments(TokenDim::Outputs, self.group).map(|(extent, _)| extent);
        extents.flat_map(|extent| extent.tokens_in(TokenDim::Outputs).map(|token| extent.start + token))
    }

    /// The ranges of entries, in order, that the step which was filled in for `plan` may read.
    pub(crate) fn in_use(&self, plan: usize) -> impl Iterator<Item = Range<usize>> {
        let (layout, rows) = (&self.layouts[plan], self.count(TokenDim::Tokens).max(1));
        (0..layout.entries()).step_by(layout.stride).map(move |start| start..start + runs_len(rows))
    }

    /// Updates a copy of the entries as a GPU updates its own after sampling the `sampled` tokens: it stores them, and
    /// advances the positions.
    pub(crate) fn advance(&self, plan: usize, sampled: &[u32], copy: &mut [i32]) {
        let layout = &self.layouts[plan];
        let mut tables = copy.chunks_mut(layout.stride);
        for table in tables.by_ref().take(layout.token_tables()) {
            table.iter_mut().zip(sampled).for_each(|(entry, token)| *entry = token.cast_signed());
        }
        for table in tables.take(layout.position_tables()) {
            table[..sampled.len()].iter_mut().for_each(|position| *position = position.wrapping_add(1));
        }
    }

    /// Fills the tables for a step that `kv_managers`, one for each group, have not yet committed.
    pub(crate) fn fill(&mut self, plan: usize, segments: &[Segment<'_>], kv_managers: &[KvCacheManager]) {
        let (step, entry) = (&mut self.step, self.layouts[plan].entry);
        step.clear();
        for segment in segments {
            let kv_manager = &kv_managers[segment.sequence.group()];
            step.extents.push(Extent::new(entry, segment, kv_manager));
            step.tokens.extend(segment.tokens);
            if entry == Entry::Main {
                kv_manager.images(segment.sequence).iter().for_each(|span| step.merge(span, self.vocabulary));
            }
        }
        self.describe(plan);
    }

    /// Fills the tables for the vision tower, whose tokens are an image's `patches` and whose outputs are its `cells`.
    pub(crate) fn fill_for_image(&mut self, plan: usize, patches: usize, cells: usize) {
        let (group, first_output) = (self.group, patches - cells);
        self.step.clear();
        self.step.extents.push(Extent {
            group,
            start: 0,
            len: patches,
            outputs: cells,
            first_output,
            slot: 0,
            first_page: 0,
        });
        self.step.tokens.resize(patches, 0);
        self.describe(plan);
    }

    /// The embeddings of this rank's image positions, in runs of rows, each with its first row.
    pub(crate) fn embeddings(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.step.embedded.iter().filter(|run| run.group == self.group).map(|run| (run.rows.start, &run.bytes[..]))
    }

    /// Fills a follower's tables for a step that it has received from rank 0.
    pub(crate) fn adopt(&mut self, plan: usize, step: Step) {
        self.step = step;
        self.describe(plan);
    }

    /// Fills the bounds and the tables of `plan` from the current step.
    fn describe(&mut self, plan: usize) {
        let (layout, segments) = (&self.layouts[plan], |dim| self.step.segments(dim, self.group));
        for (&dim, bounds) in layout.dims.iter().zip(&mut self.bounds) {
            bounds.clear();
            bounds.push(0);
            bounds.extend(segments(dim).scan(0, |rows, (extent, _)| {
                *rows += extent.tokens_in(dim).len();
                Some(*rows)
            }));
        }
        for (&argument, table) in layout.tables.iter().zip(self.entries.chunks_mut(layout.stride)) {
            let lens = |dim| segments(dim).map(move |(extent, _)| extent.tokens_in(dim).len());
            match argument {
                Argument::Table(dim, field) => fill_table(table, dim, field, segments(dim)),
                // Rows that are gathered from all groups form one run, since no kernel tells their sequences apart.
                Argument::Runs(dim @ TokenDim::Pooled(_)) => fill_runs(table, [lens(dim).sum()]),
                Argument::Runs(dim) => fill_runs(table, lens(dim)),
                _ => unreachable!("a layout lists only tables"),
            }
        }
    }

    /// The first row of each segment in a dimension, and then the number of rows.
    pub(crate) fn bounds(&self, dim: usize) -> &[usize] {
        &self.bounds[dim]
    }

    pub(crate) fn rows(&self, dim: usize) -> usize {
        self.bounds[dim].last().copied().unwrap_or(0)
    }
}

/// Writes an [`Argument::Runs`] table: the number of rows, the number of runs, the first row of each run, and the
/// number of rows again.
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
    dim: TokenDim,
    field: Field,
    segments: impl Iterator<Item = (&'a Extent, &'a [u32])>,
) {
    let mut entries = table.iter_mut();
    // This counts the rows that earlier segments have in the dimension that `Field::RowIn` names, or else in all.
    let mut other_rows = 0;
    for (extent, tokens) in segments {
        let others = extent.tokens_in(if let Field::RowIn(other) = field { other } else { TokenDim::Tokens });
        for (token, entry) in extent.tokens_in(dim).zip(&mut entries) {
            *entry = match field {
                Field::Token => tokens[token] as i32,
                Field::Position => (extent.start + token) as i32,
                Field::LastPosition => (extent.start + extent.len - 1) as i32,
                Field::FirstRow => other_rows as i32,
                Field::Length => extent.len as i32,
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
    use crate::kv::PagePolicy;

    #[test]
    fn tables_describe_a_ragged_batch() {
        let limits = Limits { max_context: 200, max_batch: 3, max_rows: 8, max_outputs: 8 };
        let mut kv_manager = KvCacheManager::new(limits, PagePolicy::OnDemand { pages: 12 }).unwrap();
        let [a, b, c] = [(); 3].map(|()| kv_manager.open().unwrap());
        kv_manager.commit(a, 70);
        let segments = [
            Segment { sequence: c, tokens: &[10, 11, 12], outputs: 2 },
            Segment { sequence: a, tokens: &[20], outputs: 1 },
            Segment { sequence: b, tokens: &[30, 31], outputs: 0 },
        ];
        kv_manager.history_mut(b).hint_first_output(4);
        let extents = segments.map(|segment| Extent::new(dsc_abi::Entry::Main, &segment, &kv_manager));
        let cases: [(TokenDim, Field, &[i32]); 18] = [
            (TokenDim::Tokens, Field::Slot, &[2, 2, 2, 0, 1, 1]),
            (TokenDim::Reach(0), Field::Token, &[11, 12, 20]),
            (TokenDim::Reach(2), Field::Token, &[10, 11, 12, 20]),
            (TokenDim::Reach(3), Field::Position, &[0, 1, 2, 70, 1]),
            (TokenDim::Reach(3), Field::Slot, &[2, 2, 2, 0, 1]),
            (TokenDim::Reach(usize::MAX), Field::Token, &[10, 11, 12, 20, 30, 31]),
            (TokenDim::Reach(3), Field::RowIn(TokenDim::Reach(0)), &[-1, 0, 1, 2, -1]),
            (TokenDim::Tokens, Field::RowIn(TokenDim::Reach(3)), &[0, 1, 2, 3, -1, 4]),
            (TokenDim::Tokens, Field::Token, &[10, 11, 12, 20, 30, 31]),
            (TokenDim::Tokens, Field::Position, &[0, 1, 2, 70, 0, 1]),
            (TokenDim::Tokens, Field::LastPosition, &[2, 2, 2, 70, 1, 1]),
            (TokenDim::Tokens, Field::FirstPage, &[8, 8, 8, 0, 4, 4]),
            (TokenDim::Tokens, Field::RowIn(TokenDim::Outputs), &[-1, 0, 1, 2, -1, -1]),
            (TokenDim::Outputs, Field::RowIn(TokenDim::Tokens), &[1, 2, 3]),
            (TokenDim::Outputs, Field::RowIn(TokenDim::Short(2)), &[-1, -1, 0]),
            (TokenDim::Long(2), Field::RowIn(TokenDim::Tokens), &[0, 1, 2, 4, 5]),
            (TokenDim::Short(3), Field::Position, &[70, 0, 1]),
            (TokenDim::Long(4), Field::Token, &[]),
        ];
        for (dim, field, expected) in cases {
            let mut table = [i32::MIN; 8];
            fill_table(&mut table, dim, field, extents.iter().zip(segments.map(|segment| segment.tokens)));
            assert_eq!(&table[..expected.len()], expected, "{dim:?} {field:?}");
            assert!(table[expected.len()..].iter().all(|&entry| entry == i32::MIN));
        }
        let runs: [(TokenDim, &[i32]); 5] = [
            (TokenDim::Reach(0), &[3, 2, 0, 2, 3]),
            (TokenDim::Reach(3), &[5, 3, 0, 3, 4, 5]),
            (TokenDim::Tokens, &[6, 3, 0, 3, 4, 6]),
            (TokenDim::Long(2), &[5, 2, 0, 3, 5]),
            (TokenDim::Long(4), &[0, 0, 0]),
        ];
        for (dim, expected) in runs {
            let mut table = vec![i32::MIN; expected.len()];
            fill_runs(&mut table, extents.map(|extent| extent.tokens_in(dim).len()));
            assert_eq!(table, expected, "{dim:?}");
        }
    }
}
