//! The simulator's hooks for a survey, in which some thread blocks of a launch stand for all.

use std::ffi::c_int;

use dsc_runtime::cuda::CudaError;
use libloading::Library;

const MULTIPROCESSOR_COUNT: u32 = 16;

/// The number of thread blocks that had work in a survey, and the number that were counted. The fields must match the
/// simulator's own struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Survey {
    pub busy_blocks: u64,
    pub counted_blocks: u64,
}

/// The simulator's functions for surveys.
pub(super) struct Surveyor {
    survey_blocks: extern "C" fn(instructions: u64),
    launch_survey: extern "C" fn(&mut Survey) -> u32,
    device_attribute: extern "C" fn(value: &mut c_int, attribute: u32, device: c_int) -> u32,
    // The functions belong to this library, which must stay loaded.
    _simulator: Library,
}

impl Surveyor {
    /// Finds the hooks in the simulator, which must be this process's driver already.
    pub(super) fn find() -> Result<Self, CudaError> {
        let path = std::env::var_os("DSC_CUDA_DRIVER").ok_or(CudaError::CannotCount)?;
        // SAFETY: the library is loaded already, so none of its code runs. The functions have these signatures wherever
        // they exist.
        let found = || unsafe {
            let simulator = Library::new(&path).ok()?;
            Some(Self {
                survey_blocks: *simulator.get("dscsimSurveyBlocks").ok()?,
                launch_survey: *simulator.get("dscsimLaunchSurvey").ok()?,
                device_attribute: *simulator.get("cuDeviceGetAttribute").ok()?,
                _simulator: simulator,
            })
        };
        found().ok_or(CudaError::CannotCount)
    }

    /// Calls `launch`, which must start one sampled launch, and has the simulator survey it for at least this many warp
    /// `instructions`.
    pub(super) fn survey<T>(
        &self,
        instructions: u64,
        launch: impl FnOnce() -> dsc_runtime::Result<T>,
    ) -> dsc_runtime::Result<(T, Survey)> {
        (self.survey_blocks)(instructions);
        let (counts, mut survey) = (launch()?, Survey::default());
        answered((self.launch_survey)(&mut survey))?;
        Ok((counts, survey))
    }

    pub(super) fn multiprocessors(&self) -> Result<usize, CudaError> {
        let mut count = 0;
        answered((self.device_attribute)(&mut count, MULTIPROCESSOR_COUNT, 0))?;
        Ok(count.unsigned_abs() as usize)
    }
}

fn answered(status: u32) -> Result<(), CudaError> {
    if status == 0 { Ok(()) } else { Err(CudaError::CannotCount) }
}
