//! Loads and executes dsc artifacts.
//!
//! An [`Artifact`] is a file that holds an [`Executable`](dsc_abi::executable::Executable). A [`Session`] joins that
//! with [`Weights`], sets aside all the memory and threads that it will need, and then runs steps over ragged batches
//! of sequences. Nothing here knows a model, the IR or a code generator.

mod artifact;
mod backend;
mod backends;
mod buffers;
mod comm;
mod cpu;
pub mod cuda;
mod error;
mod experts;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixtures;
mod footprint;
mod host;
mod images;
mod kv;
mod options;
mod ranks;
mod region;
mod sampling;
mod session;
mod tables;
mod threads;
mod topology;
mod weights;

pub use crate::artifact::{Artifact, Bundled, partial};
pub use crate::buffers::Memory;
pub use crate::comm::Launch;
pub use crate::cpu::least_resident_bytes;
pub use crate::error::{Error, Result};
pub use crate::experts::{Arrival, Directory, ExpertStatistics, LayerShape, PoolStatistics};
pub use crate::footprint::Footprint;
pub use crate::host::{available_memory, cpu_name, release_free_heap, with_thread_pool};
pub use crate::images::{Embeddings, Pixels, Span};
pub use crate::kv::{Segment, SequenceId};
pub use crate::options::SessionOptions;
pub use crate::ranks::{Lead, Member, World, ensure_ranks, follow};
pub use crate::sampling::{Adjustment, Logprobs, MAX_TOP_LOGPROBS, NonFinite, Sample, Sampler, Sampling, TokenLogprob};
pub use crate::session::{Hit, Session, Snapshot};
pub use crate::topology::Topology;
pub use crate::weights::{Random, Weights};
