//! Works out which files a safetensors model needs, and fetches those that the cache lacks.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::{panic, thread};

use dsc_checkpoint::{INDEX_FILE, MARKER_FILES, SINGLE_FILE, shard_names};

use crate::cache::Cache;
use crate::client::Client;
use crate::names::{Commit, is_revision};
use crate::remote::{Remote, RemoteFile};
use crate::{Download, HubError, RepoId, progress};

const CONFIG: &str = "config.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const TOKENIZER: &str = "tokenizer.json";
const TIKTOKEN: &str = "tiktoken.model";

/// The files that [`Repo::fetch_text_files`] asks for, besides `config.json`.
///
/// The tokenizer is fetched last, so a snapshot that has it is not one of our own interrupted downloads.
/// `tiktoken.model` is asked for only if there is no `tokenizer.json`, since nothing reads it otherwise.
pub const TEXT_FILES: [&str; 7] = [
    "generation_config.json",
    "tokenizer_config.json",
    CHAT_TEMPLATE,
    TOOL_TEMPLATE,
    "special_tokens_map.json",
    TOKENIZER,
    TIKTOKEN,
];

/// How many files are asked about at once. A large model has over a hundred shards.
const PARALLEL_LOOKUPS: usize = 8;

/// A model repository at one revision. Every method gives the same snapshot folder.
pub struct Repo {
    pub(crate) remote: Remote,
    pub(crate) cache: Cache,
    pub(crate) revision: String,
    /// The commit that the revision was resolved to. It is kept, since another program may move the cached branch
    /// between two calls.
    commit: OnceLock<Commit>,
}

impl Repo {
    pub(crate) fn new(client: Client, repo: RepoId, revision: &str) -> Repo {
        let cache = Cache::new(&client.config.cache_dir, &repo);
        Repo { remote: Remote { client, repo }, cache, revision: revision.to_owned(), commit: OnceLock::new() }
    }

    /// The snapshot folder, if it has at least `config.json`. Makes no request.
    pub fn cached_dir(&self) -> Option<PathBuf> {
        self.cached_commit().map(|commit| self.cache.snapshot(commit))
    }

    /// Fetches `config.json`, with any file that marks an adapter or a foreign quantisation. Returns the snapshot folder.
    pub fn fetch_config(&self) -> Result<PathBuf, HubError> {
        Ok(self.cache.snapshot(self.commit()?))
    }

    /// Fetches `config.json` and whichever tokenizer, chat template and generation files the repository has, and
    /// returns the snapshot folder.
    pub fn fetch_text_files(&self) -> Result<PathBuf, HubError> {
        let commit = self.commit()?;
        let is_missing = |name: &&str| *name != TIKTOKEN && !self.is_settled(commit, name);
        let mut missing: Vec<&str> = TEXT_FILES.into_iter().filter(is_missing).collect();
        if self.is_settled(commit, CHAT_TEMPLATE) && !self.cache.has(commit, CHAT_TEMPLATE) {
            // The template for tools is read only beside the main one.
            missing.retain(|name| *name != TOOL_TEMPLATE);
        }
        let has_tokenizer = || [TOKENIZER, TIKTOKEN].iter().any(|name| self.cache.has(commit, name));
        if self.remote.client.config.offline && !missing.is_empty() && has_tokenizer() {
            // Another program filled this snapshot, and need not have recorded which files do not exist.
            progress::note(&format!("offline, so taking it that {} has no {}", self.remote.repo, missing.join(" or ")));
            return Ok(self.cache.snapshot(commit));
        }
        if missing == [TOOL_TEMPLATE]
            && !self.remote.client.config.offline
            && let Err(error) = self.remote.describe_once(commit.as_str(), CONFIG)
        {
            // Few models have this file, so a snapshot that lacks nothing else still opens when the hub is out of reach.
            progress::note(&format!("{error}; so taking it that {} has no {TOOL_TEMPLATE}", self.remote.repo));
            return Ok(self.cache.snapshot(commit));
        }
        let files = self.look_up_all(commit, &missing)?.into_iter().flatten();
        let (tokenizer, others) = files.partition(|file| file.name == TOKENIZER);
        self.download(commit, others, 0).run()?;
        let snapshot = self.download(commit, tokenizer, 0).run()?;
        if !has_tokenizer()
            && let Some(file) = self.look_up(commit, TIKTOKEN)?
        {
            self.download(commit, vec![file], 0).run()?;
        }
        Ok(snapshot)
    }

    /// Fetches a small file if the repository has it. A model can run without it, so a hub that is out of reach gives
    /// only a note.
    pub fn fetch_if_present(&self, name: &str) -> Result<(), HubError> {
        let commit = self.commit()?;
        if self.is_settled(commit, name) {
            return Ok(());
        }
        if self.remote.client.config.offline || self.remote.describe_once(commit.as_str(), CONFIG).is_err() {
            progress::note(&format!("the hub is out of reach, so taking it that {} has no {name}", self.remote.repo));
        } else if let Some(file) = self.look_up(commit, name)? {
            self.download(commit, vec![file], 0).run()?;
        }
        Ok(())
    }

    /// Finds what is left to fetch of `model.safetensors`, or else of the shards that the index names.
    ///
    /// This fetches `config.json` and the index, but no weights. It makes no request when all of them are cached.
    /// It also deletes what interrupted downloads of this repository have left and none will resume.
    pub fn missing_weights(&self) -> Result<Download<'_>, HubError> {
        let download = self.find_weights()?;
        self.clear_leftovers(&download);
        Ok(download)
    }

    pub(crate) fn clear_leftovers(&self, wanted: &Download) {
        self.cache.clear_leftovers(&Vec::from_iter(wanted.files.iter().map(|file| &file.etag)));
    }

    fn find_weights(&self) -> Result<Download<'_>, HubError> {
        let commit = self.commit()?;
        let snapshot = self.cache.snapshot(commit);
        let has = |name: &str| self.cache.has(commit, name);

        if !has(SINGLE_FILE) && !has(INDEX_FILE) {
            if let Some(file) = self.look_up(commit, SINGLE_FILE)? {
                return Ok(self.download(commit, vec![file], 0));
            }
            let index = self.look_up(commit, INDEX_FILE)?;
            let index = index.ok_or_else(|| HubError::NoSafetensors { repo: self.remote.repo.clone() })?;
            self.download(commit, vec![index], 0).run()?;
        }

        let names =
            if has(SINGLE_FILE) { vec![SINGLE_FILE.to_owned()] } else { shard_names(&snapshot.join(INDEX_FILE))? };
        self.missing_files(commit, &names)
    }

    /// Finds what is left to fetch of some files of weights, which must exist.
    pub(crate) fn missing_files(&self, commit: &Commit, names: &[String]) -> Result<Download<'_>, HubError> {
        let (snapshot, has) = (self.cache.snapshot(commit), |name: &str| self.cache.has(commit, name));
        for name in names.iter().filter(|name| has(name)) {
            self.cache.verify_if_newer(commit, name, || self.describe(commit.as_str(), name).is_ok())?;
        }
        let (cached, missing): (Vec<&str>, Vec<&str>) = names.iter().map(String::as_str).partition(|name| has(name));
        let cached_bytes = cached.iter().flat_map(|name| snapshot.join(name).metadata()).map(|it| it.len()).sum();
        let files = self.look_up_all(commit, &missing)?.into_iter().zip(missing).map(|(file, name)| {
            file.ok_or_else(|| HubError::NoSuchFile { repo: self.remote.repo.clone(), file: name.to_owned() })
        });
        Ok(self.download(commit, files.collect::<Result<_, _>>()?, cached_bytes))
    }

    fn cached_commit(&self) -> Option<&Commit> {
        if self.commit.get().is_none() && is_revision(&self.revision) {
            let commit = Commit::parse(&self.revision).or_else(|| self.cache.read_ref(&self.revision))?;
            return self.cache.has(&commit, CONFIG).then(|| self.commit.get_or_init(|| commit));
        }
        self.commit.get()
    }

    /// The commit that the revision stands for. Learning it fetches `config.json`, which every model has.
    fn commit(&self) -> Result<&Commit, HubError> {
        if let Some(commit) = self.cached_commit() {
            return Ok(commit);
        }
        if !is_revision(&self.revision) {
            return Err(HubError::BadRevision { revision: self.revision.clone() });
        }
        let config = self.describe(&self.revision, CONFIG)?;
        let commit = config.commit.clone();
        // Marker files show that the weights cannot be read. They are fetched first, so that a snapshot with
        // `config.json` has them too.
        let markers = self.look_up_all(&commit, &MARKER_FILES)?.into_iter().flatten().collect();
        self.download(&commit, markers, 0).run()?;
        self.download(&commit, vec![config], 0).run()?;
        if Commit::parse(&self.revision).is_none() {
            self.cache.write_ref(&self.revision, &commit)?;
        }
        Ok(self.commit.get_or_init(|| commit))
    }

    fn is_settled(&self, commit: &Commit, name: &str) -> bool {
        self.cache.has(commit, name) || self.cache.is_known_absent(commit, name)
    }

    /// Describes a file, or finds that the commit has none and remembers that.
    fn look_up(&self, commit: &Commit, name: &str) -> Result<Option<RemoteFile>, HubError> {
        if self.cache.is_known_absent(commit, name) {
            return Ok(None);
        }
        match self.describe(commit.as_str(), name) {
            Ok(file) => return Ok(Some(file)),
            Err(HubError::NoSuchFile { .. }) => {}
            // A bare 404 may mean that a mirror lacks the whole commit. That must not be recorded as the absence of one
            // file.
            Err(HubError::NoSuchRepoOrRevision { .. }) => drop(self.describe(commit.as_str(), CONFIG)?),
            Err(error) => return Err(error),
        }
        self.cache.mark_absent(commit, name);
        Ok(None)
    }

    fn look_up_all(&self, commit: &Commit, names: &[&str]) -> Result<Vec<Option<RemoteFile>>, HubError> {
        let mut files = Vec::new();
        for batch in names.chunks(PARALLEL_LOOKUPS) {
            thread::scope(|scope| {
                let lookups: Vec<_> = batch.iter().map(|name| scope.spawn(|| self.look_up(commit, name))).collect();
                for lookup in lookups {
                    files.push(lookup.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?);
                }
                Ok::<(), HubError>(())
            })?;
        }
        Ok(files)
    }

    /// Asks the hub about a file, unless dsc is offline. Every download starts here, so no later step has to check for
    /// that.
    pub(crate) fn describe(&self, revision: &str, name: &str) -> Result<RemoteFile, HubError> {
        if self.remote.client.config.offline {
            let (repo, revision) = (self.remote.repo.clone(), self.revision.clone());
            return Err(HubError::Offline { repo, revision, file: name.to_owned() });
        }
        self.remote.describe(revision, name)
    }

    fn download(&self, commit: &Commit, files: Vec<RemoteFile>, cached_bytes: u64) -> Download<'_> {
        let snapshot = self.cache.snapshot(commit);
        Download { remote: &self.remote, cache: &self.cache, snapshot, files, cached_bytes }
    }
}
