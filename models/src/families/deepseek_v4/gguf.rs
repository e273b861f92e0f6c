//! V4 in GGUF files. Its drafters are published as files of their own, which are not read.

use crate::blocks::gguf::{STREAMS, streams};
use crate::gguf::{Dialect, Metadata, Names};
use crate::keys::ConfigError;

pub(super) const DIALECT: Dialect =
    Dialect { architectures: &[("deepseek4", restate)], layers: "layers.", tensors: &[STREAMS, TENSORS] };

const TENSORS: Names = &[
    ("hc_head_fn", "output_hc_fn"),
    ("hc_head_base", "output_hc_base"),
    ("hc_head_scale", "output_hc_scale"),
    ("attn.compressor.ape", "attn_compressor_ape"),
    ("attn.indexer.compressor.ape", "indexer_compressor_ape"),
    ("attn.indexer.compressor.wkv", "indexer_compressor_kv"),
    ("attn.indexer.compressor.wgate", "indexer_compressor_gate"),
    ("attn.indexer.compressor.norm", "indexer_compressor_norm"),
    ("ffn.gate.tid2eid", "ffn_gate_tid2eid"),
];

fn restate(metadata: &mut Metadata) -> Result<(), ConfigError> {
    metadata.set("model_type", "deepseek_v4");
    metadata.require(&[("num_hash_layers", "hash_layer_count")])?;
    streams(metadata)
}
