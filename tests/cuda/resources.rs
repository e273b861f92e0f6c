//! Tests registers, spills and occupancy, as NVIDIA's assembler reports them.

use std::collections::BTreeMap;

use dsc_abi::cuda::{Cubin, Version};
use dsc_codegen::cuda::{Cause, Slowdown};
use dsc_driver::compile::nvrtc;

use crate::commands::NO_DRIVER;
use crate::sandbox::Sandbox;
use crate::simulator::{isolated, isolated_with};

/// CUDA C++ with a function that is sound, one that wants more registers than it may have, and one that touches the
/// accumulators of a wgmma in flight.
const PLANTED: &str = r#"
extern "C" __global__ void sound(float* p) { p[threadIdx.x] += 1; }

extern "C" __global__ void __launch_bounds__(1024, 2) crowded(float* p, int n) {
  float a[48];
  _Pragma("unroll") for (int i = 0; i < 48; i++) a[i] = p[i * n + threadIdx.x];
  for (int k = 0; k < n; k++) {
    _Pragma("unroll") for (int i = 0; i < 48; i++) a[i] = a[i] * a[(i + 1) % 48] + 1;
  }
  _Pragma("unroll") for (int i = 0; i < 48; i++) p[i * n + threadIdx.x] = a[i];
}

extern "C" __global__ void hasty(float* p, unsigned long long tile, int n) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int k = 0; k < n; k++) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));
    p[k] = d[0];
    d[1] *= 2;
  }
  asm volatile("wgmma.commit_group.sync.aligned;");
  asm volatile("wgmma.wait_group.sync.aligned 0;");
  p[0] = d[0] + d[1] + d[2] + d[3];
}
"#;

/// The snapshot has the blocks that a multiprocessor holds of each entry point, so that a few more registers cannot
/// halve them unnoticed.
#[test]
fn v2_lite_compiles_for_every_chip_with_no_gpu_no_slow_code_and_the_known_occupancy() {
    let report = Sandbox::with(&[]).simulate("compile deepseek-v2-lite --target cuda --json", &[NO_DRIVER]).json();
    assert_eq!(report["target"], "cuda:sm_80,sm_86,sm_89,sm_90,sm_100,sm_120");
    let mut rows = BTreeMap::<&str, String>::new();
    for entry in report["entry_points"].as_array().unwrap() {
        let blocks = entry["resident_blocks"].as_u64().unwrap();
        assert!(blocks > 0 && (8..=255).contains(&entry["registers"].as_u64().unwrap()), "{entry}");
        *rows.entry(entry["name"].as_str().unwrap()).or_default() += &format!("{blocks:>4}");
    }
    let table: String = rows.iter().map(|(name, blocks)| format!("{blocks}  {name}\n")).collect();
    insta::assert_snapshot!("v2_lite_occupancy", format!("  80  86  89  90 100 120\n{table}"));
}

#[test]
fn slow_code_fails_the_tests() {
    isolated("resources::slow_code_fails_the_tests", || {
        let refusal = nvrtc().unwrap().cubins(&[PLANTED.to_owned()], &[90]).unwrap_err().to_string();
        assert!(
            refusal.contains("`crowded` spills") && refusal.contains("`hasty` has its wgmma serialised"),
            "{refusal}"
        );
    });
}

#[test]
fn slow_code_is_named_to_users_and_its_cubin_has_the_figures() {
    let name = "resources::slow_code_is_named_to_users_and_its_cubin_has_the_figures";
    isolated_with(&[("DSC_CUDA_STRICT", "")], name, || {
        let (chips, slowdowns) = nvrtc().unwrap().cubins(&[PLANTED.to_owned()], &[90]).unwrap();
        let found: Vec<_> =
            slowdowns.iter().map(|Slowdown { function, cause, .. }| (function.as_str(), cause)).collect();
        assert!(
            matches!(found[..], [("hasty", Cause::SerialWgmma { .. }), ("crowded", Cause::Spill { bytes: 64.. })]),
            "{found:?}"
        );

        let file = &chips[0].modules[0];
        let cubin = Cubin::read(file).unwrap();
        let [sound, crowded] = ["sound", "crowded"].map(|name| cubin.entry_point(name).unwrap());
        // Two blocks of 1,024 threads share 65,536 registers.
        assert!(crowded.registers == 32 && crowded.frame_bytes >= 64, "{crowded:?}");
        assert!(sound.registers < 32 && sound.frame_bytes == 0, "{sound:?}");
        assert_eq!((cubin.compiler(), cubin.entry_point("absent")), (Some(Version::new(13, 0)), None));

        // An artifact may hold anything in place of a cubin.
        assert!(Cubin::read(&file[..file.len() / 2]).is_none());
        let mut damaged = file.clone();
        for at in 0..file.len() {
            damaged[at] = !file[at];
            let read = Cubin::read(&damaged).map(|cubin| (cubin.compiler(), cubin.entry_point("sound").is_some()));
            assert!(at >= 5 || read.is_none());
            damaged[at] = file[at];
        }
    });
}
