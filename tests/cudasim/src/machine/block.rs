//! Runs a thread block, each warp in turn from one barrier to the next. A block can be suspended at a barrier and
//! resumed.

use std::cell::RefCell;

use super::access::Spaces;
use super::global::{BlockClock, GlobalRaces};
use super::tags::Tags;
use super::warp::{Stop, Warp};
use super::{Fault, Launch, coordinates};
use crate::error::{Error, Result, Status};
use crate::lanes::LANES;
use crate::memory::Memory;
use crate::program::{Action, Input, Slot};

/// The state of a running thread block, which is reused for one block of a launch after another. Between blocks only
/// the block's index is set in the registers, and the rest keep stale values.
pub(super) struct Block<'a> {
    launch: &'a Launch,
    /// The launch's place in its chain.
    number: u32,
    races: &'a RefCell<GlobalRaces>,
    index_slots: Vec<(Slot, usize)>,
    warps: Vec<Warp>,
    pub spaces: Spaces<'a>,
    coordinates: [u32; 3],
    /// The warps before this one have reached the barrier, or have ended.
    next_warp: usize,
    /// Whether the next warp stands at a `griddepcontrol.wait`.
    is_waiting: bool,
    /// Whether the block has let a dependent launch begin, by `griddepcontrol.launch_dependents` or by ending.
    pub has_triggered: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    PassedBarrier,
    /// The block cannot go on until the launch before its own is over.
    Waits,
    Ended,
}

impl<'a> Block<'a> {
    pub(super) fn new(launch: &'a Launch, number: u32, memory: &'a Memory, races: &'a RefCell<GlobalRaces>) -> Self {
        let mut tags = Tags::new(memory);
        let params = launch.tagged_params(&mut tags);
        let warps = launch.threads().div_ceil(LANES);
        let index_slot = |(slot, input)| if let Input::Block(axis) = input { Some((slot, axis)) } else { None };
        Self {
            launch,
            number,
            races,
            index_slots: launch.inputs().filter_map(index_slot).collect(),
            warps: (0..warps).map(|warp| Warp::new(warp, launch.registers(warp, &params))).collect(),
            spaces: Spaces::new(&launch.program, tags, races, launch.dynamic_shared_bytes, warps),
            coordinates: [0; 3],
            next_warp: 0,
            is_waiting: false,
            has_triggered: false,
        }
    }

    pub(super) fn start(&mut self, index: u64) {
        self.coordinates = coordinates(index, self.launch.grid);
        let serial = self.races.borrow_mut().chain.start_block(self.coordinates);
        self.spaces.start_block(BlockClock::new(self.number, serial, self.warps.len()));
        for (nth, warp) in self.warps.iter_mut().enumerate() {
            warp.start(!0 >> LANES.saturating_sub(self.launch.threads() - nth * LANES));
            for &(slot, axis) in &self.index_slots {
                warp.registers.set(slot, !0, [self.coordinates[axis]; LANES]);
            }
        }
        (self.next_warp, self.is_waiting, self.has_triggered) = (0, false, false);
    }

    /// Runs the block through its next barrier. It passes a `griddepcontrol.wait` only if it `may_pass_wait`.
    pub(super) fn advance(&mut self, may_pass_wait: bool) -> Result<Progress> {
        while self.next_warp < self.warps.len() {
            if !self.advance_warp(may_pass_wait)? {
                return Ok(Progress::Waits);
            }
        }
        self.next_warp = 0;
        let progress = self.pass_barrier()?;
        self.spaces.clock.barrier();
        // An ended block has waited if any of its warps has. The barrier above has given every warp that answer.
        let at_end = (progress == Progress::Ended).then(|| self.spaces.clock.has_waited(0));
        if !self.has_triggered
            && let Some(has_waited) = self.spaces.trigger.or(at_end)
        {
            self.has_triggered = true;
            if has_waited {
                self.races.borrow_mut().chain.note_late_trigger(self.number);
            }
        }
        Ok(progress)
    }

    /// Whether a block does anything, as far as its first warp shows before the first barrier.
    pub(super) fn has_work(&mut self, index: u64) -> Result<bool> {
        self.start(index);
        self.advance_warp(true)?;
        Ok(self.warps[0].live != 0 || self.spaces.has_stored)
    }

    /// Runs the next warp to a barrier or its end, and returns `false` if a wait keeps it from there.
    fn advance_warp(&mut self, may_pass_wait: bool) -> Result<bool> {
        let index = self.next_warp;
        loop {
            if self.is_waiting {
                if !may_pass_wait {
                    return Ok(false);
                }
                self.spaces.clock.note_wait(index);
                self.races.borrow_mut().chain.note_wait(self.number);
            }
            let stop = self.warps[index].run(&self.launch.program.code, &mut self.spaces);
            self.is_waiting = stop.map_err(|fault| self.locate(index, fault))? == Stop::GridWait;
            if !self.is_waiting {
                self.next_warp += 1;
                return Ok(true);
            }
        }
    }

    /// Carries out the barrier at which all live warps have stopped.
    fn pass_barrier(&mut self) -> Result<Progress> {
        let program = &self.launch.program;
        let mut live = self.warps.iter().enumerate().filter(|(_, warp)| warp.live != 0);
        let Some((_, first)) = live.next() else { return Ok(Progress::Ended) };
        let barrier = &program.code[first.stopped_at];
        let are_loose =
            |stops: [usize; 2]| stops.iter().all(|&at| matches!(program.code[at].action, Action::LooseBarrier));
        let is_apart = |at: usize| at != first.stopped_at && !are_loose([at, first.stopped_at]);
        if let Some((index, stray)) = live.find(|(_, warp)| is_apart(warp.stopped_at)) {
            let cause = format!("divergent barrier: another warp waits at {}", program.quote(barrier.line));
            return Err(
                self.locate(index, Fault::new(Status::LaunchFailed, stray.live.trailing_zeros() as usize, cause))
            );
        }
        self.spaces.races.block_barrier();
        if let Action::Barrier(Some(tally)) = barrier.action {
            let warps = &mut self.warps;
            let ayes = warps.iter().map(|warp| (warp.live & warp.registers.mask(barrier.slots[1])).count_ones()).sum();
            let result = tally.of(ayes, warps.iter().map(|warp| warp.live.count_ones()).sum());
            warps.iter_mut().for_each(|warp| warp.registers.set(barrier.slots[0], warp.live, [result; LANES]));
        }
        Ok(Progress::PassedBarrier)
    }

    #[cold]
    fn locate(&self, warp: usize, fault: Fault) -> Error {
        let ((Error { status, cause }, lane), program) = (*fault.0, &self.launch.program);
        let line = program.quote(program.code[self.warps[warp].stopped_at].line);
        let (name, block, thread) = (&program.name, self.coordinates, warp * LANES + lane);
        status.because(format!("{name}, block {block:?}, thread {thread}, {line}: {cause}"))
    }
}
