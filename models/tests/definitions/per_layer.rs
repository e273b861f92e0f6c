//! The lists and tables that transformers 5 writes for each layer, or each type of layer.

use serde_json::json;

use super::*;

const SPARSE: &str = "compressed_sparse_attention";
const HEAVY: &str = "heavily_compressed_attention";

/// A conformance case as transformers 5.27.1 saves it, with the keys of `changes` replaced.
fn saved_again(name: &str, changes: Value) -> Value {
    let plain = case(name, json!({}));
    let mut rope = json!({"rope_type": "yarn", "rope_theta": plain["rope_theta"]});
    rope.as_object_mut().unwrap().extend(plain["rope_scaling"].as_object().unwrap().clone());
    let mut added = match name {
        "qwen3" => json!({"layer_types": vec!["full_attention"; 3], "rope_parameters": rope}),
        "v32" => json!({
            "layer_types": vec!["indexed_attention"; 3],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "head_dim": 16,
            "qk_head_dim": 40,
            "rope_parameters": rope,
        }),
        _ => {
            let share = 1.0 / 3.0;
            rope["rope_theta"] = 160000.into();
            rope["attention_factor"] = 1.0.into();
            rope["partial_rotary_factor"] = share.into();
            let main = json!({"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": share});
            json!({
                "layer_types": ["sliding_attention", SPARSE, HEAVY, SPARSE],
                "compress_rates": {SPARSE: 4, HEAVY: 128},
                "mlp_layer_types": ["hash_moe", "hash_moe", "moe", "moe"],
                "partial_rotary_factor": share,
                "rope_parameters": {"main": main, "compress": rope},
                "router_aux_loss_coef": 0.001,
                "router_jitter_noise": 0.0,
            })
        }
    };
    added.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    without(case(name, added), &["rope_scaling", "compress_ratios", "num_hash_layers"])
}

#[test]
fn they_give_the_released_model_in_json_and_in_toml() {
    for name in ["qwen3", "v32", "v4"] {
        let (mut json, expected) = (saved_again(name, json!({})), parse(&case(name, json!({}))).unwrap().canonical());
        assert_eq!(parse(&json).unwrap().canonical(), expected);
        json.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let manifest = load_manifest(toml::to_string(&json!({"architecture": json})).unwrap()).unwrap();
        assert_eq!(Config::from_overrides(&manifest.overrides).unwrap().canonical(), expected);
    }
}

#[test]
fn an_override_in_the_released_keys_wins() {
    let lines = "num_hidden_layers = 3\nnum_hash_layers = 1\ncompress_ratios = [4, 0, 8]\ncompress_rope_theta = 50";
    let config = Config::parse(&saved_again("v4", json!({})).to_string(), "config.json", &overrides(lines)).unwrap();
    assert_eq!(config.canonical(), overridden("v4", lines).unwrap().canonical());
}

#[test]
fn what_the_released_keys_cannot_say_is_refused() {
    let full = "full_attention";
    for (name, changes, expected) in [
        ("qwen3", json!({"layer_types": [full, "sliding_attention", full]}), "`layer_types[1]` is \"sliding_attention"),
        ("qwen3", json!({"layer_types": [full]}), "a name for each of the `num_hidden_layers`"),
        ("v32", json!({"mlp_layer_types": ["dense", "sparse", "dense"]}), "`mlp_layer_types[2]` is \"dense\""),
        ("v4", json!({"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]}), "`mlp_layer_types[1]`"),
        ("v4", json!({"compress_rates": {SPARSE: 8}}), "compressed_sparse_attention` is 8, but must be 4"),
        ("v4", json!({"compress_rates": {HEAVY: 4}}), "other than 0 and 4"),
        ("v4", json!({"qk_rope_head_dim": 8}), "`partial_rotary_factor`"),
    ] {
        assert_says(parse(&saved_again(name, changes)).unwrap_err(), expected);
    }
}

#[test]
fn a_list_that_cannot_be_translated_is_never_ignored() {
    for line in ["layer_types = ['sliding_attention']", "mlp_layer_types = ['moe']", "compress_rate_hca = 64"] {
        assert_says(overridden("v4", line).unwrap_err(), "only beside a `model_type`");
    }
    let of_another_family = parse(&saved_again("qwen3", json!({"compress_rates": {HEAVY: 8}}))).unwrap();
    assert_eq!(of_another_family.unknown_keys(), ["compress_rates"]);
}
