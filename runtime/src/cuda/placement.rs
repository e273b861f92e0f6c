//! Where everything lies in a session's three device allocations: the weights, which sessions share, the other things
//! that are uploaded once, and what steps write.
//!
//! Sizes saturate, so that an absurd model is refused for its size instead of overflowing.

use std::ops::Range;

use super::error::CudaError;
use super::nccl::nccl_bytes;
use crate::abi::PAGE_POSITIONS;
use crate::executable::{CudaCode, Executable, Limits, Weight};
use crate::footprint::{Home, Pools};
use crate::session::{Choice, Options, table_bytes};

/// What the driver gives an allocation of its own, and enough for any load.
const ALIGNMENT: usize = 256;

/// A range of bytes within an allocation.
pub(super) type Place = Range<usize>;

pub(crate) struct Placement {
    /// Empty for those that the rank keeps on its host, or does not hold.
    pub(super) weights: Vec<Place>,
    /// For those of streamed stacks: their places within [`Working::streamed`].
    pub(super) streamed: Vec<Option<Place>>,
    pub(super) weight_bytes: usize,
    pub(super) fixed: Fixed,
    pub(super) working: Working,
}

/// In order of address.
pub(super) struct Fixed {
    pub(super) constants: Vec<Place>,
    pub(super) stacks: Vec<Place>,
    pub(super) pages: Place,
    pub(super) bytes: usize,
}

pub(super) struct Working {
    pub(super) arena: Place,
    pub(super) scratch: Place,
    pub(super) pools: Vec<Place>,
    pub(super) tables: Place,
    pub(super) choice: Place,
    pub(super) chosen: Place,
    pub(super) streamed: Place,
    pub(super) bytes: usize,
}

impl Placement {
    pub(crate) fn new(executable: &Executable, code: &CudaCode, limits: Limits, pools: Pools, rank: usize) -> Self {
        let mut weight_bytes = 0;
        let resident = |(weight, home): (&Weight, Home)| match weight.held_bytes(rank) {
            bytes @ 1.. if home.device => take(&mut weight_bytes, bytes),
            _ => weight_bytes..weight_bytes,
        };
        let weights = executable.weights.iter().zip(executable.homes()).map(resident).collect();

        let (mut streamed, mut streamed_bytes) = (vec![None; executable.weights.len()], 0);
        for stacks in executable.streams() {
            let mut end = 0;
            for &weight in stacks.iter().flat_map(|&stack| &executable.stacks[stack]) {
                streamed[weight] = Some(take(&mut end, executable.weights[weight].held_bytes(rank)));
            }
            streamed_bytes = end.max(streamed_bytes);
        }
        let mut end = 0;
        let fixed = Fixed {
            constants: executable.constants.iter().map(|numbers| take(&mut end, size_of_val(&numbers[..]))).collect(),
            stacks: executable.stacks.iter().map(|stack| take(&mut end, stack.len() * size_of::<u64>())).collect(),
            pages: take(&mut end, limits.pages().saturating_mul(size_of::<u32>())),
            bytes: end,
        };
        let mut end = 0;
        let working = Working {
            arena: take(&mut end, executable.arena_bytes),
            scratch: take(&mut end, code.scratch_bytes),
            pools: executable.caches.iter().map(|&cache| take(&mut end, limits.pool_bytes(pools, cache))).collect(),
            tables: take(&mut end, table_bytes(executable, limits)),
            choice: take(&mut end, Choice::WORDS * size_of::<i32>()),
            chosen: take(&mut end, limits.max_wanted.saturating_mul(size_of::<u32>())),
            streamed: if streamed_bytes > 0 { take(&mut end, streamed_bytes) } else { 0..0 },
            bytes: end,
        };
        Self { weights, streamed, weight_bytes, fixed, working }
    }

    /// The size of all three.
    pub(crate) fn bytes(&self) -> u64 {
        self.weight_bytes.saturating_add(self.fixed.bytes).saturating_add(self.working.bytes) as u64
    }
}

/// Refuses a session that needs more than `free` bytes, and names the longest context that would fit.
pub(super) fn check_fit(executable: &Executable, options: &Options, device: &str, free: u64) -> Result<(), CudaError> {
    let limits = options.limits;
    let needed = executable.footprint_with(limits, options.pools(), 1);
    let for_nccl = nccl_bytes(executable.layout);
    // The driver rounds allocations up and keeps graphs on the device, so it is left some room.
    let room = (free - (free / 64).min(64 << 20)).saturating_sub(for_nccl);
    if needed.total() <= room {
        return Ok(());
    }
    let fits =
        |pages| executable.footprint(Limits { max_context: pages * PAGE_POSITIONS, ..limits }, 1).total() <= room;
    let (mut fitting, mut too_many) = (0, limits.pages_per_sequence());
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        if fits(middle) { fitting = middle } else { too_many = middle }
    }
    let fitting_context = (fitting > 0 && options.shared.is_none()).then_some(fitting * PAGE_POSITIONS);
    Err(CudaError::DoesNotFit { needed, device: device.to_owned(), free, for_nccl, fitting_context })
}

fn take(end: &mut usize, bytes: usize) -> Place {
    let start = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
    *end = start.saturating_add(bytes);
    start..*end
}
