//! Runs one warp as far as its next block barrier.
//!
//! Lanes that branch apart become separate groups. The group with the lowest program counter runs, and groups join
//! when they meet. A group that reaches a barrier or a shuffle ahead of other lanes is parked until they arrive.

use super::Fault;
use super::access::{Site, Spaces};
use crate::error::Status;
use crate::lanes::{LANES, Mask, Registers, each, lanes_of, mask_where};
use crate::program::{Action, Collective, Instruction, Shuffle, Slots};

pub(super) struct Warp {
    pub registers: Registers,
    index: usize,
    /// The lanes that have not exited.
    pub live: Mask,
    /// The groups other than the one that is running.
    groups: Vec<Group>,
    /// The barrier at which the warp stopped, or the instruction at which it faulted.
    pub stopped_at: usize,
}

/// Why a warp has stopped.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stop {
    Barrier,
    /// The warp has executed a `griddepcontrol.wait`, and must not run again until the launch before its own is over.
    GridWait,
    Exit,
}

#[derive(Clone, Copy)]
struct Group {
    pc: usize,
    lanes: Mask,
    parked: bool,
}

impl Warp {
    pub(super) fn new(index: usize, registers: Registers) -> Self {
        Self { registers, index, live: 0, groups: Vec::new(), stopped_at: 0 }
    }

    pub(super) fn start(&mut self, lanes: Mask) {
        self.live = lanes;
        self.groups.clear();
        self.queue(0, lanes);
    }

    pub(super) fn run<'a>(&mut self, code: &'a [Instruction], spaces: &mut Spaces<'a>) -> Result<Stop, Fault> {
        #[cfg(target_arch = "x86_64")]
        if crate::lanes::has_avx2() {
            #[target_feature(enable = "avx2,fma")]
            fn run<'a>(warp: &mut Warp, code: &'a [Instruction], spaces: &mut Spaces<'a>) -> Result<Stop, Fault> {
                warp.run_groups(code, spaces)
            }
            // SAFETY: `has_avx2` has found both features on this processor.
            return unsafe { run(self, code, spaces) };
        }
        self.run_groups(code, spaces)
    }

    #[inline(always)]
    fn run_groups<'a>(&mut self, code: &'a [Instruction], spaces: &mut Spaces<'a>) -> Result<Stop, Fault> {
        let mut scratch = Default::default();
        'groups: while let Some((mut pc, active, meeting)) = self.next_group()? {
            while pc != meeting {
                let instruction = &code[pc];
                let (slots, registers) = (&instruction.slots, &mut self.registers);
                let lanes = match instruction.guard {
                    None => active,
                    Some((predicate, true)) => active & registers.mask(predicate),
                    Some((predicate, false)) => active & !registers.mask(predicate),
                };
                let site = Site { instruction, warp: self.index, lanes };
                self.stopped_at = pc;
                pc += 1;
                spaces.instructions += 1;
                match &instruction.action {
                    _ if lanes == 0 => {}
                    Action::Compute(compute) => compute.run(registers, slots, lanes, &mut scratch),
                    Action::MultiplyAdd(compute) => {
                        compute.run(registers, slots, lanes, &mut scratch);
                        if let Some(counts) = &mut spaces.counts {
                            counts.totals.scalar_multiply_adds += u64::from(lanes.count_ones());
                        }
                    }
                    Action::CopyAsync { to, from } => spaces.copy_async(site, [to, from], registers)?,
                    Action::Prefetch(access) => spaces.prefetch(site, access, registers)?,
                    Action::ActiveLanes => registers.set(slots[0], lanes, [lanes; LANES]),
                    Action::WarpWide(action) if lanes == self.live => spaces.warp_wide(site, *action, registers)?,
                    Action::Load(access) => spaces.load(site, access, registers)?,
                    Action::Store(access) => spaces.store(site, access, registers)?,
                    Action::Atomic(access, update) => spaces.atomic(site, access, *update, registers)?,
                    Action::Branch(target) if lanes == self.live => pc = *target,
                    Action::Branch(target) => {
                        self.queue(*target, lanes);
                        self.queue(pc, active & !lanes);
                        continue 'groups;
                    }
                    Action::Exit => {
                        self.live &= !lanes;
                        self.groups.iter_mut().for_each(|group| group.parked = false);
                        self.queue(pc, active & !lanes);
                        continue 'groups;
                    }
                    Action::Trap => return Err(fault(lanes, "the kernel trapped")),
                    Action::Barrier(_) | Action::LooseBarrier if lanes == self.live => {
                        self.queue(pc, lanes);
                        return Ok(Stop::Barrier);
                    }
                    &Action::Fence { acquires, releases } => spaces.clock.fence(self.index, acquires, releases),
                    Action::GridWait => {
                        self.queue(pc, active);
                        return Ok(Stop::GridWait);
                    }
                    Action::GridTrigger => {
                        spaces.trigger = Some(spaces.trigger != Some(false) && spaces.clock.has_waited(self.index));
                    }
                    Action::Barrier(_) | Action::LooseBarrier | Action::WarpWide(_) => {
                        self.park(pc - 1, lanes, active);
                        continue 'groups;
                    }
                    Action::Collective(collective, members) => {
                        let members = registers.get::<Mask>(slots[*members]);
                        let strangers = lanes & mask_where(|lane| members[lane] >> lane & 1 == 0);
                        if strangers != 0 {
                            return Err(fault(strangers, "the thread is not in its own member mask"));
                        }
                        if lanes & mask_where(|lane| members[lane] & self.live & !lanes != 0) != 0 {
                            self.park(pc - 1, lanes, active);
                            continue 'groups;
                        }
                        self.cooperate(*collective, slots, lanes, &members, spaces);
                    }
                }
            }
            self.queue(pc, active);
        }
        Ok(Stop::Exit)
    }

    fn queue(&mut self, pc: usize, lanes: Mask) {
        if lanes != 0 {
            self.groups.push(Group { pc, lanes, parked: false });
        }
    }

    /// Makes `lanes` wait at `pc`, while the other `active` lanes, whose guard failed, go on.
    fn park(&mut self, pc: usize, lanes: Mask, active: Mask) {
        self.groups.push(Group { pc, lanes, parked: true });
        self.queue(pc + 1, active & !lanes);
    }

    /// Takes the lanes to run next: their program counter, their mask, and where they would meet other lanes.
    fn next_group(&mut self) -> Result<Option<(usize, Mask, usize)>, Fault> {
        let Some(pc) = self.groups.iter().filter(|group| !group.parked).map(|group| group.pc).min() else {
            let Some(stuck) = self.groups.first() else { return Ok(None) };
            self.stopped_at = stuck.pc;
            return Err(fault(
                stuck.lanes,
                "divergent barrier: other lanes of the warp wait elsewhere and never arrive",
            ));
        };
        let lanes = self.groups.extract_if(.., |group| group.pc == pc).fold(0, |lanes, group| lanes | group.lanes);
        let meeting = self.groups.iter().map(|group| group.pc).filter(|&other| other > pc).min();
        Ok(Some((pc, lanes, meeting.unwrap_or(usize::MAX))))
    }

    #[inline(always)]
    fn cooperate(
        &mut self,
        collective: Collective,
        slots: &Slots,
        lanes: Mask,
        members: &[Mask; LANES],
        spaces: &mut Spaces,
    ) {
        let registers = &mut self.registers;
        let peers = |lane: usize| members[lane] & lanes;
        let results = match collective {
            Collective::Barrier => {
                let mut rest = lanes;
                while let Some(lane) = lanes_of(rest).next() {
                    spaces.races.warp_barrier(self.index, members[lane]);
                    rest &= !members[lane];
                }
                return;
            }
            Collective::Shuffle(mode) => {
                let (values, by, segments) =
                    (registers.get::<u32>(slots[2]), registers.get(slots[3]), registers.get(slots[4]));
                let sources = each(|lane| source_lane(mode, lane as i32, by[lane], segments[lane]));
                registers.set(slots[1], lanes, each(|lane| sources[lane] >= 0));
                each(|lane| {
                    let source = if sources[lane] < 0 { lane } else { sources[lane] as usize % LANES };
                    // What a lane that takes no part supplies is undefined, so it is poison.
                    values[source] | (!peers(lane) >> source & 1).wrapping_neg()
                })
            }
            Collective::Ballot => {
                let ayes = registers.mask(slots[1]);
                each(|lane| ayes & peers(lane))
            }
            Collective::Vote(tally) => {
                let ayes = registers.mask(slots[1]);
                each(|lane| tally.of((ayes & peers(lane)).count_ones(), peers(lane).count_ones()))
            }
            Collective::Match => {
                let values = registers.get::<u32>(slots[1]);
                each(|lane| peers(lane) & mask_where(|other| values[other] == values[lane]))
            }
            Collective::Elect => {
                let leader = |lane| peers(lane).trailing_zeros();
                registers.set(slots[1], lanes, each(|lane| leader(lane) == lane as u32));
                each(leader)
            }
            Collective::Reduce(update) => {
                let values = registers.get::<u32>(slots[1]).map(u64::from);
                let reduce = |lane| lanes_of(peers(lane)).map(|peer| values[peer]).reduce(|a, b| update(a, b, 0));
                each(|lane| reduce(lane).unwrap_or(0) as u32)
            }
        };
        registers.set(slots[0], lanes, results);
    }
}

/// The lane that a shuffle reads, or -1 if that is outside the segment.
#[inline(always)]
fn source_lane(mode: Shuffle, lane: i32, by: i32, segment: i32) -> i32 {
    let (by, fixed) = (by & 31, segment >> 8 & 31);
    let bound = lane & fixed | segment & 31 & !fixed;
    let source = match mode {
        Shuffle::Up => lane - by,
        Shuffle::Down => lane + by,
        Shuffle::Butterfly => lane ^ by,
        Shuffle::Index => lane & fixed | by & !fixed,
    };
    let inside = if matches!(mode, Shuffle::Up) { source >= bound } else { source <= bound };
    if inside { source } else { -1 }
}

fn fault(lanes: Mask, cause: &str) -> Fault {
    Fault::new(Status::LaunchFailed, lanes.trailing_zeros() as usize, cause.into())
}
