//! The hub's protocol for one repository.
//!
//! Every mirror has `/OWNER/NAME/resolve/REVISION/FILE`: `HEAD` describes a file, and `GET` sends it. Only GGUF models,
//! whose files have any names, also need the list at `/api/models/OWNER/NAME/revision/REVISION`.

use std::ops::Range;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::BodyReader;
use ureq::http::Method;

use crate::client::{Client, Response, blames_token, header};
use crate::names::{Commit, Etag, is_inner_path};
use crate::retry::with_retries;
use crate::{HubError, RepoId};

const ESCAPED_IN_REVISION: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_FILE: &AsciiSet = &ESCAPED_IN_REVISION.remove(b'/');

/// A repository on the hub.
pub(crate) struct Remote {
    pub(crate) client: Client,
    pub(crate) repo: RepoId,
}

/// A file as the hub describes it.
#[derive(Debug)]
pub(crate) struct RemoteFile {
    pub(crate) name: String,
    pub(crate) commit: Commit,
    pub(crate) etag: Etag,
    pub(crate) size: u64,
}

impl RemoteFile {
    pub(crate) fn holds_weights(&self) -> bool {
        [".safetensors", dsc_checkpoint::gguf::EXTENSION].iter().any(|end| self.name.ends_with(end))
    }
}

/// The hub's description of a revision: its commit and its files.
#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    rfilename: String,
}

impl Remote {
    /// The commit of a revision and the paths of its files, retrying after network failures.
    pub(crate) fn list(&self, revision: &str) -> Result<(Commit, Vec<String>), HubError> {
        with_retries(&self.client, || self.list_once(revision))
    }

    fn list_once(&self, revision: &str) -> Result<(Commit, Vec<String>), HubError> {
        let escaped = utf8_percent_encode(revision, ESCAPED_IN_REVISION);
        let url = format!("{}/api/models/{}/revision/{escaped}", self.client.config.endpoint, self.repo);
        let response = self.client.send(Method::GET, &url, None, |_| false)?;
        if !response.status().is_success() {
            return Err(self.refusal(&response, revision, ""));
        }
        let text = response.into_body().read_to_vec();
        let text = text.map_err(|cause| HubError::Network { url: url.clone(), cause: cause.to_string() })?;
        let bad = |problem: String| HubError::BadResponse { url: url.clone(), problem };
        let Listing { sha, siblings } = serde_json::from_slice(&text).map_err(|cause| bad(cause.to_string()))?;
        let commit = Commit::parse(&sha).ok_or_else(|| bad("it has no valid commit".to_owned()))?;
        Ok((commit, siblings.into_iter().map(|file| file.rfilename).filter(|path| is_inner_path(path)).collect()))
    }

    /// Describes a file, retrying after network failures.
    pub(crate) fn describe(&self, revision: &str, name: &str) -> Result<RemoteFile, HubError> {
        with_retries(&self.client, || self.describe_once(revision, name))
    }

    /// Requests a range of a file. Returns `None` if the server does not send ranges.
    pub(crate) fn open(&self, file: &RemoteFile, range: Range<u64>) -> Result<Option<BodyReader<'static>>, HubError> {
        if range == (0..file.size) {
            return self.open_whole(file).map(Some);
        }
        let response = self.client.send(Method::GET, &self.url_of(file), Some(range.clone()), |_| false)?;
        match response.status().as_u16() {
            206 if range_start(&response) == Some(range.start) => Ok(Some(response.into_body().into_reader())),
            200 | 206 | 416 => Ok(None),
            _ => Err(self.refusal(&response, file.commit.as_str(), &file.name)),
        }
    }

    /// Requests the whole of a file.
    pub(crate) fn open_whole(&self, file: &RemoteFile) -> Result<BodyReader<'static>, HubError> {
        let url = self.url_of(file);
        let response = self.client.send(Method::GET, &url, None, |_| false)?;
        match (response.status().as_u16(), number(&response, "content-length")) {
            (200, Some(length)) if length != file.size => {
                Err(HubError::BadResponse { url, problem: format!("it has {length} bytes, not {}", file.size) })
            }
            (200, _) => Ok(response.into_body().into_reader()),
            (206, _) if range_start(&response) == Some(0) => Ok(response.into_body().into_reader()),
            _ => Err(self.refusal(&response, file.commit.as_str(), &file.name)),
        }
    }

    /// The address of `file`. It names the commit, so that a push during the download cannot mix two revisions.
    pub(crate) fn url_of(&self, file: &RemoteFile) -> String {
        self.url(file.commit.as_str(), &file.name)
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let revision = utf8_percent_encode(revision, ESCAPED_IN_REVISION);
        let name = utf8_percent_encode(name, ESCAPED_IN_FILE);
        format!("{}/{}/resolve/{revision}/{name}", self.client.config.endpoint, self.repo)
    }

    /// Describes a file, with no second attempt.
    pub(crate) fn describe_once(&self, revision: &str, name: &str) -> Result<RemoteFile, HubError> {
        let url = self.url(revision, name);
        // The `X-Linked` headers of a redirect speak of its target, and outrank what a storage host says there.
        let (mut commit, mut etag, mut size) = (Commit::parse(revision), None, None);
        let response = self.client.send(Method::HEAD, &url, None, |response| {
            commit = commit.take().or_else(|| Commit::parse(header(response, "x-repo-commit")?));
            etag = etag.take().or_else(|| Etag::parse(header(response, "x-linked-etag")?));
            size = size.or_else(|| number(response, "x-linked-size"));
            commit.is_some() && etag.is_some() && size.is_some()
        })?;
        if response.status().is_client_error() {
            return Err(self.refusal(&response, revision, name));
        }

        let lacks = |what: &str| HubError::BadResponse { url: url.clone(), problem: format!("it has no valid {what}") };
        Ok(RemoteFile {
            name: name.to_owned(),
            commit: commit.ok_or_else(|| lacks("X-Repo-Commit"))?,
            etag: etag.or_else(|| Etag::parse(header(&response, "etag")?)).ok_or_else(|| lacks("ETag"))?,
            size: size.or_else(|| number(&response, "content-length")).ok_or_else(|| lacks("Content-Length"))?,
        })
    }

    fn refusal(&self, response: &Response, revision: &str, name: &str) -> HubError {
        let (repo, endpoint) = (self.repo.clone(), self.client.config.endpoint.clone());
        match (response.status().as_u16(), header(response, "x-error-code")) {
            (_, Some("GatedRepo")) => HubError::Gated { endpoint, repo },
            (_, Some("RevisionNotFound")) => HubError::NoSuchRevision { repo, revision: revision.to_owned() },
            (_, Some("EntryNotFound")) => HubError::NoSuchFile { repo, file: name.to_owned() },
            (401, _) if blames_token(response) => HubError::RejectedToken { endpoint },
            // The hub does not tell a stranger whether a repository is private or missing.
            (401, _) | (_, Some("RepoNotFound")) => HubError::NoSuchRepo { repo },
            (403, _) => HubError::Forbidden { endpoint, repo },
            (404, _) => HubError::NoSuchRepoOrRevision { endpoint, repo, revision: revision.to_owned() },
            _ => HubError::BadResponse { url: self.url(revision, name), problem: response.status().to_string() },
        }
    }
}

fn number(response: &Response, name: &str) -> Option<u64> {
    header(response, name)?.parse().ok()
}

fn range_start(response: &Response) -> Option<u64> {
    header(response, "content-range")?.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok()
}
