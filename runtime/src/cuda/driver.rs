//! Loads the driver, and turns the results of its calls into errors.
//!
//! cudarc panics at a missing library or symbol, so both are looked for here before its first call.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::{env, mem, ptr};

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use dsc_abi::cuda::Version;
use libloading::Library;

use crate::comm::LocalRank;
use crate::error::Result;
use crate::error::cuda::{CudaError, OLDEST_VERSION, remedy};

macro_rules! symbols {
    ($($name:ident)*) => {
        /// The functions that [`Driver::load`] looks for. `call!` takes no other.
        #[allow(non_upper_case_globals)]
        pub(super) mod symbol {
            $(pub(in crate::cuda) const $name: &str = stringify!($name);)*
            pub(super) const ALL: &[&str] = &[$($name),*];
        }
    };
}

symbols! {
    cuInit cuDriverGetVersion cuGetErrorString
    cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute cuDeviceTotalMem_v2
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxSetCurrent
    cuStreamCreate cuStreamSynchronize cuStreamQuery cuStreamDestroy_v2
    cuMemGetInfo_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2
    cuMemcpyDtoDAsync_v2
    cuModuleLoadData cuModuleGetFunction cuModuleUnload cuFuncSetAttribute cuLaunchKernelEx
    cuStreamBeginCapture_v2 cuStreamEndCapture cuGraphInstantiateWithFlags cuGraphDestroy
    cuGraphUpload cuGraphLaunch cuGraphExecDestroy
    cuEventCreate cuEventRecordWithFlags cuEventDestroy_v2
}

/// The name of the function that times events. Every driver has it, but cudarc offers only its second version, which
/// came with CUDA 12.8.
const EVENT_ELAPSED_TIME: &str = "cuEventElapsedTime";

/// Calls a function of a [`Driver`] that has been loaded.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check($crate::cuda::driver::symbol::$name, cudarc::driver::sys::$name($($argument),*))
    };
}
pub(super) use call;

pub(super) fn check(call: &'static str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_NO_DEVICE => Err(CudaError::NoDevice.into()),
        _ => Err(CudaError::Call { call, cause: describe(result), remedy: remedy(result) }.into()),
    }
}

fn describe(result: CUresult) -> String {
    let mut text = ptr::null();
    // SAFETY: the driver leaves null or a static C string.
    unsafe {
        let _ = sys::cuGetErrorString(result, &mut text);
        if text.is_null() {
            return format!("{result:?}");
        }
        format!("{} ({result:?})", CStr::from_ptr(text).to_string_lossy())
    }
}

/// An initialised driver that is new enough and has a device. It stays loaded until the process ends.
#[derive(Clone, Copy)]
pub(super) struct Driver {
    pub(super) version: Version,
    pub(super) devices: c_int,
    event_elapsed_time: unsafe extern "C" fn(milliseconds: *mut f32, sys::CUevent, sys::CUevent) -> CUresult,
    // Only the simulator exports the next four. The first two let it catch an access that strays from one tensor into
    // the next.
    declare_extents: Option<unsafe extern "C" fn(count: usize, bytes: *const u64)>,
    declare_tensor: Option<unsafe extern "C" fn(address: u64, bytes: u64)>,
    sample_blocks: Option<extern "C" fn(first: u32, end: u32, is_whole: bool)>,
    launch_counts: Option<unsafe extern "C" fn(totals: *mut Totals, params: usize, reads: *mut Reads) -> CUresult>,
}

/// The simulator's totals for a launch. The fields must match the simulator's own struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub working_blocks: u64,
    pub tensor_multiply_adds: u64,
    pub scalar_multiply_adds: u64,
    pub written_bytes: u64,
    /// The passes through shared memory that bank conflicts added. `least_passes` counts those that were needed anyway.
    pub conflict_passes: u64,
    pub least_passes: u64,
    /// The worst bank conflict in a loop that waits for copies and does matmuls, or 0 if there is no such loop.
    pub main_loop_ways: u64,
}

/// The simulator's counts of reads from one range of global memory. The fields must match the simulator's own struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Reads {
    pub requested_bytes: u64,
    /// The bytes of the memory sectors that each request touched, summed over the requests.
    pub fetched_bytes: u64,
    /// The bytes of the sectors that were touched at all, each counted once.
    pub distinct_bytes: u64,
}

/// A GPU that the driver lists.
pub(super) struct Device {
    pub(super) handle: sys::CUdevice,
    pub(super) name: String,
    pub(super) sm: u16,
    pub(super) total_bytes: u64,
}

impl Driver {
    /// The newest CUDA version that the driver supports. Asking does not initialise it.
    pub(super) fn version() -> Result<Version> {
        require(library()?, &[symbol::cuDriverGetVersion, symbol::cuGetErrorString])?;
        let mut number = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDriverGetVersion(&mut number))? };
        Ok(Version::new(number.unsigned_abs() / 1000, number.unsigned_abs() % 1000 / 10))
    }

    pub(super) fn load() -> Result<Self> {
        // An old driver may lack other functions, and its age is the better thing to report.
        let (library, version, mut devices) = (library()?, Self::version()?, 0);
        if version < OLDEST_VERSION {
            return Err(CudaError::OldDriver { version }.into());
        }
        require(library, symbol::ALL)?;
        // SAFETY: the pointer is to a local, and the functions have these signatures wherever they exist.
        unsafe {
            let event_elapsed_time = *library
                .get(EVENT_ELAPSED_TIME)
                .map_err(|_| CudaError::MissingSymbol { symbol: EVENT_ELAPSED_TIME })?;
            call!(cuInit(0))?;
            call!(cuDeviceGetCount(&mut devices))?;
            let declare_extents = library.get("dscsimDeclareExtents").ok().map(|function| *function);
            let declare_tensor = library.get("dscsimDeclareTensor").ok().map(|function| *function);
            let sample_blocks = library.get("dscsimSampleBlocks").ok().map(|function| *function);
            let launch_counts = library.get("dscsimLaunchCounts").ok().map(|function| *function);
            let driver = Self {
                version,
                devices,
                event_elapsed_time,
                declare_extents,
                declare_tensor,
                sample_blocks,
                launch_counts,
            };
            if devices > 0 { Ok(driver) } else { Err(CudaError::NoDevice.into()) }
        }
    }

    /// The device of a rank. A launcher may have made only one GPU visible to each rank of a machine. If that is the
    /// same GPU for several ranks, NCCL refuses them.
    pub(super) fn device_at(self, LocalRank { local_rank, local_ranks, .. }: LocalRank) -> Result<Device> {
        match self.devices as usize {
            1 if env::var_os("CUDA_VISIBLE_DEVICES").is_some() => self.device(0),
            devices if devices < local_ranks => Err(CudaError::TooFewDevices { ranks: local_ranks, devices }.into()),
            _ => self.device(local_rank as c_int),
        }
    }

    /// The `nth` of the devices that layers are split over, which are the first `wanted` that the driver lists.
    pub(super) fn device_of_split(self, nth: usize, wanted: usize) -> Result<Device> {
        match self.devices as usize {
            devices if devices < wanted => Err(CudaError::TooFewForSplit { wanted, devices }.into()),
            _ => self.device(nth as c_int),
        }
    }

    pub(super) fn device(self, ordinal: c_int) -> Result<Device> {
        use CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
        };
        let (mut handle, mut major, mut minor, mut total, mut name) = (0, 0, 0, 0, [0u8; 256]);
        // SAFETY: the pointers are to locals, and the name's length is given.
        unsafe {
            call!(cuDeviceGet(&mut handle, ordinal))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, handle))?;
            call!(cuDeviceGetAttribute(&mut major, MAJOR, handle))?;
            call!(cuDeviceGetAttribute(&mut minor, MINOR, handle))?;
            call!(cuDeviceTotalMem_v2(&mut total, handle))?;
        }
        let name = CStr::from_bytes_until_nul(&name).map_or(&name[..], CStr::to_bytes);
        Ok(Device {
            handle,
            name: String::from_utf8_lossy(name).into_owned(),
            sm: (major * 10 + minor) as u16,
            total_bytes: total as u64,
        })
    }

    /// Whether a device has no memory of its own, and uses its host's.
    pub(super) fn is_unified(self, device: &Device) -> Result<bool> {
        let mut value = 0;
        // SAFETY: the pointer is to a local, and the device is the driver's.
        unsafe {
            call!(cuDeviceGetAttribute(&mut value, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED, device.handle))?
        };
        Ok(value != 0)
    }

    /// The time from one event to another.
    ///
    /// # Safety
    /// Both must be alive.
    pub(super) unsafe fn seconds_between(self, start: sys::CUevent, end: sys::CUevent) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: the caller meets this function's conditions, and the pointer is to a local.
        check(EVENT_ELAPSED_TIME, unsafe { (self.event_elapsed_time)(&mut milliseconds, start, end) })?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    /// Tells the simulator how many bytes each parameter of this thread's next launch may access: 0 for a parameter
    /// that is not an address.
    pub(super) fn declare_extents(self, bytes: &[u64]) {
        if let Some(declare) = self.declare_extents {
            // SAFETY: it reads `count` numbers before it returns.
            unsafe { declare(bytes.len(), bytes.as_ptr()) };
        }
    }

    pub(super) fn can_sample(self) -> bool {
        self.sample_blocks.is_some() && self.launch_counts.is_some()
    }

    /// Has the simulator run only these thread blocks of this thread's next launch: all of them if `is_whole`, and
    /// otherwise only a few.
    pub(super) fn sample_blocks(self, blocks: Range<u32>, is_whole: bool) {
        self.sample_blocks.expect("the driver can sample")(blocks.start, blocks.end, is_whole);
    }

    /// The simulator's counts for the last launch, which must have used [`Self::sample_blocks`]: its totals, the reads
    /// through each of its `params`, and lastly the reads through no parameter.
    pub(super) fn launch_counts(self, params: usize) -> Result<(Totals, Vec<Reads>)> {
        let (mut totals, mut reads) = (Totals::default(), vec![Reads::default(); params + 1]);
        // SAFETY: there is room for what it writes.
        let status =
            unsafe { self.launch_counts.expect("the driver can sample")(&mut totals, params, reads.as_mut_ptr()) };
        check("dscsimLaunchCounts", status).map(|()| (totals, reads))
    }

    /// Tells the simulator of a tensor whose address kernels may load from a table.
    pub(super) fn declare_tensor(self, address: u64, bytes: u64) {
        if let Some(declare) = self.declare_tensor {
            // SAFETY: it only records the numbers.
            unsafe { declare(address, bytes) };
        }
    }
}

fn library() -> Result<&'static Library, CudaError> {
    match env::var_os("DSC_CUDA_DRIVER").filter(|path| !path.is_empty()) {
        Some(path) => named_library(&path),
        None => library_of_cudarc().ok_or(CudaError::NoDriver),
    }
}

fn require(library: &Library, symbols: &[&'static str]) -> Result<(), CudaError> {
    let missing = symbols.iter().find(|symbol| address_of(library, symbol).is_none());
    missing.map_or(Ok(()), |symbol| Err(CudaError::MissingSymbol { symbol }))
}

/// Opens the driver library at `path`. cudarc takes no path, but the dynamic loader gives it a library that is already
/// open under a name that it asks for.
fn named_library(path: &OsStr) -> Result<&'static Library, CudaError> {
    let refusal = |cause| CudaError::NamedDriver { path: path.display().to_string(), cause };
    // SAFETY: the user vouches for the library, whose initialisers now run.
    let named = unsafe { Library::new(path) }
        .map_err(|error| refusal(error.source().map_or_else(|| error.to_string(), ToString::to_string)))?;
    let entry = address_of(&named, symbol::cuInit).ok_or_else(|| refusal("it has no function cuInit".to_owned()))?;
    mem::forget(named);
    library_of_cudarc().filter(|library| address_of(library, symbol::cuInit) == Some(entry)).ok_or_else(|| {
        refusal("it is not what the name libcuda.so leads to; put its folder first in LD_LIBRARY_PATH".to_owned())
    })
}

fn library_of_cudarc() -> Option<&'static Library> {
    // SAFETY: loading NVIDIA's driver has no preconditions.
    unsafe { sys::is_culib_present().then(|| sys::culib()) }
}

fn address_of(library: &Library, symbol: &str) -> Option<*const c_void> {
    // SAFETY: the address is only compared.
    unsafe { library.get(symbol).ok().map(|address| *address) }
}
