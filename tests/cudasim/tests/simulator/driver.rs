//! The rules of loading, launching, streams and capture.

use std::ptr::null_mut;

use dsc_cudasim::Status::{self, *};
use dsc_cudasim::api::*;
use dsc_cudasim::runs_on;

use crate::gpu::{Gpu, fails, get, ok, rerun};
use crate::nvrtc::compile;

const THREAD_LOCAL: u32 = 1;
const MAX_DYNAMIC_SHARED: u32 = 8;

fn pinned(bytes: usize) -> *mut u8 {
    let mut host = null_mut::<u8>();
    ok(cuMemHostAlloc((&mut host).into(), bytes, 0));
    host
}

#[test]
fn the_device_says_that_it_is_a_simulator() {
    let (_gpu, mut name) = (Gpu::new(), [0u8; 64]);
    // SAFETY: the length is the array's.
    ok(unsafe { cuDeviceGetName(name.as_mut_ptr().cast(), 64, 0) });
    assert!(String::from_utf8_lossy(&name).contains("simulator"));
}

#[test]
fn code_runs_on_later_chips_of_its_own_generation_only() {
    assert!(runs_on("sm_80", 89) && runs_on("sm_90a", 90) && runs_on("sm_100", 103));
    assert!(!runs_on("sm_86", 80) && !runs_on("sm_80", 90) && !runs_on("sm_100a", 103));
}

#[test]
fn a_cubin_that_cannot_run_is_refused_at_load() {
    let gpu = Gpu::new();
    let load = |body: &str, options: &[&str]| {
        gpu.load(&compile(&format!("__global__ void k(unsigned* p) {{ {body} }}"), options)).unwrap_err()
    };
    fails(load("", &["-lineinfo", "-arch=sm_80"]), NoBinaryForGpu, &["for sm_80", "is sm_90"]);
    fails(load("", &["-arch=sm_90"]), InvalidImage, &["-lineinfo"]);
    let options = ["-lineinfo", "-arch=sm_90"];
    fails(load("if (*p == 7) *p = __sad(p[1], p[2], 1);", &options), InvalidPtx, &["unknown instruction", "sad.s32"]);
    let modifier = r#"asm("add.sat.s32 %0, %0, %0;" : "+r"(*p));"#;
    fails(load(modifier, &options), InvalidPtx, &["unknown instruction", "add.sat.s32"]);
}

#[test]
fn launch_limits_are_enforced() {
    let gpu = Gpu::new();
    let function = gpu.function("extern \"C\" __global__ void __launch_bounds__(256) k() {}");
    ok(gpu.launch(function, [1, 65535], 256, 0, &[]));
    fails(gpu.launch(function, [1, 65536], 32, 0, &[]), InvalidValue, &["grid"]);
    fails(gpu.launch(function, [0, 1], 32, 0, &[]), InvalidValue, &["empty"]);
    fails(gpu.launch(function, [1, 1], 1025, 0, &[]), InvalidValue, &["1024"]);
    fails(gpu.launch(function, [1, 1], 257, 0, &[]), InvalidValue, &["256 threads"]);
    fails(gpu.launch(function, [1, 1], 32, 0, &[(0, 4)]), InvalidValue, &["1 extents", "0 parameters"]);
}

#[test]
fn shared_memory_beyond_48_kb_needs_an_opt_in_within_the_chips_limit() {
    let gpu = Gpu::new();
    let function = gpu.kernel("int", "__shared__ int s[256]; s[t] = t; __syncthreads(); out[t] = s[t ^ 1];");
    let launch = |shared| gpu.launch(function, [1, 1], 32, shared, &[gpu.allocate(128), (0, 0)]);
    ok(launch(47 << 10));
    fails(launch((47 << 10) + 1), InvalidValue, &["opt in"]);
    fails(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, (226 << 10) + 1), InvalidValue, &["sm_90"]);
    ok(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, 226 << 10));
    ok(launch(226 << 10));
}

#[test]
fn memory_runs_out_and_copies_stay_within_an_allocation() {
    let gpu = Gpu::new();
    let (address, _) = gpu.allocate(50_000_000_000);
    fails(cuMemAlloc_v2((&mut 0).into(), 30_000_000_001), OutOfMemory, &["30000000000 are free"]);
    fails(cuMemcpyDtoDAsync_v2(gpu.allocate(8).0, address, 9, gpu.stream), InvalidValue, &["not in one allocation"]);
}

#[test]
fn a_thread_needs_a_current_context() {
    let _gpu = Gpu::new();
    assert_eq!(std::thread::spawn(|| cuCtxSynchronize()).join().unwrap(), InvalidContext);
}

#[test]
fn a_pinned_copy_happens_only_when_it_is_waited_for() {
    let gpu = Gpu::new();
    let (host, (device, _), event) = (pinned(2), gpu.upload(&[7u8]), get(|event| cuEventCreate(event, 0)));
    // SAFETY: `host` has two bytes.
    unsafe {
        ok(cuMemcpyDtoHAsync_v2(host, device, 1, gpu.stream));
        ok(cuEventRecord(event, gpu.stream));
        ok(cuMemcpyDtoHAsync_v2(host.add(1), device, 1, gpu.stream));
        assert_eq!([*host, *host.add(1)], [255, 255]);
        ok(cuEventSynchronize(event));
        assert_eq!([*host, *host.add(1)], [7, 255]);
    }
}

#[test]
fn a_graph_replays_copies_fills_and_kernels_and_is_counted() {
    let gpu = Gpu::new();
    let (function, host) = (gpu.kernel("char", "*out += *in;"), pinned(1));
    let (out, input) = (gpu.allocate(1), gpu.allocate(1));
    ok(cuStreamBeginCapture_v2(gpu.stream, THREAD_LOCAL));
    // SAFETY: `host` has one byte.
    unsafe {
        ok(cuMemcpyHtoDAsync_v2(input.0, host, 1, gpu.stream));
        ok(cuMemsetD8Async(out.0, 10, 1, gpu.stream));
        ok(gpu.launch(function, [1, 1], 1, 0, &[out, input]));
        ok(cuMemcpyDtoHAsync_v2(host, out.0, 1, gpu.stream));
    }
    let graph = get(|graph| cuStreamEndCapture(gpu.stream, graph));
    let executable = get(|executable| cuGraphInstantiateWithFlags(executable, graph, 0));
    ok(cuGraphDestroy(graph));
    let (mut before, mut after) = ([0; 8], [0; 8]);
    dscsimCounters((&mut before).into());
    // SAFETY: `host` has one byte, and the graph has not been launched yet.
    unsafe { *host = 3 };
    ok(cuGraphLaunch(executable, gpu.stream));
    ok(cuGraphLaunch(executable, gpu.stream));
    ok(cuStreamSynchronize(gpu.stream));
    // SAFETY: `host` has one byte, and the stream has finished with it.
    assert_eq!(unsafe { *host }, 23);
    dscsimCounters((&mut after).into());
    assert_eq!(std::array::from_fn(|index| after[index] - before[index]), [0, 2, 0, 0, 2, 2, 0, 0]);
}

#[test]
fn an_illegal_call_invalidates_a_capture() {
    let gpu = Gpu::new();
    let ((address, _), event) = (gpu.upload(&[0u8]), get(|event| cuEventCreate(event, 0)));
    ok(cuMemsetD8Async(address, 0, 1, gpu.stream));
    ok(cuEventRecord(event, gpu.stream));
    let calls: [(&dyn Fn() -> Status, Status); 8] = [
        (&|| cuMemAlloc_v2((&mut 0).into(), 4), CaptureUnsupported),
        (&|| cuMemHostAlloc((&mut null_mut::<u8>()).into(), 4, 0), CaptureUnsupported),
        (&|| cuMemFree_v2(address), CaptureUnsupported),
        (&|| cuStreamSynchronize(gpu.stream), CaptureUnsupported),
        (&|| cuCtxSynchronize(), CaptureUnsupported),
        (&|| cuEventSynchronize(event), CaptureUnsupported),
        (&|| cuStreamWaitEvent(gpu.stream, event, 0), CaptureIsolation),
        // SAFETY: one byte is copied.
        (&|| unsafe { cuMemcpyHtoDAsync_v2(address, &1, 1, gpu.stream) }, CaptureUnsupported),
    ];
    for (call, status) in calls {
        ok(cuStreamBeginCapture_v2(gpu.stream, THREAD_LOCAL));
        fails(call(), status, &["illegal during capture"]);
        fails(cuStreamEndCapture(gpu.stream, (&mut 0).into()), CaptureInvalidated, &[]);
    }
}

#[test]
fn other_chips_run_their_own_ptx() {
    // sm_80 has no instruction that converts FP8.
    rerun("instructions:: --skip every_fp8_code_converts", "DSC_CUDASIM", "1xsm_80");
    rerun("instructions::", "DSC_CUDASIM", "1xsm_120");
}

#[test]
fn a_failure_can_be_injected() {
    if std::env::var_os("DSC_CUDASIM_FAIL_AT").is_none() {
        rerun("a_failure_can_be_injected", "DSC_CUDASIM_FAIL_AT", "2");
        return;
    }
    let gpu = Gpu::new();
    let function = gpu.function("extern \"C\" __global__ void k() {}");
    ok(gpu.run(function, 1, &[]));
    fails(gpu.run(function, 1, &[]), LaunchFailed, &["DSC_CUDASIM_FAIL_AT"]);
}
