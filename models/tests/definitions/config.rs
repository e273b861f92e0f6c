//! `config.json`, its key styles and its overrides.

use dsc_models::blocks::ExpertGroups;
use dsc_models::config::StoredType;
use serde_json::json;

use super::*;

/// The V2-Lite case as transformers 5 saves it.
fn newer_style() -> Value {
    let mut rope = case("v2-lite", json!({}))["rope_scaling"].clone();
    rope["rope_type"] = "yarn".into();
    rope["rope_theta"] = 10000.0.into();
    rope["factor"] = 40.0.into();
    let json =
        case("v2-lite", json!({"rope_parameters": rope, "dtype": "bfloat16", "head_dim": 16, "qk_head_dim": 40}));
    without(json, &["rope_scaling", "rope_theta", "torch_dtype"])
}

#[test]
fn conformance_cases_are_read() {
    let config = parse(&case("llama", json!({"torch_dtype": "float16"}))).unwrap();
    let (model, layer) = (config.architecture(), &llama(&config).attention);
    assert_eq!((model.vocab, model.hidden, model.layers, model.norm_eps), (384, 96, 3, 1e-5));
    assert_eq!((model.tied_head, model.max_positions, model.stored), (false, 131072, StoredType::F16));
    assert_eq!((layer.heads, layer.kv_heads, layer.head_dim, llama(&config).ffn.width), (6, 2, 16, 208));

    let config = parse(&case("v2", json!({}))).unwrap();
    let (mla, moe) = (&deepseek(&config).attention, deepseek(&config).moe_at(1).unwrap());
    assert_eq!((mla.heads, mla.q_rank, mla.kv_rank), (5, Some(56), 36));
    assert_eq!((mla.nope_dim, mla.rope_dim, mla.v_dim), (16, 12, 24));
    let (router, groups) = (&moe.router, ExpertGroups { count: 5, kept: 2, counted: 1 });
    assert_eq!((router.experts, router.chosen, moe.expert.width, moe.shared.unwrap().width), (20, 4, 20, 40));
    assert_eq!((router.groups, router.normalize, router.scale), (Some(groups), false, 16.0));
}

#[test]
fn expert_layers_follow_first_layer_and_period() {
    let expert_layers = |changes| {
        let config = parse(&case("v2-lite", changes)).unwrap();
        (0..config.architecture().layers).filter(|&layer| deepseek(&config).moe_at(layer).is_some()).collect::<Vec<_>>()
    };
    assert_eq!(expert_layers(json!({})), [1, 2]);
    assert_eq!(expert_layers(json!({"num_hidden_layers": 7, "moe_layer_freq": 2})), [2, 4, 6]);
    assert!(expert_layers(json!({"n_routed_experts": null})).is_empty());
    assert!(expert_layers(json!({"first_k_dense_replace": 3})).is_empty());
}

#[test]
fn a_single_expert_is_scaled_and_not_normalised() {
    for (chosen, expected) in [(1, (false, 16.0)), (2, (true, 1.0))] {
        let config = parse(&case("v2", json!({"norm_topk_prob": true, "num_experts_per_tok": chosen}))).unwrap();
        let moe = deepseek(&config).moe_at(1).unwrap();
        assert_eq!((moe.router.normalize, moe.router.scale), expected);
    }
}

#[test]
fn spellings_of_one_model_have_one_canonical_form() {
    let plain = case("v2-lite", json!({}));
    let defaults = ["hidden_act", "moe_layer_freq", "rms_norm_eps", "rope_theta", "topk_method", "torch_dtype"];
    for json in [
        newer_style(),
        case("v2-lite", json!({"bos_token_id": 510.0})),
        case("v2-lite", json!({"hidden_size": 96.0, "routed_scaling_factor": 1, "notes": [1], "q_lora_rank": 0})),
        json!({"model_type": "deepseek_v2", "text_config": newer_style()}),
        without(plain.clone(), &defaults),
    ] {
        assert_eq!(parse(&json).unwrap().canonical(), parse(&plain).unwrap().canonical(), "{json}");
    }
    for scaling in [json!({}), json!("default"), json!({"rope_type": "default"}), json!({"type": "default"})] {
        let config = parse(&case("llama", json!({"rope_scaling": scaling}))).unwrap();
        assert_eq!(config.canonical(), parse(&case("llama", json!({}))).unwrap().canonical());
    }
    let windows = format!("\u{FEFF}{plain:#}").replace('\n', "\r\n");
    let config = Config::parse(&windows, "config.json", &Overrides::default()).unwrap();
    assert_eq!(config.canonical(), parse(&plain).unwrap().canonical());
}

#[test]
fn overrides_cross_key_styles() {
    let mut expected = case("v2-lite", json!({"rope_theta": 500, "torch_dtype": "float32"}));
    expected["rope_scaling"]["factor"] = 8.into();
    for lines in [
        "rope_theta = 500\nrope_scaling.factor = 8\ntorch_dtype = 'float32'",
        "rope_parameters = { rope_theta = 500.0, factor = 8, rope_type = 'yarn' }\ndtype = 'float32'",
        "[architecture.text_config]\nrope_theta = 500\nrope_scaling.factor = 8\ndtype = 'float32'",
    ] {
        for base in [case("v2-lite", json!({})), newer_style(), json!({"text_config": newer_style()})] {
            let config = Config::parse(&base.to_string(), "config.json", &overrides(lines)).unwrap();
            assert_eq!(config.canonical(), parse(&expected).unwrap().canonical(), "{lines}");
        }
    }
}

#[test]
fn overrides_remove_or_replace_scaling() {
    for (lines, scaling) in [
        ("rope_scaling = 'none'", json!(null)),
        ("rope_parameters.rope_type = 'default'", json!(null)),
        ("rope_scaling = { type = 'linear', factor = 2 }", json!({"type": "linear", "factor": 2})),
    ] {
        let config = Config::parse(&newer_style().to_string(), "config.json", &overrides(lines)).unwrap();
        assert_eq!(config.canonical(), parse(&case("v2-lite", json!({"rope_scaling": scaling}))).unwrap().canonical());
    }
}

#[test]
fn a_bad_override_is_reported_at_its_line() {
    let apply = |lines| Config::parse(&newer_style().to_string(), "config.json", &overrides(lines)).unwrap_err();
    assert_says(apply("\nnum_hidden_layers = '2'"), "model.toml:3: `num_hidden_layers` is \"2\"");
    assert_says(apply("rope_scaling.type = 'ntk'"), "model.toml:2: `rope_scaling.rope_type` is \"ntk\"");
}

#[test]
fn missing_keys_are_told_from_wrong_ones() {
    let error =
        Config::from_overrides(&overrides("model_type = 'llama'\nhidden_size = 8\nvocab_size = 8")).unwrap_err();
    assert!(error.is_missing_keys());
    assert_says(error, "lacks `num_hidden_layers`, `num_attention_heads`, `intermediate_size`");
    assert!(Config::from_overrides(&Overrides::default()).unwrap_err().is_missing_keys());
    assert!(!Config::from_overrides(&overrides("model_type = 'gpt2'")).unwrap_err().is_missing_keys());

    let config = parse(&without(case("llama", json!({})), &["rope_theta", "mlp_bias"])).unwrap();
    assert_eq!(config.defaulted_keys(), ["rope_theta"]);
    let config = parse(&json!({"model_type": "llama"})).unwrap();
    assert_eq!(
        (config.architecture().vocab, config.architecture().hidden, llama(&config).attention.kv_heads),
        (32000, 4096, 32)
    );
}

#[test]
fn absent_key_heads_are_those_of_transformers() {
    for (json, expected) in [
        (json!({"model_type": "llama", "num_attention_heads": 64}), 64),
        (json!({"model_type": "qwen3", "num_attention_heads": 64}), 32),
        (json!({"model_type": "qwen3", "num_attention_heads": 64, "num_key_value_heads": null}), 64),
    ] {
        assert_eq!(llama(&parse(&json).unwrap()).attention.kv_heads, expected, "{json}");
    }
}

#[test]
fn a_whole_config_copied_into_toml_is_complete() {
    for name in ["llama", "qwen2", "qwen3", "v2-lite", "v2", "v3-fp8", "v32", "v4", "granite-moe"] {
        let mut json = case(name, json!({}));
        json.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let manifest = load_manifest(toml::to_string(&json!({"architecture": json})).unwrap()).unwrap();
        let config = Config::from_overrides(&manifest.overrides).unwrap();
        assert_eq!(config.canonical(), parse(&case(name, json!({}))).unwrap().canonical());
        assert!(config.defaulted_keys().is_empty());
    }
}

#[test]
fn differences_in_the_maths_are_named() {
    let config = |changes| parse(&case("llama", changes)).unwrap();
    let plain = config(json!({}));
    assert_eq!(plain.first_difference(&config(json!({"eos_token_id": 1, "torch_dtype": "float32"}))), None);
    let deeper = config(json!({"num_hidden_layers": 4}));
    assert_eq!(plain.first_difference(&deeper), Some(("num_hidden_layers", &json!(3), &json!(4))));
}

#[test]
fn keys_that_the_family_does_not_know_are_reported() {
    let scaling = json!({"type": "linear", "factor": 2, "stretch": 3});
    let changes = json!({"residual_multiplier": 0.2, "rope_scaling": scaling, "unset": null, "_private": 1});
    assert_eq!(parse(&case("llama", changes)).unwrap().unknown_keys(), ["residual_multiplier", "rope_scaling.stretch"]);
    assert_eq!(overridden("qwen3", "hc_mult = 2").unwrap().unknown_keys(), ["hc_mult"]);
    for name in mutations::CASES {
        assert_eq!(overridden(name, "").unwrap().unknown_keys(), [""; 0], "{name}");
    }
}

#[test]
fn refusals_name_the_key_and_the_value() {
    for (name, changes, expected) in [
        ("llama", json!({"model_type": "gpt2"}), "config.json: `model_type` is \"gpt2\", which is not supported"),
        ("llama", json!({"hidden_act": "gelu"}), "`hidden_act` is \"gelu\""),
        ("llama", json!({"quantization_config": {"bits": 4, "quant_method": "awq"}}), "quant_method` is \"awq\""),
        ("llama", json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "`partial_rotary_factor` is 0.5"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "is \"dynamic\""),
        ("llama", json!({"rope_scaling": {"factor": 2}}), "lacks `rope_scaling.rope_type`"),
        ("llama", json!({"rope_parameters": {"rope_theta": 7}}), "`rope_theta` is given twice"),
        ("llama", json!({"rope_interleaved": true}), "`rope_interleaved` is true"),
        ("llama", json!({"sliding_window": 64}), "`sliding_window` is 64"),
        ("llama", json!({"hidden_size": 0}), "`hidden_size` is 0, but must be a whole number from 1"),
        ("llama", json!({"num_hidden_layers": 1e12}), "`num_hidden_layers`"),
        ("llama", json!({"vocab_size": 2.5}), "`vocab_size` is 2.5"),
        ("llama", json!({"num_key_value_heads": 4}), "a divisor of `num_attention_heads` (6)"),
        ("llama", json!({"hidden_size": 100}), "a divisor of `hidden_size` (100)"),
        ("llama", json!({"hidden_size": 90}), "`head_dim` is 15 by default, but must be even"),
        ("granite-moe", json!({"num_experts_per_tok": 7}), "at most `num_local_experts` (6)"),
        ("granite-moe", json!({"logits_scaling": 0}), "`logits_scaling` is 0, but must be a number from"),
        ("granite-moe", json!({"sliding_window": 64}), "`sliding_window` is 64"),
        ("v2", json!({"attention_bias": true}), "`attention_bias` is true"),
        ("v2", json!({"scoring_func": "sigmoid"}), "`scoring_func` is \"sigmoid\""),
        ("v2", json!({"topk_method": "noaux_tc"}), "`topk_method` is \"noaux_tc\""),
        ("v2", json!({"qk_rope_head_dim": 7}), "must be even"),
        ("v2", json!({"n_routed_experts": 0}), "`n_routed_experts` is 0"),
        ("v2", json!({"n_group": 3}), "a divisor of `n_routed_experts` (20)"),
        ("v2", json!({"topk_group": 6}), "at most `n_group` (5)"),
        ("v2", json!({"num_experts_per_tok": 9}), "at most 8"),
        ("qwen2", json!({"use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1}), "window` is true"),
        ("qwen3", json!({"dual_chunk_attention_config": {"chunk_size": 8}}), "`dual_chunk_attention_config` is"),
        ("v3-fp8", json!({"rope_interleave": false}), "`rope_interleave` is false"),
        ("v3-fp8", json!({"scoring_func": "softmax"}), "`scoring_func` is \"softmax\""),
        ("v3-fp8", json!({"index_topk": 16}), "`index_topk` is 16"),
        ("v32", json!({"q_lora_rank": null}), "the indexer reads"),
        ("v32", json!({"num_hidden_layers": 256, "n_routed_experts": 258}), "at most 256 in a model of 256 layers"),
        ("v4", json!({"num_hidden_layers": 9, "compress_ratios": Vec::from_iter(1..10)}), "at most 8 different ratios"),
        ("v4", json!({"n_group": 2}), "`n_group` is 2"),
        ("v4", json!({"kv_source_layer_ids": [1]}), "`kv_source_layer_ids` is [1]"),
        ("v4", json!({"compress_ratios": [0, 4]}), "a ratio for each of 4 layers"),
    ] {
        assert_says(parse(&case(name, changes)).unwrap_err(), expected);
    }
    assert_says(parse(&json!([1])).unwrap_err(), "config.json is not a JSON object");
}
