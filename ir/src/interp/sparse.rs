//! The meaning of the operations that read some entries of a cache: [`Sets`], [`Select`] and recalling a ring.

use std::rc::Rc;

use super::attend::softmax_mean;
use super::ops::{Typed, cache, clamp, dim, dot, keep, top_k, width};
use super::{Row, Step};
use crate::{Mask, Pool, Select, Sets, Type};

/// The entries that `token` sees, oldest first.
fn seen(operand: Typed, token: &Row) -> Vec<Rc<[f64]>> {
    keep(operand.0).seen_from(token.position).map(|position| cache(operand).get(token.sequence, position)).collect()
}

pub(super) fn recall(ring: Typed, token: &Row, result: &Type) -> Vec<f64> {
    let entries = seen(ring, token).concat();
    [vec![0.0; result.elements() - entries.len()], entries].concat()
}

pub(super) fn attend(options: &Sets, operands: &[Typed], step: &Step) -> Vec<f64> {
    let types: Vec<&Type> = operands.iter().map(|&(ty, _)| ty).collect();
    let sink = Sets::sink(&types).map(|sink| operands[sink].1.numbers());
    let mut result = Vec::new();
    for (row, token) in step.rows(dim(types[0])).iter().enumerate() {
        let token = &match options.mask {
            Mask::Causal => *token,
            Mask::Block => Row { position: step.last_position(token.sequence), ..*token },
        };
        let mut entries = Vec::new();
        for set in Sets::among(&types) {
            let all = seen(operands[set.cache], token);
            match set.selection.map(|selection| operands[selection].1.row(types[selection], row)) {
                Some(named) => entries.extend(named.iter().take(all.len()).map(|&i| all[clamp(i, all.len())].clone())),
                None => entries.extend(all),
            }
        }
        let products = options.products;
        let keys: Vec<_> = entries.iter().map(|entry| products.round_key(entry)).collect();
        let values: Vec<_> = entries.iter().map(|entry| products.round_value(&entry[..options.value_width])).collect();
        for (head, query) in operands[0].1.row(types[0], row).chunks(width(types[0])).enumerate() {
            let query = products.round_key(query);
            let scores = keys.iter().map(|key| dot(&query, key) * f64::from(options.scale.get()));
            let scores: Vec<f64> = scores.chain(sink.as_ref().map(|sink| sink[head])).collect();
            // The sink has no value, so it adds only to the denominator.
            let (mean, _) = softmax_mean(&scores, values.iter().map(Vec::as_slice), options.value_width);
            result.extend(mean);
        }
    }
    result
}

/// The scored candidates that one list of a selection is chosen from.
#[derive(Clone, Debug, PartialEq)]
pub struct Ranking {
    /// The length of the list.
    pub k: usize,
    /// The ids of the entries or blocks that may be chosen.
    pub names: Vec<usize>,
    /// The score of each of `names`.
    pub scores: Vec<f64>,
}

impl Ranking {
    /// The ids with the `k` best scores in the order of `names`, and then zeros.
    fn best(&self) -> Vec<f64> {
        let mut best = top_k(&self.scores, self.k.min(self.scores.len()));
        best.sort_by(f64::total_cmp);
        let names = best.iter().map(|&index| self.names[index as usize] as f64);
        names.chain(std::iter::repeat(0.0)).take(self.k).collect()
    }
}

pub(super) fn select(options: &Select, operands: &[Typed], step: &Step) -> Vec<f64> {
    let tokens = step.rows(dim(operands[0].0));
    let lists = tokens.iter().enumerate().flat_map(|(row, token)| rankings(options, operands, row, token));
    lists.flat_map(|ranking| ranking.best()).collect()
}

/// The ranking of a row's entries, and then the ranking of its older blocks if the selection picks any.
pub(super) fn rankings(options: &Select, operands: &[Typed], row: usize, token: &Row) -> Vec<Ranking> {
    let numbers = |operand: usize| operands[operand].1.row(operands[operand].0, row);
    let (queries, weights, keys) = (numbers(0), numbers(1), seen(operands[2], token));
    let names = match options.within {
        Some(pool) if pool.older > 0 => pooled(pool, &numbers(3), keys.len()),
        Some(pool) => pooled(pool, &[], keys.len()),
        None => (0..keys.len()).collect(),
    };
    let score = |&entry: &usize| {
        let products = queries.chunks(width(operands[0].0)).map(|query| dot(query, &keys[entry]));
        products.zip(weights.iter()).map(|(product, weight)| weight * larger(product, 0.0)).sum::<f64>()
    };
    let scores: Vec<f64> = names.iter().map(score).collect();
    let blocks = options.picks.map(|Pool { older, size }| {
        let blocks = scores.chunks(size).take(older_blocks(keys.len(), size));
        let scores: Vec<f64> = blocks.map(|block| block.iter().copied().fold(f64::NEG_INFINITY, larger)).collect();
        Ranking { k: older, names: (0..scores.len()).collect(), scores }
    });
    std::iter::once(Ranking { k: options.k, names, scores }).chain(blocks).collect()
}

/// How many blocks of `size` come before the newest, among `entries` entries.
fn older_blocks(entries: usize, size: usize) -> usize {
    entries.saturating_sub(1) / size
}

/// The ids of the entries in the `listed` older blocks and in the newest block, for a row that sees `entries` entries.
fn pooled(Pool { size, .. }: Pool, listed: &[f64], entries: usize) -> Vec<usize> {
    let older = older_blocks(entries, size);
    let blocks = listed.iter().take(older).map(|&block| clamp(block, older)).chain([older]);
    blocks.flat_map(|block| block * size..entries.min((block + 1) * size)).collect()
}

fn larger(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}
