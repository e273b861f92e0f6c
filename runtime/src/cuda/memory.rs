//! Memory that the driver allocates: device memory, and page-locked memory on the host.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys;

use super::context::{Context, DeviceRange, Owned, Stream};
use super::driver::call;
use crate::error::Result;
use crate::region::Plain;

/// The alignment of everything within an allocation. It is the driver's own, and is enough for any load instruction.
pub(super) const ALIGNMENT: usize = 256;

/// Device memory, which starts out undefined.
pub(super) struct Allocation {
    address: Owned<sys::CUdeviceptr>,
    bytes: usize,
}

impl Allocation {
    pub(super) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a local, which then holds a new allocation.
        unsafe {
            call!(cuMemAlloc_v2(&mut address, bytes))?;
            Ok(Self { address: Owned::new(context, address, sys::cuMemFree_v2), bytes })
        }
    }

    /// Allocates device memory, and adds it to `held`, which keeps it alive.
    pub(super) fn held(stream: &Stream, bytes: usize, held: &mut Vec<Self>) -> Result<DeviceRange> {
        held.push(Self::new(stream.context(), bytes)?);
        Ok(held[held.len() - 1].range())
    }

    /// Like [`Self::held`], but fills the memory with a copy of `contents`.
    pub(super) fn holding<T>(stream: &Stream, contents: &[T], held: &mut Vec<Self>) -> Result<DeviceRange> {
        let range = Self::held(stream, size_of_val(contents), held)?;
        // SAFETY: a copy from ordinary memory has read it when its call returns.
        unsafe { stream.upload(contents, range)? };
        Ok(range)
    }

    pub(super) fn range(&self) -> DeviceRange {
        DeviceRange { address: self.address.raw, bytes: self.bytes as u64 }
    }
}

impl DeviceRange {
    /// Declares the range to the simulator as a tensor, and returns its address for a table that kernels load from.
    pub(super) fn declared(self, stream: &Stream) -> u64 {
        stream.context().driver.declare_tensor(self.address, self.bytes);
        self.address
    }
}

/// Zeroed, page-locked host memory, which the device can copy while the host does something else.
pub(super) struct Pinned<T> {
    start: Owned<*mut c_void>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Plain> Pinned<T> {
    pub(super) fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let (mut start, bytes) = (ptr::null_mut(), len * size_of::<T>());
        // SAFETY: the pointer is to a local, which then holds a new allocation of `bytes`.
        unsafe {
            call!(cuMemHostAlloc(&mut start, bytes, 0))?;
            start.cast::<u8>().write_bytes(0, bytes);
            Ok(Self { start: Owned::new(context, start, sys::cuMemFreeHost), len, element: PhantomData })
        }
    }
}

impl<T: Plain> Deref for Pinned<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is ours, aligned and initialised, and any bits are a `T`.
        unsafe { slice::from_raw_parts(self.start.raw.cast(), self.len) }
    }
}

impl<T: Plain> DerefMut for Pinned<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the memory is valid for the reasons in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.raw.cast(), self.len) }
    }
}
