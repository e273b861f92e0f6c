//! Whether a model fits this machine, which is found out before its weights are fetched or made up.

use dsc_runtime::available_memory;
use dsc_runtime::cuda::{CudaError, first_device};
use dsc_runtime::executable::Limits;

use crate::{Compiled, Error, Model, Notice, Result, Target};

/// Bytes of the memory of the device that a model runs on.
#[derive(Default)]
pub(super) struct Room {
    /// In all, weights included.
    pub(super) needed: u64,
    /// If the system says.
    pub(super) available: Option<u64>,
}

impl Model {
    /// Refuses a model whose memory cannot be allocated. Mapped weights do not count, as the system can page them.
    pub(super) fn ensure_fit(&self, compiled: &Compiled) -> Result<Room> {
        if self.target != Target::Cpu {
            // The first GPU is not a follower's, and rank 0 has filled it.
            return if self.options.follows() { Ok(Room::default()) } else { ensure_weights_fit_on_gpu(compiled) };
        }
        let footprint = compiled.footprint(self.options.thread_count());
        let (what, needed) = match self.options.random_weights && !self.options.overlap_random_weights {
            true => ("random weights, caches and activations", footprint.total()),
            false => ("caches and activations", footprint.total() - footprint.weight_bytes),
        };
        let needed = needed.saturating_mul(if self.options.follows() { 1 } else { self.options.local_ranks() });
        match available_memory() {
            Some(available) if needed > available => {
                Err(Error::DoesNotFit { model: self.name.clone(), what, needed, available })
            }
            available => Ok(Room { needed: footprint.total(), available }),
        }
    }

    pub(super) fn warn_of_paging(&self, compiled: &Compiled) {
        let needed = self.options.local_ranks() * self.host_bytes(compiled);
        if let Some(available) = available_memory().filter(|&available| available < needed) {
            (self.options.notify)(Notice::Paging { needed, available });
        }
    }

    /// What this process would keep in memory if it could. Few rows of a table are ever read.
    fn host_bytes(&self, compiled: &Compiled) -> u64 {
        let (footprint, tables) = (compiled.footprint(self.options.thread_count()), compiled.executable.table_bytes());
        match (self.target, &self.options.world) {
            (Target::Cpu, _) => footprint.total() - tables,
            (Target::Cuda(_), Some(_)) => footprint.host_weight_bytes - tables,
            (Target::Cuda(_), None) => {
                (footprint.host_weight_bytes - tables) * compiled.executable.layout.ranks() as u64
            }
        }
    }
}

/// Refuses a model that no context would make fit. The session sees to the rest.
fn ensure_weights_fit_on_gpu(compiled: &Compiled) -> Result<Room> {
    let (needed, gpu) = (compiled.footprint(1), first_device()?);
    let least = compiled.executable.footprint(Limits { max_context: 1, ..compiled.limits() }, 1);
    if least.total() > gpu.free_bytes {
        let refusal = CudaError::DoesNotFit { needed, device: gpu.name, free: gpu.free_bytes, fitting_context: None };
        return Err(dsc_runtime::Error::from(refusal).into());
    }
    Ok(Room { needed: needed.total(), available: Some(gpu.free_bytes) })
}
