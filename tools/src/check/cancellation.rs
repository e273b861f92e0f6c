//! Estimates how far rounding in a kernel's narrow sums can move its results.
//!
//! A sum in f32 is off in proportion to its terms, not to its result. The largest number of a wide row is about as
//! large as those terms, but a row of one sum may cancel to almost nothing, and is then no measure of its own error.

use std::iter::zip;

use dsc_ir::interp::{Data, Evaluation, Precision, Step};
use dsc_ir::{Function, Map, Op, Reduction, Value};

use super::compare::size;

/// The most numbers in a row that can all be expected to cancel at once.
const NARROW: usize = 4;

/// How far a correct sum may be off, relative to the sum of its terms' magnitudes.
const LAST_BITS: f64 = 4.0 * f32::EPSILON as f64;

/// The slack of each number that `read` takes from an evaluation of `kernel`: how far rounding in the narrow sums can
/// move it. Returns `None` if the kernel has no such sums.
pub(super) fn slack(
    kernel: &Function,
    arguments: &[Data],
    step: &Step,
    read: impl Fn(&Evaluation) -> Vec<Vec<f64>>,
) -> Option<Vec<Vec<f64>>> {
    let narrow = kernel.insts().filter(|(_, inst)| inst.ty.format.is_real() && inst.ty.elements() <= NARROW);
    let errors: Vec<_> = narrow.filter_map(|(sum, _)| Some((sum, magnitudes(kernel, arguments, step, sum)?))).collect();
    if errors.is_empty() {
        return None;
    }
    let evaluate = |nudge: Option<&(Value, Vec<f64>)>| {
        let mut evaluation = Evaluation::new(kernel, step, Precision::Typed);
        while let Some(value) = evaluation.advance(arguments) {
            if let Some((_, magnitudes)) = nudge.filter(|(sum, _)| *sum == value) {
                let sums = evaluation.get(value).numbers().into_owned();
                let nudged = zip(sums, magnitudes).map(|(sum, magnitude)| sum + LAST_BITS * magnitude);
                evaluation.replace(value, Data::Dense(nudged.collect()));
            }
        }
        read(&evaluation)
    };
    let usual = evaluate(None);
    let mut slack: Vec<_> = usual.iter().map(|numbers| vec![0.0; numbers.len()]).collect();
    // The sums are nudged one at a time, so that their effects cannot cancel.
    for nudge in &errors {
        for (slack, (usual, nudged)) in zip(&mut slack, zip(&usual, evaluate(Some(nudge)))) {
            let moves = zip(usual, nudged).map(|(usual, nudged)| (usual - nudged).abs());
            zip(slack, moves).filter(|(_, moved)| moved.is_finite()).for_each(|(slack, moved)| *slack += moved);
        }
    }
    Some(slack)
}

/// The sum of the terms' magnitudes, for each number of `sum`. Returns `None` if the value is not a sum.
fn magnitudes(kernel: &Function, arguments: &[Data], step: &Step, sum: Value) -> Option<Vec<f64>> {
    // The operands are given these signs, so that no term is negative.
    let signs: &[f64] = match kernel[sum].op {
        Op::Matmul | Op::RoutedMatmul | Op::GroupedMatmul | Op::Map(Map::Add) => &[1.0, 1.0],
        Op::Map(Map::Sub) => &[1.0, -1.0],
        Op::Reduce(Reduction::Sum, _) => &[1.0],
        Op::Attend(_) | Op::AttendSets(_) => &[],
        _ => return None,
    };
    let mut evaluation = Evaluation::new(kernel, step, Precision::Typed);
    for _ in kernel.insts().take_while(|&(value, _)| value != sum) {
        evaluation.advance(arguments);
    }
    for (&operand, sign) in zip(&kernel[sum].operands, signs) {
        let numbers = evaluation.get(operand).numbers().iter().map(|number| number.copysign(*sign)).collect();
        evaluation.replace(operand, Data::Dense(numbers));
    }
    evaluation.advance(arguments);
    let numbers = evaluation.get(sum).numbers();
    // Attention averages cached values, so no result is larger than its terms, and the largest stands in for them.
    Some(if signs.is_empty() { vec![size(&numbers); numbers.len()] } else { numbers.into_owned() })
}
