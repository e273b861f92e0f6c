//! Planted races in global memory between warps and between blocks, each beside the same kernel without it.

use dsc_cudasim::Status::{self, LaunchFailed};
use dsc_cudasim::api::*;

use crate::gpu::{Gpu, fails, ok, rerun};

const BLOCKS: u32 = 6;

/// Runs `body` on blocks of 64 threads, numbered `b`. `out` and `in` are the same 1,024 zeros, as two tensors of an
/// arena may be.
fn run(gpu: &Gpu, blocks: u32, body: &str) -> (Status, (u64, u64)) {
    let (function, zeros) = (gpu.kernel("int", &format!("const int b = blockIdx.x; {body}")), gpu.upload(&[0; 1024]));
    ok(gpu.launch(function, [blocks, 1], 64, 256, &[zeros, zeros]));
    (cuStreamSynchronize(gpu.stream), zeros)
}

/// The kernel must pass with `right` in place of its `@`, and race with `wrong`. Returns the first number that it left.
#[track_caller]
fn planted(blocks: u32, body: &str, right: &str, wrong: &str, word: &str) -> i32 {
    let gpu = Gpu::new();
    let (status, out) = run(&gpu, blocks, &body.replace('@', right));
    ok(status);
    let first = gpu.download(out)[0];
    fails(run(&gpu, blocks, &body.replace('@', wrong)).0, LaunchFailed, &["global-memory race at offset", word]);
    first
}

#[test]
fn planted_blocks_race_where_they_share_a_byte_that_one_writes() {
    planted(BLOCKS, "out[@ * b + t] = b;", "64", "63", "wrote it at PTX line");
    planted(BLOCKS, "out[64 * b + t] = in[@ + t] + 1;", "512", "64", "no fences and atomics order the two");
    planted(BLOCKS, "if (t == 0) ((char*)out)[@] = b;", "b", "b / 2", "block [");
    let widths = "if (t == 0) b ? (void)(((short*)out)[@ + b] = 1) : (void)(*(int4*)out = {1, 2, 3, 4});";
    planted(2, widths, "7", "6", "block [");
}

#[test]
fn planted_warps_race_without_a_barrier() {
    let barrier = "__syncthreads();";
    planted(1, "out[t] = t; @ out[64 + t] = in[t % 32];", barrier, "", "warp 0 of this block wrote");
    planted(1, "out[t] = t; @ out[64 + t] = in[t | 32];", barrier, "", "warp 0 of this block read");
    planted(1, "out[t] = t; @ out[64 + t] = in[t ^ 32];", barrier, "__threadfence();", "with no barrier since");
    // The writer's own read comes last, and must not hide that of the other warp.
    planted(
        1,
        "const int x = in[0]; out[1 + t] = x; @ if (t == 32) out[0] = 1;",
        barrier,
        "",
        "warp 0 of this block read",
    );
}

#[test]
fn planted_asynchronous_copies_race_as_reads() {
    let body = r#"extern __shared__ int s[];
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;"
                     :: "r"((unsigned)__cvta_generic_to_shared(s + t)), "l"(in + @ + t) : "memory");
        out[64 * b + t] = s[t];"#;
    planted(BLOCKS, body, "512", "0", "block [");
}

#[test]
fn planted_atomics_race_with_plain_accesses_and_beyond_their_scope() {
    assert_eq!(planted(BLOCKS, "@(out, 1);", "atomicAdd", "atomicAdd_block", "updated"), 64 * BLOCKS as i32);
    planted(BLOCKS, "if (b + t == 0) out[@] = 0; __syncthreads(); atomicAdd(out, 1);", "1", "0", "block [");
    planted(BLOCKS, "atomicAdd(out, 1); __syncthreads(); out[64 + 64 * b + t] = in[@];", "1", "0", "block [");
}

/// Each block leaves its part and takes a ticket, and the last one adds up all parts and clears the count.
const TICKET: &str = "out[64 + 64 * b + t] = 1;
    RELEASE; GATHER;
    if (!__syncthreads_or(t == 0 && atomicAdd(out + 1, 1) == gridDim.x - 1)) return;
    ACQUIRE;
    int sum = 0;
    for (int other = 0; other < gridDim.x; ++other) sum += __ldcg(in + 64 + 64 * other + t);
    atomicAdd(out, sum);
    if (t == 0) out[1] = 0;";

#[test]
fn planted_tickets_order_blocks_only_with_both_fences_and_the_barrier() {
    let steps = [("RELEASE", "__threadfence()"), ("GATHER", "__syncthreads()"), ("ACQUIRE", "__threadfence()")];
    for (missing, right) in steps {
        let body = steps.iter().fold(TICKET.replace(missing, "@"), |body, (name, step)| body.replace(name, step));
        assert_eq!(planted(BLOCKS, &body, right, "__threadfence_block()", "wrote it"), 64 * BLOCKS as i32);
    }
    // One thread may fence for its block, but only for what the block has written by then.
    let body =
        TICKET.replace("RELEASE; GATHER;", "@").replace("ACQUIRE", "if (t == 0) __threadfence(); __syncthreads()");
    let fence = "if (t == 0) __threadfence();";
    planted(BLOCKS, &body, &format!("__syncthreads(); {fence}"), &format!("{fence} __syncthreads();"), "wrote it");
}

#[test]
fn planted_tickets_that_acquire_and_release_need_no_fence() {
    let body = r#"if (t != 0) return;
        int ticket, sum = 0;
        out[64 + b] = 1;
        asm volatile("atom.@.gpu.add.s32 %0, [%1], 1;" : "=r"(ticket) : "l"(out + 1) : "memory");
        if (ticket != gridDim.x - 1) return;
        for (int other = 0; other < gridDim.x; ++other) sum += in[64 + other];
        out[0] = sum;"#;
    for wrong in ["acquire", "release", "relaxed"] {
        assert_eq!(planted(BLOCKS, body, "acq_rel", wrong, "wrote it"), BLOCKS as i32);
    }
}

#[test]
fn planted_read_only_loads_see_no_write_of_their_launch() {
    planted(
        1,
        "out[t] = t; __syncthreads(); out[64 + t] = @(in + (t ^ 32));",
        "__ldcg",
        "__ldg",
        "ld.global.nc is only",
    );
}

#[test]
fn races_are_found_in_other_orders_too() {
    for seed in ["1", "2"] {
        rerun("global_races::planted", "DSC_CUDASIM_SEED", seed);
    }
}

#[test]
fn blocks_interleave_in_an_order_that_only_the_seed_decides() {
    let body = "for (int i = 0; i < 40; ++i) { if (t == 0) out[1 + atomicAdd(out, 1)] = b; __syncthreads(); }";
    let gpu = Gpu::new();
    let (status, out) = run(&gpu, BLOCKS, body);
    ok(status);
    let mut turns = gpu.download::<i32>(out)[1..=40 * BLOCKS as usize].to_vec();
    turns.dedup();
    assert!(turns.len() > BLOCKS as usize && !turns.is_sorted(), "{turns:?}");
    println!("turns: {turns:?}");
    if std::env::var_os("DSC_CUDASIM_SEED").is_none() {
        let order = |seed| {
            let printed = rerun("blocks_interleave", "DSC_CUDASIM_SEED", seed);
            printed.lines().find_map(|line| Some(line.split_once("turns: ")?.1.to_owned())).unwrap()
        };
        let [first, again, other] = ["5", "5", "6"].map(order);
        assert!(first == again && first != other, "{first}\n{again}\n{other}");
    }
}
