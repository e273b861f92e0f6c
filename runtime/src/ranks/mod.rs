//! Runs a model on several ranks, which are threads with a GPU each, or processes that an MPI launcher has started.
//!
//! Rank 0 is the [`crate::Session`]. It keeps the KV cache managers of all groups, and sends the others an [`Order`]
//! for each thing that their devices are to do, so no two ranks can come to differ about a step. Tensors go through
//! NCCL or MPI.

mod follower;
mod link;
mod peers;
mod world;

use std::ops::Range;

use dsc_abi::{Limits, Pools};
use serde::{Deserialize, Serialize};

pub use self::follower::{Lead, Member, follow};
use self::link::Link;
pub use self::peers::ensure_ranks;
pub(crate) use self::peers::{Peers, rows_of};
pub use self::world::World;
use crate::kv::Move;
use crate::tables::Step;

/// A message from rank 0 to a follower.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Asks the follower to load its model. It answers with a [`Readiness`].
    Prepare {
        artifact: [u8; 32],
        lead: Lead,
        weights: crate::weights::Identity,
        limits: Limits,
        shared: Option<Pools>,
    },
    Connect {
        ids: Vec<Vec<u8>>,
    },
    WarmUp,
    /// Runs a step. `pages` holds the changed ranges of the group's page table, each with its start. The group's first
    /// rank answers with each row of its logits or, if `is_sampled`, is sent how to sample them and answers with the
    /// samples.
    Step {
        plan: usize,
        step: Step,
        pages: Vec<(usize, Vec<u32>)>,
        is_sampled: bool,
    },
    Copy(Vec<Move>),
    /// Asks for some bytes of a KV cache.
    Read {
        cache: usize,
        bytes: Range<usize>,
    },
    Stop,
}

/// A follower's answer to [`Order::Prepare`].
#[derive(Serialize, Deserialize)]
enum Readiness {
    Ready,
    OtherArtifact,
    OtherWeights,
    Failed(String),
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("postcard encodes every message")
}
