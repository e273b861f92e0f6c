//! Compares DeepSeek-V4.1 with the interpreter, for seeded random layer schedules and sizes.

use std::sync::Arc;

use dsc::Target;
use dsc_driver::compile::{CompileOptions, Numerics, compile};
use dsc_models::Config;
use dsc_models::families::deepseek_v41::{DeepseekV41, LayerMode};
use dsc_passes::Passes;
use dsc_runtime::Weights;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::generate::VOCABULARY;
use crate::ragged::{LIMITS, TOLERANCE, interpret, random_steps, run, seeds};
use crate::support::{largest_difference, program};

fn random_config(random: &mut ChaCha8Rng) -> Value {
    let (mut ratios, mut writers, mut indexers, mut picker, mut ratio) = (vec![], vec![], vec![], -1, 0);
    for layer in 0..random.random_range(2..7) {
        let mode = random.random_range(0..6);
        if mode > 0 && picker < 0 && (ratio == 0 || mode == 1) {
            ratio = *[1, 2, 3, 5, 70].choose(random).unwrap();
            writers.push(layer);
        }
        if writers.contains(&layer) || mode > 2 {
            indexers.push(layer);
            picker = if picker < 0 && random.random() { layer } else { picker };
        }
        ratios.push(if mode == 0 { 0 } else { ratio });
    }
    let mut size = |most: usize| random.random_range(1..=most);
    let (rope, groups, blocks, block_size, experts) = (2 * size(4), size(3), size(4), size(9), size(7));
    let quantizations = [
        Value::Null,
        json!({"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4"}),
        json!({"quant_method": "fp8", "weight_block_size": [size(40), 16 * size(8)]}),
    ];
    let mut config = json!({
        "model_type": "deepseek_v41", "vocab_size": VOCABULARY, "hidden_size": 32 * size(2),
        "tie_word_embeddings": size(3) == 1, "quantization_config": quantizations[size(3) - 1],
        "num_hidden_layers": ratios.len(), "compress_ratios": ratios, "kv_source_layer_ids": writers,
        "index_source_layer_ids": indexers, "candidate_source_layer_id": picker,
        "candidate_topk_blocks": blocks, "candidate_block_size": block_size,
        "index_topk": size((blocks - 1) * block_size + 1), "index_n_heads": size(5), "index_head_dim": rope + 2 * size(9),
    });
    let rest = json!({
        "hc_mult": size(5), "hc_sinkhorn_iters": size(4), "sliding_window": size(70), "qk_rope_head_dim": rope,
        "num_attention_heads": groups * size(7), "head_dim": rope + 2 * size(20) - 2, "q_lora_rank": 3 + size(40),
        "o_groups": groups, "o_lora_rank": size(20), "moe_intermediate_size": 32, "swiglu_limit": size(3) - 1,
        "n_routed_experts": experts, "num_experts_per_tok": size(experts),
        "engram_layer_ids": Vec::from_iter(size(3) - 1..2), "engram_max_ngram_size": 1 + size(3), "engram_n_heads": size(3),
        "engram_head_dim": 32, "engram_vocab_size": 20,
    });
    config.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
    config
}

#[test]
fn any_valid_schedule_and_sizes_agree_with_the_interpreter() {
    let mut modes = Vec::new();
    for seed in seeds(12) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let json = random_config(&mut random).to_string();
        let config =
            Config::parse(&json, "config.json", &Default::default()).unwrap_or_else(|error| panic!("{error}: {json}"));
        let family: &DeepseekV41 = config.architecture().family().unwrap();
        modes.extend(family.layers.clone());

        let (program, steps) = (program(config.architecture(), Numerics::EXACT), random_steps(&mut random));
        let options = CompileOptions { target: Target::Cpu, limits: LIMITS, passes: Passes::ALL };
        let executable = compile(&program, options).unwrap_or_else(|error| panic!("{error}: {json}"));
        let weights = Arc::new(Weights::random(&executable.weights, seed, Vec::new()).unwrap());
        let expected = interpret(&program, &executable, &weights, &steps);
        let error = largest_difference(&run(executable, weights, &steps), expected.into_iter());
        assert!(error <= TOLERANCE, "seed {seed}: off by {error} for {json}");
    }
    let reindex = |picks_candidates| LayerMode::Reindex { picks_candidates };
    for mode in [LayerMode::Window, LayerMode::Reuse, reindex(false), reindex(true)] {
        assert!(modes.contains(&mode), "the seeds do not test {mode:?}");
    }
}
