//! DeepSeek-V4.1: its keys, its sizes and its quantisation.

use dsc_ir::Scale;
use dsc_models::blocks::HyperConfig;
use dsc_models::config::Quantization;
use dsc_models::families::deepseek_v41::{Candidates, LayerMode};
use serde_json::json;

use super::*;

#[test]
fn a_conformance_case_is_read() {
    let config = overridden("v41-text", "").unwrap();
    let (model, family) = (config.architecture(), v41(&config));
    assert_eq!((model.vocab, model.hidden, model.layers, model.norm_eps), (328, 64, 8, 1e-20));
    assert_eq!(family.streams, HyperConfig { streams: 4, sinkhorn_iterations: 20, eps: 1e-6 });
    let (router, expert) = (&family.moe.router, family.moe.expert);
    assert_eq!((router.experts, router.chosen, router.normalize, router.scale), (8, 3, true, 1.5));
    assert_eq!((expert.width, expert.limit, family.moe.shared), (32, Some(2.0), Some(expert)));
    let attention = &family.attention;
    assert_eq!((attention.heads, attention.head_dim, attention.rope_dim, attention.q_rank), (4, 96, 16, 32));
    assert_eq!((attention.out_groups, attention.out_rank, attention.window), (2, 16, 8));
    assert_eq!((attention.index_heads, attention.index_dim, attention.selected), (12, 32, 6));
    assert_eq!(family.candidates, Some(Candidates { blocks: 4, block_size: 4 }));
    assert_eq!(family.engram, None);
    assert_eq!(model.quantization, Some(Quantization { block: [32, 32], scales: Scale::E8M0, fp4_experts: true }));
    assert!(config.defaulted_keys().is_empty());
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_configuration_equals_the_built_in_definition() {
    let json = public("deepseek-v41/config.json");
    let (released, built_in) = (parse(&json).unwrap(), built_in("deepseek-v4.1-flash"));
    assert_eq!(maths(&released), maths(&built_in));
    assert_eq!(released.canonical(), built_in.canonical());
}

#[test]
fn absent_constants_are_the_released_ones_and_are_reported() {
    let released = built_in("deepseek-v4.1-flash");
    let mut json: Value = serde_json::from_str(&released.canonical()).unwrap();
    json.as_object_mut().unwrap().retain(|key, value| !value.is_number() || key == "candidate_source_layer_id");
    let config = parse(&without(json, &["norm_topk_prob"])).unwrap();
    assert_eq!(maths(&config), maths(&released));
    assert!(config.defaulted_keys().iter().any(|key| key == "index_topk"));
}

#[test]
fn a_whole_config_copied_into_toml_is_complete() {
    let mut nested = case("v41-engram", json!({}));
    nested["vision_config"] = without(nested["vision_config"].take(), &["max_wh_ratio"]);
    let mut flat = without(nested.clone(), &["text_config"]);
    flat.as_object_mut().unwrap().extend(nested["text_config"].as_object().unwrap().clone());
    for json in [nested, flat] {
        let manifest = load_manifest(toml::to_string(&json!({"architecture": json})).unwrap()).unwrap();
        let config = Config::from_overrides(&manifest.overrides).unwrap();
        assert_eq!(config.canonical(), overridden("v41-engram", "").unwrap().canonical());
        assert!(config.defaulted_keys().is_empty());
    }
}

#[test]
fn what_does_not_change_the_text_model_leaves_no_trace() {
    let plain = overridden("v41-engram", "").unwrap().canonical();
    for lines in [
        "vision_config = { hidden_size = 3 }\ndspark_block_size = 9\nnum_nextn_predict_layers = 0",
        "compress_ratios = [0, 0, 2.0, 2, 1, 1]",
        "index_source_layer_ids = [5, 4, 2, 4, 7]",
        "engram_num_embeddings = 'none'",
    ] {
        assert_eq!(overridden("v41-engram", lines).unwrap().canonical(), plain, "{lines}");
    }
    let mut json = case("v41-engram", json!({}));
    json["text_config"]["quantization_config"] = Value::Null;
    assert_eq!(parse(&json).unwrap().canonical(), plain);
}

#[test]
fn the_documented_small_model_resolves() {
    let docs = std::fs::read_to_string(repository().join("docs/models.md")).unwrap();
    let (_, example) = docs.split_once("```toml\n[model]\nsource = \"deepseek-ai/DeepSeek-V4.1-Flash\"").unwrap();
    let overrides = load_manifest(example.split("```").next().unwrap()).unwrap().overrides;
    let config = Config::parse(&built_in("deepseek-v4.1-flash").canonical(), "config.json", &overrides).unwrap();
    let (model, family) = (config.architecture(), v41(&config));
    assert_eq!((model.hidden, model.layers, family.moe.router.experts), (1024, 4, 8));
    assert_eq!(family.layers[3], LayerMode::Reuse);
    assert_eq!(family.engram.as_ref().unwrap().tables.len(), 1);
}

#[test]
fn routing_and_clamping_can_be_turned_off() {
    let moe = |lines| v41(&overridden("v41-text", lines).unwrap()).moe.clone();
    let single = moe("num_experts_per_tok = 1").router;
    assert_eq!((single.normalize, single.scale), (false, 1.5));
    assert!(!moe("norm_topk_prob = false").router.normalize);
    assert_eq!((moe("swiglu_limit = 0").expert.limit, moe("swiglu_limit = 'none'").expert.limit), (None, None));
}

#[test]
fn quantization_is_changed_key_by_key_or_removed() {
    let quantization = |lines| overridden("v41-engram", lines).unwrap().architecture().quantization;
    assert_eq!(quantization("quantization_config = 'none'\nhidden_size = 50\nengram_head_dim = 7"), None);
    assert_eq!(
        quantization("quantization_config.expert_dtype = 'fp8'\nhidden_size = 50\nhead_dim = 34"),
        Some(Quantization { block: [32, 32], scales: Scale::E8M0, fp4_experts: false })
    );
    assert_eq!(
        quantization("quantization_config = { weight_block_size = [1, 128], scale_fmt = 'none' }"),
        Some(Quantization { block: [1, 128], scales: Scale::F32, fp4_experts: true })
    );
}

#[test]
fn refusals_name_the_key_and_the_value() {
    for (lines, expected) in [
        ("hidden_size = 80", "model.toml:2: `hidden_size` is 80, but must be a multiple of 32, as FP4 experts"),
        ("moe_intermediate_size = 48", "`moe_intermediate_size` is 48, but must be a multiple of 32"),
        ("engram_head_dim = 16", "`engram_head_dim` is 16, but must be a multiple of 32, as FP8 tables"),
        ("head_dim = 65", "`head_dim` is 65, but must be even"),
        ("index_head_dim = 33", "`index_head_dim` is 33, but must be even"),
        ("index_head_dim = 16", "at least `qk_rope_head_dim` (32)"),
        ("qk_rope_head_dim = 7", "`qk_rope_head_dim` is 7, but must be even"),
        ("o_groups = 5", "a divisor of `num_attention_heads` times `head_dim` (384)"),
        ("n_routed_experts = 1", "at most `n_routed_experts` (1)"),
        ("n_shared_experts = 2", "only with one shared expert"),
        ("n_shared_experts = 'none'", "`n_shared_experts` is null, which"),
        ("num_key_value_heads = 2", "`num_key_value_heads` is 2"),
        ("scoring_func = 'softmax'", "`scoring_func` is \"softmax\""),
        ("hc_sinkhorn_iters = 0", "`hc_sinkhorn_iters` is 0"),
        ("compress_ratios = 2", "`compress_ratios` is 2, but must be a list"),
        ("rope_scaling = { type = 'linear', factor = 2 }", "these values of `rope_scaling.rope_type`: yarn"),
        ("rope_scaling.mscale = 0.7", "`rope_scaling.mscale` is 0.7"),
        ("quantization_config = 'fp8'", "must be a table of keys"),
        ("quantization_config.quant_method = 'awq'", "model.toml:2: `quantization_config.quant_method` is \"awq\""),
        ("quantization_config.activation_scheme = 'static'", "is \"static\""),
        ("quantization_config.expert_dtype = 'nvfp4'", "is \"nvfp4\""),
        ("quantization_config.weight_block_size = [32]", "[rows, columns]"),
        ("quantization_config.weight_block_size = [32, 24]", "the columns a multiple of 16"),
    ] {
        assert_says(overridden("v41-engram", lines).unwrap_err(), expected);
    }
    let error = Config::from_overrides(&overrides("model_type = 'deepseek_v41'\nvocab_size = 8")).unwrap_err();
    assert_says(error, "`num_attention_heads`, `moe_intermediate_size`");
}

#[test]
fn slips_in_keys_get_a_suggestion() {
    for (line, expected) in [
        ("compress_ratio = [0]", "the nearest known key is `compress_ratios`"),
        ("engram_layers = []", "the nearest known key is `engram_layer_ids`"),
        ("quantization_config.expert_type = 'fp8'", "the nearest known key is `expert_dtype`"),
        ("scale_fmt = 'ue8m0'", "belongs under [architecture.quantization_config]"),
    ] {
        assert_says(load_manifest(format!("[architecture]\n{line}")).unwrap_err(), expected);
    }
}
