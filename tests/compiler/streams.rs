//! Tests the plans that the passes make for DeepSeek-V4.1-Flash, with no weights.

use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, compile, plan};
use dsc_ir::{Op, Program, TokenDim};
use dsc_passes::Kernel;
use dsc_runtime::Footprint;

use crate::structure::{decode_size, kernels};
use crate::support::{DEFAULT, FAST, built_in_with, program};

const DECODE: CompileOptions = CompileOptions { limits: Limits { max_rows: 1, ..DEFAULT.limits }, ..DEFAULT };

/// The model's first layers. The fourth is the first that reuses a selection.
fn flash(layers: usize) -> Program {
    program(&built_in_with("deepseek-v4.1-flash", serde_json::json!({"num_hidden_layers": layers})), FAST)
}

#[test]
fn a_reuse_layer_decodes_in_few_launches() {
    let [shallow, deep] = [3, 4].map(|layers| decode_size(&flash(layers), DEFAULT).0);
    assert!((1..=12).contains(&(deep - shallow)), "{} launches", deep - shallow);
}

#[test]
fn update_collapse_and_norm_are_one_kernel_and_sinkhorn_is_in_one() {
    let planned = plan(&flash(40), DEFAULT).unwrap();
    for plan in 0..planned.plans.len() {
        let count = |is_it: &dyn Fn(&Kernel) -> bool| kernels(&planned, plan).filter(|kernel| is_it(kernel)).count();
        assert_eq!(count(&|kernel| kernel.body.name.starts_with("hc_norm")), 2 * 40 + 1);
        let sinkhorn = |kernel: &Kernel| kernel.body.insts().any(|(_, inst)| matches!(inst.op, Op::Repeat(_)));
        assert_eq!(count(&sinkhorn), 2 * 40);
    }
}

/// Layer `l` of the upper half is needed for the last `1 + 127 (39 - l)` positions, and its window for 127 more.
#[test]
fn a_prefill_is_cut_layer_by_layer() {
    let planned = plan(&flash(40), DEFAULT).unwrap();
    let dims = |is_it: fn(&Op, &dsc_ir::Type) -> bool| -> Vec<TokenDim> {
        let has = |kernel: &&Kernel| kernel.body.insts().any(|(_, inst)| is_it(&inst.op, &inst.ty));
        kernels(&planned, planned.plans.len() - 1).filter(has).map(|kernel| kernel.rows.dim).collect()
    };
    let expected = |further: usize| {
        let dim = move |layer: usize| match 127 * (39 - layer + further) {
            _ if layer < 20 => TokenDim::Tokens,
            0 => TokenDim::Outputs,
            reach => TokenDim::Reach(reach),
        };
        (0..40).map(dim).collect::<Vec<_>>()
    };
    assert_eq!(dims(|op, _| matches!(op, Op::AttendSets(_))), expected(0));
    assert_eq!(dims(|op, ty| *op == Op::Write && ty.keep() == Some(dsc_ir::Retention::Last(128))), expected(1));
}

#[test]
fn a_context_of_a_million_takes_little_memory() {
    let limits = Limits { max_context: 1 << 20, ..DEFAULT.limits };
    let executable = compile(&flash(40), CompileOptions { limits, ..DEFAULT }).unwrap();
    let footprint = Footprint::of(&executable, limits, 2);
    assert!((890..=1000).contains(&(footprint.cache_bytes >> 20)), "{} bytes of cache", footprint.cache_bytes);
    assert!(footprint.arena_bytes < 2_000_000_000, "{} bytes of arena", footprint.arena_bytes);
    let traffic = executable.plans[0].weight_traffic as f64;
    assert!((traffic / 13.04e9 - 1.0).abs() < 0.01, "{traffic} bytes for each token");

    let short = compile(&flash(40), DEFAULT).unwrap();
    assert_eq!(short.arena_bytes, executable.arena_bytes, "a buffer grows with the context");
}

#[test]
fn decode_kernels_stay_as_reviewed() {
    insta::assert_snapshot!("v41_decode", plan(&flash(25), DECODE).unwrap().fused_text());
}
