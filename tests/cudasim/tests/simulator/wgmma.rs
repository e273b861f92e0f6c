//! Wide products of warpgroups, with several groups in flight.

use std::ffi::CString;

use dsc_cudasim::Status::Success;
use dsc_cudasim::api::*;
use half::{bf16, f16};

use crate::gpu::{Gpu, get, ok};

const DEPTH: usize = 256;

/// Runs Triton's product of 64 rows, with `wrong` in place of each `right` in its PTX. Returns whether the result is
/// correct, or else the simulator's report.
fn triton(ptx: &str, columns: usize, is_transposed: bool, [right, wrong]: [&str; 2]) -> Result<bool, String> {
    assert!(ptx.contains(right), "{right}");
    let (gpu, text) = (Gpu::new(), CString::new(ptx.replace(right, wrong)).unwrap());
    let module = gpu.load(text.as_bytes_with_nul()).unwrap_or_else(|_| panic!("{}", last_report()));
    // SAFETY: the name is a C string.
    let function = get(|function| unsafe { cuModuleGetFunction(function, module, c"wide".as_ptr()) });
    // The numbers are small and whole, so that every order of summing gives the same result.
    let number = |row: usize, d: usize, seed: usize| ((row * row + seed * d + row * d) % 251 % 7) as f32 - 3.0;
    let upload = |rows: usize, seed| {
        let bits = |at: usize| match is_transposed {
            true => f16::from_f32(number(at % rows, at / rows, seed)).to_bits(),
            false => bf16::from_f32(number(at / DEPTH, at % DEPTH, seed)).to_bits(),
        };
        gpu.upload(&(0..rows * DEPTH).map(bits).collect::<Vec<_>>())
    };
    let params = [gpu.allocate(2 * 64 * columns), upload(64, 3), upload(columns, 11), (0, 0), (0, 0)];
    ok(cuFuncSetAttribute(function, 8, 227 << 10));
    ok(gpu.launch(function, [1, 1], 128, 227 << 10, &params));
    if cuStreamSynchronize(gpu.stream) != Success {
        return Err(last_report());
    }
    let sum = |at: usize| (0..DEPTH).map(|d| number(at / columns, d, 3) * number(at % columns, d, 11)).sum();
    let expected: Vec<f32> = (0..64 * columns).map(sum).collect();
    Ok(gpu.download::<f16>(params[0]).into_iter().map(f16::to_f32).eq(expected))
}

#[test]
fn operands_in_shared_memory_multiply_as_triton_expects() {
    let wide = |edit| triton(include_str!("triton/wgmma_n256.ptx"), 256, false, edit);
    let transposed = |edit| triton(include_str!("triton/wgmma_f16_transposed.ptx"), 128, true, edit);
    assert_eq!(wide(["ret", "ret"]), Ok(true));
    assert_eq!(transposed(["ret", "ret"]), Ok(true));
    assert_eq!(wide(["%p1, 1, 1,", "%p1, -1, 1,"]), Ok(false));
    assert_ne!(transposed(["%p1, 1, 1, 1, 1", "%p1, 1, 1, 0, 1"]), Ok(true));
    // The last group is never waited for.
    assert_ne!(wide(["wait_group.sync.aligned 0", "wait_group.sync.aligned 1"]), Ok(true));
    // A stage is filled again while the group that reads it is in flight.
    let early = wide(["wait_group.sync.aligned 1", "wait_group.sync.aligned 2"]);
    assert!(early.unwrap_err().contains("shared-memory race"));
}

/// Two groups of 24 columns are started, and `out` gets the last sum of each after `wait_group LEFT`.
#[test]
fn a_wait_gives_the_sums_of_all_but_the_last_groups() {
    let body = r#"extern __shared__ unsigned s[];
        for (int i = t; i < 768; i += 128) s[i] = 0x3f803f80;
        asm volatile("fence.proxy.async;" ::: "memory");
        __syncthreads();
        const long long right = 1ll << 62 | 64ll << 32 | (__cvta_generic_to_shared(s) & 0x3ffff) / 16;
        float c[2][12] = {};
        #define FOUR(A, I) "+f"(A[I]), "+f"(A[I + 1]), "+f"(A[I + 2]), "+f"(A[I + 3])
        #define START(A, PAIR) asm volatile("wgmma.fence.sync.aligned;" \
            "wgmma.mma_async.sync.aligned.m64n24k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11}," \
            "{%12,%12,%12,%12}, %13, 1, 1, 1, 0; wgmma.commit_group.sync.aligned;" \
            : FOUR(A, 0), FOUR(A, 4), FOUR(A, 8) : "r"(PAIR), "l"(right))
        START(c[0], 0x3f803f80);
        START(c[1], 0x40004000);
        float copy;
        asm volatile("mov.f32 %0, %1;" : "=f"(copy) : "f"(c[0][11]));
        asm volatile("wgmma.wait_group.sync.aligned LEFT;" : "+f"(copy), "+f"(c[1][11]));
        if (t == 127) out[0] = copy, out[1] = c[1][11];"#;
    let gpu = Gpu::new();
    let sums = |left: &str| {
        let out = gpu.allocate(8);
        ok(gpu.launch(gpu.kernel("float", &body.replace("LEFT", left)), [1, 1], 128, 3072, &[out, (0, 0)]));
        format!("{:?}", gpu.download::<f32>(out))
    };
    assert_eq!(["0", "1", "2"].map(sums), ["[16.0, 32.0]", "[16.0, NaN]", "[NaN, NaN]"]);
}
