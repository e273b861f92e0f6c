//! Runs executables on an NVIDIA GPU, through the driver alone.
//!
//! The driver is loaded on first use: the library that `DSC_CUDA_DRIVER` names, or else the system's. The ranks of a
//! machine take the devices in the order in which it lists them.

mod backend;

mod cache_size;
mod context;
mod counter;
mod driver;
mod expert_cache;
mod gpu;
mod launches;
mod memory;
mod mirror;
mod mover;
mod nccl;
mod placement;
mod recorded;
mod sampling;
mod simulator;
mod spot_check;
mod stopwatch;
mod upload;

use dsc_abi::cuda::{Cubin, Version};
use dsc_abi::executable::{Code, Executable};

pub(crate) use self::backend::CudaBackend;
pub use self::cache_size::CacheSize;
use self::context::Context;
pub use self::counter::{Counter, Counts};
use self::driver::{Device, Driver};
pub use self::driver::{Reads, Totals};
pub(crate) use self::nccl::{communicator_ids, ensure_nccl};
pub use self::nccl::{nccl_bytes, nccl_version};
pub(crate) use self::placement::footprint;
pub use self::placement::usable_bytes;
pub use self::spot_check::{CallSite, Sampled, SpotChecker};
use crate::comm::LocalRank;
pub use crate::error::CudaError;
use crate::error::Result;

/// The version and the devices that the driver reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriverInfo {
    /// The newest CUDA version that the driver supports.
    pub version: Version,
    /// The GPUs, of which there is at least one.
    pub devices: Vec<DeviceInfo>,
}

/// The properties that the driver reports for one GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    pub name: String,
    /// The compute capability: 90 for sm_90.
    pub sm: u16,
    pub total_bytes: u64,
    /// The memory that a session could allocate now, or 0 if the device cannot be opened.
    pub free_bytes: u64,
    /// Whether that memory is the host's too, as on a GB10 or a Jetson.
    pub is_unified: bool,
}

/// Describes the driver and its devices, or says why CUDA cannot be used.
///
/// This opens each device to ask about its memory, which takes a moment. [`chip`] does not.
pub fn probe() -> Result<DriverInfo> {
    let driver = Driver::load()?;
    let describe = |ordinal| {
        let device = driver.device(ordinal)?;
        let free_bytes = Context::new(driver, &device).and_then(|context| context.free_bytes());
        // Another program may hold a device exclusively. That is an error only for the first device, which a session
        // would use.
        DeviceInfo::new(driver, device, if ordinal == 0 { free_bytes? } else { free_bytes.unwrap_or(0) })
    };
    Ok(DriverInfo { version: driver.version, devices: (0..driver.devices).map(describe).collect::<Result<_>>()? })
}

/// Describes the device that a session would run on, and leaves the others alone. It stays open for that session.
pub fn first_device() -> Result<DeviceInfo> {
    device_of_split(0)
}

/// Like [`first_device`], for the `nth` of the devices that layers are split over.
pub fn device_of_split(nth: usize) -> Result<DeviceInfo> {
    let driver = Driver::load()?;
    let device = driver.device_of_split(nth, nth + 1)?;
    let context = Context::new(driver, &device)?;
    let free_bytes = context.free_bytes()?;
    context.park();
    DeviceInfo::new(driver, device, free_bytes)
}

impl DeviceInfo {
    fn new(driver: Driver, device: Device, free_bytes: u64) -> Result<Self> {
        let is_unified = driver.is_unified(&device)?;
        Ok(Self { name: device.name, sm: device.sm, total_bytes: device.total_bytes, free_bytes, is_unified })
    }
}

/// The newest CUDA version that the driver supports. It opens no device.
pub fn driver_version() -> Result<Version> {
    Driver::version()
}

/// Refuses cubins from a compiler that is too new for this machine's driver, if it has one.
pub fn ensure_driver_loads(executable: &Executable) -> Result<()> {
    let Code::Cuda(code) = &executable.code else { return Ok(()) };
    let compiler = code.chips.iter().flat_map(|chip| &chip.modules).find_map(|module| Cubin::read(module)?.compiler());
    match compiler.zip(Driver::version().ok()) {
        Some((compiler, driver)) if !driver.loads(compiler) => Err(CudaError::NewCode { driver, compiler }.into()),
        _ => Ok(()),
    }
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
