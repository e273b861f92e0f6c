//! The driver's entry points for modules, streams, events and graphs.

use std::ffi::{CStr, c_char};

use super::{Handle, Out, in_context};
use crate::cubin;
use crate::driver::CaptureMode;
use crate::error::{Error, Status};

const MAX_DYNAMIC_SHARED_ATTRIBUTE: u32 = 8;
const NON_BLOCKING: u32 = 1;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const u8) -> Status {
    // SAFETY: the API requires `image` to be a whole cubin, or PTX that ends in NUL.
    in_context(|context| module.set(context.load_module(&unsafe { cubin::ptx(image) }?)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleUnload(module: Handle) -> Status {
    in_context(|context| context.unload_module(module))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) -> Status {
    // SAFETY: the API requires `name` to be a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    in_context(|context| function.set(context.function_named(module, &name)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> Status {
    in_context(|context| match attribute {
        MAX_DYNAMIC_SHARED_ATTRIBUTE => context.opt_in_to_shared(function, value as usize),
        _ => Err(unsupported(format!("function attribute {attribute}"))),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> Status {
    in_context(|context| stream.set(context.create_stream(flags & NON_BLOCKING == 0)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    in_context(|context| context.streams.remove(stream).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    in_context(|context| context.synchronize_stream(stream))
}

/// Runs all the work that it can. Only a collective that waits for a peer leaves a stream not ready.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    let mut is_waiting = false;
    let status = in_context(|context| context.query_stream(stream).map(|is_done| is_waiting = !is_done));
    if is_waiting { Status::NotReady } else { status }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Status {
    in_context(|context| context.wait_for_event(stream, event))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<Handle>, _flags: u32) -> Status {
    in_context(|context| event.set(context.create_event()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    in_context(|context| context.events.remove(event).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    in_context(|context| context.record_event(event, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) -> Status {
    in_context(|context| match flags {
        0 => context.record_event(event, stream),
        1 => context.record_external_event(event, stream),
        _ => Err(Status::InvalidValue.because(format!("{flags} is no way to record an event"))),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Status {
    in_context(|context| milliseconds.set(context.milliseconds_between(start, end)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    in_context(|context| context.synchronize_event(event))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    in_context(|context| {
        match [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed].get(mode as usize) {
            Some(&mode) => context.begin_capture(stream, mode),
            None => Err(Status::InvalidValue.because(format!("{mode} is no capture mode"))),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    in_context(|context| {
        let captured = context.end_capture(stream);
        graph.set(*captured.as_ref().unwrap_or(&0))?;
        captured.map(drop)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) -> Status {
    in_context(|context| executable.set(context.executable_graphs.add(context.graphs.get(graph)?.clone())))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphUpload(executable: Handle, _stream: Handle) -> Status {
    in_context(|context| context.executable_graphs.get(executable).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    in_context(|context| context.launch_graph(executable, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    in_context(|context| context.executable_graphs.remove(executable).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    in_context(|context| context.graphs.remove(graph).map(drop))
}

pub(super) fn unsupported(what: String) -> Error {
    Status::NotSupported.because(format!("the simulator does not take {what}"))
}
