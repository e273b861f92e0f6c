//! Vector clocks, which say whose accesses to global memory are ordered before those of a warp.
//!
//! A block barrier orders all that its warps did before it. Between blocks, order passes from a fence, through an
//! atomic or a strong store and load of one address, to another fence. A barrier may stand between a fence and the
//! atomic, on either side, so that one thread can take a ticket for its block. That is the usual idiom, and slightly
//! more than the PTX memory model promises, in which a fence and its atomic belong to one thread.

use std::cmp::Reverse;
use std::rc::Rc;

use super::Touch;
use super::shadow::Mark;

/// A block's number in its chain of launches, and a warp's index in that block.
type WarpId = (u32, u8);

/// A vector clock. For some warps, it has the time before which their accesses are ordered before the holder's. It is
/// sorted, and reference-counted because all warps of a block usually have the same.
#[derive(Clone, Default)]
pub(super) struct Clock(Option<Rc<[(WarpId, u32)]>>);

impl Clock {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(super) fn join(&mut self, other: &Self) {
        match (&self.0, &other.0) {
            (_, None) => {}
            (None, Some(_)) => self.clone_from(other),
            (Some(own), Some(others)) if Rc::ptr_eq(own, others) => {}
            (Some(own), Some(others)) => {
                let mut times = [&own[..], others].concat();
                times.sort_by_key(|&(warp, time)| (warp, Reverse(time)));
                times.dedup_by_key(|&mut (warp, _)| warp);
                self.0 = Some(times.into());
            }
        }
    }

    fn covers(&self, mark: &Mark) -> bool {
        let times = self.0.as_deref().unwrap_or_default();
        times.binary_search_by_key(&(mark.block, mark.warp), |&(warp, _)| warp).is_ok_and(|at| mark.time < times[at].1)
    }
}

/// The time of one block, which ticks at its barriers and fences, and what each of its warps knows.
#[derive(Default)]
pub(in crate::machine) struct BlockClock {
    launch: u32,
    block: u32,
    now: u32,
    barrier: u32,
    warps: Vec<WarpClock>,
}

#[derive(Clone, Default)]
struct WarpClock {
    /// The accesses of other blocks that are ordered before the warp's next one.
    acquired: Clock,
    /// The accesses of other blocks that the warp's next fence will order before its later ones.
    observed: Clock,
    /// The accesses that came before its last fence, which its next atomic publishes.
    released: Clock,
    has_waited: bool,
}

impl BlockClock {
    pub(in crate::machine) fn new(launch: u32, block: u32, warps: usize) -> Self {
        Self { launch, block, now: 0, barrier: 0, warps: vec![WarpClock::default(); warps] }
    }

    pub(in crate::machine) fn barrier(&mut self) {
        self.now += 1;
        self.barrier = self.now;
        let mut all = WarpClock::default();
        for warp in &self.warps {
            all.acquired.join(&warp.acquired);
            all.observed.join(&warp.observed);
            all.released.join(&warp.released);
            all.has_waited |= warp.has_waited;
        }
        self.warps.fill(all);
    }

    /// Executes a fence whose scope is the device or wider.
    pub(in crate::machine) fn fence(&mut self, warp: usize, acquires: bool, releases: bool) {
        if acquires {
            let WarpClock { acquired, observed, .. } = &mut self.warps[warp];
            acquired.join(&std::mem::take(observed));
        }
        if releases {
            self.warps[warp].released = self.released(warp, true);
        }
    }

    pub(in crate::machine) fn note_wait(&mut self, warp: usize) {
        self.warps[warp].has_waited = true;
    }

    /// Whether the warp has passed a `griddepcontrol.wait`, or a barrier with a warp that has.
    pub(in crate::machine) fn has_waited(&self, warp: usize) -> bool {
        self.warps[warp].has_waited
    }

    pub(super) fn mark(&self, &Touch { kind, order, warp, line, .. }: &Touch) -> Mark {
        Mark { launch: self.launch, block: self.block, warp: warp as u8, time: self.now, line, kind, order }
    }

    /// Whether the warp's next access is ordered after an earlier one.
    pub(super) fn follows(&self, warp: usize, earlier: &Mark) -> bool {
        let is_local =
            earlier.block == self.block && (usize::from(earlier.warp) == warp || earlier.time < self.barrier);
        is_local || self.warps[warp].acquired.covers(earlier)
    }

    pub(super) fn observe(&mut self, warp: usize, signal: &Clock, acquires: bool) {
        let WarpClock { acquired, observed, .. } = &mut self.warps[warp];
        if acquires { acquired } else { observed }.join(signal);
    }

    /// The clock that a strong store of the warp publishes. A store that `releases` needs no fence before it.
    pub(super) fn released(&mut self, warp: usize, releases: bool) -> Clock {
        let mut released = self.warps[warp].released.clone();
        if releases {
            self.now += 1;
            let time = |other: usize| ((self.block, other as u8), if other == warp { self.now } else { self.barrier });
            released.join(&Clock(Some((0..self.warps.len()).map(time).collect())));
            released.join(&self.warps[warp].acquired);
        }
        released
    }
}
