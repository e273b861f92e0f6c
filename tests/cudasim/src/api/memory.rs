//! The driver's entry points for allocating, copying and filling memory.

use super::{Handle, Out, in_context};
use crate::driver::{Place, Work};
use crate::error::Status;

const DEFAULT_STREAM: Handle = 0;

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    in_context(|context| {
        free.set(context.memory.free_bytes() as usize)?;
        total.set(context.memory.capacity as usize)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) -> Status {
    in_context(|context| address.set(context.allocate(bytes, false)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> Status {
    in_context(|context| context.free(address, false))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(host: Out<*mut u8>, bytes: usize, _flags: u32) -> Status {
    in_context(|context| host.set(context.allocate(bytes, true)? as *mut u8))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(host: *mut u8) -> Status {
    in_context(|context| context.free(host as u64, true))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) -> Status {
    // SAFETY: the API requires `from` to point to `bytes` bytes.
    in_context(|context| unsafe { context.copy(Place::Device(to), Place::Host(from), bytes, stream) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Status {
    // SAFETY: the API requires `to` to have room for `bytes` bytes.
    in_context(|context| unsafe { context.copy(Place::Host(to), Place::Device(from), bytes, stream) })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) -> Status {
    // SAFETY: neither place is on the host.
    in_context(|context| unsafe { context.copy(Place::Device(to), Place::Device(from), bytes, stream) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) -> Status {
    // SAFETY: the API requires `from` to point to `bytes` bytes.
    unsafe { copy_and_wait(Place::Device(to), Place::Host(from), bytes) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) -> Status {
    // SAFETY: the API requires `to` to have room for `bytes` bytes.
    unsafe { copy_and_wait(Place::Host(to), Place::Device(from), bytes) }
}

unsafe fn copy_and_wait(to: Place, from: Place, bytes: usize) -> Status {
    in_context(|context| {
        // SAFETY: both callers pass on the API's requirement that a place on the host has `bytes` bytes.
        unsafe { context.copy(to, from, bytes, DEFAULT_STREAM) }?;
        context.synchronize_stream(DEFAULT_STREAM)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Handle) -> Status {
    in_context(|context| {
        context.memory.exactly(to, bytes)?;
        context.submit(stream, Work::Fill { to, value, bytes })
    })
}

/// Marks a tensor within an allocation. If a kernel loads an address in that tensor from memory, it may reach only the
/// tensor through it.
#[unsafe(no_mangle)]
pub extern "C" fn dscsimDeclareTensor(address: u64, bytes: u64) {
    let _ = in_context(|context| {
        context.memory.exactly(address, bytes as usize)?;
        context.memory.declare_tensor(address, bytes);
        Ok(())
    });
}
