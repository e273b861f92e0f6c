//! Finds races in global memory, whatever the order in which launches, blocks and warps ran.
//!
//! Two accesses race if they share a byte, one of them changes it, they are not both atomic, and nothing orders them.
//! [`clock`] knows what barriers, fences and atomics order, [`chain`] what `griddepcontrol` does, and [`shadow`] which
//! accesses each byte has had. A warp counts as one thread.
//!
//! Most reads are of weights and inputs that nothing writes meanwhile. Those wait in a log for each tensor, to be
//! entered in the shadow only if a write to an overlapping tensor does come.

mod chain;
mod clock;
mod shadow;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

pub(super) use self::chain::Chain;
use self::chain::Phase;
pub(super) use self::clock::BlockClock;
use self::clock::Clock;
use self::shadow::{Mark, Shadow};
use super::races::Kind;
use crate::lanes::{LANES, Mask, each, lanes_of};
use crate::program::Order;

/// The most reads that are logged, at 180 bytes each. Beyond it, the logs of the earliest launches are dropped.
const LOG_LIMIT: usize = 1 << 18;

/// One instruction's accesses to one tensor.
pub(super) struct Touch<'a> {
    pub kind: Kind,
    pub order: Order,
    pub warp: usize,
    pub lanes: Mask,
    pub line: u32,
    pub tensor: Range<u64>,
    pub offsets: &'a [u64; LANES],
    pub bytes: u64,
}

/// The race detector for a launch and its programmatic dependents. Whatever follows those is ordered after them.
#[derive(Default)]
pub(super) struct GlobalRaces {
    pub chain: Chain,
    shadow: Shadow,
    /// The use of each tensor, by the phase that uses it and the tensor's start and end.
    uses: BTreeMap<(Phase, u64, u64), Use>,
    logged: usize,
    /// The clock that atomics or strong stores have released through each address.
    signals: HashMap<u64, Clock>,
}

/// The use that one phase of a launch makes of one tensor.
#[derive(Default)]
struct Use {
    is_written: bool,
    /// Whether a phase that may run at the same time writes some of the tensor. Reads are then checked at once, and not
    /// logged.
    is_contested: bool,
    log: Vec<LoggedRead>,
}

struct LoggedRead {
    mark: Mark,
    lanes: Mask,
    bytes: u64,
    offsets: [u32; LANES],
}

impl GlobalRaces {
    /// Checks and records accesses. A race gives the lane, and a description of the access that it races with.
    pub(super) fn touch(&mut self, clock: &mut BlockClock, touch: &Touch) -> Result<(), (usize, String)> {
        let mark = clock.mark(touch);
        // The compiler may move a read-only load above the wait.
        let has_waited = clock.has_waited(touch.warp) && touch.order != Order::ReadOnly;
        let phase = Phase { launch: mark.launch, has_waited };
        if !self.defer(phase, mark, touch) {
            let chain = &self.chain;
            let is_ordered = |earlier: &Mark| match touch.order {
                Order::ReadOnly => chain.is_over_for(earlier.launch, phase),
                _ => chain.is_over_for(earlier.launch, phase) || clock.follows(touch.warp, earlier),
            };
            let addresses = each(|lane| touch.tensor.start + touch.offsets[lane]);
            let races = |earlier: &Mark| !earlier.is_atomic_with(&mark) && !is_ordered(earlier);
            (self.shadow.enter(mark, touch.lanes, &addresses, touch.bytes, races))
                .map_err(|(lane, earlier)| (lane, self.describe(&earlier, &mark)))?;
        }
        if let Order::Device { acquires, releases } = touch.order {
            self.signal(clock, touch, acquires, releases);
        }
        Ok(())
    }

    /// Logs a read that can race with nothing so far, and returns whether it did so.
    fn defer(&mut self, phase: Phase, mark: Mark, touch: &Touch) -> bool {
        let (key, is_read) = ((phase, touch.tensor.start, touch.tensor.end), touch.kind == Kind::Read);
        match self.uses.get_mut(&key) {
            Some(known) if is_read && !known.is_contested => {
                let offsets = each(|lane| touch.offsets[lane] as u32);
                known.log.push(LoggedRead { mark, lanes: touch.lanes, bytes: touch.bytes, offsets });
                self.logged += 1;
                if self.logged > LOG_LIMIT {
                    self.drop_old_logs();
                }
                true
            }
            Some(known) if is_read || known.is_written => false,
            _ => {
                self.declare(phase, &touch.tensor, !is_read);
                self.defer(phase, mark, touch)
            }
        }
    }

    /// Notes a phase's first read or first write of a tensor.
    fn declare(&mut self, phase: Phase, tensor: &Range<u64>, is_written: bool) {
        // The log has no room for the offsets of a huge tensor.
        let mut is_contested = is_written || u32::try_from(tensor.end - tensor.start).is_err();
        let first = Phase { launch: self.chain.earliest_beside(phase), has_waited: false };
        for (&(other, start, end), known) in self.uses.range_mut((first, 0, 0)..) {
            if start >= tensor.end || tensor.start >= end || !self.chain.may_overlap(phase, other) {
                continue;
            }
            is_contested |= known.is_written;
            if is_written {
                known.is_contested = true;
                self.logged -= known.log.len();
                for LoggedRead { mark, lanes, bytes, offsets } in std::mem::take(&mut known.log) {
                    self.shadow.record(mark, lanes, &offsets.map(|offset| start + u64::from(offset)), bytes);
                }
            }
        }
        self.uses.insert((phase, tensor.start, tensor.end), Use { is_written, is_contested, log: Vec::new() });
    }

    #[cold]
    fn drop_old_logs(&mut self) {
        for known in self.uses.values_mut() {
            if self.logged > LOG_LIMIT / 2 {
                self.logged -= std::mem::take(&mut known.log).len();
            }
        }
    }

    /// Passes on what an atomic, or a strong load or store, learns from its address or leaves there.
    fn signal(&mut self, clock: &mut BlockClock, touch: &Touch, acquires: bool, releases: bool) {
        for address in lanes_of(touch.lanes).map(|lane| touch.tensor.start + touch.offsets[lane]) {
            // An atomic extends the sequence of releases that it reads from, and a store ends it.
            let mut carried =
                self.signals.get(&address).filter(|_| touch.kind != Kind::Write).cloned().unwrap_or_default();
            clock.observe(touch.warp, &carried, acquires);
            if touch.kind != Kind::Read {
                carried.join(&clock.released(touch.warp, releases));
                match carried.is_empty() {
                    true => self.signals.remove(&address),
                    false => self.signals.insert(address, carried),
                };
            }
        }
    }

    #[cold]
    fn describe(&self, earlier: &Mark, later: &Mark) -> String {
        let (program, block) = self.chain.locate(earlier.launch, earlier.block);
        let (name, warp) = (&program.name, earlier.warp);
        let (who, missing) = if earlier.block == later.block {
            (format!("warp {warp} of this block"), "with no barrier since")
        } else if earlier.launch == later.launch {
            (format!("block {block:?}"), "and no fences and atomics order the two")
        } else if earlier.launch < later.launch {
            (format!("block {block:?} of the earlier launch {name}"), "and no griddepcontrol.wait covers that launch")
        } else {
            (format!("block {block:?} of the dependent launch {name}"), "before its griddepcontrol.wait")
        };
        let missing = match later.order {
            Order::ReadOnly => "and ld.global.nc is only for data that nothing writes while its launch may be running",
            _ => missing,
        };
        format!("{who} {} it at {}, {missing}", earlier.kind.past_tense(), program.quote(earlier.line))
    }
}
