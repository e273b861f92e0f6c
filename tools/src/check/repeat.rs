//! Runs the same steps again and again, and compares their logits bit for bit.
//!
//! That is how a race between thread blocks shows on hardware. Two different steps take turns, because a block that read
//! too early would otherwise find the right numbers, left there by the step before.

use dsc_driver::compile;
use dsc_passes::DebugInfo;
use dsc_runtime::Session;

use super::CheckError;
use super::steps::{Feeder, Prepared, StepShape, segments};

/// A pair of steps that gave the same bits each time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Repeated {
    /// The size of step that the steps' plan is for.
    pub plan_rows: usize,
    /// The number of tokens that were cached before the steps.
    pub depth: usize,
    pub repeats: usize,
}

/// Repeats the steps in which [`super::check_with`] checks each plan, and stops at the first that gives other bits.
///
/// `session` has no open sequence.
pub fn repeat(
    repeats: usize,
    depth: Option<usize>,
    session: &mut Session,
    progress: &mut dyn FnMut(&Repeated),
) -> Result<Vec<Repeated>, CheckError> {
    let executable = session.executable().clone();
    let DebugInfo { program, planned } = &compile::debug_info(&executable)?;
    let shapes = StepShape::of_each_plan(program, planned, session, depth);
    let (mut feeder, mut reports) = (Feeder::new(session), Vec::new());
    for shape in shapes {
        let pair = [feeder.prepare(&shape)?, feeder.prepare(&shape)?];
        let rows = pair[0].step.segments.iter().map(|segment| segment.tokens.len()).sum();
        let (plan_rows, depth) = (
            executable.plans[executable.plan_of(shape.entry, rows).unwrap_or(shape.plan)].max_rows,
            pair[0].step.segments[0].start,
        );
        let logits = |which: usize| {
            // Preparing a step rolls the last one back.
            feeder.prepare(&shape)?;
            let Prepared { step, image, .. } = &pair[which];
            Ok(match image {
                Some(image) => feeder.session.encode(image.pixels())?.numbers,
                None => feeder.session.step_entry(shape.entry, &segments(step, &feeder.sequences))?.to_vec(),
            })
        };
        if let Some((repeat, logits)) = first_difference(repeats, logits)? {
            return Err(CheckError::Unrepeatable { plan_rows, depth, repeat, logits });
        }
        reports.push(Repeated { plan_rows, depth, repeats });
        progress(&reports[reports.len() - 1]);
    }
    Ok(reports)
}

/// The first repeat, counting from 1, in which `run` gives other bits for one of two steps, and how many numbers differ.
fn first_difference(
    repeats: usize,
    mut run: impl FnMut(usize) -> Result<Vec<f32>, CheckError>,
) -> Result<Option<(usize, usize)>, CheckError> {
    let first = [run(0)?, run(1)?];
    for (repeat, which) in (1..=repeats).zip([0, 1].into_iter().cycle()) {
        let differing = run(which)?.iter().zip(&first[which]).filter(|(a, b)| a.to_bits() != b.to_bits()).count();
        if differing > 0 {
            return Ok(Some((repeat, differing)));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_that_comes_too_early_once_is_found() {
        let find = |racing_run: usize| {
            let (mut runs, mut memory) = (0, 0.0);
            let run = |which: usize| {
                let stale = std::mem::replace(&mut memory, which as f32);
                runs += 1;
                Ok(vec![7.0, if runs == racing_run { stale } else { memory }])
            };
            first_difference(5, run).unwrap()
        };
        assert_eq!([3, 7, 8].map(find), [Some((1, 1)), Some((5, 1)), None]);
    }
}
