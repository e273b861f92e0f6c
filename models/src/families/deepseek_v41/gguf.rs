//! V4.1 in GGUF files. Its drafter and its vision tower are published as files of their own, which are not read.

use serde_json::Value;

use crate::blocks::gguf::{STREAMS, streams};
use crate::gguf::{Dialect, Metadata, Names};
use crate::keys::ConfigError;

pub(super) const DIALECT: Dialect =
    Dialect { architectures: &[("deepseek41", restate)], layers: "layers.", tensors: &[STREAMS, TENSORS] };

/// The tensor that has the rows of all Engram's tables, in the order of their layers.
pub(super) const TABLES: &str = "per_layer_token_embd";

const TENSORS: Names = &[
    ("attn.indexer.wk", "indexer.attn_k"),
    ("attn.indexer.k_norm", "indexer.k_norm"),
    ("engram.wkv", "engram_kv"),
    ("engram.qk_weight", "engram_gate"),
];

fn restate(metadata: &mut Metadata) -> Result<(), ConfigError> {
    metadata.set("model_type", "deepseek_v41");
    metadata.only("hash_layer_count", 0)?;
    metadata.copy_or("kv_source_layer_ids", "attention.kv_source_layers", Value::Null);
    metadata.copy_or("index_source_layer_ids", "attention.indexer.source_layers", Value::Null);
    metadata.copy_or("candidate_source_layer_id", "attention.indexer.candidate_source_layer", Value::Null);
    metadata.copy(&[
        ("candidate_topk_blocks", "attention.indexer.candidate_top_k_blocks"),
        ("candidate_block_size", "attention.indexer.candidate_block_size"),
    ]);
    engram(metadata)?;
    streams(metadata)
}

/// Restates Engram's keys. The file lists the constants of the hashes instead, so the keys that those follow from are
/// worked out from them.
fn engram(metadata: &mut Metadata) -> Result<(), ConfigError> {
    const LAYERS: &str = "ple.layers";
    let layers = metadata.counts(LAYERS)?;
    metadata.set("engram_layer_ids", layers.clone());
    if layers.is_empty() {
        return Ok(());
    }
    if !layers.is_sorted() {
        return Err(metadata.unsupported(LAYERS, "tables only in the order of their layers"));
    }
    metadata.require(&[
        ("engram_max_ngram_size", "ple.ngram_size"),
        ("engram_n_heads", "ple.heads_per_ngram"),
        ("engram_head_dim", "embedding_length_per_layer_input"),
        ("engram_pad_token_id", "engram.pad_token_id"),
    ])?;
    let (primes, folded) = (metadata.counts("ple.head_vocab_sizes")?, metadata.counts("engram.token_map")?);
    let rows = primes
        .chunks((primes.len() / layers.len()).max(1))
        .map(|table| table.iter().copied().fold(0, u64::saturating_add));
    metadata.set("engram_num_embeddings", rows.collect::<Value>());
    metadata.set("engram_vocab_size", primes.first().copied());
    metadata.set("engram_compressed_vocab_size", folded.iter().max().map(|largest| largest.saturating_add(1)));
    metadata.ignore(&["ple.head_offsets", "ple.layer_multipliers"]);
    Ok(())
}
