//! Finds and downloads one GGUF model among the several that a repository may have.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use dsc_checkpoint::gguf::{self, Header, Part, Reading};

use crate::names::{Commit, is_revision};
use crate::remote::RemoteFile;
use crate::retry::Retries;
use crate::{Download, HubError, Repo};

/// The bytes requested first when reading a header. Only the first file of a model has a longer header, as it holds the
/// tokenizer.
const FIRST_BYTES: u64 = 256 << 10;

/// How many folders deep the cache is searched. Repositories put each large quantisation in a folder of its own.
const MOST_DEPTH: usize = 4;

/// One GGUF model of a repository, chosen by its quantisation or by the path of a file.
pub struct GgufModel {
    repo: Repo,
    choice: String,
    found: OnceLock<ModelFiles>,
}

/// The files that a choice has been resolved to.
struct ModelFiles {
    commit: Commit,
    /// The names of the model's files, in order.
    parts: Vec<String>,
}

impl GgufModel {
    /// Names a model in `repo`. `choice` is the end of the model's name, such as `Q4_K_M` in either case, or the path
    /// of one of its files.
    pub fn new(repo: Repo, choice: &str) -> Self {
        Self { repo, choice: choice.to_owned(), found: OnceLock::new() }
    }

    /// The model's first file, if the cache has all of them. Makes no request.
    pub fn cached_file(&self) -> Option<PathBuf> {
        let cache = &self.repo.cache;
        let is_whole = |found: &ModelFiles| found.parts.iter().all(|part| cache.has(&found.commit, part));
        let found = match self.found.get() {
            Some(found) => Some(found).filter(|found| is_whole(found))?,
            None => {
                let found = self.found_before().filter(is_whole)?;
                self.found.get_or_init(|| found)
            }
        };
        Some(self.first_file(found))
    }

    /// Finds the model, and gives the snapshot folder that it belongs in.
    pub fn fetch_snapshot(&self) -> Result<PathBuf, HubError> {
        Ok(self.repo.cache.snapshot(&self.find()?.commit))
    }

    /// Reads the headers of the model's files from the hub, and none of their tensors.
    pub fn fetch_header(&self) -> Result<Header, HubError> {
        let ModelFiles { commit, parts } = self.find()?;
        let parts = parts.iter().map(|name| self.fetch_part(&self.repo.describe(commit.as_str(), name)?));
        Ok(Header::join(parts.collect::<Result<_, _>>()?)?)
    }

    /// Finds what is left to fetch of the model's files, like [`Repo::missing_weights`]. Running the download returns
    /// the path of the first file.
    pub fn missing_weights(&self) -> Result<Download<'_>, HubError> {
        let found = self.find()?;
        let download = self.repo.missing_files(&found.commit, &found.parts)?;
        self.repo.clear_leftovers(&download);
        Ok(Download { snapshot: self.first_file(found), ..download })
    }

    fn first_file(&self, found: &ModelFiles) -> PathBuf {
        self.repo.cache.snapshot(&found.commit).join(&found.parts[0])
    }

    fn cached_commit(&self) -> Option<Commit> {
        let revision = Some(&self.repo.revision).filter(|revision| is_revision(revision))?;
        Commit::parse(revision).or_else(|| self.repo.cache.read_ref(revision))
    }

    fn find(&self) -> Result<&ModelFiles, HubError> {
        self.cached_file();
        if let Some(found) = self.found.get() {
            return Ok(found);
        }
        let Repo { remote, cache, revision, .. } = &self.repo;
        if !is_revision(revision) {
            return Err(HubError::BadRevision { revision: revision.clone() });
        }
        if remote.client.config.offline {
            let file = format!("the GGUF model {}", self.choice);
            return Err(HubError::Offline { repo: remote.repo.clone(), revision: revision.clone(), file });
        }
        // A branch stays where it was first fetched, unless this model has been added since.
        let find_in = |revision: &str| {
            let (commit, files) = remote.list(revision)?;
            let parts = self.choose(&files)?;
            match parts.iter().find(|part| !files.contains(part)) {
                Some(part) => Err(HubError::MissingPart { repo: remote.repo.clone(), part: part.clone() }),
                None => Ok(ModelFiles { commit, parts }),
            }
        };
        let found = self
            .cached_commit()
            .and_then(|commit| find_in(commit.as_str()).ok())
            .map_or_else(|| find_in(revision), Ok)?;
        if self.cached_commit().is_none() {
            cache.write_ref(revision, &found.commit)?;
        }
        cache.write_choice(
            self.cached_commit().as_ref().unwrap_or(&found.commit),
            &self.choice,
            &found.commit,
            &found.parts[0],
        );
        Ok(self.found.get_or_init(|| found))
    }

    /// The files that the choice was resolved to on an earlier run. Without a record of that, the cached files are
    /// searched, but only offline, as the hub may have a better match.
    fn found_before(&self) -> Option<ModelFiles> {
        let (cache, commit) = (&self.repo.cache, self.cached_commit()?);
        if let Some((commit, file)) = cache.read_choice(&commit, &self.choice) {
            return Some(ModelFiles { commit, parts: gguf::part_names(&file) });
        }
        let files =
            self.repo.remote.client.config.offline.then(|| files_under(&cache.snapshot(&commit), MOST_DEPTH))?;
        Some(ModelFiles { parts: self.choose(&files).ok()?, commit })
    }

    fn choose(&self, files: &[String]) -> Result<Vec<String>, HubError> {
        if files.contains(&self.choice) && self.choice.ends_with(gguf::EXTENSION) {
            return Ok(gguf::part_names(&self.choice));
        }
        let (models, choice) = (gguf::models_among(files.iter().map(String::as_str)), self.choice.to_lowercase());
        let is_chosen = |(name, _): &&(&str, &str)| {
            name.to_lowercase()
                .strip_suffix(&choice)
                .is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '/']))
        };
        let matching: Vec<_> = models.iter().filter(is_chosen).copied().collect();
        // `NAME-Q4_K_M` is meant rather than `NAME-UD-Q4_K_M`.
        let start = |name: &str| {
            name.rsplit('/').next().unwrap_or_default().to_lowercase().trim_end_matches(&choice).to_owned()
        };
        let extends = |name: &str, other: &str| start(name) != start(other) && start(name).starts_with(&start(other));
        let chosen: Vec<_> = matching
            .iter()
            .filter(|(name, _)| !matching.iter().any(|(other, _)| extends(name, other)))
            .copied()
            .collect();
        let names = |models: &[(&str, &str)]| models.iter().map(|(name, _)| name.escape_debug().to_string()).collect();
        let (repo, choice) = (self.repo.remote.repo.clone(), self.choice.clone());
        match chosen[..] {
            [(_, file)] => Ok(gguf::part_names(file)),
            [] => Err(HubError::NoSuchQuant { repo, choice, models: names(&models) }),
            _ => Err(HubError::AmbiguousQuant { repo, choice, models: names(&chosen) }),
        }
    }

    /// Reads the header of `file`, by requesting more and more of its start until the header is whole.
    fn fetch_part(&self, file: &RemoteFile) -> Result<Part, HubError> {
        let (remote, mut start) = (&self.repo.remote, Vec::new());
        let (name, mut retries) = (Path::new(&remote.repo.to_string()).join(&file.name), Retries::new(&remote.client));
        loop {
            if let Some(part) = Part::parse(&name, &start, file.size, Reading::Whole)? {
                return Ok(part);
            }
            let range = start.len() as u64..(4 * start.len() as u64).max(FIRST_BYTES).min(file.size);
            let body = remote.open(file, range.clone()).transpose().unwrap_or_else(|| {
                start.clear();
                remote.open_whole(file)
            });
            let failed = |cause: String| HubError::Network { url: remote.url_of(file), cause };
            let outcome =
                body.and_then(|body| match body.take(range.end - start.len() as u64).read_to_end(&mut start) {
                    Err(cause) => Err(failed(cause.to_string())),
                    Ok(_) if (start.len() as u64) < range.end => Err(failed("it ended early".to_owned())),
                    Ok(_) => Ok(()),
                });
            outcome.or_else(|error| retries.absorb(error))?;
        }
    }
}

/// The paths of the files in `dir`, and in up to `depth` levels of folders below it.
fn files_under(dir: &Path, depth: usize) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name().display().to_string();
        if entry.path().is_file() {
            files.push(name);
        } else if depth > 0 {
            files.extend(files_under(&entry.path(), depth - 1).iter().map(|file| format!("{name}/{file}")));
        }
    }
    files
}
