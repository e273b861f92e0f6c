//! Works out the size of a GPU's cache of experts: the least that it needs, the most that is useful, and what was asked
//! for.

use dsc_abi::ExpertBudget;
use dsc_abi::executable::Executable;

use super::memory::ALIGNMENT;
use crate::error::CudaError;
use crate::experts::{Directory, Experts, all_bytes};

/// The memory that a cache leaves to the driver, which keeps a few graphs on the device for each layer that has cached
/// experts.
const SPARE_BYTES: u64 = 256 << 20;

/// The bounds of the cache of experts on one of rank 0's devices, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSize {
    /// The room that streaming needs. It is part of the [`crate::Footprint`].
    pub least: u64,
    /// The size of all the experts that the device may cache.
    pub all: u64,
    /// The size that the options fix. Without one, the cache takes the memory that is left.
    pub stated: Option<u64>,
    /// The size of all the experts that any of the rank's devices may cache.
    of_all_devices: u64,
}

impl CacheSize {
    /// Works out the bounds for one `device`. With a `budget`, each device caches the same share of its experts.
    pub fn of(executable: &Executable, device: usize, budget: Option<ExpertBudget>) -> Self {
        let of_device = |device| all_bytes(&borrowed_experts(executable, 0, device).shapes());
        let (all, of_all_devices) = (of_device(device), (0..executable.devices()).map(of_device).sum());
        let least = directory(executable, &borrowed_experts(executable, 0, device), device, 0).statistics().bytes;
        let budget = budget.or(must_match_replicas(executable).then_some(ExpertBudget::NONE));
        let stated = budget.map(|budget| scaled(budget.of(of_all_devices), all, of_all_devices).max(least));
        Self { least, all, stated, of_all_devices }
    }

    /// The size of the cache on the device called `name`, which has `left` bytes free beyond the footprint.
    pub(super) fn within(self, left: u64, name: &str) -> Result<u64, CudaError> {
        let most = self.least + left - SPARE_BYTES.min(left / 8);
        match self.stated {
            None => Ok(most),
            Some(asked) if asked <= self.least + left => Ok(asked),
            Some(asked) => {
                let largest = scaled(most, self.of_all_devices, self.all);
                Err(CudaError::CacheDoesNotFit { asked, device: name.to_owned(), left: most, largest })
            }
        }
    }
}

/// Whether all data-parallel replicas must cache the same experts, because a reply would otherwise depend on its
/// replica. They then ignore their own free memory and their own counts of use.
pub(super) fn must_match_replicas(executable: &Executable) -> bool {
    executable.layout.dp > 1 && executable.layout.ep == 1 && !executable.experts_may_move()
}

/// The experts that the host of `rank` holds, and that `device` may cache.
pub(super) fn borrowed_experts(executable: &Executable, rank: usize, device: usize) -> Experts {
    Experts::new(executable, rank, executable.borrowed_experts(device), |bytes| bytes.next_multiple_of(ALIGNMENT))
}

/// The directory of a cache of `bytes`. If steps stream through it, it has room for a layer's experts in any case.
pub(super) fn directory(executable: &Executable, experts: &Experts, device: usize, bytes: u64) -> Directory {
    let streams = !executable.streamed_experts(device).is_empty();
    (if streams { Directory::with_room_for_a_layer } else { Directory::new })(&experts.shapes(), bytes)
}

fn scaled(bytes: u64, by: u64, over: u64) -> u64 {
    (u128::from(bytes) * u128::from(by) / u128::from(over.max(1))) as u64
}
