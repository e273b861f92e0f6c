//! Downloads from mock hubs on the loopback interface.

mod cache;
mod parallel;
mod patience;
mod refusals;
mod server;
mod transfer;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use dsc_hub::{Hub, HubConfig, HubError, Repo, RepoId};
use tempfile::TempDir;

use crate::server::{COMMIT, Reply, Request, Server, sha256};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn weights() -> Vec<u8> {
    (0..1000u32).map(|i| (i % 251) as u8).collect()
}

/// The answer of a sound hub with a one-file model.
fn model(request: &Request) -> Reply {
    let files = [
        ("config.json", b"{}".to_vec()),
        ("tokenizer.json", b"tokens".to_vec()),
        ("tokenizer_config.json", b"{}".to_vec()),
        (WEIGHTS, weights()),
    ];
    Reply::from_files(&files, request)
}

/// A hub that is sound until it is asked to send the weights.
fn sending_weights(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Server {
    Server::start(
        move |request| if request.is_get && request.file() == WEIGHTS { answer(request) } else { model(request) },
    )
}

/// Someone with a cache of their own.
struct User {
    cache: TempDir,
    config: HubConfig,
}

impl User {
    fn of(server: &Server) -> User {
        let cache = TempDir::with_prefix("hüb cache ").unwrap();
        let config = HubConfig { pause: Arc::new(drop), ..HubConfig::new(cache.path(), format!("{}/", server.url)) };
        User { cache, config }
    }

    fn repo(&self, revision: &str) -> Repo {
        Hub::new(self.config.clone()).repo(RepoId::parse("owner/name").unwrap(), revision)
    }

    fn fetch(&self) -> Result<PathBuf, HubError> {
        let repo = self.repo("main");
        repo.fetch_text_files()?;
        repo.missing_weights()?.run()
    }

    #[track_caller]
    fn check_fetches(&self) {
        assert_eq!(fs::read(self.fetch().unwrap().join(WEIGHTS)).unwrap(), weights());
    }

    #[track_caller]
    fn check_refused(&self, expected: &str) {
        let message = self.fetch().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert!(!self.snapshot().join(WEIGHTS).exists());
    }

    fn path(&self, in_repo: &str) -> PathBuf {
        self.cache.path().join("models--owner--name").join(in_repo)
    }

    fn snapshot(&self) -> PathBuf {
        self.path("snapshots").join(COMMIT)
    }

    fn blob(&self) -> PathBuf {
        self.path("blobs").join(sha256(&weights()))
    }
}
