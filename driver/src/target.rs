//! The device that code is compiled for, and how that is chosen when the user leaves it open.

use std::fmt;

use dsc_abi::cuda::is_embedded;
use dsc_codegen::cuda::{CHIPS, chip_for};
use dsc_models::manifest::{CudaChip, Device};
use dsc_runtime::cuda::{self, CudaError};
use serde::{Deserialize, Serialize};

use crate::compile::{CompileError, nvrtc};
use crate::{Error, Notice, Notify, Result};

/// The device that code is compiled for. It displays as the value of `--target` that asks for it.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(into = "Device", try_from = "Device")]
#[non_exhaustive]
pub enum Target {
    /// Any CPU of this machine's architecture.
    Cpu,
    /// NVIDIA GPUs.
    Cuda(Chips),
}

/// One or more of the supported compute capabilities.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Chips([bool; CHIPS.len()]);

impl Chips {
    /// Every supported chip but the embedded ones, which are compiled for only where they are named or found.
    pub const ALL: Self = {
        let (mut is_in, mut at) = ([false; CHIPS.len()], 0);
        while at < CHIPS.len() {
            is_in[at] = !is_embedded(CHIPS[at]);
            at += 1;
        }
        Self(is_in)
    };

    /// The chips with these numbers, such as 90 for sm_90. An empty list means [`Self::ALL`].
    pub fn new(numbers: &[u16]) -> Result<Self> {
        match numbers.iter().find(|number| !CHIPS.contains(number)) {
            Some(&sm) => Err(Error::UnknownChip { sm }),
            None if numbers.is_empty() => Ok(Self::ALL),
            None => Ok(Self(CHIPS.map(|chip| numbers.contains(&chip)))),
        }
    }

    /// The chips' numbers, in ascending order.
    pub fn numbers(self) -> Vec<u16> {
        CHIPS.into_iter().zip(self.0).filter_map(|(chip, is_in)| is_in.then_some(chip)).collect()
    }
}

impl Target {
    /// Whether code for this target is what `stated` asks for.
    pub(crate) fn satisfies(self, stated: &Device) -> bool {
        match (self, stated) {
            (Self::Cpu, Device::Cpu) => true,
            (Self::Cuda(chips), Device::Cuda(stated)) => stated.iter().all(|chip| chips.numbers().contains(&chip.0)),
            _ => false,
        }
    }

    fn of_gpu() -> Result<Self> {
        Chips::new(&[local_chip()?]).map(Self::Cuda)
    }

    fn usable_gpu() -> Result<Self> {
        let (chip, driver, nvrtc) = (local_chip()?, cuda::driver_version()?, nvrtc()?);
        nvrtc.ensure_suits(driver).and(nvrtc.ensure_knows(chip)).map_err(CompileError::NoNvrtc)?;
        Chips::new(&[chip]).map(Self::Cuda)
    }
}

/// The target that `stated` means here. With none it is the GPU if that is usable, and else the CPU.
pub fn choose_target(stated: Option<&Device>, notify: &Notify) -> Result<Target> {
    match stated {
        // Without a GPU the model can still be compiled, and trying to run it tells what is missing.
        Some(Device::Cuda(chips)) if chips.is_empty() => Ok(Target::of_gpu().unwrap_or(Target::Cuda(Chips::ALL))),
        Some(device) => device.clone().try_into(),
        None => Ok(Target::usable_gpu().unwrap_or_else(|problem| {
            if !means_no_gpu(&problem) {
                notify.send(Notice::UnusableGpu(problem.to_string()));
            }
            Target::Cpu
        })),
    }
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

impl From<Target> for Device {
    fn from(target: Target) -> Self {
        match target {
            Target::Cpu => Self::Cpu,
            Target::Cuda(chips) => Self::Cuda(chips.numbers().into_iter().map(CudaChip).collect()),
        }
    }
}

impl TryFrom<Device> for Target {
    type Error = Error;

    fn try_from(device: Device) -> Result<Self> {
        match device {
            Device::Cpu => Ok(Self::Cpu),
            Device::Cuda(chips) => Chips::new(&chips.iter().map(|chip| chip.0).collect::<Vec<_>>()).map(Self::Cuda),
            other => unreachable!("{other} has no back end"),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        Device::from(*self).fmt(f)
    }
}

/// The supported chips, as a list to read.
pub(crate) fn supported_chips() -> String {
    CHIPS.map(|chip| CudaChip(chip).to_string()).join(", ")
}
