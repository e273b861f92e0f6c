//! Models of other makers that are DeepSeek-V3 in all but their sizes.

use dsc_models::Formats;
use serde_json::json;

use super::*;

/// The keys that Kimi-K2-Instruct and Moonlight-16B-A3B-Instruct have in common.
fn moonshot(own: Value) -> Config {
    let mut json = json!({
        "architectures": ["DeepseekV3ForCausalLM"], "aux_loss_alpha": 0.001, "first_k_dense_replace": 1,
        "kv_lora_rank": 512, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "num_nextn_predict_layers": 0, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "rope_theta": 50000.0, "scoring_func": "sigmoid", "seq_aux": true, "tie_word_embeddings": false,
        "topk_method": "noaux_tc", "torch_dtype": "bfloat16", "vocab_size": 163840,
    });
    json.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    let config = parse(&json).unwrap();
    assert!(config.defaulted_keys().is_empty() && config.unknown_keys().is_empty(), "{config:?}");
    config
}

/// The number of the model's weights, in billions.
fn weights(config: &Config) -> usize {
    let program = dsc_models::build(config.architecture(), Formats::EXACT, &|_| None);
    program.verify().unwrap();
    let stored = program.globals.iter().filter(|global| !global.weights().0.is_empty());
    (stored.map(|global| global.ty.elements()).sum::<usize>() as f64 / 1e9).round() as usize
}

#[test]
fn kimi_k2_has_its_trillion_weights() {
    let config = moonshot(json!({
        "model_type": "kimi_k2", "hidden_size": 7168, "intermediate_size": 18432, "max_position_embeddings": 131072,
        "moe_intermediate_size": 2048, "n_routed_experts": 384, "n_shared_experts": 1, "num_attention_heads": 64,
        "num_experts_per_tok": 8, "num_hidden_layers": 61, "num_key_value_heads": 64, "q_lora_rank": 1536,
        "rms_norm_eps": 1e-6, "routed_scaling_factor": 2.827,
        "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        "rope_scaling": {
            "type": "yarn", "factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
    }));
    assert_eq!(weights(&config), 1026);
    // With equal betas, YaRN's ramp is a step between two pairs.
    let frequencies = &deepseek(&config).attention.rope.frequencies;
    let slowdown = |pair: usize| (50000f64.powf(-(pair as f64) / 32.0) / frequencies[pair]).round();
    assert_eq!([slowdown(19), slowdown(20)], [1.0, 32.0]);
}

#[test]
fn moonlight_has_its_sixteen_billion() {
    let config = moonshot(json!({
        "model_type": "deepseek_v3", "hidden_size": 2048, "intermediate_size": 11264, "max_position_embeddings": 8192,
        "moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2, "num_attention_heads": 16,
        "num_experts_per_tok": 6, "num_hidden_layers": 27, "num_key_value_heads": 16, "q_lora_rank": null,
        "rms_norm_eps": 1e-5, "routed_scaling_factor": 2.446, "ep_size": 1,
    }));
    assert_eq!(weights(&config), 16);
    assert_eq!((deepseek(&config).attention.q_rank, deepseek(&config).moe_at(1).unwrap().router.groups), (None, None));
}
