//! Engram: embeddings of the last few tokens, which are looked up by hash and added to the streams through a gate.

use dsc_ir::{Block, Format, Map, Reduction, Retention, Slice, Tensor};

use super::spans::Spans;
use super::{EngramConfig, EngramTable, gguf};
use crate::blocks::{Scope, rms, sigmoid};
use crate::keys::Quantization;

/// The supplied tensor that gives each token its id once case, accents and spacing are folded away.
pub const FOLDED_IDS: &str = "folded_ids";

/// The folded ids of the longest n-gram that ends with each token, oldest first. An image and all before it count as
/// padding.
pub(super) fn history<'b>(
    block: &'b Block<'b>,
    config: &EngramConfig,
    vocab: usize,
    spans: Option<Spans>,
) -> Tensor<'b> {
    let folded = block.supplied(FOLDED_IDS, Format::I32, &[vocab]);
    // The cache reads as zero before the first position, so ids are stored with the padding token's id subtracted.
    let pad = folded.slice(0, config.pad_token..config.pad_token + 1).reshape(&[]);
    let ring = || block.cache_keeping(Retention::Last(config.longest), Format::I64, 1);
    let recent = |ring: Tensor<'b>, x: Tensor<'b>| ring.write(x.reshape(&[1, 1])).recall().reshape(&[config.longest]);
    let ids = recent(ring(), folded.gather(block.tokens()) - pad);
    let Some(spans) = spans else { return ids + pad };
    let is_text = recent(ring(), spans.is_text(block));
    let at = |nth: usize| is_text.slice(0, nth..nth + 1);
    // Each step goes one position back, and keeps it if only text has been met so far.
    let newest = at(config.longest - 1);
    let is_kept =
        (0..config.longest - 1).rev().fold(newest, |later, nth| (at(nth) * later.slice(0, 0..1)).concat(0, later));
    ids * is_kept + pad
}

/// The table's row for each head of each length of n-gram.
pub(super) fn rows<'b>(history: Tensor<'b>, config: &EngramConfig, table: &EngramTable) -> Tensor<'b> {
    let (block, longest) = (history.block(), config.longest);
    let products = history * block.integers(&table.multipliers.iter().rev().copied().collect::<Vec<_>>());
    let back = |age: usize| products.slice(0, longest - 1 - age..longest - age);
    let hashes = (1..longest).scan(back(0), |hash, age| {
        *hash = hash.zip(Map::Xor, back(age));
        Some(*hash)
    });
    let hashes = hashes.reduce(|shorter, hash| shorter.concat(0, hash)).expect("an n-gram has two tokens or more");
    let columns = hashes.spread(config.heads).reshape(&[table.primes.len()]);
    columns.zip(Map::Rem, block.integers(&table.primes)) + block.integers(&table.offsets)
}

/// The matrix of the `table` whose tensors are under `name`. `root` is the scope of the whole checkpoint.
pub(super) fn embedding<'b>(
    root: &Scope<'_, 'b>,
    name: &str,
    config: &EngramConfig,
    table: &EngramTable,
) -> Tensor<'b> {
    let shape = [table.rows, config.head_dim];
    if root.gguf().is_none() {
        return root.at(name).encoded_as("embed", |_| Quantization::TABLE).sparse_table(shape, None);
    }
    let rows_before = |layer| config.tables.iter().filter(|other| other.layer < layer).map(|other| other.rows).sum();
    let slice =
        Slice { tensor_shape: vec![rows_before(usize::MAX), config.head_dim], first_row: rows_before(table.layer) };
    root.at(gguf::TABLES).sparse_table(shape, Some(slice))
}

/// Adds a value to each of the streams `x`, gated by how well the stream agrees with its key. `found` holds a key for
/// each stream, and then the value.
pub(super) fn gated<'b>(scope: &Scope<'_, 'b>, x: Tensor<'b>, found: Tensor<'b>, eps: f64) -> Tensor<'b> {
    let (block, shape, keys_end) = (scope.block(), x.shape(), x.ty().elements());
    let (keys, value) = (found.slice(0, 0..keys_end).reshape(&shape), found.slice(0, keys_end..found.width()));
    let products = match scope.gguf() {
        None => (rms(x, eps) * scope.tensor("q_weight", &shape)) * (rms(keys, eps) * scope.tensor("k_weight", &shape)),
        // The converter multiplies the two weights.
        Some(_) => rms(x, eps) * scope.tensor("qk_weight", &shape) * rms(keys, eps),
    };
    let agreement = products.reduce(Reduction::Sum, 1) / (x.width() as f32).sqrt();
    let root = agreement.map(Map::Abs).zip(Map::Max, block.scalar(1e-6)).map(Map::Sqrt);
    let signed = block.map(Map::Where, &[agreement.zip(Map::AtLeast, block.scalar(0.0)), root, -root]);
    x + sigmoid(signed).spread(x.width()) * value
}
