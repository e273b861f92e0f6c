//! What stands for MPI in a build without it. Neither type has a value.

use super::{Alarm, Collective, GiveUp, Launch, Seat};
use crate::error::{Error, Result};
use crate::executable::Layout;

pub(super) enum Mpi {}

pub(crate) enum Communicators {}

impl Mpi {
    pub(super) fn start(launch: Launch, _: Alarm, _: GiveUp) -> Result<Self> {
        Err(Error::NoMpi { ranks: launch.ranks })
    }

    pub(super) fn launch(&self) -> Launch {
        match *self {}
    }

    pub(super) fn seat(&self) -> Seat {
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

    pub(super) fn communicators(&self, _: Layout) -> Result<Communicators> {
        match *self {}
    }
}

impl Communicators {
    pub(crate) fn run(&self, _: Collective, _: &mut [u8]) {
        match *self {}
    }
}
