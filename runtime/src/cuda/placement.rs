//! Lays out a session's three device allocations: the weights, which sessions share, the constants and tables that are
//! uploaded once, and the memory that steps write.
//!
//! Sizes saturate, so that an absurd model is refused for its size instead of overflowing.

use std::ops::Range;

use dsc_abi::executable::{Cache, CudaCode, Executable, Home, Homes, Weight};
use dsc_abi::{Limits, PAGE_POSITIONS, ParallelConfig, Pools, Side};

use super::cache_size::CacheSize;
use super::memory::ALIGNMENT;
use super::nccl::nccl_bytes;
use super::sampling;
use crate::error::CudaError;
use crate::footprint::{Footprint, sum};
use crate::options::SessionOptions;
use crate::tables::table_bytes;

/// A range of bytes within an allocation.
pub(super) type Place = Range<usize>;

/// The offset of everything in one device's three allocations.
pub(super) struct MemoryPlan {
    /// The device's index among those that the layers are split over.
    pub(super) device: usize,
    /// The place of each weight. It is empty for a weight that lies elsewhere.
    pub(super) weights: Vec<Place>,
    pub(super) weight_bytes: usize,
    pub(super) fixed: Fixed,
    pub(super) working: Working,
}

/// The places in the allocation that kernels only read, in order of address.
pub(super) struct Fixed {
    pub(super) constants: Vec<Place>,
    pub(super) stacks: Vec<Place>,
    pub(super) pages: Place,
    pub(super) bytes: usize,
}

/// The places in the allocation that steps write.
pub(super) struct Working {
    pub(super) arena: Place,
    pub(super) scratch: Place,
    /// The place of each KV cache. It is empty for one that lies elsewhere.
    pub(super) pools: Vec<Place>,
    pub(super) tables: Place,
    pub(super) sampling: sampling::SamplerBuffers<Place>,
    pub(super) bytes: usize,
}

impl MemoryPlan {
    pub(super) fn new(
        executable: &Executable,
        code: &CudaCode,
        limits: Limits,
        pools: Pools,
        rank: usize,
        device: usize,
    ) -> Self {
        let (Homes { weights, caches }, side, mut weight_bytes) = (executable.homes(), Side::Device(device), 0);
        let resident = |(weight, home): (&Weight, Home)| match weight.held_bytes(rank) {
            bytes @ 1.. if home.has(side) => take(&mut weight_bytes, bytes),
            _ => weight_bytes..weight_bytes,
        };
        let weights = executable.weights.iter().zip(weights).map(resident).collect();

        let pool_bytes =
            |(&cache, home): (&Cache, Home)| if home.has(side) { limits.pool_bytes(pools, cache) } else { 0 };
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
            pools: executable.caches.iter().zip(caches).map(|cache| take(&mut end, pool_bytes(cache))).collect(),
            tables: take(&mut end, table_bytes(executable, limits)),
            sampling: sampling::sizes(limits, executable.vocabulary).map(|bytes| take(&mut end, bytes)),
            bytes: end,
        };
        Self { device, weights, weight_bytes, fixed, working }
    }
}

/// The memory of rank 0's three allocations on `device`, together with the smallest cache of experts that it can run
/// with.
pub(crate) fn footprint(
    executable: &Executable,
    code: &CudaCode,
    limits: Limits,
    pools: Pools,
    device: usize,
) -> Footprint {
    let MemoryPlan { weight_bytes, fixed, working, .. } = MemoryPlan::new(executable, code, limits, pools, 0, device);
    let (all, tensors) = (
        sum([weight_bytes, fixed.bytes, working.bytes, CacheSize::of(executable, device, None).least as usize]),
        Footprint::of_tensors(executable, limits, pools, device),
    );
    Footprint { thread_bytes: all.saturating_sub(tensors.total()), ..tensors }
}

/// How much of a GPU's `free` memory a rank of `layout` may take.
pub fn usable_bytes(free: u64, layout: ParallelConfig) -> u64 {
    // The driver rounds allocations up and keeps graphs on the device, so it is left some room.
    (free - (free / 64).min(64 << 20)).saturating_sub(nccl_bytes(layout))
}

/// Refuses a session that needs more than `free` bytes, and names the longest context that would fit. Otherwise it
/// returns the size of the session's cache of experts.
pub(super) fn check_fit(
    executable: &Executable,
    code: &CudaCode,
    options: &SessionOptions,
    (device, name): (usize, &str),
    free: u64,
) -> Result<u64, CudaError> {
    let limits = options.limits;
    let needed = footprint(executable, code, limits, options.pools(), device);
    let (for_nccl, room) = (nccl_bytes(executable.layout), usable_bytes(free, executable.layout));
    if let Some(left) = room.checked_sub(needed.total()) {
        return CacheSize::of(executable, device, options.expert_cache).within(left, name);
    }
    // A shorter context helps only if the pools hold just the contexts in flight, and so shrink with them.
    let follows_context = options.pools().pages == limits.pools().pages;
    let fits = |pages| {
        let limits = Limits { max_context: pages * PAGE_POSITIONS, ..limits };
        footprint(executable, code, limits, Pools { pages: limits.pools().pages, ..options.pools() }, device).total()
            <= room
    };
    let (mut fitting, mut too_many) = (0, limits.pages_per_sequence());
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        if fits(middle) { fitting = middle } else { too_many = middle }
    }
    let fitting_context = (fitting > 0 && follows_context).then_some(fitting * PAGE_POSITIONS);
    let excess = needed.total() - room;
    Err(CudaError::DoesNotFit {
        needed: needed.into(),
        device: name.to_owned(),
        free,
        for_nccl,
        excess,
        fitting_context,
    })
}

fn take(end: &mut usize, bytes: usize) -> Place {
    let start = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
    *end = start.saturating_add(bytes);
    start..*end
}
