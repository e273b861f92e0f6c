//! Handles near-ties: the decisions within a kernel, such as a top-k, that a last bit can flip and that change whatever
//! is computed from them.

use dsc_ir::interp::{Data, Evaluation};
use dsc_ir::{BlockFloat, Function, Map, Op, Rounding, Value};

use super::compare::{self, size};

/// How close two numbers must be for a near-tie, relative to the largest number in play. Sums in f32 may be off by this
/// much.
const NEAR: f64 = 1e-5;

/// Counts each row's near-ties as they are met, and turns some of them the other way.
pub(super) struct Ties {
    /// A mask whose bit `n` turns the `n`th near-tie of every row the other way.
    turned: usize,
    counts: Vec<usize>,
}

impl Ties {
    pub(super) fn new(turned: usize) -> Self {
        Self { turned, counts: Vec::new() }
    }

    pub(super) fn in_row(&self, row: usize) -> usize {
        self.counts.get(row).copied().unwrap_or(0)
    }

    /// Amends `value`, which has just been computed, if it is a decision.
    pub(super) fn settle(&mut self, kernel: &Function, evaluation: &mut Evaluation, value: Value) {
        let inst = &kernel[value];
        let decides = match inst.op {
            Op::TopK(_) | Op::Map(Map::AtLeast) => inst.ty.rows().is_some(),
            // The steps of int8 are fine enough for the tolerance to cover, and it has too many near-ties to try.
            Op::Quantize(Rounding::Int8) => false,
            Op::Quantize(_) => kernel.results.iter().all(|&result| compare::source(kernel, result) != value),
            _ => false,
        };
        // What is loaded is the same to the last bit for the kernel and the interpreter.
        if !decides || inst.operands.iter().all(|&operand| matches!(kernel[operand].op, Op::Param(..))) {
            return;
        }
        let operands: Vec<_> = inst.operands.iter().map(|&operand| evaluation.get(operand).numbers()).collect();
        let mut numbers = evaluation.get(value).numbers().into_owned();
        for (row, result) in numbers.chunks_mut(inst.ty.elements()).enumerate() {
            let operand = |nth: usize| {
                let ty = &kernel[inst.operands[nth]].ty;
                &operands[nth][ty.rows().map_or(0, |_| row * ty.elements())..][..ty.elements()]
            };
            let width = kernel[inst.operands[0]].ty.shape.last().copied().unwrap_or(1);
            let (lists, turns) = (operand(0).chunks(width), &mut || self.meet(row));
            match inst.op {
                Op::TopK(k) => lists.zip(result.chunks_mut(k)).for_each(|(keys, best)| reorder(keys, best, turns)),
                Op::Quantize(Rounding::BlockFloat(scaled)) => {
                    lists.zip(result.chunks_mut(width)).for_each(|(x, packed)| repack(scaled, x, packed, turns))
                }
                _ => recompare(operand(0), operand(1), result, turns),
            }
        }
        evaluation.replace(value, Data::Dense(numbers.into()));
    }

    /// Counts a near-tie, and says whether to turn it.
    fn meet(&mut self, row: usize) -> bool {
        self.counts.resize(self.counts.len().max(row + 1), 0);
        self.counts[row] += 1;
        self.turned.unbounded_shr(self.counts[row] as u32 - 1) & 1 == 1
    }
}

/// Turns the near-ties of a top-k. Neighbours among the `best` may change places, and so may the last of them with the
/// first that is left out.
fn reorder(keys: &[f64], best: &mut [f64], turns: &mut dyn FnMut() -> bool) {
    let mut order: Vec<usize> = best.iter().map(|&index| index as usize).collect();
    let left_out = (0..keys.len()).rev().filter(|index| !order.contains(index) && !keys[*index].is_nan());
    order.extend(left_out.max_by(|&a, &b| keys[a].total_cmp(&keys[b])));
    let near = NEAR * size(keys);
    for rank in 1..order.len() {
        if (keys[order[rank - 1]] - keys[order[rank]]).abs() <= near && turns() {
            order.swap(rank - 1, rank);
        }
    }
    best.iter_mut().zip(order).for_each(|(best, index)| *best = index as f64);
}

/// Turns the near-ties of a quantisation. A block may be encoded as if its numbers were a little larger, or a little
/// smaller.
fn repack(scaled: BlockFloat, x: &[f64], packed: &mut [f64], turns: &mut dyn FnMut() -> bool) {
    for (x, packed) in x.chunks(scaled.columns).zip(packed.chunks_mut(scaled.columns)) {
        let (near, usual) = (NEAR * size(x), packed.to_vec());
        for shift in [near, -near] {
            let other = scaled.round(&x.iter().map(|number| number + shift * number.signum()).collect::<Vec<_>>());
            if other != usual && turns() {
                packed.copy_from_slice(&other);
            }
        }
    }
}

/// Turns the near-ties of a comparison. Numbers that are exactly equal are left alone, as they are one number that is
/// compared with itself.
fn recompare(a: &[f64], b: &[f64], at_least: &mut [f64], turns: &mut dyn FnMut() -> bool) {
    let near = NEAR * size(a).max(size(b));
    for ((a, b), at_least) in a.iter().zip(b).zip(at_least) {
        if a != b && (a - b).abs() <= near && turns() {
            *at_least = 1.0 - *at_least;
        }
    }
}
