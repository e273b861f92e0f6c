//! Leaves experts on disk when a model is too large for this machine's memory, and tells the user where the model lies.

use dsc_abi::ExpertBudget;
use dsc_models::manifest::ExpertPlacement;
use dsc_runtime::{ExpertStatistics, PoolStatistics, Session, available_memory, least_resident_bytes};
use indicatif::DecimalBytes;

use super::fit::{host_needs, paging};
use crate::{Compiled, Model, Notice, Result, Target, placement};

/// Returns `compiled`, changed to leave some experts on disk if that is asked for or memory is short. It warns if the
/// weights will be paged anyway.
pub(super) fn with_disk(model: &Model, compiled: Compiled) -> Result<Compiled> {
    if model.is_block() {
        return Ok(compiled);
    }
    if let Some(stated) = model.options.settings.resident_experts {
        return Ok(Compiled { resident_experts: Some(stated), ..with_expert_loads(model, &compiled)? });
    }
    let Some(shortage) = paging(model, &compiled).filter(|_| !model.options.random_weights) else {
        return Ok(compiled);
    };
    // A bundle is repacked for a GPU, and ranks would each need a share of the memory.
    let is_in_files = model.bundle.is_none() || model.target == Target::Cpu;
    if is_in_files && compiled.executable.layout.ranks() == 1 {
        let loading = with_expert_loads(model, &compiled)?;
        if !loading.executable.loaded_experts().is_empty()
            && let Some(room) = room_for_experts(model, &loading)
        {
            return Ok(Compiled { resident_experts: Some(room), ..loading });
        }
    }
    model.notify(shortage);
    Ok(compiled)
}

/// Returns `compiled` with plans that pause for experts to be read from disk. A GPU's plans do so already for the
/// experts on its host.
fn with_expert_loads(model: &Model, compiled: &Compiled) -> Result<Compiled> {
    let executable = &compiled.executable;
    if model.target != Target::Cpu || executable.layout.ranks() > 1 || executable.stacks.is_empty() {
        return Ok(compiled.clone());
    }
    let code = compiled.definition.with_experts_on_disk().compile(&model.options.notify)?;
    Ok(Compiled { sizes: compiled.sizes, pools: compiled.pools, ..code })
}

/// The memory that is left for resident experts once everything else is counted, if that is enough for a step.
fn room_for_experts(model: &Model, compiled: &Compiled) -> Option<ExpertBudget> {
    let (executable, available) = (&compiled.executable, available_memory()?);
    // The rest of the process needs some, and the system must not be driven to evict the weights that stay mapped.
    let spare = (available / 8).min((64 << 20) + available / 64);
    let others = host_needs(model, compiled) - executable.expert_bytes(&executable.loaded_experts());
    let room = available.checked_sub(others + spare)?;
    (room >= least_resident_bytes(executable)).then_some(ExpertBudget::Bytes(room))
}

/// Tells the user how the model is spread over GPUs, memory and disk, unless one device has all of it.
pub(super) fn announce(model: &Model, compiled: &Compiled, session: &Session) {
    let ExpertStatistics { cached, resident } = session.expert_statistics();
    let amount = |PoolStatistics { bytes, all_bytes, .. }| {
        format!("{} ({:.0}%)", DecimalBytes(bytes), 100.0 * bytes as f64 / all_bytes.max(1) as f64)
    };
    let mut parts = Vec::new();
    if let Some(split) = compiled.definition.split() {
        let counts: Vec<String> = split.counts().map(|count| count.to_string()).collect();
        let gpus = if split.devices() == 1 { "GPU" } else { "GPUs" };
        parts.push(format!("{} layers are on the host, and {} on the {gpus}", counts[0], counts[1..].join(" + ")));
    }
    if let Some(cache) = cached.filter(|_| compiled.definition.experts() == ExpertPlacement::Host) {
        let fixed = if compiled.executable.experts_may_move() {
            ""
        } else {
            ", fixed for this run as the two round differently"
        };
        parts.push(format!("experts are on the host, with {} cached on the GPU{fixed}", amount(cache)));
    }
    parts.extend(
        resident.map(|pool| format!("{} of experts stay in memory, and the others are read from disk", amount(pool))),
    );
    let chunk = compiled.definition.recipe.limits.prefill_chunk;
    if !parts.is_empty() && chunk == placement::SHORT_CHUNK && model.options.settings.prefill_chunk.is_none() {
        parts.push(format!("prompts go in chunks of {chunk}"));
    }
    if !parts.is_empty() {
        model.notify(Notice::Placed(parts.join("; ")));
    }
}
