//! The report on how an error grows from layer to layer, and the conclusion that follows from it.

use std::fmt;
use std::iter::zip;

use serde::{Serialize, Serializer};

use super::KernelReport;

/// The error up to which a state counts as equal. Exact logits are held to the same tolerance.
const AGREEMENT: f64 = 1e-3;

/// The growth of the error from layer to layer, as [`accumulated`](super::accumulated()) measures it.
#[derive(Clone, Debug, PartialEq)]
pub struct Growth {
    /// The number of tokens in a step.
    pub chunk: usize,
    /// A report for each compared stage, of which there is at least one.
    pub layers: Vec<LayerReport>,
    pub conclusion: Conclusion,
}

/// A point in the model at which the residual state or the output is compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// After the layer with this number.
    Layer(usize),
    Logits,
}

/// The errors after one stage. A token's error is the norm of the difference between its state and the interpreter's,
/// relative to the norm of the interpreter's.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LayerReport {
    pub layer: Stage,
    pub median_error: f64,
    pub largest_error: f64,
    /// The position that has the largest error.
    pub worst_token: usize,
    /// The worst use of each kernel that this stage is the first to need.
    pub kernels: Vec<KernelReport>,
}

/// The reason why the compiled model differs from the interpreter in f64.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "cause", rename_all = "snake_case")]
pub enum Conclusion {
    /// The first kernel that differs from the interpreter on its own inputs. In every other case, none does.
    WrongKernel { layer: Stage, kernel: KernelReport },
    /// No token differs by much.
    None,
    /// The numerics round below f32.
    Rounding,
    /// Nothing rounds below f32, yet a few tokens differ by much from this layer on.
    Flip { layer: Stage },
    /// Nothing rounds below f32, yet most tokens differ by much from this layer on.
    Unexplained { layer: Stage },
}

impl Growth {
    /// Draws the conclusion from the tallies. `rounds` says whether any kernel of the range rounds below f32.
    pub(super) fn new(tallies: Vec<Tally>, chunk: usize, rounds: bool) -> Self {
        let wrong = tallies.iter().find_map(|tally| Some((tally.stage, tally.wrong_kernel()?.clone())));
        let layers: Vec<LayerReport> = tallies.into_iter().map(Tally::finish).collect();
        let conclusion = match (wrong, layers.iter().find(|report| report.largest_error > AGREEMENT)) {
            (Some((layer, kernel)), _) => Conclusion::WrongKernel { layer, kernel },
            (None, None) => Conclusion::None,
            (None, Some(_)) if rounds => Conclusion::Rounding,
            (None, Some(first)) if first.median_error <= AGREEMENT => Conclusion::Flip { layer: first.layer },
            (None, Some(first)) => Conclusion::Unexplained { layer: first.layer },
        };
        Self { chunk, layers, conclusion }
    }

    /// The conclusion, in words.
    pub fn explanation(&self) -> String {
        const SOUND: &str = "no kernel is wrong";
        let (first, last) = (&self.layers[0], &self.layers[self.layers.len() - 1]);
        match &self.conclusion {
            Conclusion::WrongKernel { layer, kernel } => {
                format!("the kernel `{}` is wrong, first in {layer}; rounding does not explain it", kernel.kernel)
            }
            Conclusion::None => format!("{SOUND}, and no token's error is above {AGREEMENT:.0e}"),
            Conclusion::Rounding => {
                let [from, to] = [first, last].map(|report| format!("{:.1e} in {}", report.median_error, report.layer));
                let span =
                    if first.layer == last.layer { format!("is {from}") } else { format!("goes from {from} to {to}") };
                format!(
                    "{SOUND}; rounding has piled up, and the median error {span}. \
                     --cache f32 and --activations f32 each take one kind of rounding away"
                )
            }
            Conclusion::Flip { layer } => format!(
                "{SOUND}; a few tokens stand out from {layer} on, as they do when a near-tie in a routing or a selection \
                 goes the other way"
            ),
            Conclusion::Unexplained { layer } => format!(
                "{SOUND} and nothing rounds below f32, yet most tokens are off from {layer} on. Either the model \
                 magnifies the last bits of f32, or something overwrites memory between kernels"
            ),
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Layer(layer) => write!(f, "layer {layer}"),
            Self::Logits => f.write_str("the logits"),
        }
    }
}

impl Serialize for Stage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Layer(layer) => layer.serialize(serializer),
            Self::Logits => "logits".serialize(serializer),
        }
    }
}

/// The errors that the steps so far have shown at one stage.
pub(super) struct Tally {
    stage: Stage,
    /// The error of each token.
    errors: Vec<f64>,
    kernels: Vec<KernelReport>,
}

impl Tally {
    pub(super) fn new(stage: Stage) -> Self {
        Self { stage, errors: Vec::new(), kernels: Vec::new() }
    }

    pub(super) fn add_kernel(&mut self, report: KernelReport) {
        let share = |report: &KernelReport| report.error.share_of(report.tolerance);
        match self.kernels.iter_mut().find(|known| known.kernel == report.kernel) {
            Some(known) if share(known) < share(&report) => *known = report,
            Some(_) => {}
            None => self.kernels.push(report),
        }
    }

    pub(super) fn add_rows(&mut self, actual: &[f64], expected: &[f64], row_len: usize) {
        for (actual, expected) in zip(actual.chunks(row_len), expected.chunks(row_len)) {
            let difference: f64 = zip(actual, expected).map(|(a, e)| (a - e).powi(2)).sum();
            let size: f64 = expected.iter().map(|e| e * e).sum();
            self.errors.push(super::compare::distance(difference.sqrt(), 0.0, size.sqrt()));
        }
    }

    pub(super) fn wrong_kernel(&self) -> Option<&KernelReport> {
        self.kernels.iter().find(|report| report.is_wrong())
    }

    fn finish(self) -> LayerReport {
        let mut by_error: Vec<(usize, f64)> = self.errors.into_iter().enumerate().collect();
        by_error.sort_by(|(_, a), (_, b)| a.total_cmp(b));
        let ((worst_token, largest_error), (_, median_error)) =
            (by_error[by_error.len() - 1], by_error[by_error.len() / 2]);
        LayerReport { layer: self.stage, median_error, largest_error, worst_token, kernels: self.kernels }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conclude(errors: [[f64; 3]; 2], rounds: bool) -> Conclusion {
        let tally = |(layer, errors): (usize, [f64; 3])| {
            let mut tally = Tally::new(Stage::Layer(layer));
            tally.add_rows(&errors.map(|error| 1.0 + error), &[1.0; 3], 1);
            tally
        };
        Growth::new(errors.into_iter().enumerate().map(tally).collect(), 1, rounds).conclusion
    }

    #[test]
    fn the_conclusion_follows_from_how_many_tokens_are_off() {
        let (close, layer) = ([1e-6; 3], Stage::Layer(1));
        assert_eq!(conclude([close, close], true), Conclusion::None);
        assert_eq!(conclude([close, [0.1; 3]], true), Conclusion::Rounding);
        assert_eq!(conclude([close, [1e-6, 0.1, 1e-6]], false), Conclusion::Flip { layer });
        assert_eq!(conclude([close, [0.1, f64::NAN, 1e-6]], false), Conclusion::Unexplained { layer });
    }
}
