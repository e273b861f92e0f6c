//! Looks at this machine's GPU, to choose a target where the user leaves that open.

use dsc_codegen::cuda::{CHIPS, chip_for};
use dsc_models::manifest::Device;
use dsc_runtime::cuda::{self, CudaError};

use crate::compile::{CompileError, nvrtc};
use crate::{Chips, Error, Notice, Notify, Result, Target};

/// Resolves the `stated` device to a target on this machine. If none is stated, it is the GPU if that is usable, and
/// otherwise the CPU.
pub fn choose_target(stated: Option<&Device>, notify: &Notify) -> Result<Target> {
    match stated {
        // Without a GPU the model can still be compiled, and trying to run it tells what is missing.
        Some(Device::Cuda(chips)) if chips.is_empty() => Ok(local_gpu().unwrap_or(Target::Cuda(Chips::ALL))),
        Some(device) => device.clone().try_into(),
        None => Ok(usable_gpu().unwrap_or_else(|problem| {
            if !means_no_gpu(&problem) {
                notify.send(Notice::UnusableGpu(problem.to_string()));
            }
            Target::Cpu
        })),
    }
}

/// The target for this machine's GPU.
fn local_gpu() -> Result<Target> {
    Chips::new(&[local_chip()?]).map(Target::Cuda)
}

/// The target for this machine's GPU, if there is also an NVRTC that suits both it and its driver.
fn usable_gpu() -> Result<Target> {
    let (chip, driver, nvrtc) = (local_chip()?, cuda::driver_version()?, nvrtc()?);
    nvrtc.ensure_suits(driver).and(nvrtc.ensure_knows(chip)).map_err(CompileError::NoNvrtc)?;
    Chips::new(&[chip]).map(Target::Cuda)
}

/// The chip to compile for, if code is to run on this machine's GPU.
pub(crate) fn local_chip() -> Result<u16> {
    match cuda::chip()? {
        sm if sm < CHIPS[0] => {
            Err(dsc_runtime::Error::from(CudaError::OldChip { device: cuda::device_name()?, sm }).into())
        }
        sm => chip_of(sm).ok_or(Error::UnsupportedGpu { sm }),
    }
}

/// The chip whose code a GPU of this compute capability runs, if there is one.
pub(crate) fn chip_of(sm: u16) -> Option<u16> {
    chip_for(sm).filter(|_| sm >= CHIPS[0])
}

/// Whether `problem` only says that there is no GPU. Most machines have none, and their users need not hear of it.
fn means_no_gpu(problem: &Error) -> bool {
    matches!(problem, Error::Runtime(dsc_runtime::Error::Cuda(CudaError::NoDriver | CudaError::NoDevice)))
}

/// Whether a device of this name only imitates one, so that its times say nothing about speed.
pub fn is_simulator(device_name: &str) -> bool {
    device_name.to_lowercase().contains("simulator")
}
