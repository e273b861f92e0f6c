//! How large a KV cache to give sequences that share it.

use dsc_abi::{Limits, PAGE_POSITIONS, Pools};
use dsc_runtime::cuda::{first_device, nccl_bytes};
use dsc_runtime::{Footprint, available_memory};

use crate::{Compiled, Options, Result, Target, Workload};

/// The snapshots to make room for, for each sequence in flight. A prompt leaves up to four, and a reply one.
const SNAPSHOTS_PER_SEQUENCE: usize = 8;
/// The KV cache tokens for each sequence on a CPU, whose memory has other users. The pool holds one whole context even
/// if that is more.
pub(super) const CPU_TOKENS_PER_SEQUENCE: usize = 4096;

/// Gives `compiled` its KV cache pools, and lowers a context that was not stated to what they hold. Rank 0 does so for
/// all.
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
            let footprint =
                |pages| Footprint::with_pools(&compiled.executable, limits, Pools { pages, snapshots }, threads);
            let empty = footprint(0);
            let (wanted, room) = match compiled.target() {
                Target::Cpu => {
                    // Weights that do not fit are paged, and every byte of KV cache then slows them.
                    let room = |free: u64| (free.saturating_sub(empty.total()) / 2).max(free / 8);
                    let usual = max_batch * max_context.min(CPU_TOKENS_PER_SEQUENCE).div_ceil(PAGE_POSITIONS);
                    (
                        context_pages.max(usual),
                        available_memory().map_or(u64::MAX, |free| room(free / options.local_ranks())),
                    )
                }
                // The rest is for the driver's own graphs and modules.
                Target::Cuda(_) => {
                    let taken = empty.total().saturating_add(nccl_bytes(compiled.executable.layout));
                    (max_batch * context_pages, first_device()?.free_bytes.saturating_sub(taken) / 10 * 9)
                }
            };
            let fitting = room.checked_div(footprint(1).cache_bytes - empty.cache_bytes).unwrap_or(u64::MAX);
            // What does not fit even so is refused when the model starts.
            (fitting.min(wanted as u64) as usize).max(if is_context_stated { context_pages } else { 1 })
        }
    };
    if !is_context_stated {
        compiled.sizes.max_context = max_context.min(pages.saturating_mul(PAGE_POSITIONS));
    }
    compiled.pools = Some(Pools { pages, snapshots });
    Ok(compiled)
}
