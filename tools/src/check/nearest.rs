//! Judges a quantised result or a top-k selection by how far the numbers behind it would have to move to give it.
//!
//! A number on the other side of a tie then counts for as little as it missed the tie by, and a wrong one for much.

use std::iter::{successors, zip};

use dsc_ir::BlockFloat;
use dsc_ir::interp::Ranking;

use super::compare::{Deviation, distance, size};

/// The error of a row that should equal `unpacked` after encoding, which is done `width` numbers at a time.
pub(super) fn packed(scaled: BlockFloat, actual: &[f64], unpacked: &[f64], width: usize) -> Deviation {
    let (size, mut deviation) = (size(unpacked), Deviation::default());
    let blocks = |row| <[f64]>::chunks(row, width).flat_map(|part| part.chunks(scaled.columns));
    for (block, x) in zip(blocks(actual), blocks(unpacked)) {
        let distances: Vec<f64> =
            zip(block, scaled.round(x)).map(|(&actual, expected)| distance(actual, expected, size)).collect();
        // A block is never further off than its numbers are from the interpreter's.
        let furthest = distances.iter().copied().fold(0.0, f64::max);
        let mut slacks = successors(Some(f64::from(f32::EPSILON)), |slack| Some(slack * 2.0))
            .take_while(|&slack| slack < furthest.min(1.0));
        let error = slacks.find(|slack| can_pack_to(scaled, block, x, slack * size)).unwrap_or(furthest);
        deviation.largest = deviation.largest.max(error);
        deviation.mean += distances.iter().map(|distance| distance.min(error)).sum::<f64>() / actual.len() as f64;
    }
    deviation
}

/// Whether some numbers within `slack` of `x` round to `block`.
fn can_pack_to(scaled: BlockFloat, block: &[f64], x: &[f64], slack: f64) -> bool {
    [size(x), (size(x) - slack).max(0.0), size(x) + slack].into_iter().any(|largest| {
        let moved = zip(block, x).map(|(goal, x)| goal.max(x - slack).min(x + slack).max(-largest).min(largest));
        // The extra number forces the block's scale to be the one that `largest` gives.
        let numbers: Vec<f64> = moved.chain([largest]).collect();
        BlockFloat { columns: numbers.len(), ..scaled }.round(&numbers).starts_with(block)
    })
}

/// The error of a row of a top-k selection: by how much the best entry that is left out beats the worst that is chosen.
pub(super) fn selected(mut actual: &[f64], rankings: &[Ranking]) -> Deviation {
    let len = actual.len();
    let lists =
        rankings.iter().map(|ranking| (actual.split_off(..ranking.k).expect("the lists fill the row"), ranking));
    let largest = lists.map(|(list, ranking)| shortfall(list, ranking).unwrap_or(f64::INFINITY)).fold(0.0, f64::max);
    Deviation { largest, mean: largest / len as f64 }
}

/// By how much the best entry outside `list` beats the worst in it. Returns `None` unless `list` has as many of the
/// ranking's names as it should, in their order, and then zeros.
fn shortfall(list: &[f64], Ranking { k, names, scores }: &Ranking) -> Option<f64> {
    let (chosen, padding) = list.split_at(names.len().min(*k));
    let mut chosen = chosen.iter().peekable();
    let (mut worst_chosen, mut best_left) = (f64::INFINITY, f64::NEG_INFINITY);
    for (&name, &score) in zip(names, scores) {
        let score = if score.is_nan() { f64::NEG_INFINITY } else { score };
        match chosen.next_if_eq(&&(name as f64)) {
            Some(_) => worst_chosen = worst_chosen.min(score),
            None => best_left = best_left.max(score),
        }
    }
    let is_well_formed = chosen.next().is_none() && padding.iter().all(|&name| name == 0.0);
    is_well_formed.then(|| distance(best_left.max(worst_chosen), worst_chosen, size(scores)))
}
