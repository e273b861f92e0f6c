//! Spreads a model that is too large for one GPU over this machine's GPUs and their host.

use dsc_abi::MAX_SPLIT_DEVICES;
use dsc_runtime::cuda::{DeviceInfo, device_of_split, usable_bytes};

use crate::device::chip_of;
use crate::{Chips, Definition, Model, Result, Target, placement};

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

/// Returns `definition` with a target that covers each GPU that its layers are split over, unless its chips were
/// stated.
pub(super) fn for_gpus_here(model: &Model, definition: Definition) -> Result<Definition> {
    if definition.devices() == 1 || model.artifact().is_some() || model.options.states_chips() {
        return Ok(definition);
    }
    let chips: Vec<u16> = gpus_here(definition.devices()).filter_map(|gpu| chip_of(gpu.sm)).collect();
    Ok(definition.with_target(Target::Cuda(Chips::new(&chips)?)))
}
