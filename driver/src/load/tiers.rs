//! Puts a model that is too large for its device on this machine's GPUs, memory and disk.

use dsc_abi::{ExpertBudget, MAX_SPLIT_DEVICES};
use dsc_models::manifest::ExpertPlacement;
use dsc_runtime::cuda::{DeviceInfo, device_of_split, usable_bytes};
use dsc_runtime::{ExpertStatistics, PoolStatistics, Session, available_memory, least_resident_bytes};
use indicatif::DecimalBytes;

use super::room::{host_needs, paging};
use crate::target::chip_of;
use crate::{Compiled, Definition, Model, Notice, Result, Target, placement};

/// Whether the model's placement may follow from this machine. Ranks in other processes would have to agree on it.
pub(super) fn can_place(model: &Model) -> bool {
    model.target != Target::Cpu && model.artifact().is_none() && model.options.world.is_none()
}

/// The first `count` of this machine's GPUs, as far as they could take layers.
fn gpus_here(count: usize) -> impl Iterator<Item = DeviceInfo> {
    (0..count).map_while(|nth| device_of_split(nth).ok().filter(|gpu| !gpu.is_unified && chip_of(gpu.sm).is_some()))
}

/// A placement of `definition` that fits this machine's GPUs, if the settings leave one open.
pub(super) fn place_here(model: &Model, definition: &Definition) -> Result<Option<Definition>> {
    let gpus = gpus_here(if can_place(model) { MAX_SPLIT_DEVICES } else { 0 });
    let rooms: Vec<u64> = gpus.map(|gpu| usable_bytes(gpu.free_bytes, definition.layout())).collect();
    if rooms.is_empty() {
        return Ok(None);
    }
    let placed = placement::place(model, definition, &rooms)?;
    placed.map(|found| for_gpus_here(model, found.definition)).transpose()
}

/// `definition`, with code for each of the GPUs that its layers are split over, unless its chips were stated.
pub(super) fn for_gpus_here(model: &Model, definition: Definition) -> Result<Definition> {
    if definition.devices() == 1 || model.artifact().is_some() || model.options.states_chips() {
        return Ok(definition);
    }
    let chips: Vec<u16> = gpus_here(definition.devices()).filter_map(|gpu| chip_of(gpu.sm)).collect();
    Ok(definition.with_target(Target::Cuda(crate::Chips::new(&chips)?)))
}

/// `compiled`, made to leave some experts on disk if that is asked for or memory is short. Warns of any other paging.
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

/// `compiled` with plans that pause for experts to be read. A GPU's plans do so already for the experts on its host.
fn with_expert_loads(model: &Model, compiled: &Compiled) -> Result<Compiled> {
    let executable = &compiled.executable;
    if model.target != Target::Cpu || executable.layout.ranks() > 1 || executable.stacks.is_empty() {
        return Ok(compiled.clone());
    }
    let code = compiled.definition.with_experts_on_disk().compile(&model.options.notify)?;
    Ok(Compiled { sizes: compiled.sizes, pools: compiled.pools, ..code })
}

/// The memory that all else leaves for experts, if that is enough for a step.
fn room_for_experts(model: &Model, compiled: &Compiled) -> Option<ExpertBudget> {
    let (executable, available) = (&compiled.executable, available_memory()?);
    // The rest of the process needs some, and the system must not be driven to evict the weights that stay mapped.
    let spare = (available / 8).min((64 << 20) + available / 64);
    let others = host_needs(model, compiled) - executable.expert_bytes(&executable.loaded_experts());
    let room = available.checked_sub(others + spare)?;
    (room >= least_resident_bytes(executable)).then_some(ExpertBudget::Bytes(room))
}

/// Says where the model lies, unless one device has all of it.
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
