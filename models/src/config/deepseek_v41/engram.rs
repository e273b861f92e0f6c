//! Engram's tables, and the constants of their hashes, which no checkpoint stores.

/// Embeddings that are looked up by hashes of the last few tokens.
///
/// A table has `(longest - 1) * heads` columns, and column `c` serves n-grams of `2 + c / heads` tokens.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct EngramConfig {
    /// Tokens in the longest n-gram. At least 2.
    pub longest: usize,
    pub heads: usize,
    pub head_dim: usize,
    /// The tokens that remain distinct once case, accents and spacing are folded away.
    pub folded_vocab: usize,
    /// The token, not yet folded, that stands before the first position.
    pub pad_token: usize,
    /// At least one, in the order of their layers.
    pub tables: Vec<EngramTable>,
}

/// One layer's table.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct EngramTable {
    pub layer: usize,
    /// The sum of `primes`. Below 2^31.
    pub rows: usize,
    /// One for each token of the longest n-gram, newest first. No product with a folded token overflows.
    pub multipliers: Vec<i64>,
    /// The rows of each column.
    pub primes: Vec<i64>,
    /// The first row of each column.
    pub offsets: Vec<i64>,
}
