//! Lowers sparse attention, over sliding windows and selected entries. Each row has a softmax of its own, and its
//! entries are decoded into a stage a few dozen at a time.

use dsc_abi::PAGE_POSITIONS;
use dsc_ir::{Format, Map, Mask, Set, Sets, Value, View};
use dsc_passes::Place;

use super::cache::Seen;
use super::{Lowered, Lowering};
use crate::kernel::{Attention, EntrySet, Index, Item, Stage, Statement, Strided, Whole, Window};

/// The size of the stage for entries. It is small enough to stay in a core's first-level cache, or in a GPU's shared
/// memory.
const STAGED_BYTES: usize = 32 << 10;
const LEAST_STAGED_ENTRIES: usize = 16;

/// The entries of one set that a row attends to.
struct Chosen {
    seen: Seen,
    selection: Option<Window>,
    count: Index,
}

impl Chosen {
    /// The index, among all entries that the row sees, of the `nth` chosen one.
    fn entry(&self, nth: Index) -> Index {
        match &self.selection {
            Some(list) => list.at(nth).address.read().min(self.seen.count.clone() - 1),
            None => nth,
        }
    }
}

impl Lowering<'_> {
    /// Lowers a sparse attention. `staged` has the queries, and then each selection.
    pub(super) fn attend_sets(
        &mut self,
        hero: Value,
        options: Sets,
        staged: &[Strided],
        output: &Strided,
    ) -> Lowered<()> {
        self.for_each(Item::Rows, |this, row| {
            let one = |rows: &Strided| Strided { first: rows.row(row.clone()), ..*rows };
            let (staged, output): (Vec<Strided>, _) = (staged.iter().map(one).collect(), one(output));
            this.composite(
                this.fused.schedule.rows_per_block,
                |this| this.sets_by_tiles(hero, options, &row, &staged, &output),
                |this| this.whole_sets(hero, options, &row, &staged, &output),
            )
        })
    }

    fn sets_by_tiles(
        &mut self,
        hero: Value,
        options: Sets,
        row: &Index,
        staged: &[Strided],
        output: &Strided,
    ) -> Lowered<()> {
        let Sets { scale, value_width, products, mask } = options;
        let (heads, key_width) = (staged[0].first.shape[0], staged[0].first.shape[1]);
        let at_once = (STAGED_BYTES / (4 * key_width)).clamp(LEAST_STAGED_ENTRIES, PAGE_POSITIONS);
        let entries = self.out.rows(at_once, Format::F32, &[key_width]);
        let state = self.out.stage(Stage::Softmax { queries: heads, key_width, value_width, products, parts: 1 });

        // The entries have been chosen already, so no causal mask may hide any. Their positions count from zero in each
        // iteration, and the query is put a whole page later.
        let (queries, position) = (staged[0].clone(), PAGE_POSITIONS.into());
        self.out.push(Statement::AttendBegin { state, queries, rows: 1.into(), position, scale });
        for set in self.chosen(hero, mask, row, &staged[1..]) {
            self.for_range((Index::ZERO, set.count.clone(), at_once), |this, first| {
                let count = this.out.bind((set.count.clone() - first.clone()).min(at_once));
                this.fetch(&set.seen, &entries, count.clone(), |index| set.entry(first + index))?;
                let (keys, values) = (entries.clone(), entries.clone());
                this.out.push(Statement::AttendTile { state, keys, values, count, position: Index::ZERO });
                Ok(())
            })?;
        }

        let Some(sink) = self.sink(hero)? else {
            self.out.push(Statement::AttendEnd { state, output: output.clone() });
            return Ok(());
        };
        let partial = self.out.rows(1, Format::F32, &[heads, value_width + 1]);
        self.out.push(Statement::AttendEnd { state, output: partial.clone() });
        self.apply_sinks(&partial.first, &sink, output.first.clone());
        Ok(())
    }

    fn whole_sets(
        &mut self,
        hero: Value,
        options: Sets,
        row: &Index,
        staged: &[Strided],
        output: &Strided,
    ) -> Lowered<Whole> {
        let mut sets = Vec::new();
        for set in self.chosen(hero, options.mask, row, &staged[1..]) {
            let keys = self.entries_by_index(|this, nth| this.seen_entry(&set.seen, set.entry(nth)))?;
            sets.push(EntrySet { count: set.count, keys, values: None, position: Index::ZERO });
        }
        Ok(Whole::Attention(Box::new(Attention {
            queries: staged[0].clone(),
            rows: 1.into(),
            position: PAGE_POSITIONS.into(),
            scale: options.scale,
            products: options.products,
            sets,
            sink: self.sink(hero)?,
            value_width: options.value_width,
            output: output.clone(),
        })))
    }

    /// The entries that `row` attends to in each of the hero's sets.
    fn chosen(&mut self, hero: Value, mask: Mask, row: &Index, selections: &[Strided]) -> Vec<Chosen> {
        let (operands, mut selections) = (&self.function[hero].operands, selections.iter());
        let sets = Sets::among(&self.function.types(operands));
        let chosen = |set: Set| {
            let seen = self.seen(operands[set.cache], Index::from(Item::FirstRow) + row.clone(), mask);
            let selection = set.selection.and_then(|_| selections.next()).map(|rows| rows.first.clone());
            let count = selection.as_ref().map_or(seen.count.clone(), |list| seen.count.clone().min(list.shape[0]));
            Chosen { seen, selection, count }
        };
        sets.into_iter().map(chosen).collect()
    }

    /// The attention sinks of the current tile's heads, if the attention has sinks.
    fn sink(&mut self, hero: Value) -> Lowered<Option<Window>> {
        let operands = &self.function[hero].operands;
        let Some(sink) = Sets::sink(&self.function.types(operands)) else { return Ok(None) };
        let whole = self.memory(operands[sink])?.first;
        Ok(Some(self.narrow(&whole, Place::Tile(0))))
    }

    /// Applies the attention sinks: each head's result is scaled by the share of the softmax that its sink leaves.
    /// `partial` has that result, followed by the logarithm of the denominator without the sink.
    fn apply_sinks(&mut self, partial: &Window, sink: &Window, output: Window) {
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
        let scaled = out.map(Map::Mul, &[means, shares]);
        out.push(Statement::Store(output, scaled));
    }
}
