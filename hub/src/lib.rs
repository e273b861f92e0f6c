//! Model downloads from the Hugging Face Hub, into the cache that `huggingface_hub` uses too.
//!
//! - What is cached is never asked about again: a branch stays at the commit that was first fetched.
//! - A file appears in a snapshot only once it is whole, so a download may be killed at any moment. It then resumes.
//! - Any number of processes may fill one cache at once.
//! - The token goes to the endpoint and nowhere else.
//!
//! ```no_run
//! use dsc_hub::{Hub, HubConfig, RepoId};
//!
//! let hub = Hub::new(HubConfig::from_env()?);
//! let repo = hub.repo(RepoId::parse("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap(), "main");
//! repo.fetch_text_files()?;
//! let weights = repo.missing_weights()?;
//! eprintln!("{} bytes to download", weights.bytes());
//! let folder = weights.run()?;
//! # Ok::<(), dsc_hub::HubError>(())
//! ```

mod cache;
mod checksum;
mod client;
mod config;
mod download;
mod error;
mod gguf;
mod names;
mod partial;
mod progress;
mod proxy;
mod remote;
mod repo;
mod retry;
mod transfer;
mod unfinished;
mod workers;

pub use crate::cache::free_bytes;
use crate::client::Client;
pub use crate::config::HubConfig;
pub use crate::download::Download;
pub use crate::error::HubError;
pub use crate::gguf::GgufModel;
pub use crate::names::RepoId;
pub use crate::repo::{Repo, TEXT_FILES};
pub use crate::unfinished::Unfinished;

/// A hub and its local cache.
#[derive(Clone)]
pub struct Hub {
    client: Client,
}

impl Hub {
    /// Makes a client for the hub. This touches neither the network nor the disk.
    pub fn new(config: HubConfig) -> Hub {
        Hub { client: Client::new(config) }
    }

    /// A model repository at a branch, a tag or a commit.
    pub fn repo(&self, id: RepoId, revision: &str) -> Repo {
        Repo::new(self.client.clone(), id, revision)
    }
}
