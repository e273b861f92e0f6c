//! Calls into dsc with the GIL released, and raises what goes wrong there as the package's exceptions.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use dsc::Diagnostic;
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(dsc._errors, Error);
import_exception!(dsc._errors, InputError);

/// The longest that a wait goes on without running Python's signal handlers.
pub(crate) const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// The compiler recurses, and is tested on a main thread, whose stack has this size.
const STACK_BYTES: usize = 8 << 20;

/// The exception for a failure of the model or the machine.
pub(crate) fn failure(error: dsc::Error) -> PyErr {
    Error::new_err(message_and_help(&error))
}

/// The exception for a request that dsc refuses to run.
pub(crate) fn refusal(error: impl Into<dsc::Error>) -> PyErr {
    InputError::new_err(message_and_help(&error.into()))
}

/// The exception for a value that cannot be converted. The `message` has to name its argument.
pub(crate) fn bad_value(message: String) -> PyErr {
    InputError::new_err(message)
}

fn message_and_help(error: &dsc::Error) -> (String, Option<String>) {
    (error.to_string(), error.help().map(|help| help.to_string()))
}

/// Does `work` with the GIL released.
pub(crate) fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> PyResult<T> + Send) -> PyResult<T> {
    py.detach(|| without_panic(work))
}

/// Calls `attempt` with the GIL released until it gives a value, and runs signal handlers in between. An attempt should
/// therefore give up after [`SIGNAL_INTERVAL`].
pub(crate) fn poll<T: Send>(py: Python<'_>, mut attempt: impl FnMut() -> PyResult<Option<T>> + Send) -> PyResult<T> {
    loop {
        py.check_signals()?;
        if let Some(value) = detached(py, &mut attempt)? {
            return Ok(value);
        }
    }
}

/// Does `work` on another thread, so that Ctrl-C can end the wait for it. The work then runs to its end unobserved.
pub(crate) fn in_background<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> PyResult<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, result) = mpsc::channel();
    thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(sender.send(without_panic(work))))?;
    poll(py, move || match result.recv_timeout(SIGNAL_INTERVAL) {
        Err(RecvTimeoutError::Timeout) => Ok(None),
        received => received.expect("the thread always sends its result").map(Some),
    })
}

/// PyO3 would raise a panic as a `BaseException`, which `except Exception` lets through.
fn without_panic<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        let message = format!("internal error: {}", text.unwrap_or("no reason was given"));
        Err(Error::new_err((message, "this is a bug in dsc; please report it")))
    })
}
