//! The entry points of the CUDA driver API and of NCCL that the simulator has, and its own, which begin with `dscsim`.
//!
//! # Safety
//! Each function asks of its pointers what NVIDIA's reference does.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod device;
mod execution;
mod launch;
mod memory;
mod nccl;

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

pub use self::device::*;
pub use self::execution::*;
pub use self::launch::*;
pub use self::memory::*;
pub use self::nccl::*;
use crate::config::Config;
use crate::driver::Context;
pub use crate::driver::Handle;
use crate::error::{Result, Status};

/// The primary context of each device, once the driver is initialised.
static CONTEXTS: OnceLock<Vec<Mutex<Context>>> = OnceLock::new();

thread_local! {
    /// The handle of the thread's context, which is one more than its device's ordinal, or 0 if it has none.
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
    static LAST_REPORT: RefCell<String> = const { RefCell::new(String::new()) };
}

/// The explanation of this thread's last failed call, as it was printed.
pub fn last_report() -> String {
    LAST_REPORT.with_borrow(String::clone)
}

/// A pointer parameter through which an entry point returns a result. It may be null.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut std::mem::MaybeUninit<T>>);

impl<'a, T: Copy> From<&'a mut T> for Out<'a, T> {
    fn from(place: &'a mut T) -> Self {
        // SAFETY: the layouts are the same, and only whole values are ever written.
        Self(Some(unsafe { &mut *std::ptr::from_mut(place).cast() }))
    }
}

impl<T> Out<'_, T> {
    fn set(self, value: T) -> Result<()> {
        self.0.ok_or_else(|| Status::InvalidValue.because("the pointer for a result is null"))?.write(value);
        Ok(())
    }
}

/// Runs `call` and returns its status. The cause of a failure is printed.
fn report(call: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = call() else { return Status::Success };
    explain(error.cause);
    error.status
}

fn explain(cause: String) {
    // The line is written in one piece, so that the lines of several processes do not mix.
    let line = format!("cudasim: {cause}\n");
    eprint!("{line}");
    // This fails only on a thread that is ending, which will not ask for the report.
    let _ = LAST_REPORT.try_with(|report| report.replace(cause));
}

fn contexts() -> Result<&'static [Mutex<Context>]> {
    CONTEXTS.get().map(Vec::as_slice).ok_or_else(|| Status::NotInitialized.because("cuInit has not succeeded"))
}

fn context_of(device: i32) -> Result<MutexGuard<'static, Context>> {
    let context = contexts()?.get(device as usize);
    let context = context.ok_or_else(|| Status::InvalidDevice.because(format!("there is no device {device}")))?;
    Ok(context.lock().unwrap_or_else(PoisonError::into_inner))
}

fn config_of(device: i32) -> Result<Config> {
    Ok(context_of(device)?.config)
}

fn current_context() -> Result<MutexGuard<'static, Context>> {
    contexts()?;
    let context = context_of(CURRENT.get() as i32 - 1).ok().filter(|context| context.references > 0);
    context.ok_or_else(|| Status::InvalidContext.because("this thread has no current context"))
}

/// Makes a call in the thread's context, unless that has faulted. A fault is explained only the first time.
fn in_context(call: impl FnOnce(&mut Context) -> Result<()>) -> Status {
    match current_context() {
        Ok(mut context) => match &context.fault {
            Some(fault) => fault.status,
            None => report(|| call(&mut context)),
        },
        Err(error) => report(|| Err(error)),
    }
}
