//! The names that GGUF files give to the tensors and the keys of the shared blocks.

use serde_json::Value;

use crate::gguf::{Metadata, Names};
use crate::keys::ConfigError;

pub(crate) const DECODER: Names = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub(crate) const GQA: Names = &[
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
];

/// The tensors of hyper-connections around windowed attention and the clamped mixture of experts.
pub(crate) const STREAMS: Names = &[
    ("embed", "token_embd"),
    ("norm", "output_norm"),
    ("head", "output"),
    ("attn_norm", "attn_norm"),
    ("ffn_norm", "ffn_norm"),
    ("hc_attn_fn", "hc_attn_fn"),
    ("hc_attn_base", "hc_attn_base"),
    ("hc_attn_scale", "hc_attn_scale"),
    ("hc_ffn_fn", "hc_ffn_fn"),
    ("hc_ffn_base", "hc_ffn_base"),
    ("hc_ffn_scale", "hc_ffn_scale"),
    ("attn.attn_sink", "attn_sinks"),
    ("attn.wq_a", "attn_q_a"),
    ("attn.wq_b", "attn_q_b"),
    ("attn.q_norm", "attn_q_a_norm"),
    ("attn.wkv", "attn_kv"),
    ("attn.kv_norm", "attn_kv_a_norm"),
    ("attn.wo_a", "attn_output_a"),
    ("attn.wo_b", "attn_output_b"),
    ("attn.compressor.wkv", "attn_compressor_kv"),
    ("attn.compressor.wgate", "attn_compressor_gate"),
    ("attn.compressor.norm", "attn_compressor_norm"),
    ("attn.indexer.wq_b", "indexer.attn_q_b"),
    ("attn.indexer.weights_proj", "indexer.proj"),
    ("ffn.gate", "ffn_gate_inp"),
    ("ffn.gate.bias", "exp_probs_b.bias"),
    ("ffn.experts.w1", "ffn_gate_exps"),
    ("ffn.experts.w3", "ffn_up_exps"),
    ("ffn.experts.w2", "ffn_down_exps"),
    ("ffn.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("ffn.experts.down_proj", "ffn_down_exps"),
    ("ffn.shared_experts.w1", "ffn_gate_shexp"),
    ("ffn.shared_experts.w3", "ffn_up_shexp"),
    ("ffn.shared_experts.w2", "ffn_down_shexp"),
];

/// Restates the keys of GQA, and the width of the feed-forward network.
pub(crate) fn gqa(metadata: &mut Metadata) -> Result<(), ConfigError> {
    metadata.require(&[("intermediate_size", "feed_forward_length")])?;
    let [hidden, heads] =
        ["hidden_size", "num_attention_heads"].map(|key| metadata.restated(key).as_u64().unwrap_or(0));
    metadata.copy_or("num_key_value_heads", "attention.head_count_kv", heads);
    metadata.copy(&[("sliding_window", "attention.sliding_window")]);
    metadata.set("attention_bias", metadata.has_tensor("blk.0.attn_output.bias"));
    let head_dim = metadata.count_or("attention.key_length", hidden.checked_div(heads).unwrap_or(0))?;
    metadata.set("head_dim", head_dim);
    metadata.only("attention.value_length", head_dim)?;
    metadata.only("rope.dimension_count", head_dim)
}

/// Restates the keys of DeepSeekMoE, and returns the router's scoring function, which is softmax unless the file states
/// another. `groups` and `kept` are the defaults for group-limited routing.
pub(crate) fn deepseek_moe(metadata: &mut Metadata, [groups, kept]: [u64; 2]) -> Result<&'static str, ConfigError> {
    const SCORING: &str = "expert_gating_func";
    metadata.require(&[
        ("moe_intermediate_size", "expert_feed_forward_length"),
        ("n_shared_experts", "expert_shared_count"),
    ])?;
    metadata.copy_or("n_routed_experts", "expert_count", Value::Null);
    metadata.copy(&[("num_experts_per_tok", "expert_used_count")]);
    metadata.copy_or("routed_scaling_factor", "expert_weights_scale", 1);
    metadata.copy_or("norm_topk_prob", "expert_weights_norm", false);
    metadata.copy_or("n_group", "expert_group_count", groups);
    metadata.copy_or("topk_group", "expert_group_used_count", kept);
    let scoring = match metadata.count_or(SCORING, 1)? {
        0 | 1 => "softmax",
        2 => "sigmoid",
        4 => "sqrtsoftplus",
        _ => return Err(metadata.unsupported(SCORING, "1 (softmax), 2 (sigmoid) and 4 (the root of softplus)")),
    };
    metadata.set("scoring_func", scoring);
    Ok(scoring)
}

pub(crate) const INDEXER_KEYS: Names = &[
    ("index_n_heads", "attention.indexer.head_count"),
    ("index_head_dim", "attention.indexer.key_length"),
    ("index_topk", "attention.indexer.top_k"),
];

/// Restates the keys that go with [`STREAMS`].
pub(crate) fn streams(metadata: &mut Metadata) -> Result<(), ConfigError> {
    const CLAMP: &str = "swiglu_clamp_exp";
    metadata.require(&[
        ("hc_mult", "hyper_connection.count"),
        ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"),
        ("hc_eps", "hyper_connection.epsilon"),
        ("head_dim", "attention.key_length"),
        ("qk_rope_head_dim", "rope.dimension_count"),
        ("q_lora_rank", "attention.q_lora_rank"),
        ("o_groups", "attention.output_group_count"),
        ("o_lora_rank", "attention.output_lora_rank"),
        ("sliding_window", "attention.sliding_window"),
        ("compress_ratios", "attention.compress_ratios"),
        ("compress_rope_theta", "attention.compress_rope_freq_base"),
    ])?;
    metadata.require(INDEXER_KEYS)?;
    metadata.only("attention.head_count_kv", 1)?;
    metadata.ignore(&[
        "attention.value_length",
        "embedding_length_out",
        "feed_forward_length",
        "rope.scaling.finetuned",
    ]);
    deepseek_moe(metadata, [1, 1])?;
    let limits = metadata.take(CLAMP).cloned().unwrap_or_default();
    if limits.as_array().is_some_and(|all| all.iter().any(|limit| *limit != all[0])) {
        return Err(metadata.unsupported(CLAMP, "one limit for all layers"));
    }
    metadata.set("swiglu_limit", limits.get(0).unwrap_or(&limits).clone());
    metadata.only("swiglu_clamp_shexp", limits)
}
