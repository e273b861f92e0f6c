//! How much memory an executable needs. A session sizes its mappings by these same functions.
//!
//! Sizes saturate, so that an absurd model is refused for its size instead of overflowing.

use dsc_abi::cpu::WORKSPACE_BYTES;
use dsc_abi::executable::{Code, Executable, Home};
use dsc_abi::{Limits, Pools};

use crate::cuda::Placement;
use crate::session::table_bytes;
use crate::threads::Padded;

/// The memory that a [`crate::Session`] maps or, for CUDA, allocates on the device.
///
/// The figures are for rank 0, which holds the most. Code and launch lists, which are small, are not counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The weights. A CPU maps them from the checkpoint, so they may exceed the machine's memory.
    pub weight_bytes: u64,
    /// The experts and tables that a GPU's host keeps mapped from the checkpoint. They are not part of the total.
    pub host_weight_bytes: u64,
    /// The pools of all KV caches, both paged caches and rings.
    pub cache_bytes: u64,
    /// The arena, which holds the values that pass between kernels.
    pub arena_bytes: u64,
    /// Scratch, workspaces and the tables of a step. For CUDA, also constants, padding and room for streamed stacks.
    pub thread_bytes: u64,
}

impl Footprint {
    /// The sum of all parts except `host_weight_bytes`.
    pub fn total(&self) -> u64 {
        self.weight_bytes.saturating_add(self.working_bytes())
    }

    /// The memory that no file backs: the total without the weights.
    pub fn working_bytes(&self) -> u64 {
        self.cache_bytes.saturating_add(self.arena_bytes).saturating_add(self.thread_bytes)
    }

    /// The memory of a session with these limits and this many threads. CUDA code ignores `threads`.
    pub fn of(executable: &Executable, limits: Limits, threads: usize) -> Self {
        Self::with_pools(executable, limits, limits.pools(), threads)
    }

    /// Like [`Self::of`], for a session whose sequences share these pools.
    pub fn with_pools(executable: &Executable, limits: Limits, pools: Pools, threads: usize) -> Self {
        let homes = executable.homes();
        let held = |is_there: fn(&Home) -> bool| {
            sum(executable
                .weights
                .iter()
                .zip(&homes)
                .filter(|(_, home)| is_there(home))
                .map(|(it, _)| it.held_bytes(0)))
        };
        let (weight_bytes, host_weight_bytes) = (held(|home| home.device), held(|home| home.host));
        let cache_bytes = sum(executable.caches.iter().map(|&cache| limits.pool_bytes(pools, cache)));
        let tensors = Footprint {
            weight_bytes,
            host_weight_bytes,
            cache_bytes,
            arena_bytes: executable.arena_bytes as u64,
            thread_bytes: 0,
        };
        let thread_bytes = match &executable.code {
            Code::Cpu(_) => sum([
                bytes_per_thread(executable).saturating_mul(threads),
                table_bytes(executable, limits),
                limits.pages().saturating_mul(size_of::<u32>()),
            ]),
            Code::Cuda(code) => {
                Placement::new(executable, code, limits, pools, 0).bytes().saturating_sub(tensors.total())
            }
        };
        Footprint { thread_bytes, ..tensors }
    }
}

/// The memory of one CPU thread: a workspace and then the largest kernel's scratch, padded so that no two threads share
/// a cache line.
pub(crate) fn bytes_per_thread(executable: &Executable) -> usize {
    let Some(code) = executable.cpu_code() else { return 0 };
    let scratch = code.kernels.iter().map(|kernel| kernel.scratch_bytes).max().unwrap_or(0);
    scratch.saturating_add(WORKSPACE_BYTES).checked_next_multiple_of(align_of::<Padded<u8>>()).unwrap_or(usize::MAX)
}

fn sum(sizes: impl IntoIterator<Item = usize>) -> u64 {
    sizes.into_iter().fold(0, |total, bytes| total.saturating_add(bytes as u64))
}
