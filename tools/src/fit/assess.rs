//! Works out the memory that one way to run a model takes on a machine, and the decode speed that the machine's
//! bandwidths allow.

use std::iter::zip;

use dsc_abi::executable::{Executable, HostWeights, Transfer};
use dsc_abi::{ParallelConfig, Split};
use dsc_driver::{Compiled, Model, Target, placement};
use dsc_models::manifest::{ExpertPlacement, WeightFormat};
use dsc_runtime::cuda::CacheSize;
use serde::Serialize;

use super::Machine;

/// One way to run a model on a [`Machine`].
#[derive(Clone, Debug, Serialize)]
pub struct Arrangement {
    pub weights: WeightFormat,
    /// The parallel configuration.
    pub layout: ParallelConfig,
    /// Where the routed experts are kept.
    pub experts: ExpertPlacement,
    /// The number of layers on the host and on each GPU, unless one device has them all.
    pub split: Option<Split>,
    pub prefill_chunk: usize,
    /// Whether the model runs with nothing left on disk.
    pub fits: bool,
    /// Whether the model runs at all: the GPUs hold their part, and the host all that no file backs.
    pub runs: bool,
    /// Whether the checkpoint's drafter is included.
    pub has_drafter: bool,
    /// Whether the checkpoint's vision tower is included.
    pub has_vision: bool,
    /// The memory used on the fullest GPU, with its cache of experts.
    pub device_bytes: u64,
    /// The experts that the GPUs of a rank cache.
    pub expert_cache_bytes: u64,
    /// The host memory of all ranks together, with the mapped weights as far as memory holds them.
    pub host_bytes: u64,
    /// The mapped weights of all ranks that memory does not hold.
    pub disk_bytes: u64,
    /// The decode speed of one sequence, if a step did nothing but read its weights and run its collectives, and all
    /// experts were chosen equally often.
    pub predicted_decode_tokens_per_s: f64,
}

/// Assesses how `compiled` would run on `machine`. `beside` is the memory that a draft model takes of the first device.
pub(super) fn assess(model: &Model, compiled: &Compiled, machine: &Machine, beside: u64) -> Arrangement {
    let (executable, definition, needs) =
        (compiled.executable(), compiled.definition(), placement::needs(model, compiled));
    let (layout, decode, is_cpu) = (executable.layout, &executable.plans[0], compiled.target() == Target::Cpu);

    let (mut device_bytes, mut cache_bytes, mut borrowed_bytes) = (0, 0, 0);
    let mut gpus_suffice = is_cpu || layout.ranks().max(needs.len()) <= machine.gpus;
    for (nth, (need, &room)) in zip(&needs, &machine.gpu_rooms).enumerate() {
        let room = machine.gpu_rooms.iter().copied().take(layout.ranks()).skip(1).fold(room, u64::min);
        let CacheSize { least, all, stated, .. } =
            CacheSize::of(executable, nth, model.options().settings.expert_cache);
        let fixed = need.total() - least + if nth == 0 { beside } else { 0 };
        let cache = stated.unwrap_or(room.saturating_sub(fixed).clamp(least, all));
        gpus_suffice &= fixed + cache <= room;
        device_bytes = device_bytes.max(fixed + cache);
        (cache_bytes, borrowed_bytes) = (cache_bytes + cache, borrowed_bytes + all);
    }

    let HostWeights { mapped, tables, copied } = executable.host_weights(layout.ranks());
    // Only the first rank keeps the embeddings of images.
    let kept = executable.vision.map_or(0, |tower| tower.kept_bytes(compiled.limits()) as u64);
    let of_each_rank = placement::host_working_bytes(compiled, &needs[0]).saturating_sub(kept);
    let working = of_each_rank * layout.ranks() as u64 + kept + if is_cpu { beside } else { 0 };
    let runs = gpus_suffice && copied + working <= machine.host_room;

    // Memory goes first to what every token reads, then to experts, and last to tables.
    let expert_bytes = executable.expert_bytes(&executable.loaded_experts()).saturating_sub(copied).min(mapped);
    let allowed = model.options().settings.resident_experts.map_or(expert_bytes, |budget| budget.of(expert_bytes));
    let room = machine.host_room.saturating_sub(copied + working);
    let resident = (mapped - expert_bytes + allowed + tables).min(room);
    let lacking = |bytes: u64, room: u64| bytes.saturating_sub(room) as f64 / bytes.max(1) as f64;
    let from_host =
        |paged: f64| (1.0 - paged) / machine.rates.host_bytes_per_s + paged / machine.rates.disk_bytes_per_s;
    let dense_bytes = mapped - expert_bytes;
    let [of_dense, of_experts] =
        [lacking(dense_bytes, room), lacking(expert_bytes, room.saturating_sub(dense_bytes).min(allowed))]
            .map(from_host);

    let on_host = if is_cpu { decode.weight_traffic } else { decode.host_weight_traffic } as f64;
    let [loaded, divided] = expert_traffic(executable).map(|bytes| bytes.min(on_host));
    let cached = divided * cache_bytes as f64 / borrowed_bytes.max(1) as f64;
    // A plan is for a token in every group, so a group's ranks together read one token's experts from their host.
    let seconds = (decode.weight_traffic as f64 - on_host + cached) / machine.rates.gpu_bytes_per_s
        + layout.tp as f64 * ((on_host - loaded) * of_dense + (loaded - cached) * of_experts)
        + decode.collectives() as f64 * machine.rates.collective_seconds
        + decode.exchanged_bytes(layout) as f64 / machine.rates.link_bytes_per_s;
    Arrangement {
        weights: definition.weight_format(),
        layout,
        experts: definition.experts(),
        split: definition.split(),
        prefill_chunk: compiled.prefill_chunk(),
        fits: runs && resident == mapped + tables,
        runs,
        has_drafter: executable.drafter.is_some(),
        has_vision: executable.vision.is_some(),
        device_bytes,
        expert_cache_bytes: cache_bytes,
        host_bytes: copied + working + resident,
        disk_bytes: mapped + tables - resident,
        predicted_decode_tokens_per_s: seconds.recip(),
    }
}

/// The bytes that a rank reads for a token of the experts that the CPU has, and of those that a GPU may cache.
fn expert_traffic(executable: &Executable) -> [f64; 2] {
    let mut traffic = [0.0; 2];
    for (_, transfer) in &executable.plans[0].transfers {
        let (total, routing) = match transfer {
            Transfer::Load(routing) => (&mut traffic[0], routing),
            Transfer::Divide { routing, .. } => (&mut traffic[1], routing),
            _ => continue,
        };
        let (chosen, all) = (routing.choices.row_bytes / size_of::<i32>(), executable.stacks[routing.stacks[0]].len());
        *total +=
            executable.expert_bytes(&[&routing.stacks]) as f64 * chosen as f64 / (all * executable.layout.tp) as f64;
    }
    traffic
}
