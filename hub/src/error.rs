//! Why a download can fail.

use std::io;
use std::path::{Path, PathBuf};

use dsc_checkpoint::{CheckpointError, INDEX_FILE, SINGLE_FILE};
use indicatif::DecimalBytes;
use miette::Diagnostic;
use thiserror::Error;

use crate::RepoId;

/// Why a model could not be fetched.
#[derive(Debug, Error, Diagnostic)]
#[non_exhaustive]
pub enum HubError {
    #[error("{name} is `{value}`")]
    #[diagnostic(help("set it to {expected}, or unset it"))]
    BadVariable { name: &'static str, value: String, expected: &'static str },

    #[error("there is no home folder to keep downloads in")]
    #[diagnostic(help("set HF_HOME to a folder"))]
    NoHome,

    #[error("the token in {place} has spaces or characters outside ASCII")]
    #[diagnostic(help("copy the token again from your account's settings"))]
    MalformedToken { place: String },

    #[error("`{revision}` is not a valid revision")]
    #[diagnostic(help("name a branch, a tag or a commit, such as `main`"))]
    BadRevision { revision: String },

    #[error("the hub has no repository {repo}, or it is private")]
    #[diagnostic(help("check the spelling; for a private repository, set HF_TOKEN to a token that may read it"))]
    NoSuchRepo { repo: RepoId },

    #[error("{repo} has no revision `{revision}`")]
    #[diagnostic(help("name one of its branches, tags or commits"))]
    NoSuchRevision { repo: RepoId, revision: String },

    /// Mirrors often do not say which of the two is missing.
    #[error("{endpoint} has no model {repo} at revision `{revision}`")]
    #[diagnostic(help("check the spelling of both, and HF_ENDPOINT if it is set"))]
    NoSuchRepoOrRevision { endpoint: String, repo: RepoId, revision: String },

    #[error("{repo} has no {file}")]
    #[diagnostic(help("choose a repository that holds a whole model in the transformers format"))]
    NoSuchFile { repo: RepoId, file: String },

    #[error("{repo} has neither {SINGLE_FILE} nor {INDEX_FILE}")]
    #[diagnostic(help("GGUF and pickle weights cannot be read; choose the model's safetensors release"))]
    NoSafetensors { repo: RepoId },

    #[error("{repo} is gated")]
    #[diagnostic(help("accept its terms at {endpoint}/{repo}, and set HF_TOKEN to a token of that account"))]
    Gated { endpoint: String, repo: RepoId },

    #[error("{endpoint} does not accept the access token")]
    #[diagnostic(help("set HF_TOKEN to a valid token, or unset it and log out to go without one"))]
    RejectedToken { endpoint: String },

    #[error("{endpoint} refuses access to {repo}")]
    #[diagnostic(help("check the spelling, and that HF_TOKEN may read it; a mirror may not carry this model"))]
    Forbidden { endpoint: String, repo: RepoId },

    #[error("{file} of {repo} at revision `{revision}` is not in the cache, and HF_HUB_OFFLINE is set")]
    #[diagnostic(help("unset HF_HUB_OFFLINE to download it"))]
    Offline { repo: RepoId, revision: String, file: String },

    #[error("cannot fetch {url}: {cause}")]
    #[diagnostic(help("check the connection and run this again to resume; HF_HUB_OFFLINE=1 uses only what is cached"))]
    Network { url: String, cause: String },

    #[error("unexpected answer for {url}: {problem}")]
    #[diagnostic(help("check that HF_ENDPOINT, if it is set, names a hub, and that no proxy is in the way"))]
    BadResponse { url: String, problem: String },

    #[error("{url} arrived damaged: its SHA-256 is not the one that the hub lists")]
    #[diagnostic(help("it was discarded; try again"))]
    Corrupt { url: String },

    #[error("the download needs {}, but {dir} has only {} free", DecimalBytes(*needed), DecimalBytes(*free))]
    #[diagnostic(help("free some space, or set HF_HOME to a folder on a larger disk"))]
    NoSpace { dir: PathBuf, needed: u64, free: u64 },

    #[error("the disk filled up while writing {path}")]
    #[diagnostic(help("free some space and run this again to resume"))]
    DiskFull { path: PathBuf },

    #[error("cannot use {path}: {cause}")]
    #[diagnostic(help("check its permissions, or set HF_HOME to a folder that you can write to"))]
    Disk { path: PathBuf, cause: io::Error },

    #[error(transparent)]
    #[diagnostic(transparent)]
    Index(#[from] CheckpointError),
}

impl HubError {
    /// For `map_err` on an operation on `path`.
    pub(crate) fn disk(path: &Path) -> impl Fn(io::Error) -> HubError {
        |cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => HubError::DiskFull { path: path.to_owned() },
            _ => HubError::Disk { path: path.to_owned(), cause },
        }
    }
}
