//! Remembers the latest accesses to each byte of global memory.
//!
//! A page has a cell for every 16 bytes, until a narrower access splits all its cells. A cell keeps three of its
//! readers. They are enough to find a race unless fences and atomics order a write after those three and not after a
//! fourth.

use std::collections::BTreeMap;

use crate::lanes::{LANES, Mask, lanes_of};
use crate::machine::races::Kind;
use crate::program::Order;

const PAGE: u64 = 2048;
const WIDEST_CELL: u64 = 16;

/// The record of an access: who made it, and when by the clock of its block.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub launch: u32,
    pub block: u32,
    pub warp: u8,
    pub time: u32,
    pub line: u32,
    pub kind: Kind,
    pub order: Order,
}

impl Mark {
    /// Whether both accesses are strong in a scope that holds both, so that they need no order.
    pub(super) fn is_atomic_with(&self, other: &Self) -> bool {
        let reaches =
            |order| matches!(order, Order::Device { .. }) || order == Order::Block && self.block == other.block;
        reaches(self.order) && reaches(other.order)
    }
}

/// One more than the index of a mark, or 0 for no mark.
type MarkId = u32;

#[derive(Clone, Copy, Default, PartialEq)]
struct Cell {
    /// The last plain write. All accesses before it are ordered before it, and are forgotten.
    write: MarkId,
    /// The last atomic or strong store. An atomic reads from the ones before it, and so stands for them.
    update: MarkId,
    /// The last read, the last by another warp of its block, and the last by another block.
    reads: [MarkId; 3],
}

struct Page {
    /// The logarithm of a cell's bytes.
    granule: u32,
    cells: Vec<Cell>,
}

#[derive(Default)]
pub(super) struct Shadow {
    marks: Vec<Mark>,
    pages: BTreeMap<u64, Page>,
}

impl Shadow {
    /// Records accesses. It stops at the first lane whose access conflicts with an earlier one that `races`.
    pub(super) fn enter(
        &mut self,
        mark: Mark,
        mut lanes: Mask,
        addresses: &[u64; LANES],
        bytes: u64,
        races: impl Fn(&Mark) -> bool,
    ) -> Result<(), (usize, Mark)> {
        self.marks.push(mark);
        // Neighbouring cells mostly have the same past, which is then checked once.
        let (mut before, mut after) = (Cell::default(), Cell::default().after_last_of(&self.marks));
        while let Some(first) = lanes_of(lanes).next() {
            let number = addresses[first] / PAGE;
            let granule = bytes.min(WIDEST_CELL).ilog2();
            let page = self.pages.entry(number).or_insert_with(|| Page::new(granule));
            page.split(granule);
            // An aligned access never crosses a page.
            for lane in lanes_of(lanes).take_while(|&lane| addresses[lane] / PAGE == number) {
                lanes &= !(1 << lane);
                let start = ((addresses[lane] % PAGE) >> page.granule) as usize;
                for cell in &mut page.cells[start..][..(bytes >> page.granule) as usize] {
                    if *cell != before {
                        if let Some(earlier) = cell.conflicts(mark.kind, &self.marks).find(|&earlier| races(earlier)) {
                            return Err((lane, *earlier));
                        }
                        (before, after) = (*cell, cell.after_last_of(&self.marks));
                    }
                    *cell = after;
                }
            }
        }
        Ok(())
    }

    /// Records accesses that are known to race with no earlier one.
    pub(super) fn record(&mut self, mark: Mark, lanes: Mask, addresses: &[u64; LANES], bytes: u64) {
        let _ = self.enter(mark, lanes, addresses, bytes, |_| false);
    }
}

impl Page {
    fn new(granule: u32) -> Self {
        Self { granule, cells: vec![Cell::default(); (PAGE >> granule) as usize] }
    }

    fn split(&mut self, granule: u32) {
        if granule < self.granule {
            let parts = 1 << (self.granule - granule);
            let cells = self.cells.iter().flat_map(|&cell| std::iter::repeat_n(cell, parts)).collect();
            *self = Self { granule, cells };
        }
    }
}

impl Cell {
    /// The earlier accesses that an access of this kind has to be ordered after.
    fn conflicts(self, kind: Kind, marks: &[Mark]) -> impl Iterator<Item = &Mark> {
        let reads = if kind == Kind::Read { [0; 3] } else { self.reads };
        [self.write, self.update].into_iter().chain(reads).filter_map(|id| find(marks, id))
    }

    /// The cell as it is after the access that the last of `marks` records.
    fn after_last_of(self, marks: &[Mark]) -> Self {
        let (id, mark) = (marks.len() as MarkId, &marks[marks.len() - 1]);
        let [last, other_warp, other_block] = self.reads;
        match (mark.kind, mark.order) {
            (Kind::Write, Order::Weak) => Self { write: id, ..Self::default() },
            (Kind::Write | Kind::Atomic, _) => Self { update: id, ..self },
            (Kind::Read, _) => match find(marks, last) {
                Some(read) if read.block != mark.block => Self { reads: [id, 0, last], ..self },
                Some(read) if read.warp != mark.warp => Self { reads: [id, last, other_block], ..self },
                _ => Self { reads: [id, other_warp, other_block], ..self },
            },
        }
    }
}

fn find(marks: &[Mark], id: MarkId) -> Option<&Mark> {
    id.checked_sub(1).map(|index| &marks[index as usize])
}
