//! The driver's entry points for initialisation, devices and contexts.

use std::ffi::c_char;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{CONTEXTS, CURRENT, Handle, Out, config_of, context_of, contexts, in_context, report};
use crate::config::{Config, DEFAULT_SHARED_BYTES, MAX_BLOCK, MAX_GRID, MAX_THREADS};
use crate::driver::{Context, Counter};
use crate::error::{Status, describe};

/// The count that [`dscsimContextsMade`] reports.
static CONTEXTS_MADE: AtomicU64 = AtomicU64::new(0);

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> Status {
    report(|| {
        let config = Config::from_environment()?;
        if config.devices == 0 {
            return Err(Status::NoDevice.because("DSC_CUDASIM asks for no devices"));
        }
        CONTEXTS.get_or_init(|| (0..config.devices).map(|_| Mutex::new(Context::new(config))).collect());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    report(|| version.set(Config::from_environment()?.driver_version))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(code: u32, text: Out<*const c_char>) -> Status {
    describe(code).map_or(Status::InvalidValue, |known| report(|| text.set(known.as_ptr())))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    report(|| count.set(contexts()?.len() as i32))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    report(|| config_of(ordinal).and_then(|_| device.set(ordinal)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, capacity: i32, device: i32) -> Status {
    report(|| {
        let mut text = format!("dsc CUDA simulator (sm_{})", config_of(device)?.chip.sm).into_bytes();
        if capacity < 1 {
            return Err(Status::InvalidValue.because("there is no room for the name"));
        }
        text.truncate(capacity as usize - 1);
        text.push(0);
        // SAFETY: the caller has room for `capacity` bytes.
        unsafe { name.copy_from(text.as_ptr().cast(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> Status {
    report(|| bytes.set(config_of(device)?.memory_bytes as usize))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> Status {
    report(|| {
        let chip = config_of(device)?.chip;
        value.set(match attribute {
            1 => MAX_THREADS,
            2..=4 => MAX_BLOCK[attribute as usize - 2],
            5..=7 => MAX_GRID[attribute as usize - 5],
            8 => DEFAULT_SHARED_BYTES as u32,
            // This attribute is the warp size.
            10 => 32,
            16 => chip.multiprocessors,
            18 => chip.is_integrated().into(),
            // These say that the device can map host memory, and has unified addresses.
            19 | 41 => 1,
            75 => chip.sm / 10,
            76 => chip.sm % 10,
            97 => chip.max_shared_bytes as u32,
            // This says that the device has memory pools.
            115 => 1,
            _ => return Err(Status::InvalidValue.because(format!("the simulator has no device attribute {attribute}"))),
        } as i32)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Status {
    report(|| {
        let mut held = context_of(device)?;
        CONTEXTS_MADE.fetch_add((held.references == 0).into(), Ordering::Relaxed);
        held.references += 1;
        context.set(device as Handle + 1)
    })
}

/// Releases a device's primary context. The last release frees all that the context holds, and clears its fault.
#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    report(|| {
        let mut context = context_of(device)?;
        match context.references {
            0 => return Err(Status::InvalidContext.because("the context was released more often than retained")),
            1 => *context = Context::new(context.config),
            _ => context.references -= 1,
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    report(|| contexts().and_then(|_| context.set(CURRENT.get())))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    report(|| {
        if context > contexts()?.len() {
            return Err(Status::InvalidContext.because(format!("{context:#x} is no context")));
        }
        CURRENT.set(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> Status {
    in_context(Context::synchronize)
}

/// Gives the process's totals of kernel launches outside graphs, graph launches, device allocations, host allocations,
/// bytes to the device and bytes from it, and two zeros.
#[unsafe(no_mangle)]
pub extern "C" fn dscsimCounters(totals: Out<[u64; 8]>) {
    let _ = report(|| totals.set(Counter::report()));
}

/// How often this process has retained a context that nobody held, which a real driver then has to make anew.
#[unsafe(no_mangle)]
pub extern "C" fn dscsimContextsMade() -> u64 {
    CONTEXTS_MADE.load(Ordering::Relaxed)
}
