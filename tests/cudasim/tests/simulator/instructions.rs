//! Kernels against the same computation on the host. NVIDIA's maths library is the independent witness here: it gives
//! right answers only if the instructions that it is made of mean what the hardware's do.

use dsc_cudasim::api::*;
use half::{bf16, f16};

use crate::gpu::{Gpu, get, ok};

/// Evaluates each expression of `x = in[t]` and `y = in[t ^ 1]` in one block, with a thread for each input.
fn evaluate<T: Copy + Default>(ty: &str, inputs: &[T], expressions: &[&str]) -> Vec<Vec<T>> {
    let mut body = format!("const {ty} x = in[t], y = in[t ^ 1]; __shared__ {ty} s[256];");
    for (index, expression) in expressions.iter().enumerate() {
        let statements =
            if expression.contains("return") { expression.to_string() } else { format!("return {expression};") };
        body += &format!("out[{} + t] = [&]() -> {ty} {{ {statements} }}();\n", index * inputs.len());
    }
    let gpu = Gpu::new();
    let params = [gpu.allocate(size_of_val(inputs) * expressions.len()), gpu.upload(inputs)];
    ok(gpu.run(gpu.kernel(ty, &body), inputs.len() as u32, &params));
    gpu.download(params[0]).chunks(inputs.len()).map(<[T]>::to_vec).collect()
}

type Case<'a, T> = (&'a str, &'a dyn Fn(T, T, usize) -> T);

#[track_caller]
fn check<T: Copy + Default + std::fmt::Debug>(ty: &str, inputs: &[T], same: fn(T, T) -> bool, cases: &[Case<T>]) {
    let results = evaluate(ty, inputs, &cases.iter().map(|case| case.0).collect::<Vec<_>>());
    for ((expression, reference), results) in cases.iter().zip(results) {
        for (t, found) in results.into_iter().enumerate() {
            let (x, y) = (inputs[t], inputs[t ^ 1]);
            let expected = reference(x, y, t);
            assert!(same(found, expected), "{expression} is {found:?}, not {expected:?}, for x={x:?} y={y:?} t={t}");
        }
    }
}

/// Odd numbers of every size and both signs.
fn integers(count: u64) -> Vec<i64> {
    (1..=count).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15) as i64 >> (index * 7 % 60) | 1).collect()
}

fn floats() -> Vec<f32> {
    let edges = [0.0, -0.0, f32::INFINITY, 1.0, f32::NAN, 2.5, 1e-40, -f32::INFINITY, 1.003_906_3, 65520.0];
    edges.into_iter().chain(integers(200).into_iter().map(|integer| integer as f32 / 4096.0)).collect()
}

#[test]
fn the_maths_library_is_right() {
    // Its functions are documented as good to at most 4 units in the last place.
    let close = |a: f32, b: f32| a.is_nan() && b.is_nan() || a.to_bits().abs_diff(b.to_bits()) <= 4;
    let cases: &[Case<f32>] = &[
        ("sinf(x)", &|x, _, _| x.sin()),
        ("cosf(x)", &|x, _, _| x.cos()),
        ("expf(x)", &|x, _, _| x.exp()),
        ("logf(x)", &|x, _, _| x.ln()),
        ("log1pf(x)", &|x, _, _| x.ln_1p()),
        ("tanhf(x)", &|x, _, _| x.tanh()),
        ("rsqrtf(x)", &|x, _, _| x.sqrt().recip()),
        ("powf(x, y)", &|x, y, _| x.powf(y)),
    ];
    check("float", &floats(), close, cases);
}

#[test]
fn float_instructions_are_exact() {
    let same = |a: f32, b: f32| a.is_nan() && b.is_nan() || a.to_bits() == b.to_bits();
    let through = |ty| {
        format!(
            r#"short h; float r; asm("cvt.rn.{ty}.f32 %0, %1;" : "=h"(h) : "f"(x)); {}"#,
            match ty {
                "f16" => r#"asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(h)); return r;"#,
                _ => "return __int_as_float(h << 16);",
            }
        )
    };
    let cases: &[Case<f32>] = &[
        ("x / y", &|x, y, _| x / y),
        ("sqrtf(x)", &|x, _, _| x.sqrt()),
        ("fmaf(x, y, -x)", &|x, y, _| x.mul_add(y, -x)),
        ("rintf(x)", &|x, _, _| x.round_ties_even()),
        ("floorf(x)", &|x, _, _| x.floor()),
        ("(int)x", &|x, _, _| x as i32 as f32),
        ("x < y ? 1 : !(x >= y) ? 2 : 3", &|x, y, _| {
            x.partial_cmp(&y).map_or(2.0, |order| if order.is_lt() { 1.0 } else { 3.0 })
        }),
        ("fminf(x, 2)", &|x, _, _| x.min(2.0)),
        (r#"float r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(x), "f"(2.f)); return r;"#, &|x, _, _| {
            if x < 2.0 { 2.0 } else { x }
        }),
        ("__fadd_rd(t + 1, -1e-30f)", &|_, _, t| (t as f32 + 1.0).next_down()),
        ("__fmaf_ru(t + 1, 1, 1e-30f)", &|_, _, t| (t as f32 + 1.0).next_up()),
        (&through("f16"), &|x, _, _| f16::from_f32(x).to_f32()),
        (&through("bf16"), &|x, _, _| bf16::from_f32(x).to_f32()),
    ];
    check("float", &floats(), same, cases);
}

#[test]
fn integer_instructions_are_exact() {
    let cases: &[Case<i64>] = &[
        ("x * y - x", &|x, y, _| x.wrapping_mul(y).wrapping_sub(x)),
        ("x / y", &|x, y, _| x / y),
        ("x % y", &|x, y, _| x % y),
        ("x / 7", &|x, _, _| x / 7),
        ("(unsigned long long)x % 1000", &|x, _, _| (x as u64 % 1000) as i64),
        ("(int)x / (int)y", &|x, y, _| (x as i32 / y as i32).into()),
        ("(int)x % 9", &|x, _, _| (x as i32 % 9).into()),
        ("(unsigned)x % (unsigned)y", &|x, y, _| (x as u32 % y as u32).into()),
        ("(short)x / 3 + (signed char)y", &|x, y, _| i64::from(x as i16 / 3) + i64::from(y as i8)),
        ("(long long)(int)x * (int)y", &|x, y, _| i64::from(x as i32) * i64::from(y as i32)),
        ("x >> (t & 63) ^ y << (t & 63)", &|x, y, t| x >> (t & 63) ^ y << (t & 63)),
        ("(int)x << 7 >> 20", &|x, _, _| ((x as i32) << 7 >> 20).into()),
        ("min(x, y) + abs((int)x)", &|x, y, _| x.min(y) + i64::from((x as i32).abs())),
        ("__popcll(x) + 100 * __clz(y)", &|x, y, _| (x.count_ones() + 100 * (y as u32).leading_zeros()).into()),
        ("__byte_perm(x, y, 0x4123)", &|x, y, _| ((x as u32).swap_bytes() & 0xff_ffff | (y as u32) << 24).into()),
        (
            r#"int r; asm("dp2a.hi.s32.u32 %0, %1, %2, 5;" : "=r"(r) : "r"((int)x), "r"((int)y)); return r;"#,
            &|x, y, _| 5 + i64::from(x as i16) * (y >> 16 & 255) + i64::from((x >> 16) as i16) * (y >> 24 & 255),
        ),
        (r#"int r; asm("dp4a.u32.s32 %0, %1, %2, 5;" : "=r"(r) : "r"((int)x), "r"((int)y)); return r;"#, &|x, y, _| {
            (0..4).map(|at| (x >> (8 * at) & 255) * i64::from((y >> (8 * at)) as i8)).sum::<i64>() + 5
        }),
        (r#"int r; asm("szext.wrap.s32 %0, %1, 11;" : "=r"(r) : "r"((int)x)); return r;"#, &|x, _, _| x << 53 >> 53),
        ("__funnelshift_l(x, x, t)", &|x, _, t| (x as u32).rotate_left(t as u32).into()),
        ("((const short*)in)[4 * t + 1]", &|x, _, _| ((x >> 16) as i16).into()),
        ("((const int*)in)[2 * t + 1]", &|x, _, _| x >> 32),
        ("uchar4 v = ((const uchar4*)in)[2 * t]; return v.x + v.y - v.z + v.w;", &|x, _, _| {
            let [a, b, c, d] = (x as u32).to_le_bytes().map(i64::from);
            a + b - c + d
        }),
    ];
    check("long long", &integers(250), |a, b| a == b, cases);
}

#[test]
fn every_fp8_code_converts_in_its_own_half() {
    // Below the one NaN, the codes count through the subnormals and then in eighths of each power of two.
    let normals = (-6..=8).flat_map(|exponent| (8..16).map(move |eighths| eighths as f32 * 2f32.powi(exponent - 3)));
    let sizes: Vec<f32> = (0..8).map(|steps| steps as f32 / 512.0).chain(normals).take(127).collect();
    assert_eq!(sizes[126], 448.0);
    let half = |code: u32| match sizes.get(code as usize & 0x7f) {
        Some(&size) => u32::from(f16::from_f32(size).to_bits()) | (code & 0x80) << 8,
        None => 0x7fff,
    };
    let convert = r#"unsigned r; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"((short)(y << 8 | x))); return r;"#;
    let codes: Vec<u32> = (0..256).collect();
    check("unsigned", &codes, |a, b| a == b, &[(convert, &|x, y, _| half(y) << 16 | half(x))]);
}

#[test]
fn lanes_diverge_meet_and_exchange() {
    let inputs: Vec<i32> = (0..96).map(|t| t * 37 % 101 + 1).collect();
    let warp = |t: usize| inputs[t & !31..][..32].iter().copied();
    let collatz = |x| {
        std::iter::successors(Some(x), |&x| (x != 1).then_some(if x % 2 == 1 { 3 * x + 1 } else { x / 2 })).count()
            as i32
            - 1
    };
    let cases: &[Case<i32>] = &[
        ("__shfl_xor_sync(~0u, x, 5)", &|_, _, t| inputs[t ^ 5]),
        ("__shfl_sync(~0u, x, 3, 8)", &|_, _, t| inputs[t & !7 | 3]),
        ("__shfl_up_sync(~0u, x, 2)", &|x, _, t| if t % 32 < 2 { x } else { inputs[t - 2] }),
        ("__shfl_down_sync(~0u, x, 3, 16)", &|x, _, t| if t % 16 > 12 { x } else { inputs[t + 3] }),
        ("__ballot_sync(~0u, x & 1)", &|_, _, t| warp(t).rev().fold(0, |bits, x| bits << 1 | x & 1)),
        ("__any_sync(~0u, x == 1) + 2 * __all_sync(~0u, x > 1)", &|_, _, t| if t < 32 { 1 } else { 2 }),
        ("__reduce_max_sync(~0u, -x)", &|_, _, t| -warp(t).min().unwrap()),
        ("__popc(__match_any_sync(~0u, x % 3))", &|x, _, t| warp(t).filter(|other| other % 3 == x % 3).count() as i32),
        ("__syncthreads_count(x > 50)", &|_, _, _| inputs.iter().filter(|&&x| x > 50).count() as i32),
        (
            "int n = 0; for (int v = x; v != 1; ++n) v = v & 1 ? 3 * v + 1 : v / 2; return __shfl_xor_sync(~0u, n, 1);",
            &|_, y, _| collatz(y),
        ),
        (
            "s[t] = 0; __syncthreads(); atomicAdd(s, x); atomicMax(s + 1, x); __syncthreads(); return s[0] + s[1];",
            &|_, _, _| inputs.iter().sum::<i32>() + inputs.iter().max().unwrap(),
        ),
        ("s[128 + t] = -x; __syncthreads(); const int* p = x & 1 ? s + 128 : in; return p[t ^ 1];", &|x, y, _| {
            if x & 1 == 1 { -y } else { y }
        }),
    ];
    check("int", &inputs, |a, b| a == b, cases);
}

#[test]
fn a_grid_with_a_struct_parameter_covers_its_array() {
    let source = "struct Pair { short a; int b; };
        extern \"C\" __global__ void k(int4* out, Pair pair) {
          if (threadIdx.x >= 35) return;
          out[(blockIdx.y * gridDim.x + blockIdx.x) * 35 + threadIdx.x] = make_int4(blockIdx.x, blockIdx.y, pair.a, pair.b);
        }";
    let gpu = Gpu::new();
    let out = gpu.allocate(6 * 35 * 16);
    ok(gpu.launch(gpu.function(source), [3, 2], 40, 0, &[out, (9 << 32 | 0xfffe, 0)]));
    let expected: Vec<_> = (0..6 * 35).map(|index| [index / 35 % 3, index / 105, -2, 9]).collect();
    assert_eq!(gpu.download::<[i32; 4]>(out), expected);
}

#[test]
fn a_sample_is_three_blocks_that_have_work_and_holds_for_one_launch() {
    let gpu = Gpu::new();
    let function = gpu.kernel("char", "if (blockIdx.x != 2 && blockIdx.x < 12) out[blockIdx.x] = 1;");
    let out = gpu.allocate(16);
    let written = || {
        ok(gpu.launch(function, [16, 1], 1, 0, &[out, out]));
        (0..).zip(gpu.download::<u8>(out)).filter(|&(_, byte)| byte == 1).map(|(block, _)| block).collect::<Vec<u8>>()
    };
    dscsimSampleBlocks(2, 15, false);
    assert_eq!(written(), [3, 7, 11]);
    assert_eq!(written().len(), 11);
}

#[test]
fn a_survey_of_uneven_blocks_stands_for_all_that_have_work() {
    // The work grows with the block, as in causal attention. Every fourth block has half as much, like a last tile.
    let body = "if (blockIdx.x >= 400) return;
        float x = 1;
        for (int i = 0; i < (20 + blockIdx.x) / (blockIdx.x % 4 == 3 ? 2 : 1); ++i) x = fmaf(x, x, in[0]);
        out[blockIdx.x] = x;";
    let gpu = Gpu::new();
    let (function, params) = (gpu.kernel("float", body), [gpu.allocate(1600), gpu.allocate(4)]);
    let survey = |instructions| {
        dscsimSurveyBlocks(instructions);
        dscsimSampleBlocks(0, 512, true);
        ok(gpu.launch(function, [512, 1], 1, 0, &params));
        ok(cuStreamSynchronize(gpu.stream));
        let (Survey { busy_blocks, counted_blocks }, mut reads) = (get(|it| dscsimLaunchSurvey(it)), Reads::default());
        // SAFETY: with no parameters asked for, there is room for the reads of all other memory.
        let totals = get(|totals| unsafe { dscsimLaunchCounts(totals, 0, &mut reads) });
        (busy_blocks, counted_blocks, totals.scalar_multiply_adds * busy_blocks / counted_blocks)
    };
    let all: u64 = (0..400).map(|block| (20 + block) / if block % 4 == 3 { 2 } else { 1 }).sum();
    assert_eq!(survey(u64::MAX), (400, 400, all));
    let (busy, counted, estimate) = survey(0);
    assert!(busy == 400 && counted < 200, "{counted} of {busy}");
    // This is three times the standard error at which a survey stops.
    assert!(estimate.abs_diff(all) < all * 6 / 100, "{estimate} for {all}");
}
