//! Compiles translation units to cubins with NVRTC, which needs no GPU and no driver.

mod find;
mod library;
mod slowdowns;

use std::num::NonZero;
use std::{env, thread};

use dsc_abi::cuda::runs_on;
use dsc_abi::executable::Chip;
use rayon::iter::{IndexedParallelIterator, IntoParallelRefIterator, ParallelIterator};
use rayon::{ThreadBuilder, ThreadPoolBuilder};

pub use self::find::NoNvrtc;
pub use self::library::{Nvrtc, nvrtc_options};
use self::library::{Output, text};
pub use self::slowdowns::{Cause, Slowdown};
use crate::Error;

/// The compute capabilities that code can be made for, in ascending order.
pub const CHIPS: [u16; 8] = [80, 86, 87, 89, 90, 100, 110, 120];

/// The stack size of each compiling thread. NVRTC recurses, and expects the stack of a main thread.
const STACK_BYTES: usize = 64 << 20;

/// A spill of a few registers stays in the first-level cache and costs too little to warn of.
const HARMLESS_SPILL_BYTES: u64 = 32;

/// The newest of [`CHIPS`] whose code runs on a device of compute capability `sm`.
pub fn chip_for(sm: u16) -> Option<u16> {
    CHIPS.into_iter().rfind(|&chip| runs_on(chip, sm))
}

impl Nvrtc {
    /// Compiles each of `units` for each of `chips`. Returns the cubins by chip, in ascending order, and anything that
    /// the assembler says will make them slow.
    ///
    /// If `DSC_CUDA_STRICT` is set, slow code is an error. The tests set it. Users do not, as another release of NVRTC
    /// may spill a few bytes where the tested one does not, and their model should still run.
    pub fn cubins(&self, units: &[String], chips: &[u16]) -> Result<(Vec<Chip>, Vec<Slowdown>), Error> {
        let (chips, mut slowdowns) = self.compile_all(units, chips, Output::Cubin)?;
        match slowdowns.first() {
            Some(&Slowdown { sm, .. }) if env::var_os("DSC_CUDA_STRICT").is_some_and(|value| !value.is_empty()) => {
                let lines: String = slowdowns.iter().map(|slowdown| format!("\n{slowdown}")).collect();
                Err(Error::Nvrtc { sm, log: format!("DSC_CUDA_STRICT refuses slow code{lines}") })
            }
            _ => {
                slowdowns.retain(|it| !matches!(it.cause, Cause::Spill { bytes: ..=HARMLESS_SPILL_BYTES }));
                Ok((chips, slowdowns))
            }
        }
    }

    /// The PTX from which [`Self::cubins`] are made.
    pub fn ptx(&self, units: &[String], chips: &[u16]) -> Result<String, Error> {
        let (chips, _) = self.compile_all(units, chips, Output::Ptx)?;
        Ok(chips.iter().flat_map(|chip| &chip.modules).map(|module| text(module) + "\n").collect())
    }

    fn compile_all(
        &self,
        units: &[String],
        chips: &[u16],
        output: Output,
    ) -> Result<(Vec<Chip>, Vec<Slowdown>), Error> {
        if let Some(&sm) = chips.iter().find(|chip| !CHIPS.contains(chip)) {
            return Err(Error::UnknownChip(sm));
        }
        chips.iter().try_for_each(|&sm| self.ensure_knows(sm))?;
        let chips: Vec<u16> = CHIPS.into_iter().filter(|chip| chips.contains(chip)).collect();
        let jobs: Vec<(u16, usize)> = chips.iter().flat_map(|&sm| (0..units.len()).map(move |at| (sm, at))).collect();
        let compiled = in_parallel(&jobs, |&(sm, module)| {
            let (bytes, log) =
                self.compile(&units[module], module, sm, output).map_err(|log| Error::Nvrtc { sm, log })?;
            Ok((bytes, Slowdown::all_in(&log, sm)))
        })?;
        let (modules, slowdowns): (Vec<_>, Vec<_>) = compiled.into_iter().unzip();
        let mut modules = modules.into_iter();
        let chips = chips.into_iter().map(|sm| Chip { sm, modules: modules.by_ref().take(units.len()).collect() });
        Ok((chips.collect(), slowdowns.concat()))
    }
}

/// Does the jobs on as many threads as there are cores, which have all ended when this returns.
fn in_parallel<Job: Sync, T: Send>(
    jobs: &[Job],
    work: impl Fn(&Job) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(jobs.len()).max(1);
    // All results are gathered first, so that the error which is reported does not depend on timing.
    let gather = || jobs.par_iter().with_max_len(1).map(&work).collect::<Vec<_>>();
    let results = (ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES))
        .build_scoped(ThreadBuilder::run, |pool| pool.install(gather))
        .map_err(|cause| Error::ThreadsRefused(cause.to_string()))?;
    results.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_gets_the_newest_code_of_its_generation_and_an_embedded_one_only_its_own() {
        let expected = [None, Some(80), Some(87), Some(86), Some(90), None, Some(100), Some(110), Some(120)];
        assert_eq!([75, 80, 87, 88, 90, 101, 103, 110, 121].map(chip_for), expected);
    }
}
