//! The entry points of NCCL. A communicator works on its own device, whichever context is current.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{CURRENT, Handle, Out, config_of, context_of, current_context, explain};
use crate::driver::{Context, Work};
use crate::nccl::{Call, Collective, Communicator, Departure, Kind, Rendezvous, Result, Type, describe};
pub use crate::nccl::{NcclStatus, UniqueId};

/// The version that the simulator reports: 2.28.3, which came with CUDA 13.
const VERSION: i32 = 22803;
const SUM: u32 = 0;

static COMMUNICATORS: Mutex<BTreeMap<Handle, Arc<Communicator>>> = Mutex::new(BTreeMap::new());

thread_local! {
    static GROUP: RefCell<Group> = const { RefCell::new(Group { depth: 0, calls: BTreeMap::new() }) };
}

/// The calls that a thread has made between `ncclGroupStart` and `ncclGroupEnd`.
struct Group {
    depth: usize,
    /// The calls to submit when the outermost group ends, by device and stream.
    calls: BTreeMap<(i32, Handle), Vec<Collective>>,
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetVersion(version: Out<i32>) -> NcclStatus {
    report(|| set(version, VERSION))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: u32) -> *const c_char {
    describe(code).as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> NcclStatus {
    report(|| set(id, UniqueId::new()))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitRank(communicator: Out<Handle>, ranks: i32, id: UniqueId, rank: i32) -> NcclStatus {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    report(|| {
        if !(0..ranks).contains(&rank) {
            return Err(NcclStatus::InvalidArgument.because(format!("{ranks} ranks have no rank {rank}")));
        }
        if GROUP.with_borrow(|group| group.depth > 0) {
            return Err(NcclStatus::InvalidUsage.because("the simulator does not take ncclCommInitRank in a group"));
        }
        current_context()?.forbid_during_capture("creating a communicator")?;
        let device = CURRENT.get() as i32 - 1;
        if config_of(device)?.cut_off == Some(device) {
            return Err(NcclStatus::SystemError.because("DSC_CUDASIM_CUT_OFF names this device"));
        }
        let rendezvous = Rendezvous::join(&id, rank as usize, ranks as usize, device)?;
        let handle = NEXT.fetch_add(16, Ordering::Relaxed);
        communicators().insert(handle, Arc::new(Communicator::new(rendezvous, device)));
        set(communicator, handle)
    })
}

/// Destroys a communicator. It first waits for the pending collectives, unless a failure means that they can never end.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDestroy(handle: Handle) -> NcclStatus {
    report(|| {
        let communicator = find(handle)?;
        let finished = match communicator.failure() {
            Some(_) => Ok(()),
            None => context_of(communicator.device)?.finish_collectives(&communicator),
        };
        communicators().remove(&handle);
        communicator.leave(Departure::Destroyed);
        finished.map_err(|error| communicator.failure().unwrap_or(error.into()))
    })
}

/// Aborts a communicator. It takes no context's lock, so it also frees another thread that is waiting for the stream.
#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(handle: Handle) -> NcclStatus {
    report(|| {
        find(handle)?.leave(Departure::Aborted);
        communicators().remove(&handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommGetAsyncError(handle: Handle, status: Out<NcclStatus>) -> NcclStatus {
    report(|| set(status, find(handle)?.failure().map_or(NcclStatus::Success, |failure| failure.status)))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> NcclStatus {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    NcclStatus::Success
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> NcclStatus {
    report(|| {
        GROUP.with_borrow_mut(|group| {
            let depth = group.depth.checked_sub(1);
            group.depth = depth.ok_or_else(|| NcclStatus::InvalidUsage.because("no group has been started"))?;
            group.submit_if_ended()
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAllReduce(
    send: u64,
    receive: u64,
    count: usize,
    ty: u32,
    operation: u32,
    communicator: Handle,
    stream: Handle,
) -> NcclStatus {
    report(|| {
        let call = Call { kind: Kind::AllReduce, count, ty: summed_type(ty, operation)? };
        enqueue(call, [send, receive], communicator, stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclReduce(
    send: u64,
    receive: u64,
    count: usize,
    ty: u32,
    operation: u32,
    root: i32,
    communicator: Handle,
    stream: Handle,
) -> NcclStatus {
    report(|| {
        let call = Call { kind: Kind::Reduce { root: root_rank(root)? }, count, ty: summed_type(ty, operation)? };
        enqueue(call, [send, receive], communicator, stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclBroadcast(
    send: u64,
    receive: u64,
    count: usize,
    ty: u32,
    root: i32,
    communicator: Handle,
    stream: Handle,
) -> NcclStatus {
    report(|| {
        let call = Call { kind: Kind::Broadcast { root: root_rank(root)? }, count, ty: Type::from_code(ty)? };
        enqueue(call, [send, receive], communicator, stream)
    })
}

fn enqueue(call: Call, buffers: [u64; 2], communicator: Handle, stream: Handle) -> Result<()> {
    let communicator = find(communicator)?;
    let device = communicator.device;
    let collective = Collective::new(communicator, call, buffers, &context_for(device, stream)?.memory)?;
    GROUP.with_borrow_mut(|group| {
        group.calls.entry((device, stream)).or_default().push(collective);
        group.submit_if_ended()
    })
}

impl Group {
    fn submit_if_ended(&mut self) -> Result<()> {
        if self.depth == 0 {
            for ((device, stream), calls) in std::mem::take(&mut self.calls) {
                context_for(device, stream)?.submit(stream, Work::Collectives(calls))?;
            }
        }
        Ok(())
    }
}

/// A device's context, if a collective may be put in this stream of it.
fn context_for(device: i32, stream: Handle) -> Result<MutexGuard<'static, Context>> {
    let mut context = context_of(device)?;
    if context.references == 0 {
        return Err(NcclStatus::UnhandledCudaError.because("the communicator's context has been released"));
    }
    if let Some(fault) = &context.fault {
        return Err(fault.clone().into());
    }
    context.forbid_in_captured_stream(stream, "a collective")?;
    Ok(context)
}

fn summed_type(ty: u32, operation: u32) -> Result<Type> {
    match (Type::from_code(ty)?, operation) {
        (Type::Float32, SUM) => Ok(Type::Float32),
        _ => Err(NcclStatus::InvalidArgument.because("the simulator reduces only ncclFloat32, with ncclSum")),
    }
}

fn root_rank(root: i32) -> Result<usize> {
    root.try_into().map_err(|_| NcclStatus::InvalidArgument.because(format!("the root is {root}")))
}

fn communicators() -> MutexGuard<'static, BTreeMap<Handle, Arc<Communicator>>> {
    COMMUNICATORS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn find(handle: Handle) -> Result<Arc<Communicator>> {
    let found = communicators().get(&handle).cloned();
    found.ok_or_else(|| NcclStatus::InvalidArgument.because(format!("{handle:#x} is no communicator")))
}

fn set<T>(place: Out<T>, value: T) -> Result<()> {
    place.set(value).map_err(|error| NcclStatus::InvalidArgument.because(error.cause))
}

fn report(call: impl FnOnce() -> Result<()>) -> NcclStatus {
    let Err(error) = call() else { return NcclStatus::Success };
    explain(error.cause);
    error.status
}
