//! A planted fault for each check on a running kernel, beside the same kernel without it.

use dsc_cudasim::Status::{self, IllegalAddress, LaunchFailed, MisalignedAddress};
use dsc_cudasim::api::*;

use crate::gpu::{Gpu, fails, ok};

/// Runs `body` on 64 threads, with `out` and `in` as adjacent tensors of 64 floats in one allocation.
fn run(gpu: &Gpu, body: &str) -> Status {
    let (arena, _) = gpu.upload(&[1f32; 128]);
    let body = format!("__shared__ float s[64]; extern __shared__ float dynamic[]; {body}");
    gpu.run(gpu.kernel("float", &body), 64, &[(arena, 256), (arena + 256, 256)])
}

/// The kernel must pass with `right` in place of its `@`, and fail with `wrong`.
#[track_caller]
fn planted(body: &str, right: &str, wrong: &str, status: Status, words: &[&str]) {
    let gpu = Gpu::new();
    ok(run(&gpu, &body.replace('@', right)));
    fails(run(&gpu, &body.replace('@', wrong)), status, words);
}

#[test]
fn an_overrun_into_another_operand_is_reported_with_its_place() {
    let words = ["k, block [0, 0, 0], thread 63, PTX line", "st.global", "offset 256 of parameter 0, which has 256"];
    planted("out[t + @] = in[t];", "0", "1", IllegalAddress, &words);
    planted("out[t] = in[t - @];", "0", "1", IllegalAddress, &["thread 0,", "offset -4 of parameter 1"]);
}

#[test]
fn lanes_of_one_access_keep_their_own_extents() {
    planted("out[t] = (t & 1 ? in : out)[t + @];", "0", "t / 62 * 2", IllegalAddress, &["thread 62", "parameter 0"]);
}

#[test]
fn an_undeclared_pointer_is_held_to_its_allocation() {
    let gpu = Gpu::new();
    let (function, (address, _)) = (gpu.kernel("float", "out[t] = 1;"), gpu.allocate(128));
    ok(gpu.run(function, 32, &[(address, 0), (0, 0)]));
    fails(gpu.run(function, 33, &[(address, 0), (0, 0)]), IllegalAddress, &["thread 32", "in no allocation"]);
}

#[test]
fn a_use_after_free_is_reported() {
    let gpu = Gpu::new();
    let freed = gpu.allocate(128);
    ok(cuMemFree_v2(freed.0));
    let params = [freed, gpu.allocate(128)];
    fails(gpu.run(gpu.kernel("float", "out[t] = 1;"), 32, &params), IllegalAddress, &["which has 0 bytes"]);
}

#[test]
fn an_address_from_a_table_is_held_to_its_tensor_and_is_stored_as_it_was() {
    let gpu = Gpu::new();
    let (weights, _) = gpu.allocate(256);
    dscsimDeclareTensor(weights, 128);
    dscsimDeclareTensor(weights + 128, 128);
    let function = gpu.kernel("unsigned long long", "((float*)in[0])[t] = 1; if (t == 0) out[0] = in[0];");
    let params = [gpu.allocate(8), gpu.upload(&[weights])];
    ok(gpu.run(function, 32, &params));
    assert_eq!(gpu.download::<u64>(params[0]), [weights]);
    fails(gpu.run(function, 33, &params), IllegalAddress, &["offset 128 of the tensor"]);
}

#[test]
fn a_misaligned_access_is_reported() {
    let body = "float4 v = *(const float4*)(in + @); out[t] = v.x + v.y + v.z + v.w;";
    planted(body, "4", "2", MisalignedAddress, &["misaligned access of 16 bytes at offset 8"]);
}

#[test]
fn overruns_of_shared_and_local_memory_are_reported() {
    let body = "s[t + @] = 1; dynamic[t] = 2; __syncthreads(); out[t] = s[63 - t] + dynamic[63 - t];";
    planted(body, "0", "1", IllegalAddress, &["offset 256 of a shared variable"]);
    planted("dynamic[t + @] = 1;", "0", "1", IllegalAddress, &["offset 256 of dynamic shared memory"]);
    let body = "float a[40]; for (int i = 0; i < 40; ++i) a[i] = in[i]; out[t] = a[(int)in[t] + @];";
    planted(body, "38", "39", IllegalAddress, &["offset 160 of local memory"]);
}

#[test]
fn a_missing_block_barrier_is_a_race_in_either_order() {
    let barrier = "__syncthreads();";
    planted("s[t] = in[t]; @ out[t] = s[t & 31];", barrier, "", LaunchFailed, &["race: another warp wrote"]);
    planted("s[t] = in[t]; @ out[t] = s[t | 32];", barrier, "", LaunchFailed, &["race: another warp read"]);
    planted("s[t] = in[t]; @ out[t] = s[t ^ 32];", barrier, "__syncwarp();", LaunchFailed, &["race"]);
    planted(
        "if (t == 0) s[0] = 1; @ if (t == 32) s[0] = 2; __syncthreads(); out[t] = s[0];",
        barrier,
        "",
        LaunchFailed,
        &["race"],
    );
}

#[test]
fn reusing_a_tile_without_a_barrier_is_a_race() {
    let body =
        "float x = 0; for (int i = 0; i < 3; ++i) { s[t] = in[t] + i; __syncthreads(); x += s[t ^ 32]; @ } out[t] = x;";
    planted(body, "__syncthreads();", "", LaunchFailed, &["race"]);
}

#[test]
fn a_missing_warp_barrier_is_a_race() {
    let barrier = "__syncwarp();";
    planted("s[t] = in[t]; @ out[t] = s[t ^ 1];", barrier, "", LaunchFailed, &["another lane of this warp wrote"]);
    let body = "s[t] = 1; __syncthreads(); float x = s[t & 32]; @ s[t] = x + 1; __syncthreads(); out[t] = s[0];";
    planted(body, barrier, "", LaunchFailed, &["another lane of this warp read"]);
}

#[test]
fn a_barrier_of_half_a_warp_orders_only_that_half() {
    let body = "s[t] = in[t]; __syncwarp(0xffffu << (t & 16)); out[t] = s[t ^ @];";
    planted(body, "8", "16", LaunchFailed, &["race"]);
}

#[test]
fn writes_race_only_if_they_overlap_and_differ() {
    let read = "__syncthreads(); out[t] = s[t / 32];";
    planted(&format!("((char*)s)[@] = t; {read}"), "t", "t / 2", LaunchFailed, &["race"]);
    planted(&format!("s[t / 32] = @; {read}"), "in[0]", "t", LaunchFailed, &["race"]);
}

#[test]
fn atomics_race_with_plain_accesses_only() {
    let body = "s[t] = 0; __syncthreads(); atomicAdd(s, 1.0f); @ out[t] = s[0];";
    planted(body, "__syncthreads();", "", LaunchFailed, &["race", "updated"]);
}

#[test]
fn a_barrier_that_not_all_reach_is_reported() {
    let body = "if (t < @) { out[t] = 2; __syncthreads(); } out[t] += __syncthreads_count(in[t] > 0);";
    planted(body, "64 * in[0]", "32", LaunchFailed, &["divergent barrier: another warp"]);
    planted(body, "64 * in[0]", "5", LaunchFailed, &["divergent barrier: other lanes"]);
    let sides = r#"if (t < 32) { out[t] = 2; asm volatile("barrier.sync 0;"); out[t] += in[t]; } else { asm volatile("@ 0;"); }"#;
    planted(sides, "barrier.cta.sync", "bar.sync", LaunchFailed, &["divergent barrier: another warp"]);
    planted("out[t] = __shfl_sync(@, in[t], 0);", "~0u", "0xffffu", LaunchFailed, &["thread 16", "member mask"]);
}

#[test]
fn a_fault_is_sticky() {
    let gpu = Gpu::new();
    fails(run(&gpu, "__trap();"), LaunchFailed, &["trapped"]);
    assert_eq!(cuMemAlloc_v2((&mut 0).into(), 4), LaunchFailed);
}

#[test]
fn new_memory_is_poison_in_every_block() {
    let gpu = Gpu::new();
    let body = "extern __shared__ int s[]; out[blockIdx.x] = s[0] & in[0]; __syncthreads(); s[0] = 0;";
    let params = [gpu.upload(&[0; 2]), gpu.allocate(60 << 30)];
    ok(gpu.launch(gpu.kernel("int", body), [2, 1], 1, 4, &params));
    assert!(gpu.download::<f32>(params[0]).iter().all(|value| value.is_nan()));
}
