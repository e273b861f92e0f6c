//! The meaning of [`Attend`]: form every key and value, then take a softmax.

use std::ops::Range;

use super::Step;
use super::ops::{Typed, cache, dim, dot, width};
use crate::{Attend, KvSplit};

/// The key and the value that one head sees at one position.
struct Entry {
    key: Vec<f64>,
    value: Vec<f64>,
}

pub(super) fn attend(options: &Attend, operands: &[Typed], step: &Step) -> Vec<f64> {
    let (query_ty, queries) = operands[0];
    let (heads, groups) = (query_ty.shape[0], operands[1].0.shape[0]);
    let per_group = heads / groups;
    let KvSplit { parts, span } = options.split.unwrap_or(KvSplit { parts: 1, span: 1 });

    let mut result = Vec::new();
    let mut row = 0;
    for run in step.rows(dim(query_ty)).chunk_by(|a, b| a.sequence == b.sequence) {
        let (sequence, is_causal) = (run[0].sequence, operands[1].0.keep().is_some());
        let held = if is_causal { 0..run[run.len() - 1].position + 1 } else { step.tokens_of(sequence) };
        let history = |head| entries(options, operands, sequence, held.clone(), head, head / per_group);
        let histories: Vec<Vec<Entry>> = (0..heads).map(history).collect();
        for token in run {
            for group in 0..groups {
                for part in 0..parts {
                    for (head, history) in histories.iter().enumerate().skip(group * per_group).take(per_group) {
                        let query = options.products.round_key(&queries.run(row * heads + head, width(query_ty)));
                        let end = if is_causal { token.position + 1 } else { history.len() };
                        let positions = (0..end).filter(|position| position / span % parts == part);
                        let seen: Vec<&Entry> = positions.map(|position| &history[position]).collect();
                        result.extend(weighted_mean(options, &query, &seen));
                    }
                }
            }
            row += 1;
        }
    }
    result
}

/// The keys and values that `head` sees at `held`, which are positions of a cache, or rows of an activation.
fn entries(
    options: &Attend,
    operands: &[Typed],
    sequence: usize,
    held: Range<usize>,
    head: usize,
    group: usize,
) -> Vec<Entry> {
    let stored = |operand: Typed, position| {
        let width = width(operand.0);
        match operand.0.keep() {
            Some(_) => cache(operand).get(sequence, position)[group * width..][..width].to_vec(),
            None => operand.1.row(operand.0, position)[group * width..][..width].to_vec(),
        }
    };
    let up: Vec<_> = operands[3..].iter().map(|(ty, data)| data.run(head, ty.shape[1] * ty.shape[2])).collect();
    let entry = |position| {
        let (key, value) = (stored(operands[1], position), stored(operands[2], position));
        let [key_up, value_up] = &up[..] else { return Entry { key, value: value[..options.value_width].to_vec() } };
        let latent = width(operands[3].0);
        let project = |matrix: &[f64], row: &[f64]| -> Vec<f64> {
            matrix.chunks(latent).map(|weights| dot(weights, &row[..latent])).collect()
        };
        Entry { key: [&project(key_up, &key)[..], &key[latent..]].concat(), value: project(value_up, &value) }
    };
    let products = options.products;
    let rounded = |Entry { key, value }| Entry { key: products.round_key(&key), value: products.round_value(&value) };
    held.map(entry).map(rounded).collect()
}

fn weighted_mean(options: &Attend, query: &[f64], seen: &[&Entry]) -> Vec<f64> {
    let scores: Vec<f64> = seen.iter().map(|entry| dot(query, &entry.key) * f64::from(options.scale.get())).collect();
    let (mut mean, log_sum) = softmax_mean(&scores, seen.iter().map(|entry| &entry.value[..]), options.value_width);
    if options.split.is_some() {
        mean.push(if seen.is_empty() { f32::MIN.into() } else { log_sum });
    }
    mean
}

/// The first `width` numbers of the mean of `values` under the softmax of `scores`, and the logarithm of its
/// denominator.
pub(super) fn softmax_mean<'v>(
    scores: &[f64],
    values: impl Iterator<Item = &'v [f64]>,
    width: usize,
) -> (Vec<f64>, f64) {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
    let mut mean = vec![0.0; width];
    for (value, score) in values.zip(scores) {
        let weight = (score - largest).exp() / total;
        mean.iter_mut().zip(value).for_each(|(sum, number)| *sum += weight * number);
    }
    (mean, largest + total.ln())
}
