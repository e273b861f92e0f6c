//! Tests what an executable records about itself: its buffers, its dependencies and its IR.

use std::collections::{BTreeSet, HashMap};

use dsc::{Isa, Settings, Target};
use dsc_abi::executable::{Argument, CallId, Contents, Transfer};
use dsc_abi::{Format, Limits, ParallelConfig, TokenDim};
use dsc_driver::compile::{CompileOptions, compile, numerics, plan};
use dsc_passes::{DebugInfo, Location};

use crate::support::{DEFAULT, FAST, program, tiny};

const SMALL: CompileOptions = CompileOptions { limits: Limits { max_rows: 40, ..DEFAULT.limits }, ..DEFAULT };

/// Replays each plan, noting which call last wrote each place, with no help from the scheduler's graph.
#[test]
fn a_call_depends_on_just_those_that_wrote_what_it_reads() {
    for (case, tp) in [("v2-lite", 1), ("v41-engram", 1), ("granite-moe", 2)] {
        let sharded = dsc_passes::shard(&program(&tiny(case), FAST), ParallelConfig { tp, dp: 1, ep: 1 }, false);
        let executable = compile(&sharded, SMALL).unwrap();
        let DebugInfo { planned, .. } = DebugInfo::of(&executable).unwrap();
        for (compiled, plan) in executable.plans.iter().zip(&planned.plans) {
            let (mut writers, mut edges) = (HashMap::new(), 0);
            let place = |location: &Location| location.to_string();
            for (launch, invocations) in plan.launches.iter().enumerate() {
                for (call, invocation) in invocations.iter().enumerate() {
                    let expected: BTreeSet<CallId> =
                        invocation.inputs.iter().filter_map(|input| writers.get(&place(input)).copied()).collect();
                    edges += expected.len();
                    assert_eq!(compiled.launches[launch][call].depends_on, Vec::from_iter(expected), "{case}");
                }
                for (call, invocation) in invocations.iter().enumerate() {
                    writers.extend(invocation.outputs.iter().map(|output| (place(output), CallId { launch, call })));
                }
                for (_, transfer) in plan.transfers.iter().filter(|(after, _)| *after == launch) {
                    let Transfer::Collective { from, to, .. } = transfer else { panic!("a CPU has only collectives") };
                    writers.insert(to.to_string(), writers[&from.buffer.to_string()]);
                }
            }
            assert!(edges >= plan.launches.len() - 1);
        }
    }
}

#[test]
fn the_buffer_table_covers_every_argument_and_names_the_layers_and_the_logits() {
    let architecture = tiny("granite-moe");
    let executable = compile(&program(&architecture, FAST), SMALL).unwrap();
    let rows = |dim, width| Contents::Rows { dim, fan_out: 1, format: Format::F32, shape: vec![width] };
    let decode = &executable.plans[0];
    assert_eq!(decode.buffers[decode.output.unwrap().0].contents, rows(TokenDim::Outputs, architecture.vocab));
    let layers: Vec<_> = decode.layers.iter().map(|id| decode.buffers[id.0].contents.clone()).collect();
    assert_eq!(layers, vec![rows(TokenDim::Tokens, architecture.hidden); architecture.layers]);
    for plan in &executable.plans {
        for (launch, calls) in plan.launches.iter().enumerate() {
            for argument in calls.iter().flat_map(|call| &call.arguments) {
                let &Argument::Arena { offset, bytes } = argument else { continue };
                let live = plan.buffers.iter().filter(|buffer| buffer.live.contains(&launch));
                assert_eq!(live.filter(|buffer| buffer.bytes == (offset..offset + bytes)).count(), 1);
            }
        }
    }
}

#[test]
fn the_ir_reads_back_as_it_was_compiled_and_damage_to_it_is_an_error() {
    let program = program(&tiny("v41-engram"), FAST);
    let mut executable = compile(&program, SMALL).unwrap();
    let (found, planned) = (DebugInfo::of(&executable).unwrap(), plan(&program, SMALL).unwrap());
    assert!(found.program == program && found.planned.kernels == planned.kernels);
    assert_eq!(found.planned.plan_text().to_string(), planned.plan_text().to_string());

    executable.plans.pop();
    assert!(DebugInfo::of(&executable).unwrap_err().to_string().contains("other launches"));
    executable.debug_info.truncate(1000);
    assert!(DebugInfo::of(&executable).unwrap_err().to_string().contains("cannot be decoded"));
}

#[test]
fn auto_activations_follow_the_isa_that_is_asked_for() {
    let activations = |isa| numerics(Target::Cpu, &Settings::default(), isa).activations;
    assert_eq!(
        [Isa::Avx2, Isa::Avx512Vnni, Isa::Avx512Bf16].map(activations),
        [Format::F32, Format::F32, Format::Bf16]
    );
}
