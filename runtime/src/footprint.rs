//! The memory that a session of an executable needs, broken down by purpose.
//!
//! Sizes saturate, so that an absurd model is refused for its size instead of overflowing.

use dsc_abi::executable::{Code, Executable, Homes};
use dsc_abi::{Limits, Pools, Side};

/// The memory that a [`crate::Session`] maps or, for CUDA, allocates on the device.
///
/// The figures are for rank 0, which holds the most. Code and launch lists, which are small, are not counted. A cache
/// of experts takes whatever is left, so only the room that it needs for streaming is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// The weights. A CPU maps them from the checkpoint, so they may exceed the machine's memory.
    pub weight_bytes: u64,
    /// The experts, tables and layers that a GPU's host keeps mapped from the checkpoint. They are not part of the total.
    pub host_weight_bytes: u64,
    /// The KV caches of the layers that a GPU's host runs, and the embeddings of recent images. They are not part of the
    /// total either.
    pub host_cache_bytes: u64,
    /// The pools of all other KV caches, both paged caches and rings. On a CPU, also the embeddings of recent images.
    pub cache_bytes: u64,
    /// The arena, which holds the values that pass between kernels.
    pub arena_bytes: u64,
    /// Scratch, workspaces and the tables of a step. For CUDA, also constants, padding and room for streamed experts.
    pub thread_bytes: u64,
}

impl Footprint {
    /// The sum of all parts except the host's.
    pub fn total(&self) -> u64 {
        self.weight_bytes.saturating_add(self.working_bytes())
    }

    /// The memory that no file backs: the total without the weights.
    pub fn working_bytes(&self) -> u64 {
        self.cache_bytes.saturating_add(self.arena_bytes).saturating_add(self.thread_bytes)
    }

    /// The memory for the tensors alone. Each back end adds its own `thread_bytes`.
    pub(crate) fn of_tensors(executable: &Executable, limits: Limits, pools: Pools, device: usize) -> Self {
        let Homes { weights, caches } = executable.homes();
        let [[weight_bytes, cache_bytes], [host_weight_bytes, host_cache_bytes]] = [Side::Device(device), Side::Host]
            .map(|side| {
                let weights = executable.weights.iter().zip(&weights).filter(|(_, home)| home.has(side));
                let caches = executable.caches.iter().zip(&caches).filter(|(_, home)| home.has(side));
                [sum(weights.map(|(it, _)| it.held_bytes(0))), sum(caches.map(|(&it, _)| limits.pool_bytes(pools, it)))]
            });
        let arena_bytes = executable.arena_bytes as u64;
        let kept = executable.vision.map_or(0, |tower| tower.kept_bytes(limits) as u64);
        let (cache_bytes, host_cache_bytes) = match executable.code {
            Code::Cpu(_) => (cache_bytes.saturating_add(kept), host_cache_bytes),
            Code::Cuda(_) => (cache_bytes, host_cache_bytes.saturating_add(kept)),
        };
        Self { weight_bytes, host_weight_bytes, host_cache_bytes, cache_bytes, arena_bytes, thread_bytes: 0 }
    }
}

pub(crate) fn sum(sizes: impl IntoIterator<Item = usize>) -> u64 {
    sizes.into_iter().fold(0, |total, bytes| total.saturating_add(bytes as u64))
}
