//! Granite MoE in GGUF files.

use crate::blocks::gguf::{DECODER, GQA, gqa};
use crate::gguf::{Dialect, Metadata, Names};
use crate::keys::ConfigError;

pub(super) const DIALECT: Dialect =
    Dialect { architectures: &[("granitemoe", restate)], layers: "model.layers.", tensors: &[DECODER, GQA, EXPERTS] };

const EXPERTS: Names = &[
    ("block_sparse_moe.router", "ffn_gate_inp"),
    ("block_sparse_moe.experts.gate_proj", "ffn_gate_exps"),
    ("block_sparse_moe.experts.up_proj", "ffn_up_exps"),
    ("block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("block_sparse_moe.experts.down_proj", "ffn_down_exps"),
];

fn restate(metadata: &mut Metadata) -> Result<(), ConfigError> {
    metadata.set("model_type", "granitemoe");
    metadata.require(&[
        ("num_local_experts", "expert_count"),
        ("num_experts_per_tok", "expert_used_count"),
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ])?;
    metadata.only("expert_shared_feed_forward_length", 0)?;
    // For Granite, this key says whether there is RoPE at all.
    metadata.only("rope.scaling.finetuned", true)?;
    gqa(metadata)
}
