//! Llama and Qwen in GGUF files.

use crate::blocks::gguf::{DECODER, GQA, gqa};
use crate::gguf::{Dialect, Metadata};
use crate::keys::ConfigError;

pub(super) const DIALECT: Dialect = Dialect {
    architectures: &[
        ("llama", |metadata| restate(metadata, "llama")),
        ("qwen2", |metadata| restate(metadata, "qwen2")),
        ("qwen3", |metadata| restate(metadata, "qwen3")),
    ],
    layers: "model.layers.",
    tensors: &[DECODER, GQA],
};

fn restate(metadata: &mut Metadata, model_type: &str) -> Result<(), ConfigError> {
    metadata.set("model_type", model_type);
    metadata.set("mlp_bias", metadata.has_tensor("blk.0.ffn_down.bias"));
    // Mixtral goes by the name of Llama too.
    metadata.only("expert_count", 0)?;
    metadata.ignore(&["expert_used_count", "rope.scaling.finetuned"]);
    gqa(metadata)
}
