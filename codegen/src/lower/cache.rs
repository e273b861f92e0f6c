//! Lowers the reads and writes of a KV cache, and decides where its entries lie.
//!
//! An entry of a paged cache lies in the page of the position that wrote it. Within a page, each group's entries are
//! adjacent, as attention reads them.

use dsc_abi::PAGE_POSITIONS;
use dsc_abi::executable::Cache;
use dsc_ir::{Format, Mask, Retention, Type, Value};
use dsc_passes::Place;

use super::row::Row;
use super::{Lowered, Lowering};
use crate::kernel::{Encoded, Entries, Field, Index, Param, Statement, Strided, Window};

/// The layout in memory of a KV cache of this type, for steps of up to `max_rows` tokens.
pub(crate) fn cache_layout(ty: &Type, max_rows: usize) -> Cache {
    match retention(ty) {
        Retention::Every(run) => Cache::Paged { page_bytes: PAGE_POSITIONS.div_ceil(run) * ty.bytes() },
        // A step writes all its rows before the first of them reads its window.
        Retention::Last(window) => Cache::Ring { entry_bytes: ty.bytes(), positions: window - 1 + max_rows, window },
        Retention::Handover(positions) => {
            Cache::Ring { entry_bytes: ty.bytes(), positions: positions.unwrap_or(max_rows), window: 1 }
        }
    }
}

fn retention(ty: &Type) -> Retention {
    ty.keep().expect("shape rules require a cache here")
}

/// The entries of a cache that one row sees.
pub(super) struct Seen {
    cache: Value,
    row: Index,
    position: Index,
    pub(super) count: Index,
}

impl Lowering<'_> {
    /// Stores `row` in the cache, unless its position has no entry.
    pub(super) fn write(&mut self, row: &mut Row, write: Value) -> Lowered<()> {
        let (inst, place) = (&self.function[write], self.place(write));
        let position = self.position(row.absolute());
        let store = |this: &mut Self, row: &mut Row| {
            let entry = this.entry(inst.operands[0], row.absolute(), position.clone())?;
            let Some(format) = inst.ty.format.block_float() else {
                return this.store(row, inst.operands[1], place, &this.narrow(&entry, place));
            };
            let numbers = this.out.window(Format::F32, &inst.ty.shape);
            this.store(row, inst.operands[1], Place::Row, &numbers)?;
            let to = Encoded::whole(format, entry.address, inst.ty.shape[1]);
            this.out.push(Statement::Pack { numbers: numbers.address, to });
            Ok(())
        };
        let Retention::Every(run @ 2..) = retention(&inst.ty) else { return store(self, row) };
        // Values that are computed in the branch are not available after it, so it gets a copy of the row.
        let then = self.nested(|this| store(this, &mut row.clone()))?;
        self.out.push(Statement::IfLess { left: (run - 2).into(), right: position % run, then, otherwise: Vec::new() });
        Ok(())
    }

    /// Copies the entries of the last `shape[0]` positions out of a ring, with zeros for those before the sequence's
    /// start.
    pub(super) fn recall(&mut self, row: &Row, value: Value, shape: &[usize]) -> Lowered<Window> {
        let (inst, place) = (&self.function[value], self.place(value));
        let (recalled, position) = (self.out.window(inst.ty.format, shape), self.position(row.absolute()));
        self.for_each(shape[0], |this, nth| {
            let (to, left, right) = (recalled.slice(0, nth.clone(), 1), position + nth, Index::from(shape[0] - 1));
            let then = this.nested(|this| {
                this.out.clear(to.clone());
                Ok(())
            })?;
            let otherwise = this.nested(|this| {
                let entry = this.entry(inst.operands[0], row.absolute(), left.clone() - right.clone())?;
                this.out.copy(&to, &this.narrow(&entry, place));
                Ok(())
            })?;
            this.out.push(Statement::IfLess { left, right, then, otherwise });
            Ok(())
        })?;
        Ok(recalled)
    }

    /// The entries of `cache` that `row` sees under `mask`.
    pub(super) fn seen(&mut self, cache: Value, row: Index, mask: Mask) -> Seen {
        let field = if mask == Mask::Block { Field::LastPosition } else { Field::Position };
        let position = self.table(self.fused.rows.dim, field, row.clone()).read();
        let position = self.out.bind(position);
        let count = self.out.bind(match retention(&self.function[cache].ty) {
            Retention::Every(run) => (position.clone() + 1) / run,
            Retention::Last(window) => (position.clone() + 1).min(window),
            Retention::Handover(_) => 1.into(),
        });
        Seen { cache, row, position, count }
    }

    /// Decodes `count` entries to rows of f32 in `to`. For each row, `nth` gives the index of its entry among those
    /// that are `seen`, oldest first.
    pub(super) fn fetch(
        &mut self,
        seen: &Seen,
        to: &Strided,
        count: Index,
        nth: impl FnOnce(Index) -> Index,
    ) -> Lowered<()> {
        let ty = &self.function[seen.cache].ty;
        self.in_parallel(count, |this, index| {
            let (entry, to) = (this.seen_entry(seen, nth(index.clone()))?, to.row(index));
            match ty.format.block_float() {
                Some(format) => {
                    let from = Encoded::whole(format, entry.address, ty.shape[1]);
                    this.out.push(Statement::Unpack { from, numbers: to.address });
                }
                None => this.out.copy(&to, &entry),
            }
            Ok(())
        })
    }

    /// The `nth` of the entries that a row sees, oldest first.
    pub(super) fn seen_entry(&mut self, seen: &Seen, nth: Index) -> Lowered<Window> {
        let position = self.out.bind(match retention(&self.function[seen.cache].ty) {
            Retention::Every(run) => nth * run + (run - 1),
            Retention::Last(_) | Retention::Handover(_) => nth + seen.position.clone() + 1 - seen.count.clone(),
        });
        Ok(self.entry(seen.cache, seen.row.clone(), position)?.at(0))
    }

    /// Records the statements that `locate` emits to find an entry by its index, so that a back end can run them for
    /// any entry.
    pub(super) fn entries_by_index(
        &mut self,
        locate: impl FnOnce(&mut Self, Index) -> Lowered<Window>,
    ) -> Lowered<Entries> {
        let (nth, outer) = (self.out.var(), self.out.swap(Vec::new()));
        let Window { address, shape, .. } = locate(self, nth.into())?;
        Ok(Entries { nth, steps: self.out.swap(outer), address, len: shape[0] })
    }

    pub(super) fn position(&mut self, row: Index) -> Index {
        let position = self.table(self.fused.rows.dim, Field::Position, row).read();
        self.out.bind(position)
    }

    /// The number of the `nth` page of the sequence that `row` belongs to.
    pub(super) fn page(&mut self, row: Index, nth: Index) -> Index {
        let first = self.table(self.fused.rows.dim, Field::FirstPage, row).read();
        let page = self.out.address(Param::Pages, first + nth).read();
        self.out.bind(page)
    }

    /// A `[groups, width]` window for each entry of one page, or of one sequence's ring. If the entries are encoded,
    /// only the window's address has a meaning.
    pub(super) fn entries(&mut self, cache: Value, page_or_slot: Index) -> Lowered<Strided> {
        let (ty, mut first) = (&self.function[cache].ty, self.memory(cache)?.first);
        let len = match cache_layout(ty, self.max_rows) {
            Cache::Paged { page_bytes } => page_bytes,
            Cache::Ring { entry_bytes, positions, .. } => entry_bytes * positions,
        } / ty.format.bytes();
        first.strides[0] = len / ty.shape[0];
        Ok(Strided {
            first: first.shifted(page_or_slot * len),
            row_stride: ty.bytes() / ty.format.bytes() / ty.shape[0],
        })
    }

    /// The entry that the sequence of `row` writes at `position`.
    fn entry(&mut self, cache: Value, row: Index, position: Index) -> Lowered<Window> {
        let ty = &self.function[cache].ty;
        let (stretch, nth) = match (retention(ty), cache_layout(ty, self.max_rows)) {
            (Retention::Every(run), _) => {
                (self.page(row, position.clone() / PAGE_POSITIONS), position % PAGE_POSITIONS / run)
            }
            (_, Cache::Ring { positions, .. }) => {
                (self.table(self.fused.rows.dim, Field::Slot, row).read(), position % positions)
            }
            (Retention::Last(_) | Retention::Handover(_), Cache::Paged { .. }) => {
                unreachable!("a window is kept in a ring")
            }
        };
        let (stretch, nth) = (self.out.bind(stretch), self.out.bind(nth));
        Ok(self.entries(cache, stretch)?.row(nth))
    }
}
