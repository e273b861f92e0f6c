//! Executes launches. [`schedule`] interleaves their blocks, and a [`block`] runs each of its warps in turn from one
//! barrier to the next.

mod access;
mod block;
pub(crate) mod counts;
mod global;
mod races;
mod sample;
mod schedule;
mod tags;
mod tensor;
mod warp;
mod warp_wide;
mod watch;
mod wgmma;

use std::sync::Arc;

pub(crate) use self::sample::{Method, Sample};
pub(crate) use self::schedule::run_chain;
use self::tags::Tags;
use crate::error::{Error, Status};
use crate::lanes::{LANES, Registers, each};
use crate::program::{Input, Program, Slot};

/// A kernel with its grid and its arguments.
pub(crate) struct Launch {
    pub program: Arc<Program>,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    pub params: Vec<Vec<u8>>,
    /// How many bytes each parameter may reach, or 0 if that is not known.
    pub extents: Vec<u64>,
    /// The blocks to run and count, if the launch is not to run whole.
    pub sample: Option<Sample>,
}

/// An error, and the lane in which it arose. It belongs to the instruction at which the warp stopped.
struct Fault(Box<(Error, usize)>);

impl Fault {
    fn new(status: Status, lane: usize, cause: String) -> Self {
        Self(Box::new((status.because(cause), lane)))
    }
}

impl Launch {
    fn threads(&self) -> usize {
        self.block.iter().product::<u32>() as usize
    }

    fn blocks(&self) -> u64 {
        self.grid.iter().map(|&size| u64::from(size)).product()
    }

    fn tagged_params(&self, tags: &mut Tags) -> Vec<Vec<u8>> {
        let mut params = self.params.clone();
        for (index, (param, &bytes)) in params.iter_mut().zip(&self.extents).enumerate() {
            if bytes != 0 {
                *param = tags.tag_param(index, leading_bits(param), bytes).to_le_bytes().into();
            }
        }
        params
    }

    fn inputs(&self) -> impl Iterator<Item = (Slot, Input)> {
        (0..).zip(self.program.inputs.iter().copied())
    }

    fn registers(&self, warp: usize, params: &[Vec<u8>]) -> Registers {
        let mut registers = Registers::new(self.program.slots);
        for (slot, input) in self.inputs() {
            let values: [u64; LANES] = match input {
                Input::Constant(bits) => [bits; LANES],
                Input::Param { index, offset } => [leading_bits(&params[index][offset..]); LANES],
                Input::Thread(axis) => each(|lane| coordinates((warp * LANES + lane) as u64, self.block)[axis].into()),
                Input::BlockSize(axis) => [self.block[axis].into(); LANES],
                Input::Block(_) => continue,
                Input::GridSize(axis) => [self.grid[axis].into(); LANES],
                Input::Lane => each(|lane| lane as u64),
                Input::LowerLanes => each(|lane| (1 << lane) - 1),
                Input::DynamicSharedBytes => [self.dynamic_shared_bytes as u64; LANES],
            };
            registers.set(slot, !0, values);
        }
        registers
    }
}

fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

fn leading_bits(bytes: &[u8]) -> u64 {
    bytes.iter().take(8).rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}
