//! Collectives: their results, their place in a stream, and the mismatches that are reported.

use std::process::Command;
use std::sync::Barrier;
use std::thread;

use dsc_cudasim::Status;
use dsc_cudasim::api::NcclStatus::*;
use dsc_cudasim::api::*;

use crate::gpu::{Gpu, Param, fails, get, ok, rerun};

const UINT8: u32 = 1;
const FLOAT32: u32 = 7;
const SUM: u32 = 0;

struct Rank {
    gpu: Gpu,
    index: i32,
    communicator: Handle,
}

impl Rank {
    fn join(gpu: Gpu, id: UniqueId, index: i32, count: i32) -> Self {
        Self { communicator: join(id, index, count), gpu, index }
    }

    fn all_reduce(&self, (address, bytes): Param) -> NcclStatus {
        ncclAllReduce(address, address, bytes as usize / 4, FLOAT32, SUM, self.communicator, self.gpu.stream)
    }

    fn reduce(&self, (address, bytes): Param, root: i32) -> NcclStatus {
        let receive = if root == self.index { address } else { 0 };
        ncclReduce(address, receive, bytes as usize / 4, FLOAT32, SUM, root, self.communicator, self.gpu.stream)
    }

    fn broadcast(&self, address: u64, count: usize, ty: u32, root: i32) -> NcclStatus {
        let send = if root == self.index { address } else { 0 };
        ncclBroadcast(send, address, count, ty, root, self.communicator, self.gpu.stream)
    }

    fn async_error(&self) -> NcclStatus {
        let mut status = SystemError;
        done(ncclCommGetAsyncError(self.communicator, (&mut status).into()));
        status
    }

    /// Asserts that the stream and the communicator report a failure, and that after an abort the context works again.
    fn recovers_from(&self, status: NcclStatus, words: &[&str]) {
        fails(cuStreamSynchronize(self.gpu.stream), Status::LaunchFailed, words);
        fails(cuStreamQuery(self.gpu.stream), Status::LaunchFailed, words);
        assert_eq!(self.async_error(), status);
        done(ncclCommAbort(self.communicator));
        ok(cuMemFree_v2(self.gpu.allocate(4).0));
    }
}

#[track_caller]
fn done(status: NcclStatus) {
    assert_eq!(status, Success, "{}", last_report());
}

#[track_caller]
fn refused(status: NcclStatus, expected: NcclStatus, words: &str) {
    assert!(status == expected && last_report().contains(words), "{status:?}: {}", last_report());
}

fn unique_id() -> UniqueId {
    let mut id = UniqueId([0; 128]);
    done(ncclGetUniqueId((&mut id).into()));
    id
}

fn join(id: UniqueId, rank: i32, ranks: i32) -> Handle {
    let mut communicator = 0;
    done(ncclCommInitRank((&mut communicator).into(), ranks, id, rank));
    communicator
}

/// Runs each rank on a thread and a device of its own, in a process of the test's own. Each must leave.
fn on_ranks(count: i32, test: impl Fn(Rank) + Sync) {
    if std::env::var("DSC_CUDASIM").as_deref() != Ok("4xsm_90") {
        rerun(thread::current().name().unwrap(), "DSC_CUDASIM", "4xsm_90");
        return;
    }
    let (id, test) = (unique_id(), &test);
    thread::scope(|scope| {
        for index in 0..count {
            scope.spawn(move || test(Rank::join(Gpu::on(index), id, index, count)));
        }
    });
    assert!(!id.folder().unwrap().exists());
}

#[test]
fn collectives_give_the_right_results() {
    on_ranks(4, |rank| {
        let own = [rank.index as f32, 0.5];
        let [everywhere, on_root] = [(); 2].map(|()| rank.gpu.upload(&own));
        let bytes = rank.gpu.upload(&[rank.index as u8; 3]);
        done(rank.all_reduce(everywhere));
        done(rank.reduce(on_root, 2));
        done(rank.broadcast(bytes.0, 2, UINT8, 3));
        // Destroying the communicator has to run the pending collectives.
        done(ncclCommDestroy(rank.communicator));
        assert_eq!(rank.gpu.download::<f32>(everywhere), [6.0, 2.0]);
        assert_eq!(rank.gpu.download::<f32>(on_root), if rank.index == 2 { [6.0, 2.0] } else { own });
        assert_eq!(rank.gpu.download::<u8>(bytes), [3, 3, rank.index as u8]);
    });
}

#[test]
fn collectives_keep_their_place_among_kernels_graphs_and_copies() {
    on_ranks(2, |rank| {
        let Rank { gpu, .. } = &rank;
        let (square, value, copy) =
            (gpu.kernel("float", "*out *= *out;"), gpu.upload(&[1.0 + rank.index as f32]), gpu.allocate(4));
        ok(cuStreamBeginCapture_v2(gpu.stream, 1));
        ok(gpu.launch(square, [1, 1], 1, 0, &[value, (0, 0)]));
        let graph = get(|graph| cuStreamEndCapture(gpu.stream, graph));
        ok(gpu.launch(square, [1, 1], 1, 0, &[value, (0, 0)]));
        done(rank.all_reduce(value));
        ok(cuGraphLaunch(get(|executable| cuGraphInstantiateWithFlags(executable, graph, 0)), gpu.stream));
        ok(cuMemcpyDtoDAsync_v2(copy.0, value.0, 4, gpu.stream));
        done(rank.all_reduce(copy));
        assert_eq!([value, copy].map(|buffer| gpu.download::<f32>(buffer)[0]), [25.0, 50.0]);
        done(ncclCommDestroy(rank.communicator));
    });
}

#[test]
fn a_group_is_submitted_at_its_end_and_may_span_communicators_in_any_order() {
    let second = unique_id();
    on_ranks(2, |rank| {
        let mut calls = [(rank.communicator, 1f32), (join(second, rank.index, 2), 10.0)]
            .map(|(communicator, value)| (communicator, rank.gpu.upload(&[value]), value));
        calls.rotate_left(rank.index as usize);
        done(ncclGroupStart());
        done(ncclGroupStart());
        for (communicator, (address, _), _) in calls {
            done(ncclAllReduce(address, address, 1, FLOAT32, SUM, communicator, rank.gpu.stream));
        }
        done(ncclGroupEnd());
        assert_eq!(rank.gpu.download::<f32>(calls[0].1), [calls[0].2]);
        done(ncclGroupEnd());
        for (communicator, buffer, value) in calls {
            assert_eq!(rank.gpu.download::<f32>(buffer), [2.0 * value]);
            done(ncclCommDestroy(communicator));
        }
    });
}

#[test]
fn a_stream_is_not_ready_while_a_peer_is_missing() {
    let turn = Barrier::new(2);
    on_ranks(2, |rank| {
        let value = rank.gpu.upload(&[1f32]);
        done(rank.all_reduce(value));
        if rank.index == 0 {
            assert_eq!((cuStreamQuery(rank.gpu.stream), rank.async_error()), (Status::NotReady, Success));
        }
        turn.wait();
        while cuStreamQuery(rank.gpu.stream) == Status::NotReady {
            thread::yield_now();
        }
        assert_eq!(rank.gpu.download::<f32>(value), [2.0]);
        done(ncclCommDestroy(rank.communicator));
    });
}

/// Asserts that a mismatch is reported when ranks 0 and 1 make the `usual` call and rank 2 the `odd` one. `call` is
/// told whether it runs on rank 2.
fn mismatch(call: impl Fn(&Rank, u64, bool) -> NcclStatus + Sync, usual: &str, odd: &str) {
    on_ranks(3, |rank| {
        done(call(&rank, rank.gpu.allocate(16).0, rank.index == 2));
        let usual = format!("rank {} called {usual}", rank.index % 2);
        rank.recovers_from(InvalidUsage, &[&usual, &format!("rank 2 called {odd}")]);
    });
}

#[test]
fn another_kind_is_reported() {
    let call = |rank: &Rank, at, odd| if odd { rank.reduce((at, 8), 0) } else { rank.all_reduce((at, 8)) };
    mismatch(call, "ncclAllReduce of 2", "ncclReduce of 2");
}

#[test]
fn another_count_is_reported() {
    mismatch(
        |rank, at, odd| rank.all_reduce((at, if odd { 12 } else { 8 })),
        "ncclAllReduce of 2",
        "ncclAllReduce of 3",
    );
}

#[test]
fn another_type_is_reported() {
    let call = |rank: &Rank, at, odd| rank.broadcast(at, 4, if odd { FLOAT32 } else { UINT8 }, 0);
    mismatch(call, "ncclBroadcast of 4 ncclUint8", "ncclBroadcast of 4 ncclFloat32");
}

#[test]
fn another_root_is_reported() {
    let calls = [0, 1].map(|root| format!("ncclReduce of 1 ncclFloat32 to root {root}"));
    mismatch(|rank, at, odd| rank.reduce((at, 4), i32::from(odd)), &calls[0], &calls[1]);
}

#[test]
fn a_peer_that_leaves_without_the_call_is_reported() {
    let ways: [(extern "C" fn(Handle) -> NcclStatus, _); 2] =
        [(ncclCommDestroy, "rank 1 called ncclCommDestroy"), (ncclCommAbort, "rank 1 called ncclCommAbort")];
    for (leave, words) in ways {
        on_ranks(2, |rank| {
            if rank.index == 1 {
                return done(leave(rank.communicator));
            }
            done(rank.all_reduce(rank.gpu.allocate(4)));
            rank.recovers_from(RemoteError, &["rank 0 called ncclAllReduce", words]);
        });
    }
}

#[test]
fn an_abort_from_another_thread_ends_a_wait() {
    let turn = Barrier::new(2);
    on_ranks(2, |rank| {
        if rank.index == 0 {
            let (value, communicator) = (rank.gpu.upload(&[1f32]), rank.communicator);
            done(rank.all_reduce(value));
            done(rank.all_reduce(value));
            assert_eq!(cuStreamQuery(rank.gpu.stream), Status::NotReady);
            let aborter = thread::spawn(move || done(ncclCommAbort(communicator)));
            assert_eq!(rank.gpu.download::<f32>(value), [1.0]);
            aborter.join().unwrap();
        }
        turn.wait();
        if rank.index == 1 {
            done(ncclCommDestroy(rank.communicator));
        }
    });
}

#[test]
fn ranks_may_be_processes_and_one_that_ends_is_reported() {
    let inherited = std::env::var("PEER_ID").ok();
    let id = inherited.as_ref().map_or_else(unique_id, |name| {
        UniqueId(std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0)))
    });
    let peer = inherited.is_none().then(|| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(thread::current().name().unwrap()).env("PEER_ID", id.folder().unwrap().file_name().unwrap());
        thread::spawn(move || command.output().unwrap())
    });
    let rank = Rank::join(Gpu::new(), id, i32::from(peer.is_none()), 2);
    let value = rank.gpu.upload(&[1.0 + rank.index as f32]);
    done(rank.all_reduce(value));
    assert_eq!(rank.gpu.download::<f32>(value), [3.0]);
    let Some(peer) = peer else { return };
    done(rank.all_reduce(value));
    rank.recovers_from(RemoteError, &["collective 2", "rank 1 ended its process"]);
    assert!(peer.join().unwrap().status.success() && !id.folder().unwrap().exists());
}

#[test]
fn ranks_need_a_device_each_and_the_same_count() {
    let _gpu = Gpu::new();
    let context = get(|context| cuCtxGetCurrent(context));
    for (counts, words) in [([2, 2], "ranks 0 and 1 are both on device 0"), ([2, 3], "joins 3 ranks")] {
        let id = unique_id();
        thread::scope(|scope| {
            for (rank, count) in (0..).zip(counts) {
                scope.spawn(move || {
                    ok(cuCtxSetCurrent(context));
                    refused(ncclCommInitRank((&mut 0).into(), count, id, rank), InvalidUsage, words);
                });
            }
        });
        let left_behind = std::fs::remove_dir_all(id.folder().unwrap()).is_ok();
        assert!(!left_behind || counts[1] == 3, "only a rank that never came keeps the folder");
    }
}

#[test]
fn bad_calls_are_refused() {
    let rank = Rank::join(Gpu::new(), unique_id(), 0, 1);
    let ((at, _), communicator, stream) = (rank.gpu.allocate(16), rank.communicator, rank.gpu.stream);
    let all_reduce = |send, receive, ty| ncclAllReduce(send, receive, 2, ty, SUM, communicator, stream);
    refused(all_reduce(at + 12, at, FLOAT32), InvalidArgument, "sendbuff: the 8 bytes");
    refused(all_reduce(at, at + 12, FLOAT32), InvalidArgument, "recvbuff: the 8 bytes");
    refused(all_reduce(at + 1, at + 1, FLOAT32), InvalidArgument, "misaligned");
    refused(all_reduce(at, at + 4, FLOAT32), InvalidArgument, "overlap");
    refused(all_reduce(at, at, UINT8), InvalidArgument, "only ncclFloat32");
    refused(rank.reduce((at, 4), 1), InvalidArgument, "there are 1 ranks");
    refused(ncclGroupEnd(), InvalidUsage, "no group");
    refused(ncclCommInitRank((&mut 0).into(), 1, UniqueId([0; 128]), 0), InvalidArgument, "ncclGetUniqueId");
    ok(cuStreamBeginCapture_v2(stream, 1));
    refused(all_reduce(at, at, FLOAT32), UnhandledCudaError, "illegal during capture");
    fails(cuStreamEndCapture(stream, (&mut 0).into()), Status::CaptureInvalidated, &[]);
    done(ncclCommDestroy(communicator));
    refused(all_reduce(at, at, FLOAT32), InvalidArgument, "no communicator");
}
