//! Whether a model fits this machine, which is found out before its weights are fetched or generated.

use std::iter;

use dsc_abi::Limits;
use dsc_runtime::cuda::{CudaError, ensure_driver_loads, first_device, nccl_bytes};
use dsc_runtime::{Footprint, Lead, available_memory, ensure_ranks};

use crate::model::pools;
use crate::sizes::DEFAULT_MAX_CONTEXT;
use crate::target::local_chip;
use crate::{Compiled, Definition, Error, Model, Notice, Result, Target, Workload};

/// The memory that a model needs on its device, and the memory that is available there, in bytes.
pub(super) struct Room {
    /// All that the model needs, weights included.
    pub(super) needed: u64,
    /// The free memory, if the system reports it.
    pub(super) available: Option<u64>,
}

/// Fails unless the GPUs or ranks that the model is for are here. It fetches and compiles nothing.
pub fn ensure_device(model: &Model) -> Result<()> {
    let is_for_gpus = model.target != Target::Cpu;
    if is_for_gpus {
        local_chip()?;
    }
    Ok(ensure_ranks(model.layout()?, model.options.world.as_ref(), is_for_gpus)?)
}

/// Compiles `definition` with as much of its drafting as there is room for. A follower does as rank 0 has done.
pub(super) fn compile_to_fit(model: &Model, definition: Definition) -> Result<Compiled> {
    let is_right = |definition: &Definition, compiled: &Compiled| match model.lead {
        Some(Lead { has_drafter, max_outputs }) => {
            definition.drafter().is_some() == has_drafter && compiled.executable.limits.max_outputs == max_outputs
        }
        None => has_room(model, definition, compiled),
    };
    let whole = model.compile_as(definition.clone())?;
    if is_right(&definition, &whole) {
        return Ok(whole);
    }
    for less in iter::successors(Some(definition), |more| model.with_less_drafting(more)).skip(1) {
        if is_right(&less, &pools::share(less.clone().outline()?, &model.options)?) {
            model.notify(Notice::LessDrafting { has_lookup: less.recipe.limits.guesses });
            return pools::share(less.compile(&model.options.notify)?, &model.options);
        }
    }
    // It will be refused, with the sizes that `dsc plan` shows.
    Ok(whole)
}

/// Whether the model fits. A drafter must also not make weights page, nor cut a server's context short.
fn has_room(model: &Model, definition: &Definition, compiled: &Compiled) -> bool {
    let Ok(Room { needed, available }) = ensure_fit(model, compiled) else { return false };
    let for_nccl = || nccl_bytes(compiled.executable.layout);
    let fits = model.target == Target::Cpu || available.is_none_or(|free| needed.saturating_add(for_nccl()) <= free);
    let is_cut_short = compiled.limits().max_context < definition.recipe.limits.max_context.min(DEFAULT_MAX_CONTEXT)
        && matches!(model.options.workload, Workload::Server { cache_tokens: None });
    fits && (definition.drafter().is_none() || !is_cut_short && paging(model, compiled).is_none())
}

/// Refuses a model whose memory cannot be allocated. Mapped weights do not count, as the system can page them.
pub(super) fn ensure_fit(model: &Model, compiled: &Compiled) -> Result<Room> {
    let (executable, follows) = (&compiled.executable, model.options.follows());
    // The first GPU is not a follower's, and rank 0 has filled it.
    let on_gpu = (model.target != Target::Cpu && !follows).then(|| ensure_weights_fit_on_gpu(compiled)).transpose()?;
    let (on_gpu, unified) = on_gpu.map_or((None, 0), |(room, unified)| (Some(room), unified));
    // When a follower asks, the others may have taken their memory already.
    let [processes, ranks] = if follows { [1, 1] } else { [model.options.local_ranks(), local_ranks(model, compiled)] };
    let copied = executable.host_weights(ranks as usize).copied;
    if let Some(available) = available_memory().filter(|&available| copied > available) {
        return Err(Error::CopiesDoNotFit { needed: copied, available, ranks: executable.layout.ranks() });
    }
    let (what, made_up) = match model.options.random_weights && !model.options.overlap_random_weights {
        true => {
            let sizes = executable.weights.iter().map(|weight| weight.stored_bytes() as u64);
            ("random weights, caches and activations", sizes.fold(0, u64::saturating_add))
        }
        false => ("caches and activations", 0),
    };
    let needed = made_up.saturating_add(working_bytes(model, compiled)).saturating_mul(processes);
    match (needed.saturating_add(copied).saturating_add(unified), available_memory()) {
        (needed, Some(available)) if needed > available => {
            Err(Error::DoesNotFit { model: model.name.clone(), what, needed, available })
        }
        (_, available) => {
            Ok(on_gpu.unwrap_or(Room { needed: compiled.footprint(model.options.thread_count()).total(), available }))
        }
    }
}

/// The warning that mapped weights cannot all stay in memory, if that is so.
pub(super) fn paging(model: &Model, compiled: &Compiled) -> Option<Notice> {
    let weights = compiled.executable.host_weights(local_ranks(model, compiled) as usize);
    let needed = weights.mapped + weights.copied + model.options.local_ranks() * working_bytes(model, compiled);
    available_memory().filter(|&available| available < needed).map(|available| Notice::Paging { needed, available })
}

/// The number of ranks on this machine, be they processes or threads.
fn local_ranks(model: &Model, compiled: &Compiled) -> u64 {
    if model.options.world.is_some() { model.options.local_ranks() } else { compiled.executable.layout.ranks() as u64 }
}

/// The bytes of KV caches and activations that this process keeps on the host.
fn working_bytes(model: &Model, compiled: &Compiled) -> u64 {
    if model.target == Target::Cpu { compiled.footprint(model.options.thread_count()).working_bytes() } else { 0 }
}

/// Refuses a model that no context would make fit. The session sees to the rest. Also gives the least that the GPU will
/// take of the host's memory, which is nothing unless the two are unified.
fn ensure_weights_fit_on_gpu(compiled: &Compiled) -> Result<(Room, u64)> {
    ensure_driver_loads(&compiled.executable)?;
    let (needed, gpu) = (compiled.footprint(1), first_device()?);
    let least = Footprint::of(&compiled.executable, Limits { max_context: 1, ..compiled.limits() }, 1);
    let (free, for_nccl) = (gpu.free_bytes, nccl_bytes(compiled.executable.layout));
    let room = free.saturating_sub(for_nccl);
    if least.total() > room {
        let (device, excess) = (gpu.name, needed.total() - room);
        let refusal = CudaError::DoesNotFit { needed, device, free, for_nccl, excess, fitting_context: None };
        return Err(dsc_runtime::Error::from(refusal).into());
    }
    Ok((Room { needed: needed.total(), available: Some(free) }, if gpu.is_unified { least.total() } else { 0 }))
}
