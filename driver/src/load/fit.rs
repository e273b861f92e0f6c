//! Finds out whether a model fits this machine's memory, before its weights are fetched or generated.

use std::iter;

use dsc_abi::Limits;
use dsc_runtime::cuda::{CudaError, device_of_split, ensure_driver_loads, first_device, nccl_bytes, usable_bytes};
use dsc_runtime::{Footprint, Lead, available_memory, ensure_ranks};

use super::gpus::{can_place, for_gpus_here, place_here};
use crate::device::local_chip;
use crate::model::pools;
use crate::sizes::DEFAULT_MAX_CONTEXT;
use crate::{Compiled, Definition, Error, Model, Notice, Result, Target, Workload, placement};

/// The memory that a model needs on its device, and the memory that is available there, in bytes.
pub(super) struct MemoryNeed {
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

/// Compiles `definition` so that it fits: with as much drafting as there is room for, and as little of the model on a
/// GPU's host as possible.
pub(super) fn compile_to_fit(model: &Model, definition: Definition) -> Result<Compiled> {
    let definition = for_gpus_here(model, definition)?;
    // Compiling for CUDA takes long, so a model that is plainly too large is placed first.
    let is_open = can_place(model) && definition.devices() == 1;
    let may_fit = !is_open || definition.least_device_bytes() <= first_device()?.free_bytes;
    if may_fit && let Some(compiled) = with_drafting_that_fits(model, definition.clone(), Context::Usual)? {
        return Ok(compiled);
    }
    if let Some(placed) = place_here(model, &definition)? {
        if placed.drafter() != definition.drafter() || placed.recipe.limits.guesses != definition.recipe.limits.guesses
        {
            model.notify(Notice::LessDrafting { has_lookup: placed.recipe.limits.guesses });
        }
        return with_drafting_that_fits(model, placed.clone(), Context::Usual)?
            .map_or_else(|| model.compile_as(placed), Ok);
    }
    let is_server = matches!(model.options.workload, Workload::Server { cache_tokens: None });
    if may_fit
        && is_server
        && let Some(compiled) = with_drafting_that_fits(model, definition.clone(), Context::Any)?
    {
        return Ok(compiled);
    }
    // Nothing fits. The model is compiled as it was defined, so that it is refused with the sizes that `dsc plan`
    // shows.
    model.compile_as(definition)
}

/// The context that a server has to have room for if none is stated: the usual length, or any length that its KV cache
/// can hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Context {
    Usual,
    Any,
}

/// Compiles `definition` with the most drafting that has room, if any has. Ranks must agree, so a follower takes what
/// rank 0 chose.
fn with_drafting_that_fits(model: &Model, definition: Definition, context: Context) -> Result<Option<Compiled>> {
    let is_right = |definition: &Definition, compiled: &Compiled| match model.lead {
        Some(Lead { has_drafter, max_outputs }) => {
            definition.drafter().is_some() == has_drafter && compiled.executable.limits.max_outputs == max_outputs
        }
        None => has_room(model, definition, compiled, context),
    };
    let whole = model.compile_as(definition.clone())?;
    if is_right(&definition, &whole) {
        return Ok(Some(whole));
    }
    for less in iter::successors(Some(definition), |more| model.with_less_drafting(more)).skip(1) {
        if is_right(&less, &pools::share(less.clone().outline()?, &model.options)?) {
            model.notify(Notice::LessDrafting { has_lookup: less.recipe.limits.guesses });
            return pools::share(less.compile(&model.options.notify)?, &model.options).map(Some);
        }
    }
    Ok(None)
}

/// Whether the model fits. With a drafter, it must also fit without paging its weights or shortening a server's
/// context.
fn has_room(model: &Model, definition: &Definition, compiled: &Compiled, context: Context) -> bool {
    // A server's context has been lowered to what its KV cache holds.
    let sizes = if context == Context::Usual { definition.recipe.limits } else { compiled.sizes };
    let is_held = |(nth, need): (usize, &Footprint)| {
        device_of_split(nth).is_ok_and(|gpu| need.total() <= usable_bytes(gpu.free_bytes, definition.layout()))
    };
    let fits_gpus = || placement::needs(model, &Compiled { sizes, ..compiled.clone() }).iter().enumerate().all(is_held);
    let fits = ensure_fit(model, compiled).is_ok() && (model.target == Target::Cpu || fits_gpus());
    let is_cut_short = compiled.limits().max_context < definition.recipe.limits.max_context.min(DEFAULT_MAX_CONTEXT)
        && matches!(model.options.workload, Workload::Server { cache_tokens: None });
    fits && (definition.drafter().is_none() || !is_cut_short && paging(model, compiled).is_none())
}

/// Refuses a model whose memory cannot be allocated. Mapped weights do not count, as the system can page them.
pub(super) fn ensure_fit(model: &Model, compiled: &Compiled) -> Result<MemoryNeed> {
    let (executable, follows) = (&compiled.executable, model.options.follows());
    // The first GPU is not a follower's, and rank 0 has filled it.
    let on_gpu = (model.target != Target::Cpu && !follows).then(|| ensure_weights_fit_on_gpu(compiled)).transpose()?;
    let (on_gpu, unified) = on_gpu.map_or((None, 0), |(room, unified)| (Some(room), unified));
    // By the time that a follower asks, the other ranks may have taken their memory already, so it counts only its own.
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
        (_, available) => Ok(on_gpu
            .unwrap_or(MemoryNeed { needed: compiled.footprint(model.options.thread_count()).total(), available })),
    }
}

/// A warning that the mapped weights cannot all stay in memory, or `None` if they can.
pub(super) fn paging(model: &Model, compiled: &Compiled) -> Option<Notice> {
    let needed = host_needs(model, compiled);
    available_memory().filter(|&available| available < needed).map(|available| Notice::Paging { needed, available })
}

/// The bytes of this machine's memory that steps read or write. Lookup tables do not count, as a step reads only a few
/// of their rows.
pub(super) fn host_needs(model: &Model, compiled: &Compiled) -> u64 {
    let weights = compiled.executable.host_weights(local_ranks(model, compiled) as usize);
    weights.mapped + weights.copied + model.options.local_ranks() * working_bytes(model, compiled)
}

/// The number of ranks on this machine, be they processes or threads.
fn local_ranks(model: &Model, compiled: &Compiled) -> u64 {
    if model.options.world.is_some() { model.options.local_ranks() } else { compiled.executable.layout.ranks() as u64 }
}

/// The bytes of KV caches and activations that this process keeps on the host.
fn working_bytes(model: &Model, compiled: &Compiled) -> u64 {
    placement::host_working_bytes(compiled, &compiled.footprint(model.options.thread_count()))
}

/// Refuses a model that would not fit the GPU with even the shortest context. The session checks the actual context
/// when it starts.
///
/// Returns the GPU's figures, and the least that it takes of the host's memory, which is nothing unless the two are
/// unified.
fn ensure_weights_fit_on_gpu(compiled: &Compiled) -> Result<(MemoryNeed, u64)> {
    ensure_driver_loads(&compiled.executable)?;
    let (needed, gpu) = (compiled.footprint(1), first_device()?);
    let least = Footprint::of(&compiled.executable, Limits { max_context: 1, ..compiled.limits() }, 1);
    let (free, for_nccl) = (gpu.free_bytes, nccl_bytes(compiled.executable.layout));
    let room = free.saturating_sub(for_nccl);
    if least.total() > room {
        let (device, excess) = (gpu.name, needed.total() - room);
        let refusal =
            CudaError::DoesNotFit { needed: needed.into(), device, free, for_nccl, excess, fitting_context: None };
        return Err(dsc_runtime::Error::from(refusal).into());
    }
    Ok((MemoryNeed { needed: needed.total(), available: Some(free) }, if gpu.is_unified { least.total() } else { 0 }))
}
