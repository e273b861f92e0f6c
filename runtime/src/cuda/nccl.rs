//! Collectives between GPUs, through NCCL.
//!
//! The functions are looked up in the chosen file itself, because cudarc's loader takes no path, and panics on a
//! missing symbol.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, ptr, thread};

use cudarc::nccl::sys::ncclDataType_t::{self, ncclFloat32, ncclUint8};
use cudarc::nccl::sys::ncclRedOp_t::{self, ncclSum};
use cudarc::nccl::sys::{cudaStream_t, ncclComm_t, ncclUniqueId};
use dsc_abi::ParallelConfig;
use dsc_abi::cuda::installed_libraries;
use libloading::Library;

use super::context::{DeviceRange, Stream};
use crate::comm::{Alarm, CollectiveCall, Connection, Kind};
use crate::error::{CudaError, Result};

/// An `ncclResult_t`. It is a plain number, as a later NCCL may have more values than cudarc knows.
type Status = u32;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Nccl {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
            _library: Library,
        }

        impl Nccl {
            /// Looks up the functions in `library`.
            ///
            /// # Safety
            /// The library's functions must have NCCL's signatures.
            unsafe fn bind(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: the caller meets this function's conditions, and the library stays loaded.
                Ok(Self { $($name: unsafe { *library.get(stringify!($name))? },)* _library: library })
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int) -> Status;
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> Status;
    ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status;
    ncclCommGetAsyncError(ncclComm_t, *mut Status) -> Status;
    ncclCommAbort(ncclComm_t) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
    ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) -> Status;
    ncclBroadcast(*const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;
    ncclReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, cudaStream_t) -> Status;
}

impl Nccl {
    /// Loads the library that `DSC_NCCL` names, or else the system's, or else the first in the usual places.
    fn load() -> Result<&'static Self, CudaError> {
        static LOADED: OnceLock<Result<Nccl, String>> = OnceLock::new();
        let open = |path: &Path| {
            // SAFETY: this is NVIDIA's library, or one that the user named as such. Its initialisers now run.
            let bound = unsafe { Library::new(path).and_then(|library| Self::bind(library)) };
            bound.map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
        };
        let load = || match env::var_os("DSC_NCCL").filter(|path| !path.is_empty()) {
            Some(named) => open(named.as_ref()),
            None => open("libnccl.so.2".as_ref()).or_else(|cause| {
                let next = |found: Result<Self, String>, path: &PathBuf| found.or_else(|_| open(path));
                installed_libraries("libnccl.so").iter().fold(Err(cause), next)
            }),
        };
        LOADED.get_or_init(load).as_ref().map_err(|cause| CudaError::NoNccl { cause: cause.clone() })
    }

    fn check(&self, call: &'static str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static C string for any number.
        let cause = unsafe { CStr::from_ptr((self.ncclGetErrorString)(status)) }.to_string_lossy().into_owned();
        Err(CudaError::Nccl { call, cause }.into())
    }
}

/// The version of the NCCL that several GPUs would use: 22803 for 2.28.3. It needs no GPU.
pub fn nccl_version() -> Result<u32> {
    let (nccl, mut version) = (Nccl::load()?, 0);
    // SAFETY: the pointer is to a local.
    nccl.check("ncclGetVersion", unsafe { (nccl.ncclGetVersion)(&mut version) })?;
    Ok(version as u32)
}

/// The number of ranks in a collective within a group, and in one across groups.
fn sizes(layout: ParallelConfig) -> [usize; 2] {
    [layout.tp, if layout.ep > 1 { layout.dp } else { 1 }]
}

/// The memory to leave for NCCL on each GPU. It is a generous guess, as NCCL does not say.
pub fn nccl_bytes(layout: ParallelConfig) -> u64 {
    const COMMUNICATOR_BYTES: u64 = 400_000_000;
    COMMUNICATOR_BYTES * sizes(layout).iter().filter(|&&ranks| ranks > 1).count() as u64
}

/// Fails if the ranks of `layout` need NCCL and there is none.
pub(crate) fn ensure_nccl(layout: ParallelConfig) -> Result<()> {
    if sizes(layout) != [1, 1] {
        Nccl::load()?;
    }
    Ok(())
}

/// New NCCL ids for [`Connection::ids`]. A communicator of a single rank gets an empty id.
pub(crate) fn communicator_ids(layout: ParallelConfig) -> Result<Vec<Vec<u8>>> {
    let id = |ranks: usize| {
        if ranks == 1 {
            return Ok(Vec::new());
        }
        let (nccl, mut id) = (Nccl::load()?, ncclUniqueId { internal: [0; 128] });
        // SAFETY: the pointer is to a local.
        nccl.check("ncclGetUniqueId", unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
        Ok(id.internal.iter().flat_map(|byte| byte.to_ne_bytes()).collect())
    };
    let [within, across] = sizes(layout);
    std::iter::repeat_n(within, layout.dp).chain(std::iter::repeat_n(across, layout.tp)).map(id).collect()
}

/// One rank's communicators.
pub(super) struct Communicators {
    nccl: &'static Nccl,
    /// The communicator within the rank's group, and the one across groups. Each is null if it has no other rank.
    handles: [ncclComm_t; 2],
    group: usize,
    alarm: Alarm,
}

// SAFETY: NCCL lets any one thread at a time use a communicator.
unsafe impl Send for Communicators {}

impl Communicators {
    /// Creates the rank's communicators, if it needs any, and returns when the other ranks have joined too. The rank's
    /// context must be bound.
    pub(super) fn join(layout: ParallelConfig, rank: usize, connection: &Connection<'_>) -> Result<Option<Self>> {
        if sizes(layout) == [1, 1] {
            return Ok(None);
        }
        let (nccl, group, place) = (Nccl::load()?, rank / layout.tp, rank % layout.tp);
        let mut joined = Self { nccl, handles: [ptr::null_mut(); 2], group, alarm: connection.alarm.clone() };
        let locals = [(group, place), (layout.dp + place, group)];
        for ((handle, ranks), (id, own)) in joined.handles.iter_mut().zip(sizes(layout)).zip(locals) {
            if ranks > 1 {
                let internal = std::array::from_fn(|byte| c_char::from_ne_bytes([connection.ids[id][byte]]));
                // SAFETY: the pointer is to a field, and the id is one of NCCL's.
                let status =
                    unsafe { (nccl.ncclCommInitRank)(handle, ranks as c_int, ncclUniqueId { internal }, own as c_int) };
                nccl.check("ncclCommInitRank", status)?;
            }
        }
        Ok(Some(joined))
    }

    /// Enqueues `calls` as one NCCL group.
    ///
    /// # Safety
    /// The `arena` must be alive until the stream has run them.
    pub(super) unsafe fn enqueue(
        &self,
        mut calls: impl Iterator<Item = CollectiveCall>,
        arena: DeviceRange,
        stream: &Stream,
    ) -> Result<()> {
        let (nccl, [within, across], stream) = (self.nccl, self.handles, stream.raw().cast());
        let enqueue = |CollectiveCall { kind, from, to, bytes }| {
            let (is_root, floats) = (|root| root == self.group, bytes / size_of::<f32>());
            let at = |offset, is_used: bool| arena.part(offset, if is_used { bytes } else { 0 }).address as *mut c_void;
            // SAFETY: the parts that this rank uses lie within the arena.
            unsafe {
                match kind {
                    Kind::AllReduce => nccl.check(
                        "ncclAllReduce",
                        (nccl.ncclAllReduce)(
                            at(from, true),
                            at(to, true),
                            floats,
                            ncclFloat32,
                            ncclSum,
                            within,
                            stream,
                        ),
                    ),
                    Kind::Broadcast { root } => nccl.check(
                        "ncclBroadcast",
                        (nccl.ncclBroadcast)(
                            at(from, is_root(root)),
                            at(to, true),
                            bytes,
                            ncclUint8,
                            root as c_int,
                            across,
                            stream,
                        ),
                    ),
                    Kind::Reduce { root } => nccl.check(
                        "ncclReduce",
                        (nccl.ncclReduce)(
                            at(from, true),
                            at(to, is_root(root)),
                            floats,
                            ncclFloat32,
                            ncclSum,
                            root as c_int,
                            across,
                            stream,
                        ),
                    ),
                }
            }
        };
        // SAFETY: the group is ended whatever happens in it.
        unsafe {
            nccl.check("ncclGroupStart", (nccl.ncclGroupStart)())?;
            calls.try_for_each(enqueue).and(nccl.check("ncclGroupEnd", (nccl.ncclGroupEnd)()))
        }
    }

    /// Like [`Stream::wait`], but gives up when a rank or a connection fails, as a collective would then never end.
    pub(super) fn wait(&self, stream: &Stream) -> Result<()> {
        while !stream.is_idle()? {
            self.alarm.check()?;
            for &handle in self.handles.iter().filter(|handle| !handle.is_null()) {
                let mut status = 0;
                // SAFETY: the communicator is alive, and the pointer is to a local.
                let asked = unsafe { (self.nccl.ncclCommGetAsyncError)(handle, &mut status) };
                self.nccl.check("ncclCommGetAsyncError", if asked == 0 { status } else { asked })?;
            }
            thread::yield_now();
        }
        Ok(())
    }
}

impl Drop for Communicators {
    /// Aborts the communicators, which unlike destroying them ends any collective that is waiting. Both aborts share
    /// one NCCL group call, since an abort alone waits for the device, and so for the other's collective.
    fn drop(&mut self) {
        // SAFETY: the communicators are alive, and are not used again.
        unsafe {
            (self.nccl.ncclGroupStart)();
            for &handle in self.handles.iter().filter(|handle| !handle.is_null()) {
                (self.nccl.ncclCommAbort)(handle);
            }
            (self.nccl.ncclGroupEnd)();
        }
    }
}
