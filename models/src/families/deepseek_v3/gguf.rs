//! The V2 and V3 generations in GGUF files, where both are `deepseek2`.

use serde_json::Value;

use crate::blocks::gguf::{DECODER, INDEXER_KEYS, deepseek_moe};
use crate::gguf::{Dialect, Metadata, Names};
use crate::keys::ConfigError;

pub(super) const DIALECT: Dialect = Dialect {
    architectures: &[("deepseek2", restate), ("deepseek32", restate_sparse)],
    layers: "model.layers.",
    tensors: &[DECODER, TENSORS],
};

const TENSORS: Names = &[
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    ("self_attn.k_b_proj", "attn_k_b"),
    ("self_attn.v_b_proj", "attn_v_b"),
    ("self_attn.indexer.wq_b", "indexer.attn_q_b"),
    ("self_attn.indexer.wk", "indexer.attn_k"),
    ("self_attn.indexer.k_norm", "indexer.k_norm"),
    ("self_attn.indexer.weights_proj", "indexer.proj"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
    ("eh_proj", "nextn.eh_proj"),
    ("enorm", "nextn.enorm"),
    ("hnorm", "nextn.hnorm"),
    ("shared_head.norm", "nextn.shared_head_norm"),
];

/// The groups of experts in the releases, for files from before late 2025, which do not state them. Each row has the
/// layers, hidden width and heads of V2 or V3, and then its `n_group` and `topk_group`. Kimi-K2 has fewer heads than
/// V3, and no groups.
const RELEASED_GROUPS: [([u64; 3], [u64; 2]); 2] = [([60, 5120, 128], [8, 3]), ([61, 7168, 128], [8, 4])];

fn restate(metadata: &mut Metadata) -> Result<(), ConfigError> {
    metadata.require(&[("intermediate_size", "feed_forward_length"), ("kv_lora_rank", "attention.kv_lora_rank")])?;
    metadata.copy_or("q_lora_rank", "attention.q_lora_rank", Value::Null);
    metadata.copy_or("first_k_dense_replace", "leading_dense_block_count", 0);
    metadata.only("attention.temperature_scale", 0)?;
    metadata.ignore(&["attention.head_count_kv", "rope.scaling.finetuned"]);

    // Where `kv_b` is split, the plain keys describe the absorbed form.
    let [key, value] = [metadata.count("attention.key_length")?, metadata.count("attention.value_length")?];
    let (key, rope) = (metadata.count_or("attention.key_length_mla", key)?, metadata.count("rope.dimension_count")?);
    metadata.set("qk_nope_head_dim", key.saturating_sub(rope));
    metadata.set("qk_rope_head_dim", rope);
    metadata.copy_or("v_head_dim", "attention.value_length_mla", value);

    // The file has a tenth of `mscale_all_dim`. It lacks `mscale`, which every release sets to the same.
    if let Some(tenth) = metadata.take("rope.scaling.yarn_log_multiplier").and_then(Value::as_f64) {
        let all_dim = (tenth * 1e7).round() / 1e6;
        metadata.set("rope_scaling.mscale_all_dim", all_dim);
        metadata.set("rope_scaling.mscale", if all_dim > 0.0 { all_dim } else { 1.0 });
    }

    let sizes = ["num_hidden_layers", "hidden_size", "num_attention_heads"].map(|key| metadata.restated(key).as_u64());
    let groups = RELEASED_GROUPS.iter().find(|(released, _)| released.map(Some) == sizes).map_or([1, 1], |row| row.1);
    let is_v2 = deepseek_moe(metadata, groups)? == "softmax";
    metadata.set("model_type", if is_v2 { "deepseek_v2" } else { "deepseek_v3" });
    if is_v2 {
        let has_groups = metadata.restated("n_group") != metadata.restated("topk_group");
        metadata.set("topk_method", if has_groups { "group_limited_greedy" } else { "greedy" });
    }
    Ok(())
}

fn restate_sparse(metadata: &mut Metadata) -> Result<(), ConfigError> {
    restate(metadata)?;
    metadata.set("model_type", "deepseek_v32");
    metadata.require(INDEXER_KEYS)
}
