//! Finds races in shared memory, whatever the order in which warps ran.
//!
//! A clock ticks at every barrier. Each cell of memory remembers who last wrote, read and atomically updated it, and
//! when. Two accesses race if one changes the cell and no barrier that both threads took part in lies between them.
//! Shuffles and votes order nothing, as in the PTX memory model.
//!
//! Most reads are of data that nobody writes before the next block barrier. Those wait in a log, to be entered in the
//! cells only if a write to their range does come.

use std::ops::Range;

use crate::lanes::{LANES, Mask, lanes_of};

const SEVERAL_WARPS: u32 = u32::MAX;
/// The bytes of a chunk, which has a single cell until a narrower access splits it.
const CHUNK: u32 = 16;
const LOG_LIMIT: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Read,
    Write,
    Atomic,
}

impl Kind {
    pub(super) fn past_tense(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "wrote",
            Self::Atomic => "updated",
        }
    }
}

/// One instruction's accesses.
#[derive(Clone, Copy)]
pub(super) struct Touch {
    pub warp: u32,
    pub lanes: Mask,
    pub line: u32,
    pub offsets: [u32; LANES],
    pub bytes: u32,
}

pub(super) struct Race {
    pub lane: usize,
    pub earlier: Kind,
    pub earlier_line: u32,
    pub same_warp: bool,
}

/// The latest accesses of one kind to a cell.
#[derive(Clone, Copy)]
struct Mark {
    time: u32,
    warp: u32,
    lanes: Mask,
    line: u32,
}

/// The times of a warp's barriers. Accesses before them are ordered before whatever comes next.
#[derive(Clone, Default)]
struct WarpClock {
    all: u32,
    /// The times of barriers among part of the warp. `pairs[a][b]` orders lane `b`'s accesses before lane `a`'s.
    pairs: [[u32; LANES]; LANES],
}

/// The race detector for the shared memory of one block.
pub(super) struct Races {
    /// The logarithm of a cell's bytes in a chunk that is split.
    granule: u32,
    /// The cells, each with a mark for each [`Kind`]. Those of whole chunks come first, and then those of their parts.
    cells: Box<[[Mark; 3]]>,
    /// The time of the block barrier after which each chunk was last split. The next block barrier joins it again.
    split_after: Vec<u32>,
    now: u32,
    block_barrier: u32,
    warps: Vec<WarpClock>,
    /// A range that covers all that was changed since the block barrier.
    changed: Span,
    log: Vec<(Touch, u32)>,
    logged: Span,
}

impl Races {
    /// A detector for `bytes` of shared memory. No write may be narrower than `granule`, a power of two.
    pub(super) fn new(bytes: usize, granule: usize, warps: usize) -> Self {
        let chunks = bytes.div_ceil(CHUNK as usize);
        // Most cells are never used, and zeroed pages cost nothing until then.
        let cells = Box::new_zeroed_slice(chunks * (1 + CHUNK as usize / granule));
        Self {
            granule: granule.ilog2(),
            // SAFETY: a mark has only integers, for which zero bytes are valid.
            cells: unsafe { cells.assume_init() },
            split_after: vec![0; chunks],
            now: 1,
            block_barrier: 1,
            warps: vec![WarpClock::default(); warps],
            changed: Span::EMPTY,
            log: Vec::new(),
            logged: Span::EMPTY,
        }
    }

    pub(super) fn block_barrier(&mut self) {
        self.now += 1;
        self.block_barrier = self.now;
        self.log.clear();
        (self.changed, self.logged) = (Span::EMPTY, Span::EMPTY);
    }

    pub(super) fn warp_barrier(&mut self, warp: usize, members: Mask) {
        self.now += 1;
        let clock = &mut self.warps[warp];
        if members == !0 {
            clock.all = self.now;
            return;
        }
        let mut known = [0; LANES];
        for member in lanes_of(members) {
            known = std::array::from_fn(|lane| known[lane].max(clock.pairs[member][lane]));
            known[member] = self.now;
        }
        lanes_of(members).for_each(|member| clock.pairs[member] = known);
    }

    /// Checks and records accesses. `agree` tells whether two lanes write the same value, which is harmless.
    #[inline(always)]
    pub(super) fn touch(
        &mut self,
        kind: Kind,
        touch: &Touch,
        agree: impl Fn(usize, usize) -> bool,
    ) -> Result<(), Race> {
        let span = Span::of(touch);
        if kind != Kind::Read {
            self.changed.cover(span);
            if span.overlaps(self.logged) {
                self.enter_log();
            }
        } else if !span.overlaps(self.changed) {
            self.logged.cover(span);
            self.log.push((*touch, self.now));
            if self.log.len() == LOG_LIMIT {
                self.enter_log();
            }
            return Ok(());
        }
        self.check(kind, touch, &agree)
    }

    fn check(&mut self, kind: Kind, touch: &Touch, agree: &dyn Fn(usize, usize) -> bool) -> Result<(), Race> {
        for lane in lanes_of(touch.lanes) {
            for cell in self.cells_of(touch, lane) {
                for earlier in [Kind::Write, Kind::Read, Kind::Atomic] {
                    let mark = self.cells[cell][earlier as usize];
                    if mark.time < self.block_barrier || (earlier == kind && kind != Kind::Write) {
                        continue;
                    }
                    let same_warp = mark.warp == touch.warp;
                    let harmless = same_warp
                        && match (earlier, kind) {
                            // Lanes that share a write mark wrote the same value, so a reader need follow only one.
                            (Kind::Write, Kind::Read) => self.ordered(mark, lane) != 0,
                            (Kind::Write, Kind::Write) if repeats(mark, touch, lane, agree) => true,
                            _ => self.ordered(mark, lane) == mark.lanes,
                        };
                    if !harmless {
                        return Err(Race { lane, earlier, earlier_line: mark.line, same_warp });
                    }
                }
                self.mark(cell, kind, touch, lane, self.now);
            }
        }
        Ok(())
    }

    /// The lanes of a mark whose accesses are ordered before those of `lane`, of the same warp.
    fn ordered(&self, mark: Mark, lane: usize) -> Mask {
        let clock = &self.warps[mark.warp as usize];
        if mark.time < clock.all {
            return mark.lanes;
        }
        let ordered = lanes_of(mark.lanes).filter(|&other| other == lane || mark.time < clock.pairs[lane][other]);
        ordered.fold(0, |lanes, other| lanes | 1 << other)
    }

    #[inline(always)]
    fn cells_of(&mut self, touch: &Touch, lane: usize) -> Range<usize> {
        let (offset, chunks) = (touch.offsets[lane], self.split_after.len());
        let chunk = (offset / CHUNK) as usize;
        let part = |offset: u32| chunks + (offset >> self.granule) as usize;
        if self.split_after[chunk] != self.block_barrier {
            if touch.bytes == CHUNK {
                return chunk..chunk + 1;
            }
            let (marks, start) = (self.cells[chunk], offset / CHUNK * CHUNK);
            self.cells[part(start)..part(start + CHUNK)].fill(marks);
            self.split_after[chunk] = self.block_barrier;
        }
        part(offset)..part(offset + touch.bytes - 1) + 1
    }

    #[inline(always)]
    fn mark(&mut self, cell: usize, kind: Kind, touch: &Touch, lane: usize, time: u32) {
        let warp_barrier = self.warps[touch.warp as usize].all;
        let mark = &mut self.cells[cell][kind as usize];
        let fresh = Mark { time, warp: touch.warp, lanes: 1 << lane, line: touch.line };
        if mark.time < self.block_barrier || kind == Kind::Write && (mark.time, mark.line) != (time, touch.line) {
            *mark = fresh;
        } else if mark.warp != touch.warp {
            mark.warp = SEVERAL_WARPS;
        } else if mark.time < warp_barrier {
            *mark = fresh;
        } else if time >= warp_barrier {
            *mark = Mark { time: time.max(mark.time), lanes: mark.lanes | fresh.lanes, ..fresh };
        }
    }

    fn enter_log(&mut self) {
        let mut log = std::mem::take(&mut self.log);
        for (touch, time) in log.drain(..) {
            for lane in lanes_of(touch.lanes) {
                self.cells_of(&touch, lane).for_each(|cell| self.mark(cell, Kind::Read, &touch, lane, time));
            }
        }
        (self.log, self.logged) = (log, Span::EMPTY);
    }
}

/// Whether a write only repeats what another lane wrote there in this same instruction.
fn repeats(mark: Mark, touch: &Touch, lane: usize, agree: &dyn Fn(usize, usize) -> bool) -> bool {
    let same_place = |other: usize| touch.offsets[other] == touch.offsets[lane];
    mark.line == touch.line && lanes_of(mark.lanes & touch.lanes).any(|other| same_place(other) && agree(lane, other))
}

#[derive(Clone, Copy)]
struct Span {
    start: u32,
    end: u32,
}

impl Span {
    const EMPTY: Self = Self { start: u32::MAX, end: 0 };

    /// The range that `touch` covers. Lanes that are masked off have the offset of one that is not, so they add
    /// nothing.
    #[inline(always)]
    fn of(touch: &Touch) -> Self {
        let mut span = Self::EMPTY;
        for offset in touch.offsets {
            span.cover(Self { start: offset, end: offset + touch.bytes });
        }
        span
    }

    #[inline(always)]
    fn cover(&mut self, other: Self) {
        *self = Self { start: self.start.min(other.start), end: self.end.max(other.end) };
    }

    fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}
