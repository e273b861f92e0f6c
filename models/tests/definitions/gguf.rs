//! The metadata of GGUF files, as configurations.

use dsc_models::gguf::GgufHeader;
use dsc_models::{Config, builtin};
use serde_json::{Value, json};

/// The keys of DeepSeek-R1, as the converter wrote them before it split `kv_b` or stated the groups of experts.
fn old_r1(heads: usize) -> Config {
    let keys = json!({
        "block_count": 61, "context_length": 163840, "embedding_length": 7168, "feed_forward_length": 18432,
        "attention.head_count": heads, "attention.head_count_kv": heads, "rope.freq_base": 10000.0,
        "attention.layer_norm_rms_epsilon": 1e-6, "expert_used_count": 8, "leading_dense_block_count": 3,
        "vocab_size": 129280, "attention.q_lora_rank": 1536, "attention.kv_lora_rank": 512, "attention.key_length": 192,
        "attention.value_length": 128, "expert_feed_forward_length": 2048, "expert_count": 256, "expert_shared_count": 1,
        "expert_weights_scale": 2.5, "expert_weights_norm": true, "expert_gating_func": 2, "rope.dimension_count": 64,
        "rope.scaling.type": "yarn", "rope.scaling.factor": 40.0, "rope.scaling.original_context_length": 4096,
        "rope.scaling.yarn_log_multiplier": 0.1,
    });
    let own = keys.as_object().unwrap().iter().map(|(key, value)| (format!("deepseek2.{key}"), value.clone()));
    let metadata = &own.chain([("general.architecture".to_owned(), "deepseek2".into())]).collect();
    let tensors = &[("token_embd.weight", 129280), ("output.weight", 129280)].into();
    Config::from_gguf(GgufHeader { file: "r1.gguf", metadata, tensors }, &Default::default()).unwrap()
}

#[test]
fn an_old_file_of_r1_has_the_maths_of_the_release() {
    let (found, released) =
        (old_r1(128), Config::from_builtin(builtin::find("deepseek-r1").unwrap(), &Default::default()));
    let mut expected: Value = serde_json::from_str(&released.unwrap().canonical()).unwrap();
    expected.as_object_mut().unwrap().retain(|key, _| key != "quantization_config" && !key.ends_with("_token_id"));
    assert_eq!(serde_json::from_str::<Value>(&found.canonical()).unwrap(), expected);
    assert_eq!((found.defaulted_keys(), found.unknown_keys()), (&[][..], &[][..]));
    assert_eq!(old_r1(64).get("n_group"), Some(&json!(1)));
}
