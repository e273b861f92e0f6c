//! Lowers attention over sets. Each row has a softmax of its own, to which its entries come by way of a stage.

use dsc_ir::{Format, Map, Sets, Value, View};
use dsc_passes::Place;
use dsc_runtime::abi::PAGE_POSITIONS;

use super::{Lowered, Lowering};
use crate::kernel::{Index, Item, Stage, Statement, Strided, Window};

/// Little enough to stay in a core's nearest cache, or in a GPU's shared memory.
const STAGED_BYTES: usize = 32 << 10;
const LEAST_STAGED_ENTRIES: usize = 16;

impl Lowering<'_> {
    /// `staged` has the queries, and then each selection.
    pub(super) fn attend_sets(
        &mut self,
        anchor: Value,
        options: Sets,
        staged: &[Strided],
        output: &Strided,
    ) -> Lowered<()> {
        let operands = &self.function[anchor].operands;
        let (types, Sets { scale, value_width }) = (self.function.types(operands), options);
        let (heads, key_width) = (staged[0].first.shape[0], staged[0].first.shape[1]);
        let at_once = (STAGED_BYTES / (4 * key_width)).clamp(LEAST_STAGED_ENTRIES, PAGE_POSITIONS);
        let entries = self.out.rows(at_once, Format::F32, &[key_width]);
        let state = self.out.stage(Stage::Softmax { queries: heads, key_width, value_width });

        self.for_each(Item::Rows, |this, row| {
            let one = |rows: &Strided| Strided { first: rows.row(row.clone()), ..*rows };
            // Entries are numbered from zero in each turn, so a query that stands a page on sees them all.
            let (queries, position) = (one(&staged[0]), PAGE_POSITIONS.into());
            this.out.push(Statement::AttendBegin { state, queries, rows: 1.into(), position, scale });

            let mut selections = staged[1..].iter();
            for set in Sets::among(&types) {
                let seen = this.seen(operands[set.cache], Index::from(Item::FirstRow) + row.clone());
                let selection = set.selection.and_then(|_| selections.next()).map(|rows| rows.row(row.clone()));
                let total = selection.as_ref().map_or(seen.count.clone(), |list| seen.count.clone().min(list.shape[0]));
                this.for_range((Index::ZERO, total.clone(), at_once), |this, first| {
                    let count = this.out.bind((total - first.clone()).min(at_once));
                    this.fetch(&seen, &entries, count.clone(), |index| match selection {
                        Some(list) => list.at(first + index).address.read().min(seen.count.clone() - 1),
                        None => first + index,
                    })?;
                    let (keys, values) = (entries.clone(), entries.clone());
                    this.out.push(Statement::AttendTile { state, keys, values, count, position: Index::ZERO });
                    Ok(())
                })?;
            }

            let Some(sink) = Sets::sink(&types) else {
                this.out.push(Statement::AttendEnd { state, output: one(output) });
                return Ok(());
            };
            let partial = this.out.rows(1, Format::F32, &[heads, value_width + 1]);
            this.out.push(Statement::AttendEnd { state, output: partial.clone() });
            let sink = this.memory(operands[sink])?.first;
            this.drain(&partial.first, &this.narrow(&sink, Place::Tile(0)), one(output).first);
            Ok(())
        })
    }

    /// Scales each head's mean by the share of the softmax that its sink leaves, given the logarithm of the rest.
    fn drain(&mut self, partial: &Window, sink: &Window, output: Window) {
        let (out, width) = (&mut self.out, output.shape[1]);
        let log_sums = partial.view(&View::Transpose(0, 1)).expect("a transpose moves nothing").at(width);
        let (sink, log_sums, one) = (out.load(sink), out.load(&log_sums), out.splat(1.0, &log_sums.shape));
        let excess = out.map(Map::Sub, &[sink, log_sums]);
        let odds = out.map(Map::Exp, &[excess]);
        let whole = out.map(Map::Add, &[odds, one]);
        let share = out.map(Map::Div, &[one, whole]);
        let shares =
            out.spill(share).view(&View::Broadcast { axis: 1, len: width }).expect("a broadcast moves nothing");
        let (means, shares) = (out.load(&partial.slice(1, 0, width)), out.load(&shares));
        let drained = out.map(Map::Mul, &[means, shares]);
        out.push(Statement::Store(output, drained));
    }
}
