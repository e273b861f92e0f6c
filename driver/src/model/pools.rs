//! Chooses the size of the KV cache pools that sequences share when the prefix cache is on.

use dsc_abi::{Limits, PAGE_POSITIONS, Pools};
use dsc_runtime::cuda::{CacheSize, device_of_split, nccl_bytes};
use dsc_runtime::{Footprint, available_memory};

use crate::sizes::DEFAULT_MAX_CONTEXT;
use crate::{Compiled, Options, Result, Target, Workload};

/// The number of ring snapshots to make room for, for each sequence in flight. A prompt leaves up to four, and a reply
/// one.
const SNAPSHOTS_PER_SEQUENCE: usize = 8;
/// The KV cache tokens for each sequence on a CPU, whose memory has other users. The pool holds one whole context even
/// if that is more.
pub(super) const CPU_TOKENS_PER_SEQUENCE: usize = 4096;

/// Gives `compiled` its KV cache pools, and lowers a context that was not stated to what they hold. Rank 0 decides this
/// for all ranks.
pub(crate) fn share(mut compiled: Compiled, options: &Options) -> Result<Compiled> {
    if options.no_prefix_cache || options.follows() {
        return Ok(compiled);
    }
    let limits @ Limits { max_context, max_batch, .. } = compiled.limits();
    let (context_pages, snapshots) = (max_context.div_ceil(PAGE_POSITIONS), SNAPSHOTS_PER_SEQUENCE * max_batch);
    let is_context_stated = options.settings.max_context.is_some();
    let pages = match options.workload {
        Workload::Interactive | Workload::Fixed { .. } => max_batch * context_pages,
        Workload::Server { cache_tokens: Some(tokens) } => tokens.get().div_ceil(PAGE_POSITIONS),
        Workload::Server { cache_tokens: None } => {
            let threads = options.thread_count();
            let usual = max_batch * max_context.min(CPU_TOKENS_PER_SEQUENCE).div_ceil(PAGE_POSITIONS);
            let mut fitting = match compiled.target() {
                Target::Cpu => context_pages.max(usual),
                Target::Cuda(_) => max_batch * context_pages,
            } as u64;
            let mut limit =
                |room: u64, page_bytes: u64| fitting = fitting.min(room.checked_div(page_bytes).unwrap_or(u64::MAX));
            for device in 0..compiled.executable.devices() {
                let [empty, one] = [0, 1].map(|pages| {
                    Footprint::on_device(&compiled.executable, limits, Pools { pages, snapshots }, threads, device)
                });
                // Weights that do not fit are paged, and every byte of KV cache then slows them.
                let on_cpu = |taken: u64| {
                    let free = available_memory().map_or(u64::MAX, |free| free / options.local_ranks());
                    (free.saturating_sub(taken) / 2).max(free / 8)
                };
                let page_bytes = one.cache_bytes - empty.cache_bytes;
                match compiled.target() {
                    Target::Cpu => limit(on_cpu(empty.total()), page_bytes),
                    Target::Cuda(_) => {
                        limit(on_cpu(empty.host_weight_bytes), one.host_cache_bytes - empty.host_cache_bytes);
                        let least = context_pages.min(DEFAULT_MAX_CONTEXT / PAGE_POSITIONS) as u64 * page_bytes;
                        limit(on_gpu(&compiled, options, device, empty.total(), least)?, page_bytes);
                    }
                }
            }
            // What does not fit even so is refused when the model starts.
            (fitting as usize).max(if is_context_stated { context_pages } else { 1 })
        }
    };
    if !is_context_stated {
        compiled.sizes.max_context = max_context.min(pages.saturating_mul(PAGE_POSITIONS));
    }
    compiled.pools = Some(Pools { pages, snapshots });
    Ok(compiled)
}

/// The bytes for the KV cache on a GPU, of whose memory `taken` bytes are needed already. Beyond the `least` that a
/// usual context needs, it shares what is left with any cache of experts.
fn on_gpu(compiled: &Compiled, options: &Options, device: usize, taken: u64, least: u64) -> Result<u64> {
    let executable = &compiled.executable;
    let left = device_of_split(device)?.free_bytes.saturating_sub(taken.saturating_add(nccl_bytes(executable.layout)));
    let cache = CacheSize::of(executable, device, options.settings.expert_cache);
    let for_experts = cache.stated.unwrap_or(cache.all.min(cache.least + left.saturating_sub(least) / 2)) - cache.least;
    // A tenth is left for the driver's own graphs and modules.
    Ok(left.saturating_sub(for_experts) / 10 * 9)
}
