//! The instructions that vectorised kernels bring: pairs of 16-bit floats, small matrices, prefetches and cache hints.

use dsc_cudasim::Status::{IllegalAddress, MisalignedAddress};
use half::{bf16, f16};

use crate::gpu::{Gpu, fails, ok};

/// Runs `body` on one warp, and returns each lane's `r`. The body has `x = in[t]`, and `at` is the address of 512 bytes
/// of shared memory.
fn warp(inputs: &[u32], body: &str) -> Vec<u32> {
    let gpu = Gpu::new();
    let body = format!(
        "extern __shared__ unsigned s[]; const unsigned x = in[t], at = __cvta_generic_to_shared(s);
         unsigned r; {body}; out[t] = r;"
    );
    let params = [gpu.allocate(128), gpu.upload(inputs)];
    ok(gpu.launch(gpu.kernel("unsigned", &body), [1, 1], 32, 512, &params));
    gpu.download(params[0])
}

fn lanes(value: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..32).map(value).collect()
}

#[test]
fn pairs_of_16_bit_floats_are_computed_apart() {
    type Narrow = fn(f32) -> u16;
    type Operation = fn(f32, f32) -> f32;
    let narrows: [(&str, Narrow); 2] =
        [("f16x2", |x| f16::from_f32(x).to_bits()), ("bf16x2", |x| bf16::from_f32(x).to_bits())];
    let operations: [(&str, Operation); 3] = [("add.rn", |x, y| x + y), ("mul.rn", |x, y| x * y), ("max", f32::max)];
    for ((ty, narrow), (name, f)) in narrows.into_iter().flat_map(|ty| operations.map(|it| (ty, it))) {
        let pair = |low: f32, high: f32| u32::from(narrow(low)) | u32::from(narrow(high)) << 16;
        let [low, high] = [|t: u32| t as f32 * 7.0 - 99.0, |t: u32| t as f32 / 4.0];
        let body = format!(r#"asm("{name}.{ty} %0, %1, %2;" : "=r"(r) : "r"(x), "r"(in[t ^ 1]))"#);
        let expected = lanes(|t| pair(f(low(t), low(t ^ 1)), f(high(t), high(t ^ 1))));
        assert_eq!(warp(&lanes(|t| pair(low(t), high(t))), &body), expected, "{name}.{ty}");
    }
}

#[test]
fn small_matrices_are_loaded_stored_and_transposed() {
    // Each number of this 8 x 8 matrix is its own index.
    let matrix = lanes(|t| (2 * t) | (2 * t + 1) << 16);
    let transposed = lanes(|t| (t % 4 * 16 + t / 4) | (t % 4 * 16 + 8 + t / 4) << 16);
    // The lanes that point to no row give a bad address.
    let row = r#""r"(t < 8 ? at + 16 * t : 3) : "memory""#;
    for (modifier, expected) in [("", &matrix), (".trans", &transposed)] {
        let shape = format!("sync.aligned.m8n8.x1{modifier}.shared.b16");
        let load =
            format!(r#"s[t] = x; __syncwarp(); asm volatile("ldmatrix.{shape} {{%0}}, [%1];" : "=r"(r) : {row})"#);
        let store =
            format!(r#"asm volatile("stmatrix.{shape} [%1], {{%0}};" :: "r"(x), {row}); __syncwarp(); r = s[t]"#);
        assert_eq!([&warp(&matrix, &load), &warp(&matrix, &store)], [expected; 2]);
    }
    assert_eq!(warp(&matrix, r#"asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(r) : "r"(x))"#), transposed);
}

#[test]
fn a_product_of_depth_8_is_half_of_one_of_16() {
    let inputs = lanes(|t| u32::from(bf16::from_f32(t as f32).to_bits()) | 0x3f80 << 16);
    let product = |depth: u32, operands: &str| {
        let body = format!(
            r#"float c[4] = {{}};
            asm("mma.sync.aligned.m16n8k{depth}.row.col.f32.bf16.bf16.f32 {{%0,%1,%2,%3}}, {operands}, {{%0,%1,%2,%3}};"
                : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(x), "r"(in[31 - t]));
            r = c[0] + 4096 * c[3]"#
        );
        warp(&inputs, &body)
    };
    let half = product(8, "{%4,%5}, {%4}");
    assert!(!half.contains(&0));
    assert_eq!(lanes(|t| 2 * half[t as usize]), product(16, "{%4,%5,%4,%5}, {%4,%4}"));
}

#[test]
fn hints_change_no_result() {
    let body = r#"unsigned long long policy;
        asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("prefetch.global.L2 [%0];" :: "l"(in + 9999));
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], 128;" :: "l"(in));
        asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], 4, %2; cp.async.wait_all;"
                     :: "r"(at + 4 * t), "l"(in + t), "l"(policy) : "memory");
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.u32 %0, [%1], %2;" : "=r"(r) : "l"(in + t), "l"(policy));
        r += s[t]"#;
    assert_eq!(warp(&lanes(|t| t), body), lanes(|t| 2 * t));
}

#[test]
fn a_copy_whose_source_is_ignored_gives_zeros() {
    let body = r#"asm volatile("{ .reg .pred p; setp.gt.u32 p, %2, 9; cp.async.ca.shared.global [%0], [%1], 4, p; }"
                     "cp.async.wait_all;" :: "r"(at + 4 * t), "l"(in + t), "r"(t) : "memory");
        r = s[t]"#;
    assert_eq!(warp(&lanes(|t| t + 1), body), lanes(|t| if t > 9 { 0 } else { t + 1 }));
}

#[test]
fn a_bulk_prefetch_stays_within_its_tensor() {
    for (bytes, status) in [(144, IllegalAddress), (24, MisalignedAddress)] {
        let gpu = Gpu::new();
        let body =
            format!(r#"asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(in), "r"({bytes} + t));"#);
        fails(gpu.run(gpu.kernel("int", &body), 1, &[(0, 0), gpu.allocate(128)]), status, &["parameter 1"]);
    }
}

#[test]
fn lanes_know_their_company_and_their_bits() {
    let inputs = lanes(|t| t);
    assert_eq!(warp(&inputs, "r = 0; if (x & 1) r = __activemask()"), lanes(|t| t % 2 * 0xaaaa_aaaa));
    let elect = r#"asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(r))"#;
    assert_eq!(warp(&inputs, elect).iter().sum::<u32>(), 1);
    assert_eq!(warp(&inputs, r#"asm("bmsk.clamp.b32 %0, %1, 3;" : "=r"(r) : "r"(x))"#), lanes(|t| 7 << t));
}
