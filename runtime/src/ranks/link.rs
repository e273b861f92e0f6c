//! Carries messages between rank 0 and each of the other ranks, over channels or MPI.

use std::sync::mpsc::{self, Receiver, Sender};

use dsc_abi::ParallelConfig;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{World, encode};
use crate::backend::Backend;
use crate::comm::{Alarm, Connection, LocalRank};
use crate::error::{Error, Result};
use crate::topology::Sharing;

/// One rank's connection to the others.
pub(super) struct Link {
    pub(super) rank: usize,
    pub(super) local: LocalRank,
    pub(super) alarm: Alarm,
    carrier: Carrier,
}

type Channel = (Sender<Vec<u8>>, Receiver<Vec<u8>>);

/// The means by which messages travel.
enum Carrier {
    /// Channels within one process. Rank 0 has one for each other rank, and each other rank has one to rank 0.
    Threads(Vec<Channel>),
    Processes(World),
}

impl Link {
    /// Makes a link for each of `ranks` threads of this process.
    pub(super) fn among_threads(ranks: usize) -> Vec<Self> {
        let pair = |_| {
            let ((down, orders), (up, answers)) = (mpsc::channel(), mpsc::channel());
            ((down, answers), vec![(up, orders)])
        };
        let (first, others): (Vec<Channel>, Vec<Vec<Channel>>) = (1..ranks).map(pair).unzip();
        let alarm = Alarm::default();
        let link = |(rank, channels)| Self {
            rank,
            local: LocalRank { local_rank: rank, local_ranks: ranks, sharing: Sharing { index: rank, ranks } },
            alarm: alarm.clone(),
            carrier: Carrier::Threads(channels),
        };
        std::iter::once(first).chain(others).enumerate().map(link).collect()
    }

    pub(super) fn in_world(world: &World) -> Self {
        let carrier = Carrier::Processes(world.clone());
        Self { rank: world.rank(), local: world.local(), alarm: world.alarm().clone(), carrier }
    }

    /// Connects this rank's `backend` to the others. See [`Connection::ids`].
    pub(super) fn connect(&self, backend: &mut dyn Backend, layout: ParallelConfig, ids: &[Vec<u8>]) -> Result<()> {
        let communicators = &|| match &self.carrier {
            Carrier::Threads(_) => Err(Error::NotLaunched { layout }),
            Carrier::Processes(world) => world.mpi().communicators(layout),
        };
        backend.connect(Connection { alarm: &self.alarm, communicators, ids })
    }

    pub(super) fn send(&self, to: usize, message: &impl Serialize) -> Result<()> {
        self.send_bytes(to, encode(message))
    }

    pub(super) fn receive<T: DeserializeOwned>(&self, from: usize) -> Result<T> {
        postcard::from_bytes(&self.receive_bytes(from)?).map_err(|_| Error::OtherArtifact { rank: from.max(self.rank) })
    }

    pub(super) fn send_bytes(&self, to: usize, bytes: Vec<u8>) -> Result<()> {
        match &self.carrier {
            Carrier::Threads(channels) => channels[to.saturating_sub(1)].0.send(bytes).map_err(|_| self.lost(to)),
            Carrier::Processes(world) => {
                world.mpi().send(to, &bytes);
                Ok(())
            }
        }
    }

    pub(super) fn receive_bytes(&self, from: usize) -> Result<Vec<u8>> {
        match &self.carrier {
            Carrier::Threads(channels) => channels[from.saturating_sub(1)].1.recv().map_err(|_| self.lost(from)),
            Carrier::Processes(world) => Ok(world.mpi().receive(from)),
        }
    }

    fn lost(&self, rank: usize) -> Error {
        self.alarm.check().err().unwrap_or(Error::RankFailed { rank, problem: "it has ended".to_owned() })
    }
}
