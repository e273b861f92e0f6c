//! How much memory an executable needs. A session sizes its mappings by these same functions.
//!
//! Sizes saturate, so that an absurd model is refused for its size instead of overflowing.

use crate::abi::{PAGE_POSITIONS, WORKSPACE_BYTES};
use crate::cuda::Placement;
use crate::executable::{Cache, Code, Element, Executable, Limits, Weight};
use crate::session::table_bytes;
use crate::threads::Padded;

/// The memory that a [`crate::Session`] maps or, for CUDA, allocates on the device.
///
/// Code and launch lists, which are small, are not counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// A CPU maps these from the checkpoint, so they may exceed the machine's memory.
    pub weight_bytes: u64,
    /// The pools of all caches, paged or rings.
    pub cache_bytes: u64,
    /// The values that pass between kernels.
    pub arena_bytes: u64,
    /// Scratch, workspaces and the tables of a step. For CUDA, also constants and the padding between tensors.
    pub thread_bytes: u64,
}

/// The room in a session's caches, beside a slot in each ring for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pools {
    /// Of [`PAGE_POSITIONS`] positions each, and enough for one whole context.
    pub pages: usize,
    /// How many positions the prefix cache can keep the rings' windows for.
    pub snapshots: usize,
}

impl Footprint {
    /// The sum of the four parts.
    pub fn total(&self) -> u64 {
        self.weight_bytes.saturating_add(self.working_bytes())
    }

    /// What no file backs.
    pub(crate) fn working_bytes(&self) -> u64 {
        self.cache_bytes.saturating_add(self.arena_bytes).saturating_add(self.thread_bytes)
    }
}

impl Executable {
    /// The memory of a session with these limits and this many threads, which CUDA does not use.
    pub fn footprint(&self, limits: Limits, threads: usize) -> Footprint {
        self.footprint_with(limits, limits.pools(), threads)
    }

    /// Like [`Self::footprint`], for a session whose sequences share these pools.
    pub fn footprint_with(&self, limits: Limits, pools: Pools, threads: usize) -> Footprint {
        let weight_bytes = sum(self.weights.iter().map(Weight::stored_bytes));
        let cache_bytes = sum(self.caches.iter().map(|&cache| limits.pool_bytes(pools, cache)));
        let tensors = Footprint { weight_bytes, cache_bytes, arena_bytes: self.arena_bytes as u64, thread_bytes: 0 };
        let thread_bytes = match &self.code {
            Code::Cpu(_) => sum([
                self.bytes_per_thread().saturating_mul(threads),
                table_bytes(self, limits),
                limits.pages().saturating_mul(size_of::<u32>()),
            ]),
            Code::Cuda(code) => Placement::new(self, code, limits, pools).bytes().saturating_sub(tensors.total()),
        };
        Footprint { thread_bytes, ..tensors }
    }

    /// A workspace and then the largest scratch, padded so that no two threads share a cache line.
    pub(crate) fn bytes_per_thread(&self) -> usize {
        let Code::Cpu(code) = &self.code else { return 0 };
        let scratch = code.kernels.iter().map(|kernel| kernel.scratch_bytes).max().unwrap_or(0);
        scratch.saturating_add(WORKSPACE_BYTES).checked_next_multiple_of(align_of::<Padded<u8>>()).unwrap_or(usize::MAX)
    }
}

impl Limits {
    pub(crate) fn pages_per_sequence(self) -> usize {
        self.max_context.div_ceil(PAGE_POSITIONS)
    }

    pub(crate) fn pages(self) -> usize {
        self.pages_per_sequence().saturating_mul(self.max_batch)
    }

    /// Pages for every sequence to fill its context, and no snapshots.
    pub(crate) fn pools(self) -> Pools {
        Pools { pages: self.pages(), snapshots: 0 }
    }

    pub(crate) fn pool_bytes(self, pools: Pools, cache: Cache) -> usize {
        match cache {
            Cache::Paged { page_bytes } => pools.pages.saturating_mul(page_bytes),
            Cache::Ring { entry_bytes, positions, window } => {
                let saved = pools.snapshots.saturating_mul(window.saturating_sub(1));
                self.max_batch.saturating_mul(positions).saturating_add(saved).saturating_mul(entry_bytes)
            }
        }
    }
}

impl Weight {
    /// The size of the tensor, in a checkpoint as in memory.
    pub fn stored_bytes(&self) -> usize {
        let bits = self.shape.iter().fold(self.element.bits() as u128, |bits, &size| bits.saturating_mul(size as u128));
        usize::try_from(bits.div_ceil(8)).unwrap_or(usize::MAX)
    }
}

impl Element {
    /// The width of one element.
    pub const fn bits(self) -> usize {
        match self {
            Self::I64 => 64,
            Self::F32 | Self::I32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::E4M3 | Self::E8M0 | Self::Q8 => 8,
            Self::E2M1 | Self::Q4 => 4,
        }
    }
}

fn sum(sizes: impl IntoIterator<Item = usize>) -> u64 {
    sizes.into_iter().fold(0, |total, bytes| total.saturating_add(bytes as u64))
}
