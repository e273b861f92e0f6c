//! Allocating, copying and filling memory.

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

/// Refused during capture, because the simulator's graphs have no allocation nodes.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync(address: Out<u64>, bytes: usize, _stream: Handle) -> Status {
    cuMemAlloc_v2(address, bytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(address: u64, _stream: Handle) -> Status {
    cuMemFree_v2(address)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(host: Out<*mut u8>, bytes: usize, _flags: u32) -> Status {
    in_context(|context| host.set(context.allocate(bytes, true)? as *mut u8))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocHost_v2(host: Out<*mut u8>, bytes: usize) -> Status {
    cuMemHostAlloc(host, bytes, 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(host: *mut u8) -> Status {
    in_context(|context| context.free(host as u64, true))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle) -> Status {
    // SAFETY: the caller's promise.
    in_context(|context| unsafe { context.copy(Place::Device(to), Place::Host(from), bytes, stream) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle) -> Status {
    // SAFETY: the caller's promise.
    in_context(|context| unsafe { context.copy(Place::Host(to), Place::Device(from), bytes, stream) })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) -> Status {
    // SAFETY: neither place is on the host.
    in_context(|context| unsafe { context.copy(Place::Device(to), Place::Device(from), bytes, stream) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, bytes: usize) -> Status {
    // SAFETY: the caller's promise.
    unsafe { copy_and_wait(Place::Device(to), Place::Host(from), bytes) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, bytes: usize) -> Status {
    // SAFETY: the caller's promise.
    unsafe { copy_and_wait(Place::Host(to), Place::Device(from), bytes) }
}

unsafe fn copy_and_wait(to: Place, from: Place, bytes: usize) -> Status {
    in_context(|context| {
        // SAFETY: the caller's promise.
        unsafe { context.copy(to, from, bytes, DEFAULT_STREAM) }?;
        context.synchronize_stream(DEFAULT_STREAM)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle) -> Status {
    fill(to, [value; 4], count, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8_v2(to: u64, value: u8, count: usize) -> Status {
    fill(to, [value; 4], count, DEFAULT_STREAM)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) -> Status {
    if !to.is_multiple_of(4) {
        return in_context(|_| Err(Status::InvalidValue.because(format!("{to:#x} is misaligned for 32-bit values"))));
    }
    fill(to, value.to_le_bytes(), count.saturating_mul(4), stream)
}

fn fill(to: u64, pattern: [u8; 4], bytes: usize, stream: Handle) -> Status {
    in_context(|context| {
        context.memory.exactly(to, bytes)?;
        context.submit(stream, Work::Fill { to, pattern, bytes })
    })
}

/// Marks a tensor within an allocation. An address in it that a kernel loads from memory may then reach only it.
#[unsafe(no_mangle)]
pub extern "C" fn dscsimDeclareTensor(address: u64, bytes: u64) {
    let _ = in_context(|context| {
        context.memory.exactly(address, bytes as usize)?;
        context.memory.declare_tensor(address, bytes);
        Ok(())
    });
}
