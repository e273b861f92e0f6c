//! Judges CUDA kernels by what a few of their thread blocks write on the simulator.
//!
//! The CPU runs the same plans whole. So each kernel has true inputs, however little of the others was simulated.

use std::iter::zip;

use dsc_abi::executable::Executable;
use dsc_driver::compile::{self, CompileError};
use dsc_ir::interp::{Data, Step};
use dsc_ir::{Class, Type};
use dsc_passes::DebugInfo;

use super::compare::rows_of;

/// The number of a kernel's results that were compared, and the number of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Coverage {
    pub compared: usize,
    pub numbers: usize,
}

/// Compiles code for the CPU that makes the same calls as `executable`.
pub fn stand_in(executable: &Executable) -> Result<Executable, CompileError> {
    let DebugInfo { program, planned } = compile::debug_info(executable)?;
    Ok(dsc_codegen::link(&program, &planned, executable.limits)?)
}

/// A mask for each row of a result, which says which of its numbers the sampled blocks wrote.
pub(super) struct Written(Vec<Vec<bool>>);

impl Written {
    pub(super) fn between(ty: &Type, before: &Data, after: &Data, step: &Step) -> Self {
        let row = |((_, before), (_, after)): ((usize, Vec<f64>), (usize, Vec<f64>))| {
            let changed: Vec<bool> = zip(before, after).map(|(old, new)| old.to_bits() != new.to_bits()).collect();
            // One thread block does all of a sort. Reading a sort does not tell an inverted index from a zero, so any
            // change counts for the whole row.
            if let Class::Groups(_) = ty.class { vec![changed.contains(&true); changed.len()] } else { changed }
        };
        Self(zip(rows_of(ty, before, step), rows_of(ty, after, step)).map(row).collect())
    }

    pub(super) fn coverage(&self) -> Coverage {
        let all = || self.0.iter().flatten();
        Coverage { compared: all().filter(|&&is_written| is_written).count(), numbers: all().count() }
    }

    /// Fills the rest of the `nth` row from `expected`, and returns the share of it that was written.
    pub(super) fn complete(&self, nth: usize, actual: &mut [f64], expected: &[f64]) -> f64 {
        let row = &self.0[nth];
        let rest = || (0..row.len()).filter(|&index| !row[index]);
        rest().for_each(|index| actual[index] = expected[index]);
        1.0 - rest().count() as f64 / row.len() as f64
    }
}
