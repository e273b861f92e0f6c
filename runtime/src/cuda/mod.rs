//! Runs executables on an NVIDIA GPU, through the driver alone.
//!
//! The driver is loaded on first use: the library that `DSC_CUDA_DRIVER` names, or else the system's. The ranks of a
//! machine take the devices in the order in which it lists them.

mod backend;
mod context;
mod counter;
mod driver;
mod gpu;
mod launches;
mod memory;
mod mirror;
mod nccl;
mod placement;
mod recorded;
mod sampling;
mod simulator;
mod spot_check;
mod stopwatch;
mod upload;

pub(crate) use self::backend::CudaBackend;
use self::context::Context;
pub use self::counter::{Blocks, Counter, Counts, Reads, Totals};
use self::driver::Driver;
pub(crate) use self::nccl::{communicator_ids, ensure_nccl};
pub use self::nccl::{nccl_bytes, nccl_version};
pub(crate) use self::placement::footprint;
pub use self::spot_check::{CallSite, Sampled, SpotChecker};
use crate::comm::LocalRank;
pub use crate::error::CudaError;
use crate::error::Result;

/// What the driver says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverInfo {
    /// The newest CUDA version that the driver supports: 13000 for 13.0.
    pub version: u32,
    /// The GPUs, of which there is at least one.
    pub devices: Vec<DeviceInfo>,
}

/// What the driver says of one GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    pub name: String,
    /// The compute capability: 90 for sm_90.
    pub sm: u16,
    pub total_bytes: u64,
    /// The memory that a session could allocate now, or 0 if the device cannot be opened.
    pub free_bytes: u64,
}

/// Describes the driver and its devices, or says why CUDA cannot be used.
///
/// This opens each device to ask about its memory, which takes a moment. [`chip`] does not.
pub fn probe() -> Result<DriverInfo> {
    let driver = Driver::load()?;
    let devices = (0..driver.devices).map(|ordinal| describe(driver, ordinal)).collect::<Result<_>>()?;
    Ok(DriverInfo { version: driver.version, devices })
}

/// Describes the device that a session would run on, and leaves the others alone.
pub fn first_device() -> Result<DeviceInfo> {
    describe(Driver::load()?, 0)
}

fn describe(driver: Driver, ordinal: std::ffi::c_int) -> Result<DeviceInfo> {
    let device = driver.device(ordinal)?;
    let free_bytes = Context::new(driver, &device).and_then(|context| context.free_bytes());
    // Another program's hold on a device that no session would use is no reason to fail.
    let free_bytes = if ordinal == 0 { free_bytes? } else { free_bytes.unwrap_or(0) };
    Ok(DeviceInfo { name: device.name, sm: device.sm, total_bytes: device.total_bytes, free_bytes })
}

/// How many devices the driver lists.
pub(crate) fn device_count() -> Result<usize> {
    Ok(Driver::load()?.devices as usize)
}

/// Refuses more ranks on this machine than it has GPUs for.
pub(crate) fn ensure_device_at(local: LocalRank) -> Result<()> {
    Driver::load()?.device_at(local).map(drop)
}

/// The name of the device that a session would run on.
pub fn device_name() -> Result<String> {
    Ok(Driver::load()?.device(0)?.name)
}

/// The compute capability of the device that a session would run on: 90 for sm_90.
pub fn chip() -> Result<u16> {
    Ok(Driver::load()?.device(0)?.sm)
}
