//! The files of a checkpoint, whether they lie on this machine or have to be fetched from the hub.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use dsc_checkpoint::Checkpoint;
use dsc_checkpoint::gguf::{self, Header, Reading};
use dsc_hub::{Download, GgufModel, Hub, HubConfig, Repo, RepoId};
use dsc_models::Source;
use dsc_text::TextFiles;

use crate::{Error, Result};

pub(crate) const CONFIG_FILE: &str = "config.json";

/// The length of the longest commit id, which is a SHA-256 in hexadecimal.
const MAX_COMMIT_BYTES: u64 = 64;

/// A checkpoint's files, in a folder or on the hub. Only the methods named `fetch_*` use the network. A checkpoint's
/// *path* is its folder, or one of its files if it is a GGUF model.
pub(crate) struct Files {
    source: Source,
    place: Place,
}

/// The kind and the location of a checkpoint's files.
enum Place {
    Folder(PathBuf),
    Hub(Box<Repo>),
    Gguf(PathBuf),
    /// A GGUF model on the hub, with its header if that was fetched without the weights.
    HubGguf(Box<GgufModel>, OnceLock<Header>),
}

impl Place {
    /// Classifies a local `path`. A folder whose only weights are one GGUF model stands for that model.
    fn local(path: PathBuf) -> Self {
        if gguf::is_gguf(&path) {
            return Self::Gguf(path);
        }
        match &gguf::models_in(&path)[..] {
            [only] if !Checkpoint::is_present(&path) => Self::Gguf(only.clone()),
            _ => Self::Folder(path),
        }
    }
}

impl Files {
    pub(crate) fn new(source: Source) -> Result<Self> {
        let place = match &source {
            Source::Folder(path) => Place::local(main_snapshot(path).unwrap_or_else(|| path.clone())),
            Source::Hub { id, revision } => Place::Hub(Box::new(repo(id, revision)?)),
            Source::HubGguf { id, revision, choice } => {
                Place::HubGguf(Box::new(GgufModel::new(repo(id, revision)?, choice)), OnceLock::new())
            }
        };
        Ok(Self { source, place })
    }

    /// The files at a path that has to exist.
    pub(crate) fn at(path: &Path) -> Result<Self> {
        Self::new(Source::Folder(if path.is_file() && gguf::is_gguf(path) { path.to_owned() } else { existing(path)? }))
    }

    pub(crate) fn source(&self) -> &Source {
        &self.source
    }

    /// The source in a form that an artifact can store, which leads to the files from any working directory. It is
    /// `None` if the path is not UTF-8.
    pub(crate) fn lasting_source(&self) -> Option<Source> {
        let path = match &self.place {
            Place::Folder(dir) => dir.canonicalize().or_else(|_| std::path::absolute(dir)).ok()?,
            // In the hub's cache the file is a link, whose target has neither its name nor the other parts beside it.
            Place::Gguf(file) => std::path::absolute(file).ok()?.parent()?.canonicalize().ok()?.join(file.file_name()?),
            Place::Hub(_) | Place::HubGguf(..) => return Some(self.source.clone()),
        };
        path.to_str().is_some().then_some(Source::Folder(path))
    }

    pub(crate) fn is_on_hub(&self) -> bool {
        matches!(self.place, Place::Hub(_) | Place::HubGguf(..))
    }

    /// The checkpoint's path on this machine, if any of it is here.
    pub(crate) fn path(&self) -> Option<PathBuf> {
        match &self.place {
            Place::Folder(dir) => dir.is_dir().then(|| dir.clone()),
            Place::Hub(repo) => repo.cached_dir(),
            Place::Gguf(file) => file.is_file().then(|| file.clone()),
            Place::HubGguf(model, _) => model.cached_file(),
        }
    }

    /// The path of `config.json` or of the GGUF file, if it is on this machine. A dangling link counts, so that it is
    /// reported.
    pub(crate) fn config_file(&self) -> Option<PathBuf> {
        match &self.place {
            Place::Folder(_) | Place::Hub(_) => {
                Some(self.path()?.join(CONFIG_FILE)).filter(|file| file.symlink_metadata().is_ok())
            }
            Place::Gguf(file) => Some(file.clone()),
            Place::HubGguf(model, _) => model.cached_file(),
        }
    }

    /// The header of a GGUF model whose files are still on the hub.
    pub(crate) fn fetch_header(&self) -> Result<Option<&Header>> {
        let Place::HubGguf(model, header) = &self.place else { return Ok(None) };
        if header.get().is_none() && model.cached_file().is_none() {
            let fetched = model.fetch_header()?;
            header.get_or_init(|| fetched);
        }
        Ok(header.get())
    }

    /// Fetches `config.json`, or finds a GGUF model. On the hub, it gives the folder of the snapshot.
    pub(crate) fn fetch_config(&self) -> Result<PathBuf> {
        match &self.place {
            Place::Folder(dir) => existing(dir),
            Place::Hub(repo) => Ok(repo.fetch_config()?),
            Place::Gguf(file) => Ok(file.clone()),
            Place::HubGguf(model, _) => Ok(model.fetch_snapshot()?),
        }
    }

    /// The files of the tokenizer, the chat template and the sampling defaults, as far as they are on this machine.
    pub(crate) fn text_files(&self) -> Result<Option<TextFiles>> {
        match &self.place {
            Place::Folder(_) | Place::Hub(_) => Ok(self.path().map(TextFiles::Folder)),
            Place::Gguf(_) | Place::HubGguf(..) => self.fetch_text_files(None).map(Some),
        }
    }

    /// Fetches the files of the tokenizer, the chat template and the sampling defaults, and any further file that the
    /// built-in `chat_format` reads.
    pub(crate) fn fetch_text_files(&self, chat_format: Option<&str>) -> Result<TextFiles> {
        let of_header = |header: &Header| Ok(dsc_text::files_of_gguf(&header.metadata, &header.file)?);
        match &self.place {
            Place::Folder(dir) => existing(dir).map(TextFiles::Folder),
            Place::Hub(repo) => {
                let dir = repo.fetch_text_files()?;
                for (_, name) in dsc_text::FORMAT_FILES.iter().filter(|&&(format, _)| Some(format) == chat_format) {
                    repo.fetch_if_present(name)?;
                }
                Ok(TextFiles::Folder(dir))
            }
            Place::Gguf(_) | Place::HubGguf(..) => match self.fetch_header()? {
                Some(header) => of_header(header),
                None => of_header(&Header::open(&self.config_file().expect("it is not on the hub"), Reading::Whole)?),
            },
        }
    }

    /// Fetches the weights, and gives their path. If there is anything to download, `approve` is first given its size in
    /// bytes, and may refuse.
    pub(crate) fn fetch_weights(&self, approve: impl FnOnce(u64) -> Result<()>) -> Result<PathBuf> {
        let download: Download = match &self.place {
            Place::Folder(dir) => return existing(dir),
            Place::Gguf(file) => return Ok(file.clone()),
            Place::Hub(repo) => repo.missing_weights()?,
            Place::HubGguf(model, _) => model.missing_weights()?,
        };
        if download.bytes() > 0 {
            approve(download.bytes())?;
        }
        Ok(download.run()?)
    }
}

fn repo(id: &str, revision: &str) -> Result<Repo> {
    let repo = RepoId::parse(id).ok_or_else(|| Error::NoSuchModel {
        name: id.to_owned(),
        advice: "check the spelling; the hub allows no name of this form".to_owned(),
    })?;
    Ok(Hub::new(HubConfig::from_env()?).repo(repo, revision))
}

/// The snapshot of the main branch, if `dir` is a model's own folder in the hub's cache, `models--OWNER--NAME`.
fn main_snapshot(dir: &Path) -> Option<PathBuf> {
    let reference = Some(dir.join("refs/main")).filter(|file| file.is_file() && !dir.join(CONFIG_FILE).exists())?;
    let mut commit = String::new();
    fs::File::open(reference).ok()?.take(MAX_COMMIT_BYTES).read_to_string(&mut commit).ok()?;
    let commit = Some(commit.trim()).filter(|commit| commit.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    Some(dir.join("snapshots").join(commit)).filter(|snapshot| snapshot.is_dir())
}

fn existing(dir: &Path) -> Result<PathBuf> {
    match fs::read_dir(dir) {
        Ok(_) => Ok(dir.to_owned()),
        Err(cause) => Err(Error::NoSuchFolder { dir: dir.to_owned(), cause }),
    }
}
