//! The errors of downloading from the hub.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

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

    /// A proxy variable cannot be parsed. Its value is left out, because it may hold a password.
    #[error("{name} is not the address of a proxy")]
    #[diagnostic(help("set it to an address such as http://HOST:PORT or socks5h://HOST:PORT, or unset it"))]
    BadProxy { name: String },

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
    #[diagnostic(help(
        "check the spelling; for a private repository, set HF_TOKEN to a token that may read it, and leave \
         HF_HUB_DISABLE_IMPLICIT_TOKEN unset"
    ))]
    NoSuchRepo { repo: RepoId },

    #[error("{repo} has no revision `{revision}`")]
    #[diagnostic(help("name one of its branches, tags or commits"))]
    NoSuchRevision { repo: RepoId, revision: String },

    /// The repository or the revision does not exist. Mirrors often do not say which.
    #[error("{endpoint} has no model {repo} at revision `{revision}`")]
    #[diagnostic(help("check the spelling of both, and HF_ENDPOINT if it is set"))]
    NoSuchRepoOrRevision { endpoint: String, repo: RepoId, revision: String },

    #[error("{repo} has no {file}")]
    #[diagnostic(help(
        "choose a repository with a whole model in the transformers format, or name a GGUF model as {repo}:Q4_K_M"
    ))]
    NoSuchFile { repo: RepoId, file: String },

    #[error("{repo} has no {}, which is a part of that model", part.escape_debug())]
    #[diagnostic(help("its upload may be unfinished; choose another quantisation or repository"))]
    MissingPart { repo: RepoId, part: String },

    #[error("{repo} has neither {SINGLE_FILE} nor {INDEX_FILE}")]
    #[diagnostic(help("name a GGUF model by its quantisation, as in {repo}:Q4_K_M; pickle weights cannot be read"))]
    NoSafetensors { repo: RepoId },

    #[error("{repo} has no GGUF model `{choice}`; it has {}", if models.is_empty() { "none".to_owned() } else { models.join(", ") })]
    #[diagnostic(help("after the colon, give the end of a model's name, such as Q4_K_M, or the path of its file"))]
    NoSuchQuant { repo: RepoId, choice: String, models: Vec<String> },

    #[error("{repo} has several GGUF models `{choice}`: {}", models.join(", "))]
    #[diagnostic(help("after the colon, give more of the name, or the path of the file"))]
    AmbiguousQuant { repo: RepoId, choice: String, models: Vec<String> },

    #[error("{repo} is gated")]
    #[diagnostic(help(
        "accept its terms at {endpoint}/{repo}, set HF_TOKEN to a token of that account, and leave \
         HF_HUB_DISABLE_IMPLICIT_TOKEN unset"
    ))]
    Gated { endpoint: String, repo: RepoId },

    #[error("{endpoint} does not accept the access token")]
    #[diagnostic(help("it may have expired; log in again with `hf auth login`, or set HF_TOKEN to a valid token"))]
    RejectedToken { endpoint: String },

    #[error("{endpoint} refuses access to {repo}")]
    #[diagnostic(help("check the spelling, and that HF_TOKEN may read it; a mirror may not carry this model"))]
    Forbidden { endpoint: String, repo: RepoId },

    #[error("{file} of {repo} at revision `{revision}` is not in the cache, and dsc is set to stay offline")]
    #[diagnostic(help("unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it"))]
    Offline { repo: RepoId, revision: String, file: String },

    #[error("cannot fetch {url}: {cause}")]
    #[diagnostic(help("check the connection and run this again to resume; HF_HUB_OFFLINE=1 uses only what is cached"))]
    Network { url: String, cause: String },

    #[error("cannot fetch {url}: the server answers {status} and asks for a wait of {} s", wait.as_secs())]
    #[diagnostic(help("run this again later to resume; the hub allows more requests with HF_TOKEN than without"))]
    Busy { url: String, status: u16, wait: Duration },

    #[error("cannot fetch {url}: {storage} refuses the link that the hub gave for it")]
    #[diagnostic(help("check that no firewall or proxy blocks that host, and run this again to resume"))]
    LinkRefused { url: String, storage: String },

    #[error("unexpected answer for {url}: {problem}")]
    #[diagnostic(help("check that HF_ENDPOINT, if it is set, names a hub, and that no proxy is in the way"))]
    BadResponse { url: String, problem: String },

    #[error("{url} arrived damaged: its checksum is not the one that the hub lists")]
    #[diagnostic(help("it was discarded; try again"))]
    Corrupt { url: String },

    #[error("{} is damaged or was changed: it no longer matches the hub's checksum", blob.display())]
    #[diagnostic(help(
        "run again with the hub in reach and the cache writable, to have it downloaded again; \
         to run it as it is, name its snapshot's folder as the model"
    ))]
    Damaged { blob: PathBuf },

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
    Checkpoint(#[from] CheckpointError),
}

impl HubError {
    /// Returns a function for `map_err` that describes the failure of an operation on `path`.
    pub(crate) fn disk(path: &Path) -> impl Fn(io::Error) -> HubError {
        |cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => HubError::DiskFull { path: path.to_owned() },
            _ => HubError::Disk { path: path.to_owned(), cause },
        }
    }
}
