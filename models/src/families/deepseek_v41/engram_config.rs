//! Engram's tables, and the constants of their hashes, which no checkpoint stores.

use super::LAYER_ID;
use super::multipliers::multipliers;
use crate::keys::kinds::{HEAD_DIM, List, Size, VOCAB};
use crate::keys::{ConfigError, Keys};

pub(super) const KEYS: &str = "
    engram_layer_ids engram_num_embeddings engram_max_ngram_size engram_vocab_size engram_n_heads engram_head_dim
    engram_pad_token_id engram_compressed_vocab_size";

const LAYER_IDS: &str = "engram_layer_ids";
const ROW_COUNTS: &str = "engram_num_embeddings";
const FIRST_PRIME: &str = "engram_vocab_size";

// Together these keep the search to some 60,000 primes.
const MAX_TABLES: usize = 64;
const NGRAM: Size = Size(2..=16);
const HASH_HEADS: Size = Size(1..=64);

/// The allowed number of a table's rows, whose indices have to fit an `i32`.
const ROWS: Size = Size(1..=i32::MAX as usize);

/// Embeddings that are looked up by hashes of the last few tokens.
///
/// A table has `(longest - 1) * heads` columns, and column `c` serves n-grams of `2 + c / heads` tokens.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct EngramConfig {
    /// The number of tokens in the longest n-gram, which is at least 2.
    pub longest: usize,
    pub heads: usize,
    pub head_dim: usize,
    /// The number of tokens that remain distinct once case, accents and spacing are folded away.
    pub folded_vocab: usize,
    /// The token, not yet folded, that stands before the first position.
    pub pad_token: usize,
    /// The tables in the order of their layers, of which there is at least one.
    pub tables: Vec<EngramTable>,
}

/// One layer's table.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct EngramTable {
    pub layer: usize,
    /// The number of rows, which is the sum of `primes` and is below 2^31.
    pub rows: usize,
    /// The hash's multiplier for each token of the longest n-gram, newest first. No product with a folded token
    /// overflows.
    pub multipliers: Vec<i64>,
    /// The number of rows that belong to each column.
    pub primes: Vec<i64>,
    /// The first row of each column.
    pub offsets: Vec<i64>,
}

impl EngramConfig {
    pub(super) fn read(keys: &mut Keys, vocab: usize, layers: usize) -> Result<Option<Self>, ConfigError> {
        let listed = listed_layers(keys, layers)?;
        if listed.is_empty() {
            return Ok(None);
        }
        let longest = keys.assume("engram_max_ngram_size", NGRAM, 4)?;
        let heads = keys.assume("engram_n_heads", HASH_HEADS, 8)?;
        let folded_vocab = keys.assume("engram_compressed_vocab_size", VOCAB, 99092)?;
        let pad_token = keys.assume("engram_pad_token_id", VOCAB.or_zero(), 2)?;
        keys.ensure(pad_token < vocab, "engram_pad_token_id", format!("less than `vocab_size` ({vocab})"))?;

        let columns = (longest - 1) * heads;
        let start = keys.assume(FIRST_PRIME, ROWS, 16_000_000)? as u64;
        let mut primes = (start..).filter(|&number| primal_check::miller_rabin(number)).map(|prime| prime as i64);
        let mut tables = Vec::new();
        for layer in listed {
            let primes = primes.by_ref().take(columns).collect();
            let table = EngramTable::new(layer, primes, multipliers(layer, longest, folded_vocab));
            let (rows, most) = (table.rows, *ROWS.0.end());
            let expected = format!("smaller: layer {layer}'s table would have {rows} rows, and the limit is {most}");
            keys.ensure(rows <= most, FIRST_PRIME, expected)?;
            tables.push(table);
        }
        check_row_counts(keys, &tables)?;
        tables.retain(|table| table.layer < layers);
        tables.sort_by_key(|table| table.layer);

        let head_dim = keys.assume("engram_head_dim", HEAD_DIM, 256)?;
        Ok(Some(Self { longest, heads, head_dim, folded_vocab, pad_token, tables }))
    }
}

impl EngramTable {
    fn new(layer: usize, primes: Vec<i64>, multipliers: Vec<i64>) -> Self {
        let mut offsets = Vec::with_capacity(primes.len());
        let mut rows = 0;
        for prime in &primes {
            offsets.push(rows);
            rows += prime;
        }
        Self { layer, rows: rows as usize, multipliers, primes, offsets }
    }
}

/// Reads `engram_layer_ids`, up to the last listed layer that the model has. Primes are dealt out in the list's order,
/// so an earlier item takes its share even if the model lacks that layer.
fn listed_layers(keys: &mut Keys, layers: usize) -> Result<Vec<usize>, ConfigError> {
    let mut listed = keys.nullable(LAYER_IDS, List(LAYER_ID), Vec::new(), Vec::new())?;
    listed.truncate(listed.iter().rposition(|&layer| layer < layers).map_or(0, |last| last + 1));
    keys.ensure(listed.len() <= MAX_TABLES, LAYER_IDS, format!("a list of at most {MAX_TABLES} layers"))?;
    let is_repeat = |place: usize| listed[..place].contains(&listed[place]);
    keys.ensure(!(0..listed.len()).any(is_repeat), LAYER_IDS, "a list that names no layer twice")?;
    keys.record(LAYER_IDS, listed.clone());
    Ok(listed)
}

/// Checks `engram_num_embeddings`. The counts follow from the other keys, so they may be left out, but if they are
/// stated they have to agree.
fn check_row_counts(keys: &mut Keys, tables: &[EngramTable]) -> Result<(), ConfigError> {
    let rows: Vec<usize> = tables.iter().map(|table| table.rows).collect();
    let agree = keys.optional(ROW_COUNTS, List(ROWS))?.is_none_or(|stated| stated.starts_with(&rows));
    let expected = format!("{rows:?}, the sum of each table's primes from `{FIRST_PRIME}` on");
    keys.ensure(agree, ROW_COUNTS, expected)?;
    keys.record(ROW_COUNTS, rows);
    Ok(())
}
