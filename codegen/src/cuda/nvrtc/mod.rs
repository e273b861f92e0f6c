//! Has NVRTC compile translation units to cubins. That needs no GPU and no driver.

mod find;
mod library;
mod slowdowns;

use std::num::NonZero;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, thread};

use dsc_abi::cuda::runs_on;
use dsc_abi::executable::Chip;

pub use self::find::NoNvrtc;
pub use self::library::Nvrtc;
pub use self::library::nvrtc_options;
use self::library::{Output, text};
pub use self::slowdowns::{Cause, Slowdown};
use crate::Error;

/// The compute capabilities that code can be made for, in ascending order.
pub const CHIPS: [u16; 8] = [80, 86, 87, 89, 90, 100, 110, 120];

/// The stack size of each compiling thread. NVRTC recurses, and expects the stack of a main thread.
const STACK_BYTES: usize = 64 << 20;

/// A spill of a few registers stays in the first-level cache and costs too little to warn of.
const HARMLESS_SPILL_BYTES: u64 = 32;

/// The newest of [`CHIPS`] whose code runs on a device.
pub fn chip_for(sm: u16) -> Option<u16> {
    CHIPS.into_iter().rfind(|&chip| runs_on(chip, sm))
}

impl Nvrtc {
    /// A module for each of `units`, for each of `chips` in ascending order, and what will make them slow.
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

/// Does each job on some core. The results, and which error is returned, do not depend on the timing.
fn in_parallel<Job: Sync, T: Send + Sync>(
    jobs: &[Job],
    work: impl Fn(&Job) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    let results: Vec<OnceLock<Result<T, Error>>> = jobs.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let worker = || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(job) = jobs.get(index) else { return };
            if results[index].get_or_init(|| work(job)).is_err() {
                next.store(jobs.len(), Ordering::Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        let workers = thread::available_parallelism().map_or(1, NonZero::get).min(jobs.len());
        let spawn = |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, worker).ok();
        if (0..workers).filter_map(spawn).count() == 0 {
            worker();
        }
    });
    // Jobs start in order, so only those after an error can be undone.
    results.into_iter().map_while(OnceLock::into_inner).collect()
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
