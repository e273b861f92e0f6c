//! Decides how far a kernel's results are from anything that a correct kernel could give.

use std::iter::zip;

use dsc_ir::interp::{Data, Evaluation, Precision, Step};
use dsc_ir::{Function, Value};

use super::compare::{self, Deviation, rows_of};
use super::sample::Written;
use super::ties::Ties;
use super::{cancellation, nearest};

/// The most near-ties in one row that are tried both ways. Each doubles the evaluations, and a row hardly ever has so
/// many.
const MOST_TIES: usize = 6;

/// The outcome of comparing a kernel with the interpreter.
#[derive(Debug, PartialEq)]
pub(super) enum Verdict<T> {
    Compared(T),
    /// The interpreter's results have a NaN.
    NotFinite,
    /// The kernel has no row in this step, or none that a cache stores.
    NoResults,
}

impl<T> Verdict<T> {
    pub(super) fn map<U>(self, change: impl FnOnce(T) -> U) -> Verdict<U> {
        match self {
            Self::Compared(found) => Verdict::Compared(change(found)),
            Self::NotFinite => Verdict::NotFinite,
            Self::NoResults => Verdict::NoResults,
        }
    }
}

/// Compares the `actual` results of `kernel` with the interpreter's on `arguments`. Returns the error and the tolerance
/// of the worst result.
pub(super) fn judge(kernel: &Function, arguments: &[Data], actual: &[Data], step: &Step) -> Verdict<[Deviation; 2]> {
    judge_part(kernel, arguments, actual, None, step)
}

/// Like [`judge`], but compares only the numbers of each result that were `written`, if that is given.
pub(super) fn judge_part(
    kernel: &Function,
    arguments: &[Data],
    actual: &[Data],
    written: Option<&[Written]>,
    step: &Step,
) -> Verdict<[Deviation; 2]> {
    let attempt = |turned, slack: Option<&[Vec<f64>]>| {
        let (mut evaluation, mut ties) = (Evaluation::new(kernel, step, Precision::Typed), Ties::new(turned));
        while let Some(value) = evaluation.advance(arguments) {
            ties.settle(kernel, &mut evaluation, value);
        }
        let outcome = |(nth, (&result, actual))| {
            let (written, slack) = (written.map(|all: &[Written]| &all[nth]), slack.map(|all: &[Vec<f64>]| &all[nth]));
            Outcome::new(kernel, result, actual, written, slack.map(Vec::as_slice), &evaluation, step)
        };
        Some((zip(&kernel.results, actual).enumerate().map(outcome).collect::<Option<Vec<_>>>()?, ties))
    };
    let Some((mut outcomes, ties)) = attempt(0, None) else { return Verdict::NotFinite };

    // Rows do not mix, so each may have its near-ties go its own way.
    for turned in 1..1 << MOST_TIES {
        let is_untried = |row| turned < 1 << ties.in_row(row).min(MOST_TIES);
        if !outcomes.iter().flat_map(Outcome::suspects).any(is_untried) {
            break;
        }
        if let Some((others, _)) = attempt(turned, None) {
            zip(&mut outcomes, others).for_each(|(outcome, other)| outcome.keep_better(other));
        }
    }
    let read = |evaluation: &Evaluation| -> Vec<Vec<f64>> {
        let rows = |&result: &Value| rows_of(&kernel[result].ty, evaluation.get(result), step);
        kernel.results.iter().map(|result| rows(result).into_iter().flat_map(|(_, row)| row).collect()).collect()
    };
    if outcomes.iter().any(|outcome| outcome.suspects().next().is_some())
        && let Some(slack) = cancellation::slack(kernel, arguments, step, read)
        && let Some((others, _)) = attempt(0, Some(&slack))
    {
        zip(&mut outcomes, others).for_each(|(outcome, other)| outcome.keep_better(other));
    }
    let compared = outcomes.iter().filter(|outcome| !outcome.rows.is_empty());
    let pairs = compared.map(|outcome| [outcome.error(), outcome.tolerance]);
    pairs
        .max_by(|[a, of_a], [b, of_b]| a.share_of(*of_a).total_cmp(&b.share_of(*of_b)))
        .map_or(Verdict::NoResults, Verdict::Compared)
}

/// The errors of one result of a kernel.
struct Outcome {
    /// The number and the error of each row that holds something.
    rows: Vec<(usize, Deviation)>,
    tolerance: Deviation,
}

impl Outcome {
    /// Compares one result with the interpreter's. Returns `None` if the interpreter has a NaN.
    ///
    /// A real number that is within its `slack` counts as equal. Any other counts with its whole difference.
    fn new(
        kernel: &Function,
        result: Value,
        actual: &Data,
        written: Option<&Written>,
        slack: Option<&[f64]>,
        expected: &Evaluation,
        step: &Step,
    ) -> Option<Self> {
        let (ty, source) = (&kernel[result].ty, compare::source(kernel, result));
        let error = |row: usize, actual: Vec<f64>, numbers: Vec<f64>| {
            let plain = Deviation::between(&actual, &numbers, ty.format)?;
            if actual == numbers {
                return Some(plain);
            }
            Some(if let Some((scaled, operand)) = compare::packing(&kernel[source]) {
                let unpacked = &expected.get(operand).numbers()[row * ty.elements()..][..ty.elements()];
                nearest::packed(scaled, &actual, unpacked, *kernel[source].ty.shape.last().expect("it has blocks"))
            } else {
                expected.rankings(source, row).map_or(plain, |rankings| nearest::selected(&actual, &rankings))
            })
        };
        let (mut rows, pairs) = (Vec::new(), zip(rows_of(ty, actual, step), rows_of(ty, expected.get(result), step)));
        for (nth, ((row, mut actual), (_, numbers))) in pairs.enumerate() {
            let share = written.map_or(1.0, |written| written.complete(nth, &mut actual, &numbers));
            if let Some(slack) = slack.filter(|_| ty.format.is_real()) {
                for (actual, (&number, &slack)) in zip(&mut actual, zip(&numbers, &slack[nth * numbers.len()..])) {
                    if (*actual - number).abs() <= slack {
                        *actual = number;
                    }
                }
            }
            if share > 0.0 {
                let error = error(row, actual, numbers)?;
                rows.push((row, Deviation { mean: error.mean / share, ..error }));
            }
        }
        Some(Self { rows, tolerance: Deviation::allowed(kernel, result) })
    }

    fn error(&self) -> Deviation {
        let errors = || self.rows.iter().map(|(_, error)| error);
        Deviation {
            largest: errors().map(|error| error.largest).fold(0.0, f64::max),
            mean: errors().map(|error| error.mean / self.rows.len() as f64).sum(),
        }
    }

    /// The rows that exceed the tolerance, if the result as a whole does.
    fn suspects(&self) -> impl Iterator<Item = usize> {
        let fails = self.error().exceeds(self.tolerance);
        self.rows.iter().filter(move |(_, error)| fails && error.exceeds(self.tolerance)).map(|&(row, _)| row)
    }

    fn keep_better(&mut self, other: Self) {
        for ((_, error), (_, other)) in zip(&mut self.rows, other.rows) {
            if other.share_of(self.tolerance) < error.share_of(self.tolerance) {
                *error = other;
            }
        }
    }
}
