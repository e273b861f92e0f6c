//! Picks the back end for an executable's code.

use dsc_abi::executable::{Code, Executable};
use dsc_abi::{Limits, Pools};

use crate::backend::{Backend, Setup};
use crate::cpu::{self, CpuBackend};
use crate::cuda::{self, CudaBackend};
use crate::error::{Error, Result};
use crate::footprint::Footprint;
use crate::host;
use crate::options::SessionOptions;

/// Refuses what the executable or this machine does not allow. A GPU is checked when it is opened.
pub(crate) fn check(executable: &Executable, options: &SessionOptions) -> Result<()> {
    options.check(executable)?;
    let Code::Cpu(_) = executable.code else { return Ok(()) };
    let needed = cpu::footprint(executable, options.limits, options.pools(), options.threads);
    match host::available_memory() {
        Some(available) if available < needed.working_bytes() => Err(Error::SessionDoesNotFit { needed, available }),
        _ => Ok(()),
    }
}

pub(crate) fn start(setup: Setup<'_>) -> Result<Box<dyn Backend>> {
    Ok(match &setup.executable.code {
        Code::Cpu(code) => Box::new(CpuBackend::new(setup, code)?),
        Code::Cuda(code) => Box::new(CudaBackend::new(setup, code)?),
    })
}

impl Footprint {
    /// The memory of a session with these limits and this many threads. CUDA code ignores `threads`.
    pub fn of(executable: &Executable, limits: Limits, threads: usize) -> Self {
        Self::with_pools(executable, limits, limits.pools(), threads)
    }

    /// Like [`Self::of`], for a session whose sequences share these pools.
    pub fn with_pools(executable: &Executable, limits: Limits, pools: Pools, threads: usize) -> Self {
        Self::on_device(executable, limits, pools, threads, 0)
    }

    /// Like [`Self::with_pools`], for one `device` of those that the layers are split over.
    pub fn on_device(executable: &Executable, limits: Limits, pools: Pools, threads: usize, device: usize) -> Self {
        match &executable.code {
            Code::Cpu(_) => cpu::footprint(executable, limits, pools, threads),
            Code::Cuda(code) => cuda::footprint(executable, code, limits, pools, device),
        }
    }
}
