//! Tests quantised weights, tuned schedules and invariant steps on the CPU.

use dsc::Target;
use dsc_driver::compile::Numerics;
use dsc_ir::{Encoding, Format, Products};
use serde_json::json;

use crate::ragged::seeds;
use crate::support::{FAST, changed, program, tiny, tiny_config};
use crate::variations::{assert_invariant, assert_tuned_kernels_agree};

const CASES: [&str; 6] = ["llama", "v2-lite", "v3-fp8", "v32", "v4", "v41-engram"];

const NUMERICS: [Numerics; 5] = [
    Numerics { int8_inputs: true, ..FAST },
    Numerics { weights: Some(Encoding::Q4), int8_inputs: true, activations: Format::F32, ..FAST },
    Numerics { weights: Some(Encoding::Q8), int8_inputs: true, ..FAST },
    Numerics { weights: Some(Encoding::Q4), ..Numerics::EXACT },
    Numerics::EXACT,
];

#[test]
fn what_the_tuner_can_choose_agrees_with_the_interpreter() {
    for seed in seeds(6) {
        let (case, numerics) = (CASES[seed as usize % CASES.len()], NUMERICS[seed as usize % NUMERICS.len()]);
        assert_tuned_kernels_agree(&program(&tiny(case), numerics), Target::Cpu, 37, seed);
    }
}

#[test]
fn invariant_logits_depend_on_neither_chunks_nor_company_nor_threads() {
    let readings = [[150, 0, 1], [1, 0, 2], [7, 5, 3], [67, 90, 2]];
    let all = CASES.into_iter().chain(CASES).zip(NUMERICS.into_iter().cycle());
    all.for_each(|(case, numerics)| assert_invariant(&program(&tiny(case), numerics), Target::Cpu, 150, &readings));
}

/// The longest readings have enough queries to go through the parts of the KV cache in one work item. The others give
/// each part its own.
#[test]
fn attention_in_int16_agrees_with_the_interpreter_and_is_invariant() {
    let latent = json!({"num_attention_heads": 8, "num_key_value_heads": 8, "kv_lora_rank": 128});
    for (seed, (case, changes)) in (0..).zip([("v2-lite", latent), ("v4", json!({"num_attention_heads": 18}))]) {
        let program = program(&changed(&tiny_config(case), &changes), Numerics { attention: Products::Int16, ..FAST });
        assert!(program.to_string().contains(" in int16"));
        assert_tuned_kernels_agree(&program, Target::Cpu, 37, seed);
        assert_invariant(&program, Target::Cpu, 300, &[[300, 0, 1], [1, 0, 2], [67, 90, 2]]);
    }
}
