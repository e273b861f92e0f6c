//! Lowers a selection. Each row streams its entries through a stage, and keeps only the best so far.

use dsc_abi::PAGE_POSITIONS;
use dsc_ir::{Format, Map, Mask, Pool, Reduction, Select, Value};

use super::cache::Seen;
use super::{Lowered, Lowering};
use crate::kernel::{Index, Item, Search, Stage, StageId, Statement, Strided, Whole, Window};

/// The operands and the stages of one row's selection, when it is lowered to loops over tiles.
struct TiledSearch {
    seen: Seen,
    queries: Window,
    weights: Window,
    /// The number of entries that are scored in one iteration. If the selection has blocks, those are whole.
    at_once: usize,
    keys: Strided,
    products: Strided,
    scores: Window,
    best: StageId,
}

impl TiledSearch {
    /// How many blocks of `size` entries come before the newest.
    fn older_blocks(&self, size: usize) -> Index {
        (self.seen.count.clone() - self.seen.count.clone().min(1)) / size
    }
}

impl Lowering<'_> {
    /// Lowers a selection. `staged` has the queries, their weights, and the pool's older blocks if there are any.
    pub(super) fn select(&mut self, hero: Value, options: Select, staged: &[Strided], output: &Strided) -> Lowered<()> {
        self.for_each(Item::Rows, |this, row| {
            let whole = |this: &mut Self| {
                let seen =
                    this.seen(this.function[hero].operands[2], Index::from(Item::FirstRow) + row.clone(), Mask::Causal);
                let address = |rows: &Strided| rows.row(row.clone()).address;
                Ok(Whole::Search(Box::new(Search {
                    options,
                    queries: staged[0].row(row.clone()),
                    weights: address(&staged[1]),
                    keys: this.entries_by_index(|this, nth| this.seen_entry(&seen, nth))?,
                    seen: seen.count,
                    listed: staged.get(2).map(address),
                    output: address(output),
                })))
            };
            let parts = |this: &mut Self| this.select_by_tiles(hero, options, &row, staged, output);
            this.composite(this.fused.schedule.rows_per_block, parts, whole)
        })
    }

    fn select_by_tiles(
        &mut self,
        hero: Value,
        options: Select,
        row: &Index,
        staged: &[Strided],
        output: &Strided,
    ) -> Lowered<()> {
        let Select { k, within, picks } = options;
        let size = within.or(picks).map_or(1, |pool| pool.size);
        let at_once = (PAGE_POSITIONS / size).max(1) * size;
        let (queries, output) = (staged[0].row(row.clone()), output.row(row.clone()));
        let search = TiledSearch {
            seen: self.seen(self.function[hero].operands[2], Index::from(Item::FirstRow) + row.clone(), Mask::Causal),
            weights: staged[1].row(row.clone()),
            at_once,
            keys: self.out.rows(at_once, Format::F32, &queries.shape[1..]),
            products: self.out.rows(at_once, Format::F32, &queries.shape[..1]),
            scores: self.out.window(Format::F32, &[at_once]),
            best: self.begin_best(k),
            queries,
        };
        let blocks = picks.map(|pool| self.begin_best(pool.older));
        if let (Some(pool), Some(listed)) = (within, staged.get(2)) {
            self.offer_listed(&search, pool, &listed.row(row.clone()))?;
        }
        let rest = if within.is_some() { search.older_blocks(size) * size } else { Index::ZERO };
        self.for_range((rest, search.seen.count.clone(), at_once), |this, first| {
            let count = this.out.bind((search.seen.count.clone() - first.clone()).min(at_once));
            this.score(&search, count.clone(), |index| first.clone() + index)?;
            let scores = search.scores.address.clone();
            this.out.push(Statement::BestOffer { state: search.best, scores, count, first: first.clone() });
            blocks.map_or(Ok(()), |state| this.offer_blocks(&search, state, size, first / size))
        })?;
        self.out.push(Statement::BestEnd { state: search.best, output: output.address.clone() });
        if let Some(state) = blocks {
            self.out.push(Statement::BestEnd { state, output: output.at(k).address });
        }
        Ok(())
    }

    fn begin_best(&mut self, k: usize) -> StageId {
        let state = self.out.stage(Stage::Best { k });
        self.out.push(Statement::BestBegin { state });
        state
    }

    /// Scores `count` entries into `search.scores`. `nth` gives the index of each.
    fn score(&mut self, search: &TiledSearch, count: Index, nth: impl FnOnce(Index) -> Index) -> Lowered<()> {
        self.fetch(&search.seen, &search.keys, count.clone(), nth)?;
        self.dot(&search.keys, &search.queries, &search.products, count.clone())?;
        self.in_parallel(count, |this, index| {
            let out = &mut this.out;
            let products = out.load(&search.products.row(index.clone()));
            let zeros = out.splat(0.0, &search.weights.shape);
            let (positive, weights) = (out.map(Map::Max, &[products, zeros]), out.load(&search.weights));
            let terms = out.map(Map::Mul, &[positive, weights]);
            out.reduce_to(search.scores.at(index), Reduction::Sum, terms);
            Ok(())
        })
    }

    /// Scores the entries of the older blocks that are `listed`, and offers them to the search.
    fn offer_listed(&mut self, search: &TiledSearch, Pool { older, size }: Pool, listed: &Window) -> Lowered<()> {
        let (existing, per_iteration) = (self.out.bind(search.older_blocks(size)), search.at_once / size);
        let total = self.out.bind(existing.clone().min(older));
        self.for_range((Index::ZERO, total.clone(), per_iteration), |this, first| {
            let blocks = this.out.bind((total - first.clone()).min(per_iteration));
            let start = |block: Index| listed.at(first.clone() + block).address.read().min(existing.clone() - 1) * size;
            this.score(search, blocks.clone() * size, |index| start(index.clone() / size) + index % size)?;
            this.for_each(blocks, |this, block| {
                let (scores, first) = (search.scores.at(block.clone() * size).address, start(block));
                this.out.push(Statement::BestOffer { state: search.best, scores, count: size.into(), first });
                Ok(())
            })
        })
    }

    /// Offers the blocks that have just been scored to the search for blocks in `state`, each with its best score. The
    /// newest block is left out.
    fn offer_blocks(&mut self, search: &TiledSearch, state: StageId, size: usize, first: Index) -> Lowered<()> {
        let maxima = self.out.window(Format::F32, &[search.at_once / size]);
        let count = self.out.bind((search.older_blocks(size) - first.clone()).min(maxima.shape[0]));
        self.in_parallel(count.clone(), |this, block| {
            let scores = this.out.load(&search.scores.slice(0, block.clone() * size, size));
            this.out.reduce_to(maxima.at(block), Reduction::Max, scores);
            Ok(())
        })?;
        self.out.push(Statement::BestOffer { state, scores: maxima.address, count, first });
        Ok(())
    }
}
