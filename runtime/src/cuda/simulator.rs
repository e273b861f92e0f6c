//! Loads CUDA code on the simulator, which can run just some of a launch's thread blocks.

use std::sync::Arc;

use dsc_abi::executable::{Code, CudaCode, CudaLaunch, Executable};

use super::context::{Context, Stream};
use super::driver::Driver;
use super::launches::{self, Modules};
use crate::error::{CudaError, Error, Result};

/// An executable's code, loaded with none of its memory.
pub(super) struct Simulator {
    pub(super) executable: Arc<Executable>,
    pub(super) device_name: String,
    pub(super) stream: Stream,
    pub(super) modules: Modules,
}

impl Simulator {
    /// Loads the code. It fails with `refusal` unless the code is for CUDA and the driver is the simulator.
    pub(super) fn load(executable: Arc<Executable>, refusal: CudaError) -> Result<Self> {
        executable.validate().map_err(|problem| Error::Inconsistent { problem })?;
        let driver = Driver::load()?;
        let device = driver.device(0)?;
        let (Code::Cuda(code), true) = (&executable.code, driver.can_sample()) else { return Err(refusal.into()) };
        let context = Context::new(driver, &device)?;
        Ok(Self {
            modules: Modules::load(&context, code, launches::best_chip(&code.chips, &device)?)?,
            stream: Stream::new(&context)?,
            device_name: device.name,
            executable,
        })
    }

    pub(super) fn code(&self) -> &CudaCode {
        let Code::Cuda(code) = &self.executable.code else { unreachable!("only CUDA code is loaded") };
        code
    }

    /// The CUDA form of a launch. `launch` is an index among all the plan's launches, and must not be one of the
    /// host's.
    pub(super) fn launch(&self, plan: usize, launch: usize) -> &CudaLaunch {
        &self.code().launches[plan][self.executable.plans[plan].device_launch(launch)]
    }
}
