//! Tests the kernels that the rewrite rules make of real models, with no weights.

use dsc_abi::Limits;
use dsc_driver::compile::{CompileOptions, compile, plan};
use dsc_ir::{Format, Map, Op, Program, ProgramBuilder, Tensor, TokenDim};
use dsc_models::Formats;
use dsc_models::blocks::{Scope, Stored, mean, rms_norm, silu};
use dsc_passes::{InputRounding, Kernel, Passes, Planned, round_activations};
use serde_json::json;

use crate::support::{DEFAULT, FAST, built_in, built_in_with, program, tiny};

fn v2_lite(layers: usize) -> Program {
    program(&built_in_with("deepseek-v2-lite", json!({"num_hidden_layers": layers})), FAST)
}

/// The numbers of launches and of kernel calls in a decode step.
pub(crate) fn decode_size(program: &Program, options: CompileOptions) -> (usize, usize) {
    let options = CompileOptions { limits: Limits { max_rows: 1, ..options.limits }, ..options };
    let launches = &plan(program, options).unwrap().plans[0].launches;
    (launches.len(), launches.iter().flatten().count())
}

/// The kernels that a plan calls, in order.
pub(crate) fn kernels(planned: &Planned, plan: usize) -> impl Iterator<Item = &Kernel> {
    planned.plans[plan].launches.iter().flatten().map(|invocation| &planned.kernels[invocation.kernel.0])
}

fn has(kernel: &Kernel, wanted: &Op) -> bool {
    kernel.body.insts().any(|(_, inst)| inst.op == *wanted)
}

/// The token dimension of each attention in a plan, and whether it projects cached positions.
fn attention_forms(planned: &Planned, plan: usize) -> Vec<(TokenDim, bool)> {
    let form = |kernel: &Kernel| {
        let (_, attend) = kernel.body.insts().find(|(_, inst)| matches!(inst.op, Op::Attend(_)))?;
        Some((kernel.rows.dim, attend.operands.len() == 5))
    };
    kernels(planned, plan).filter_map(form).collect()
}

#[test]
fn a_moe_layer_decodes_in_few_launches() {
    let per_layer = |fuse| {
        let [shallow, deep] = [3, 4]
            .map(|layers| decode_size(&v2_lite(layers), CompileOptions { passes: Passes::fusing(fuse), ..DEFAULT }));
        (deep.0 - shallow.0, deep.1 - shallow.1)
    };
    let ((launches, calls), (unfused, _)) = (per_layer(true), per_layer(false));
    assert!(launches <= calls && calls <= 12, "{launches} launches of {calls} kernels");
    assert!(unfused >= 3 * calls, "{unfused} launches unfused, {calls} kernels fused");
}

#[test]
fn decode_and_prefill_take_different_forms() {
    let planned = plan(&v2_lite(3), DEFAULT).unwrap();
    let prefill = planned.plans.len() - 1;
    assert_eq!(attention_forms(&planned, 0), [(TokenDim::Tokens, false); 3]);
    assert_eq!(
        attention_forms(&planned, prefill),
        [(TokenDim::Tokens, true), (TokenDim::Tokens, true), (TokenDim::Outputs, false)]
    );

    let count = |plan, op| kernels(&planned, plan).filter(|kernel| has(kernel, &op)).count();
    assert_eq!((count(0, Op::RoutedMatmul), count(0, Op::GroupedMatmul)), (4, 0));
    assert_eq!((count(prefill, Op::RoutedMatmul), count(prefill, Op::GroupedMatmul)), (2, 2));
}

#[test]
fn a_mixed_step_attends_in_both_forms() {
    let options = CompileOptions { limits: Limits { max_batch: 8, max_outputs: 8, ..DEFAULT.limits }, ..DEFAULT };
    let planned = plan(&v2_lite(2), options).unwrap();
    let forms = attention_forms(&planned, planned.plans.len() - 1);
    assert!(
        forms.contains(&(TokenDim::Long(171), true)) && forms.contains(&(TokenDim::Short(171), false)),
        "{forms:?}"
    );
}

#[test]
fn a_prefill_runs_its_last_feed_forward_on_output_rows_only() {
    let planned = plan(&v2_lite(2), DEFAULT).unwrap();
    let last = kernels(&planned, planned.plans.len() - 1).filter(|kernel| kernel.body.name.starts_with("moe"));
    let dims: Vec<TokenDim> = last.map(|kernel| kernel.rows.dim).collect();
    assert!(!dims.is_empty() && dims.iter().all(|&dim| dim == TokenDim::Outputs), "{dims:?}");
}

#[test]
fn depth_adds_no_kernels() {
    let [shallow, deep] = [4, 27].map(|layers| compile(&v2_lite(layers), DEFAULT).unwrap());
    assert_eq!(shallow.kernels, deep.kernels);
}

type Part = for<'f, 'b> fn(&Scope<'f, 'b>, Tensor<'b>) -> Tensor<'b>;

/// A transformer of SmolLM2's sizes, with this norm and this activation.
fn transformer(layers: usize, norm: Part, activation: for<'b> fn(Tensor<'b>) -> Tensor<'b>) -> Program {
    let (mut builder, formats) = (ProgramBuilder::default(), Formats { cache: FAST.cache, weights: None });
    let [mut x] = builder.call("embed", |block| {
        [block.weight("embedding", Format::Bf16, &[1000, 576]).gather(block.tokens()).map(Map::Round(Format::F32))]
    });
    for layer in 0..layers {
        [x] = builder.call("layer", |block| {
            let (scope, x) =
                (Scope::new(block, formats, Stored::all(Format::Bf16)).at(&layer.to_string()), block.import(x));
            let h = norm(&scope.at("first_norm"), x);
            let heads = |name, count| scope.at(name).linear(h, count * 64).reshape(&[count, 64]);
            let mixed = heads("q", 9).attend(scope.cached(heads("k", 3)), scope.cached(heads("v", 3)), 0.125);
            [x + scope.at("o").linear(mixed.reshape(&[576]), 576)]
        });
        [x] = builder.call("gated", |block| {
            let (scope, x) =
                (Scope::new(block, formats, Stored::all(Format::Bf16)).at(&layer.to_string()), block.import(x));
            let h = norm(&scope.at("second_norm"), x);
            let gated = activation(scope.at("gate").linear(h, 1536)) * scope.at("up").linear(h, 1536);
            [x + scope.at("down").linear(gated, 576)]
        });
    }
    let [logits] = builder.call("head", |block| [block.import(x).restrict(TokenDim::Outputs)]);
    round_activations(
        &builder.finish(logits),
        InputRounding { float: FAST.activations, int8: false, splits_head: false, attention: FAST.attention },
    )
}

fn layer_norm<'b>(scope: &Scope<'_, 'b>, x: Tensor<'b>) -> Tensor<'b> {
    let centred = x - mean(x);
    let normal = centred / (mean(centred * centred) + 1e-5).map(Map::Sqrt);
    normal * scope.tensor("weight", &[x.width()]) + scope.tensor("bias", &[x.width()])
}

fn gelu(x: Tensor<'_>) -> Tensor<'_> {
    x * 0.5 * (((x + x * x * x * 0.044715) * 0.797_884_6).map(Map::Tanh) + 1.0)
}

#[test]
fn a_block_that_no_model_has_fuses_as_well_as_llama() {
    let per_layer =
        |build: &dyn Fn(usize) -> Program| decode_size(&build(3), DEFAULT).0 - decode_size(&build(2), DEFAULT).0;
    let new = per_layer(&|layers| transformer(layers, layer_norm, gelu));
    let twin = per_layer(&|layers| transformer(layers, |scope, x| rms_norm(scope, x, 1e-5), silu));
    let llama =
        per_layer(&|layers| program(&built_in_with("smollm2-135m", json!({"num_hidden_layers": layers})), FAST));
    assert!(new <= twin && new <= llama, "{new} launches, against {twin} with Llama's parts and {llama} for Llama");
}

#[test]
fn decode_kernels_stay_as_reviewed() {
    let options = CompileOptions { limits: Limits { max_rows: 1, ..DEFAULT.limits }, ..DEFAULT };
    insta::assert_snapshot!("v2_lite_decode", plan(&v2_lite(2), options).unwrap().fused_text());
}

#[test]
fn real_models_parse_back() {
    for program in [v2_lite(2), program(&built_in("smollm2-135m"), FAST), program(&tiny("v41-engram"), FAST)] {
        assert_eq!(program.to_string().parse::<Program>().unwrap(), program);
    }
}
