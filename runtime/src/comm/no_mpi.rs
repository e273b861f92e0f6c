//! Stand-ins for the MPI types in a build without MPI. Both are empty enums, so their methods can never be called.

use dsc_abi::ParallelConfig;

use super::{Alarm, CollectiveCall, GiveUp, Launch, LocalRank};
use crate::error::{Error, Result};
use crate::topology::Mask;

pub(crate) enum Mpi {}

pub(crate) enum Communicators {}

impl Mpi {
    pub(crate) fn start(launch: Launch, _: Alarm, _: GiveUp) -> Result<Self> {
        Err(Error::NoMpi { ranks: launch.ranks })
    }

    pub(crate) fn launch(&self) -> Launch {
        match *self {}
    }

    pub(crate) fn local(&self) -> LocalRank {
        match *self {}
    }

    pub(crate) fn local_cpus(&self) -> Mask {
        match *self {}
    }

    pub(crate) fn send(&self, _: usize, _: &[u8]) {
        match *self {}
    }

    pub(crate) fn receive(&self, _: usize) -> Vec<u8> {
        match *self {}
    }

    pub(crate) fn communicators(&self, _: ParallelConfig) -> Result<Communicators> {
        match *self {}
    }
}

impl Communicators {
    pub(crate) fn run(&self, _: CollectiveCall, _: &mut [u8]) {
        match *self {}
    }
}
