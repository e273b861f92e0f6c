//! An open CUDA context, the handles that it owns, and the stream that orders work on the device.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::{self, CUresult, CUstream_flags, CUstreamCaptureMode};

use super::driver::{Device, Driver, call, check, symbol};
use crate::error::Result;
use crate::host::available_memory;

/// The contexts that are kept alive while nothing uses them. See [`Context::park`].
static PARKED: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());

/// A reference to a device's primary context. A thread must [`bind`](Self::bind) it before any other call.
pub(super) struct Context {
    pub(super) driver: Driver,
    device: sys::CUdevice,
    raw: sys::CUcontext,
    /// For a device with unified memory, the most of its host's memory that it can use.
    unified_bytes: Option<u64>,
}

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: the reason for `Send` holds for several threads at once too.
unsafe impl Sync for Context {}

impl Context {
    /// Retains the device's primary context, and binds it to this thread.
    pub(super) fn new(driver: Driver, device: &Device) -> Result<Arc<Self>> {
        let (mut raw, unified_bytes) = (ptr::null_mut(), driver.is_unified(device)?.then_some(device.total_bytes));
        // SAFETY: the pointer is to a local, and the device is the driver's.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, device.handle))? };
        let context = Arc::new(Self { driver, device: device.handle, raw, unified_bytes });
        PARKED.lock().unwrap_or_else(PoisonError::into_inner).retain(|parked| parked.device != device.handle);
        context.bind()?;
        Ok(context)
    }

    /// Keeps the context alive until the device is next opened. The driver destroys a context that nobody holds, and
    /// making one takes a large part of a second.
    pub(super) fn park(self: Arc<Self>) {
        PARKED.lock().unwrap_or_else(PoisonError::into_inner).push(self);
    }

    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    /// The memory that could be allocated now.
    pub(super) fn free_bytes(&self) -> Result<u64> {
        // With unified memory the driver counts cached files as used, although the system drops them on demand. A model
        // that has just been downloaded would be refused because of its own files.
        if let Some((most, available)) = self.unified_bytes.and_then(|most| Some((most, available_memory()?))) {
            return Ok(available.min(most));
        }
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free as u64)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this pairs with the retain in `new`, and everything that was made in the context is gone.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

/// A handle that is given back to the driver when it is dropped.
pub(super) struct Owned<T: Copy> {
    pub(super) raw: T,
    release: unsafe fn(T) -> CUresult,
    context: Arc<Context>,
}

// SAFETY: the driver's handles belong to a context, not to a thread.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: the reason for `Send` holds for several threads at once too.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Owned<T> {
    /// Takes ownership of a handle.
    ///
    /// # Safety
    /// `raw` must have been made in `context`, `release` must be the function that destroys it, and nothing else may
    /// destroy it.
    pub(super) unsafe fn new(context: &Arc<Context>, raw: T, release: unsafe fn(T) -> CUresult) -> Self {
        Self { raw, release, context: Arc::clone(context) }
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // A failure is ignored, since after a fault every call fails, and the fault has been reported.
        let _ = self.context.bind();
        // SAFETY: the caller of `new` promised that `release` is for this handle, and that nothing else destroys it.
        let _ = unsafe { (self.release)(self.raw) };
    }
}

/// A range of device memory. One with no bytes carries a plain number as a kernel's argument.
#[derive(Clone, Copy)]
pub(super) struct DeviceRange {
    pub(super) address: u64,
    pub(super) bytes: u64,
}

impl DeviceRange {
    pub(super) fn number(value: usize) -> Self {
        Self { address: value as u64, bytes: 0 }
    }

    pub(super) fn part(self, offset: usize, bytes: usize) -> Self {
        assert!((offset + bytes) as u64 <= self.bytes, "the part lies within the whole");
        Self { address: self.address + offset as u64, bytes: bytes as u64 }
    }
}

/// An instantiated CUDA graph: recorded work that is launched with one call.
pub(super) struct Graph(Owned<sys::CUgraphExec>);

/// A CUDA stream. Work runs in the order in which it is enqueued, and has finished once [`Stream::wait`] returns.
pub(super) struct Stream(Owned<sys::CUstream>);

impl Stream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local, which then holds a new stream.
        unsafe {
            call!(cuStreamCreate(&mut raw, CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            Ok(Self(Owned::new(context, raw, sys::cuStreamDestroy_v2)))
        }
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(super) fn raw(&self) -> sys::CUstream {
        self.0.raw
    }

    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    pub(super) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.raw()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check(symbol::cuStreamQuery, result).map(|()| true),
        }
    }

    /// Enqueues a copy from the host to the start of `target`.
    ///
    /// # Safety
    /// Both must be alive, and `source` unchanged, until the copy has run.
    pub(super) unsafe fn upload<T>(&self, source: &[T], target: DeviceRange) -> Result<()> {
        let (address, bytes) = (target.part(0, size_of_val(source)).address, size_of_val(source));
        // SAFETY: both ranges have that many bytes.
        unsafe { call!(cuMemcpyHtoDAsync_v2(address, source.as_ptr().cast::<c_void>(), bytes, self.raw())) }
    }

    /// Enqueues a copy from the start of `source` to the host.
    ///
    /// # Safety
    /// Both must be alive, and `target` unused, until the copy has run. Any bits must be a `T`.
    pub(super) unsafe fn download<T>(&self, source: DeviceRange, target: &mut [T]) -> Result<()> {
        let (address, bytes) = (source.part(0, size_of_val(target)).address, size_of_val(target));
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: both ranges have that many bytes.
        unsafe { call!(cuMemcpyDtoHAsync_v2(target.as_mut_ptr().cast::<c_void>(), address, bytes, self.raw())) }
    }

    /// Enqueues a copy between two ranges of device memory that have one size and do not overlap.
    ///
    /// # Safety
    /// Both must be alive until the copy has run.
    pub(super) unsafe fn copy(&self, source: DeviceRange, target: DeviceRange) -> Result<()> {
        assert_eq!(source.bytes, target.bytes);
        // SAFETY: both ranges have that many bytes.
        unsafe { call!(cuMemcpyDtoDAsync_v2(target.address, source.address, source.bytes as usize, self.raw())) }
    }

    /// Records, and does not run, the work that `enqueue` puts on this stream.
    pub(super) fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut recorded, mut launchable) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is alive, the pointers are to locals, and each handle is owned once it has been made.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.raw(), CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let enqueued = enqueue();
            let ended = call!(cuStreamEndCapture(self.raw(), &mut recorded))
                .map(|()| Owned::new(self.context(), recorded, sys::cuGraphDestroy));
            let recorded = enqueued.and(ended)?;
            call!(cuGraphInstantiateWithFlags(&mut launchable, recorded.raw, 0))?;
            let graph = Graph(Owned::new(self.context(), launchable, sys::cuGraphExecDestroy));
            call!(cuGraphUpload(launchable, self.raw()))?;
            Ok(graph)
        }
    }

    /// Launches a recorded graph.
    ///
    /// # Safety
    /// It must be safe to enqueue again all that the graph recorded.
    pub(super) unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuGraphLaunch(graph.0.raw, self.raw())) }
    }
}
