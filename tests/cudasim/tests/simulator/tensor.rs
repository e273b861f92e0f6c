//! Tensor cores and asynchronous copies, on PTX from Triton. A misreading of a layout that both our kernels and the
//! simulator shared would pass every other test.

use std::ffi::CString;

use dsc_cudasim::Status::{LaunchFailed, Success};
use dsc_cudasim::api::*;
use half::{bf16, f16};

use crate::gpu::{Gpu, get, ok, rerun};

const DEPTH: usize = 256;

#[derive(Clone, Copy)]
struct Product {
    ptx: &'static str,
    size: usize,
    narrow: fn(f32) -> u16,
    is_transposed: bool,
    sign: f32,
}

const MMA: Product = Product {
    ptx: include_str!("triton/mma_bf16.ptx"),
    size: 32,
    narrow: |number| bf16::from_f32(number).to_bits(),
    is_transposed: false,
    sign: 1.0,
};
const TRANSPOSED: Product = Product {
    ptx: include_str!("triton/mma_f16_transposed.ptx"),
    narrow: |number| f16::from_f32(number).to_bits(),
    is_transposed: true,
    ..MMA
};
const WGMMA: Product = Product { ptx: include_str!("triton/wgmma_bf16.ptx"), size: 64, sign: -1.0, ..MMA };

impl Product {
    /// Runs the PTX with `wrong` in place of each `right`. Returns whether the product is correct, or else the
    /// simulator's report.
    fn run_edited(self, right: &str, wrong: &str) -> Result<bool, String> {
        assert!(self.ptx.contains(right), "{right}");
        let (gpu, size, text) = (Gpu::new(), self.size, CString::new(self.ptx.replace(right, wrong)).unwrap());
        let module = gpu.load(text.as_bytes_with_nul()).unwrap();
        // SAFETY: the name is a C string.
        let function = get(|function| unsafe { cuModuleGetFunction(function, module, c"k".as_ptr()) });
        // The numbers are small and whole, so that every order of summing gives the same result.
        let matrix = |seed: usize| (0..size * DEPTH).map(move |at| ((at * at + seed * at) % 251 % 17) as f32 - 8.0);
        let (a, b): (Vec<f32>, Vec<f32>) = (matrix(3).collect(), matrix(11).collect());
        let upload = |numbers: &[f32]| gpu.upload(&numbers.iter().copied().map(self.narrow).collect::<Vec<_>>());
        let params = [gpu.allocate(4 * size * size), upload(&a), upload(&b), (0, 0), (0, 0)];
        ok(gpu.launch(function, [1, 1], 128, 48 << 10, &params));
        match cuStreamSynchronize(gpu.stream) {
            Success => {}
            LaunchFailed => return Err(last_report()),
            other => panic!("{other:?}: {}", last_report()),
        }
        let b_at = |column: usize, d: usize| b[if self.is_transposed { d * size + column } else { column * DEPTH + d }];
        let sum = |at: usize| (0..DEPTH).map(|d| self.sign * a[at / size * DEPTH + d] * b_at(at % size, d)).sum();
        Ok(gpu.download::<f32>(params[0]) == (0..size * size).map(sum).collect::<Vec<f32>>())
    }
}

#[test]
fn mma_and_ldmatrix_multiply_as_triton_expects() {
    if std::env::var("DSC_CUDASIM").as_deref() != Ok("1xsm_80") {
        rerun("tensor::mma_and", "DSC_CUDASIM", "1xsm_80");
        return;
    }
    assert_eq!(MMA.run_edited("ret", "ret"), Ok(true));
    assert_eq!(TRANSPOSED.run_edited("ret", "ret"), Ok(true));
    assert_eq!(TRANSPOSED.run_edited(".trans", ""), Ok(false));
    assert_ne!(MMA.run_edited("cp.async.wait_group \t2", "cp.async.wait_group 3"), Ok(true));
    assert!(MMA.run_edited("bar.sync \t0;", "").unwrap_err().contains("shared-memory race"));
}

#[test]
fn wgmma_multiplies_as_triton_expects() {
    assert_eq!(WGMMA.run_edited("ret", "ret"), Ok(true));
    // The descriptor's stride between groups of eight rows is halved.
    assert_ne!(WGMMA.run_edited("4611686293305294848", "4611686155866341376"), Ok(true));
    assert_eq!(WGMMA.run_edited("wgmma.wait_group.sync.aligned 0;", ""), Ok(false));
    assert!(WGMMA.run_edited("wgmma.fence.sync.aligned;", "").unwrap_err().contains("no wgmma.fence"));
    let stored = "mov.u32 %r102, %tid.x; mad.lo.s32 %r102, %r102, 4, %r101; st.shared.b32 [%r102], %r101; bar.sync 0; wgmma.fence.sync.aligned;";
    assert!(
        WGMMA
            .run_edited("or.b64 \t%rd23, %rd39,", &format!("{stored} or.b64 %rd23, %rd39,"))
            .unwrap_err()
            .contains("proxy")
    );
}

/// Runs `body` on one warp, and returns its totals and its reads of `in`.
fn counts(body: &str) -> (Totals, Reads) {
    let gpu = Gpu::new();
    let function = gpu.kernel("float", &format!("__shared__ volatile float s[1024]; {body}"));
    let (params, mut reads) = ([gpu.allocate(128), gpu.upload(&[1f32; 1024])], [Reads::default(); 3]);
    dscsimSampleBlocks(0, 1, true);
    ok(gpu.run(function, 32, &params));
    // SAFETY: there is room for one more than the parameters.
    (get(|totals| unsafe { dscsimLaunchCounts(totals, 2, reads.as_mut_ptr()) }), reads[1])
}

#[test]
fn sectors_conflicts_and_multiply_adds_are_counted() {
    let bytes = |body| {
        let Reads { requested_bytes, fetched_bytes, distinct_bytes } = counts(body).1;
        [requested_bytes, fetched_bytes, distinct_bytes]
    };
    assert_eq!(bytes("out[t] = in[t];"), [128, 128, 128]);
    assert_eq!(bytes("out[t] = in[0];"), [4, 32, 32]);
    assert_eq!(bytes("out[t] = in[8 * t];"), [128, 1024, 1024]);
    assert_eq!(bytes("out[t] = in[t] + in[t + 1];"), [256, 288, 160]);

    let conflicts = |index: &str| counts(&format!("out[t] = s[{index}];")).0.conflict_passes;
    assert_eq!(["t", "t / 2", "2 * t", "32 * t", "33 * t"].map(conflicts), [0, 0, 1, 31, 0]);

    let totals = counts("if (t < 20) out[t] = fmaf(in[t], in[t], 1.0f);").0;
    assert_eq!((totals.scalar_multiply_adds, totals.written_bytes, totals.working_blocks), (20, 80, 1));
}

#[test]
fn a_conflict_in_a_main_loop_is_told_from_one_outside() {
    let body = r#"float c[4] = {s[32 * t]};
        for (int i = 0; i < 3 * in[0]; ++i) {
          asm volatile("cp.async.wait_group 0;");
          const unsigned a = s[4 * t];
          asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, {%0,%1,%2,%3};"
              : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a));
        }
        out[t] = c[0];"#;
    let totals = counts(body).0;
    assert_eq!((totals.main_loop_ways, totals.tensor_multiply_adds), (4, 3 * 2048));
}
