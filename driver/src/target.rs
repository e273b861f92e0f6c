//! The target: the device that code is compiled for.

use std::fmt;

use dsc_abi::cuda::is_embedded;
use dsc_codegen::cuda::CHIPS;
use dsc_models::manifest::{CudaChip, Device};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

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
