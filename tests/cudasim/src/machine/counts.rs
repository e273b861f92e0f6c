//! Counts the events that decide a launch's speed on a real chip: multiply-adds, memory traffic and bank conflicts.

use std::collections::HashMap;
use std::ops::Range;

use crate::lanes::{LANES, Mask, lanes_of};
use crate::program::{Action, Instruction, Queue, WarpWide};

const SECTOR: u64 = 32;
const BANKS: usize = 32;

/// The totals of a launch, over those of its blocks that ran.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The blocks that stored something in global memory.
    pub working_blocks: u64,
    /// The multiply-adds of tensor cores.
    pub tensor_multiply_adds: u64,
    /// The executions of `fma` on f32, by any lane and for any purpose.
    pub scalar_multiply_adds: u64,
    pub written_bytes: u64,
    /// The passes through shared memory that bank conflicts added.
    pub conflict_passes: u64,
    /// The passes through shared memory that would be needed with no conflicts.
    pub least_passes: u64,
    /// The most words that one bank had to supply at once, in a loop that waits for copies and multiplies matrices.
    pub main_loop_ways: u64,
}

/// The reads of some global memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reads {
    /// The bytes that lanes asked for. Lanes of one instruction that read the same bytes count once.
    pub requested_bytes: u64,
    /// The bytes of the 32-byte sectors that each instruction of each warp touched.
    pub fetched_bytes: u64,
    /// The bytes of the sectors that were touched at all.
    pub distinct_bytes: u64,
}

/// How many blocks the counts of a survey stand for.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// The blocks that do more than find that there is no work for them.
    pub busy_blocks: u64,
    /// The busy blocks that the simulator ran and counted.
    pub counted_blocks: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Counts {
    pub totals: Totals,
    pub survey: Survey,
    /// The reads, by the parameter that their address came from. `None` is for addresses that were loaded from tables.
    pub reads: HashMap<Option<usize>, Reads>,
    /// The sectors that have been read, as a mask for each run of 64.
    touched: HashMap<u64, u64>,
    /// The PTX lines of the innermost loops that wait for copies and multiply matrices.
    main_loops: Vec<Range<u32>>,
}

impl Counts {
    pub(super) fn new(code: &[Instruction]) -> Self {
        let loop_to = |(end, instruction): (usize, &Instruction)| match instruction.action {
            Action::Branch(start) if start <= end => Some(start..end),
            _ => None,
        };
        let loops: Vec<Range<usize>> = code.iter().enumerate().filter_map(loop_to).collect();
        let multiplies = |instruction: &Instruction| {
            matches!(instruction.action, Action::WarpWide(WarpWide::Multiply { .. } | WarpWide::MultiplyAsync(_)))
        };
        let waits =
            (0..code.len()).filter(|&at| matches!(code[at].action, Action::WarpWide(WarpWide::Wait(Queue::Copies, _))));
        let innermost = |wait| {
            let around = loops.iter().filter(|&body| body.contains(&wait) && code[body.clone()].iter().any(multiplies));
            around.min_by_key(|body| body.len()).map(|body| code[body.start].line..code[body.end].line)
        };
        Self { main_loops: waits.filter_map(innermost).collect(), ..Self::default() }
    }

    pub(super) fn read_global(&mut self, param: Option<usize>, lanes: Mask, addresses: [u64; LANES], bytes: u64) {
        let mut places: Vec<u64> = lanes_of(lanes).map(|lane| addresses[lane]).collect();
        places.sort_unstable();
        places.dedup();
        let reads = self.reads.entry(param).or_default();
        reads.requested_bytes += places.len() as u64 * bytes;
        // An aligned access never crosses a sector.
        places.dedup_by_key(|address| *address / SECTOR);
        reads.fetched_bytes += places.len() as u64 * SECTOR;
        for run in places.chunk_by(|a, b| a / SECTOR / 64 == b / SECTOR / 64) {
            let sectors = run.iter().fold(0u64, |bits, address| bits | 1 << (address / SECTOR % 64));
            let touched = self.touched.entry(run[0] / SECTOR / 64).or_default();
            reads.distinct_bytes += u64::from((sectors & !*touched).count_ones()) * SECTOR;
            *touched |= sectors;
        }
    }

    /// Counts the passes of an access to shared memory. Lanes are served in as few groups as could fill the banks, and
    /// those that want the same word share it.
    pub(super) fn touch_shared(&mut self, line: u32, lanes: Mask, offsets: &[u64; LANES], bytes: u64) {
        let unit = bytes.max(4);
        let (group, is_main) = (4 * BANKS / unit as usize, self.main_loops.iter().any(|lines| lines.contains(&line)));
        for first in (0..LANES).step_by(group) {
            let (mut seen, mut depths) = ([u64::MAX; LANES], [0; BANKS]);
            for lane in (first..first + group).filter(|lane| lanes >> lane & 1 != 0) {
                let place = offsets[lane] / unit;
                depths[place as usize % group] += u64::from(!seen[first..lane].contains(&place));
                seen[lane] = place;
            }
            let ways = depths.into_iter().max().unwrap_or(0);
            self.totals.least_passes += ways.min(1);
            self.totals.conflict_passes += ways.saturating_sub(1);
            if is_main {
                self.totals.main_loop_ways = self.totals.main_loop_ways.max(ways);
            }
        }
    }
}
