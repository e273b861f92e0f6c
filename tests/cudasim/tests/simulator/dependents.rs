//! Programmatic dependent launches, which begin before the launch that they follow is over.

use dsc_cudasim::Status::{self, LaunchFailed};
use dsc_cudasim::api::*;

use crate::gpu::{Gpu, Param, fails, get, ok};

const THREAD_LOCAL: u32 = 1;

/// Compiles a kernel for blocks of 64 threads, in which `i` is the thread's index in the grid.
fn kernel(gpu: &Gpu, body: &str) -> Handle {
    let body = body
        .replace("WAIT", r#"asm volatile("griddepcontrol.wait;" ::: "memory")"#)
        .replace("TRIGGER", r#"asm volatile("griddepcontrol.launch_dependents;" ::: "memory")"#);
    gpu.kernel("int", &format!("const int i = 64 * blockIdx.x + t; {body}"))
}

/// Launches each kernel, with its `out` and `in`, as a dependent of the one before.
fn run(gpu: &Gpu, launches: &[(Handle, [Param; 2])], is_captured: bool) -> Status {
    if is_captured {
        ok(cuStreamBeginCapture_v2(gpu.stream, THREAD_LOCAL));
    }
    launches.iter().for_each(|(function, params)| ok(gpu.launch_early(*function, 3, 64, params)));
    if is_captured {
        let graph = get(|graph| cuStreamEndCapture(gpu.stream, graph));
        ok(cuGraphLaunch(get(|executable| cuGraphInstantiateWithFlags(executable, graph, 0)), gpu.stream));
    }
    cuStreamSynchronize(gpu.stream)
}

/// Each kernel comes with the indices of its `out` and `in` among three tensors of ones. The chain must pass with
/// `right` in place of its `@` and race with `wrong`, in a stream and in a graph. Returns a number of the last tensor.
#[track_caller]
fn planted(chain: &[(&str, [usize; 2])], right: &str, wrong: &str, word: &str) -> i32 {
    let [direct, captured] = [false, true].map(|is_captured| {
        let gpu = Gpu::new();
        let tensors = [(); 3].map(|()| gpu.upload(&[1; 192]));
        let with = |text| {
            let launch = |(body, params): &(&str, [usize; 2])| {
                (kernel(&gpu, &body.replace('@', text)), params.map(|index| tensors[index]))
            };
            run(&gpu, &chain.iter().map(launch).collect::<Vec<_>>(), is_captured)
        };
        ok(with(right));
        let result = gpu.download::<i32>(tensors[2])[100];
        fails(with(wrong), LaunchFailed, &["global-memory race", word]);
        result
    });
    assert_eq!(direct, captured);
    direct
}

const DOUBLE: &str = "TRIGGER; __syncthreads(); WAIT; out[i] = 2 * in[i];";

#[test]
fn a_result_may_be_read_only_after_the_wait() {
    let reader = ("@; const int x = in[i]; WAIT; out[i] = x + 1;", [2, 1]);
    assert_eq!(planted(&[(DOUBLE, [1, 0]), reader], "WAIT", "", "griddepcontrol.wait"), 3);
    // Neither ending nor a trigger after the stores makes them visible.
    for writer in ["out[i] = 2;", "out[i] = 2; __syncthreads(); TRIGGER;"] {
        assert_eq!(planted(&[(writer, [1, 0]), reader], "WAIT", "", "griddepcontrol.wait"), 3);
    }
}

#[test]
fn an_input_may_be_read_early_but_not_overwritten() {
    let chain = [(DOUBLE, [1, 0]), ("const int x = in[i]; @; out[i] = x + 1; WAIT;", [0, 0])];
    planted(&chain, "WAIT", "", "griddepcontrol.wait");
}

#[test]
fn the_wait_of_one_thread_covers_its_block_after_a_barrier() {
    let chain = [(DOUBLE, [1, 0]), ("if (t == 0) WAIT; @; out[i] = in[i] + 1;", [2, 1])];
    assert_eq!(planted(&chain, "__syncthreads()", "", "griddepcontrol.wait"), 3);
}

#[test]
fn a_read_only_load_counts_as_early_wherever_it_stands() {
    let chain = [(DOUBLE, [1, 0]), ("WAIT; out[i] = @(in + i) + 1;", [2, 1])];
    assert_eq!(planted(&chain, "__ldcg", "__ldg", "ld.global.nc is only"), 3);
}

#[test]
fn a_launch_that_triggers_before_its_wait_lets_three_launches_overlap() {
    let early = ("const int x = in[i]; WAIT; out[i] = x + 1;", [2, 1]);
    let chain = [(DOUBLE, [1, 0]), ("@;", [0, 0]), early];
    assert_eq!(planted(&chain, "WAIT; TRIGGER", "TRIGGER; WAIT", "no griddepcontrol.wait covers"), 3);
}

#[test]
fn a_launch_that_never_waits_breaks_the_chain() {
    let chain = [(DOUBLE, [1, 0]), ("TRIGGER; @;", [0, 0]), (DOUBLE, [2, 1])];
    assert_eq!(planted(&chain, "WAIT", "", "no griddepcontrol.wait covers"), 4);
}

#[test]
fn an_ordinary_launch_follows_all_earlier_ones() {
    let gpu = Gpu::new();
    let (function, out) = (kernel(&gpu, "TRIGGER; out[i] *= 2;"), gpu.upload(&[1; 192]));
    (0..3).for_each(|_| ok(gpu.launch(function, [3, 1], 64, 0, &[out, out])));
    assert_eq!(gpu.download::<i32>(out), [8; 192]);
}

#[test]
fn a_dependent_begins_early_only_after_the_trigger_and_waits_to_the_end() {
    let gpu = Gpu::new();
    let count = "for (int n = 0; n < 200; ++n) { if (t == 0) atomicAdd(out, 1); __syncthreads(); }";
    let watcher = "if (t == 0) atomicMin(out, *(volatile int*)in); WAIT; if (t == 0) atomicMin(out + 1, *in);";
    let watcher = kernel(&gpu, watcher);
    for is_captured in [false, true] {
        for (body, is_early) in [(format!("TRIGGER; {count}"), true), (count.into(), false)] {
            let (counter, seen) = (gpu.upload(&[0]), gpu.upload(&[i32::MAX; 2]));
            ok(run(&gpu, &[(kernel(&gpu, &body), [counter; 2]), (watcher, [seen, counter])], is_captured));
            let seen = gpu.download::<i32>(seen);
            assert_eq!((seen[0] < 600, seen[1]), (is_early, 600), "{seen:?}");
        }
    }
}
