//! Finds the candidates that do not fit a thread block, or that make NVRTC spill registers or serialise wgmma.

use std::sync::Arc;

use dsc_driver::compile::{self, CompileError, CompileOptions};
use dsc_ir::Program;

use super::candidates::{Candidate, Trial, entered};
use crate::Result;

pub(crate) fn is_refusal(error: &CompileError) -> bool {
    matches!(error, CompileError::Codegen(dsc_codegen::Error::Nvrtc { .. }))
}

/// Compiles one plan with `trial` on top of the tuning in `options`, and returns the candidates that are refused.
pub(super) fn refused(program: &Program, options: CompileOptions, plan: usize, trial: &Trial) -> Result<Trial> {
    let slowdowns = |some: &[(&Arc<str>, &Candidate)]| -> Result<Option<usize>> {
        let tuning = entered(options.passes.tuning.clone(), some.iter().copied());
        let mut planned = compile::plan(program, options.tuned(&tuning))?;
        planned.plans = vec![planned.plans.swap_remove(plan)];
        match compile::generate_with_slowdowns(program, &planned, options) {
            Err(error) if is_refusal(&error) => Ok(None),
            outcome => Ok(Some(outcome?.1.len())),
        }
    };
    let compiles = |some: &[(&Arc<str>, &Candidate)]| match slowdowns(some)? {
        // The plan may have some slow code with no candidate in it.
        Some(count @ 1..) => Ok(Some(count) <= slowdowns(&[])?),
        count => Ok(count.is_some()),
    };
    let all: Vec<_> = trial.iter().collect();
    Ok(culprits(&all, &compiles)?.into_iter().map(|(key, candidate)| (key.clone(), candidate.clone())).collect())
}

/// Finds the members of `set` that fail `passes`, by bisection.
fn culprits<T: Copy>(set: &[T], passes: &impl Fn(&[T]) -> Result<bool>) -> Result<Vec<T>> {
    match set {
        _ if set.is_empty() || passes(set)? => Ok(Vec::new()),
        &[only] => Ok(vec![only]),
        _ => {
            let (left, right) = set.split_at(set.len() / 2);
            Ok([culprits(left, passes)?, culprits(right, passes)?].concat())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_culprit_is_found_and_no_other() {
        for guilty in 0..1 << 7 {
            let (all, is_guilty) = ([0, 1, 2, 3, 4, 5, 6], |member: &u8| guilty >> member & 1 == 1);
            let found = culprits(&all, &|set| Ok(!set.iter().any(is_guilty))).unwrap();
            assert_eq!(found, all.into_iter().filter(is_guilty).collect::<Vec<_>>());
        }
    }
}
