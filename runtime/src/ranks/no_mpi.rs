//! Stand-ins for the MPI types in a build without MPI. Neither type has a value.

use dsc_abi::ParallelConfig;

use super::{Alarm, CollectiveCall, GiveUp, Launch, LocalRank};
use crate::error::{Error, Result};

pub(super) enum Mpi {}

pub(crate) enum Communicators {}

impl Mpi {
    pub(super) fn start(launch: Launch, _: Alarm, _: GiveUp) -> Result<Self> {
        Err(Error::NoMpi { ranks: launch.ranks })
    }

    pub(super) fn launch(&self) -> Launch {
        match *self {}
    }

    pub(super) fn local(&self) -> LocalRank {
        match *self {}
    }

    pub(super) fn local_cores(&self) -> usize {
        match *self {}
    }

    pub(super) fn send(&self, _: usize, _: &[u8]) {
        match *self {}
    }

    pub(super) fn receive(&self, _: usize) -> Vec<u8> {
        match *self {}
    }

    pub(super) fn communicators(&self, _: ParallelConfig) -> Result<Communicators> {
        match *self {}
    }
}

impl Communicators {
    pub(crate) fn run(&self, _: CollectiveCall, _: &mut [u8]) {
        match *self {}
    }
}
