//! Works out what the name of a model refers to. Nothing here uses the network.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use dsc_checkpoint::{Checkpoint, CheckpointError, INDEX_FILE, gguf};
use dsc_models::builtin::{self, Builtin};
use dsc_models::{Manifest, Source};

use crate::files::CONFIG_FILE;
use crate::{Error, Notice, Notify, Result};

pub(super) const MANIFEST_FILE: &str = "model.toml";

/// The extensions that mark a name as a file's. A missing file with one of them is not taken for a hub id, although
/// `out/model.dsc` has the form of one.
const FILE_EXTENSIONS: [&str; 6] = ["dsc", "gguf", "ir", "json", "safetensors", "toml"];

/// The least Jaro-Winkler similarity at which a name is suggested. Unrelated names come to about a half.
const SIMILAR_ENOUGH: f64 = 0.8;

/// What a name refers to.
pub(super) enum Located {
    /// A model that is yet to be compiled. `config` is a file that the user named in place of the source's
    /// `config.json`.
    Manifest {
        manifest: Box<Manifest>,
        config: Option<PathBuf>,
    },
    Ir(PathBuf),
    Artifact(PathBuf),
}

impl From<Manifest> for Located {
    fn from(manifest: Manifest) -> Self {
        Self::Manifest { manifest: Box::new(manifest), config: None }
    }
}

/// Resolves a model's name. A path that exists comes first, then a built-in definition, then the hub.
///
/// An artifact is the exception. It holds machine code, so it is opened only by a name that can mean nothing else.
pub(super) fn locate(name: &Path, notify: &Notify) -> Result<Located> {
    let path = match name.to_str().map(|text| Source::resolve(text, None)) {
        Some(Ok(Source::Folder(path))) if !name.exists() && builtin::find(&name.to_string_lossy()).is_none() => path,
        _ => name.to_owned(),
    };
    if !path.exists() {
        return elsewhere(name);
    }
    match on_disk(&path)? {
        Located::Artifact(_) if !names_a_file(&path) => {
            let shown = path.display().to_string();
            // A file that is passed over must not let the name reach the hub, since whoever made `out/model` does not
            // mean a stranger's repository.
            let builtin = builtin::find(&shown).ok_or_else(|| Error::NotNamedAsFile { name: shown.clone() })?;
            notify.send(Notice::FilePassedOver(shown));
            Ok(Manifest::from(builtin.source()).into())
        }
        found => Ok(found),
    }
}

/// Whether `path` can be neither the name of a built-in model, even a mistyped one, nor anything on the hub.
fn names_a_file(path: &Path) -> bool {
    let text = path.to_string_lossy();
    let is_path = text.contains('/') && matches!(Source::resolve(&text, None), Ok(Source::Folder(_)));
    extension(path) == "dsc" || is_path || path.starts_with(".") || path.starts_with("..")
}

/// Resolves a name to a built-in definition or to the hub.
fn elsewhere(name: &Path) -> Result<Located> {
    let Some(text) = name.to_str() else { return Err(not_found(name)) };
    if let Some(builtin) = builtin::find(text) {
        return Ok(Manifest::from(builtin.source()).into());
    }
    let is_missing_file = FILE_EXTENSIONS.contains(&extension(name).as_str()) && text.matches('/').count() == 1;
    match Source::resolve(text, None) {
        Ok(source @ Source::Hub { .. }) if !is_missing_file => Ok(Manifest::from(source).into()),
        Ok(source @ Source::HubGguf { .. }) => Ok(Manifest::from(source).into()),
        Ok(_) => Err(not_found(name)),
        Err(error) => Err(Error::NoSuchModel { name: text.to_owned(), advice: error.to_string() }),
    }
}

/// The built-in definition with this name or hub id.
pub fn find_builtin(name: &str) -> Result<&'static Builtin> {
    builtin::find(name).or_else(|| builtin::describing(&Source::resolve(name, None).ok()?)).ok_or_else(|| {
        let guess =
            most_similar(Path::new(name), builtin_names()).map(|it| format!("did you mean `{}`? ", it.display()));
        Error::NoSuchBuiltin { name: name.to_owned(), advice: guess.unwrap_or_default() + "`dsc models` lists them" }
    })
}

fn on_disk(path: &Path) -> Result<Located> {
    if path.is_dir() {
        let is_project = path.join(MANIFEST_FILE).exists() && !path.join(CONFIG_FILE).exists();
        return if is_project { on_disk(&path.join(MANIFEST_FILE)) } else { Ok(checkpoint_in(path).into()) };
    }
    if gguf::is_gguf(path) {
        return Ok(checkpoint_in(path).into());
    }
    match extension(path).as_str() {
        // Notepad adds `.txt` unless it is told not to.
        "txt" if extension(&path.with_extension("")) == "ir" => Ok(Located::Ir(path.to_owned())),
        "toml" | "txt" => Ok(Manifest::load(path)?.into()),
        "ir" => Ok(Located::Ir(path.to_owned())),
        "json" if !path.ends_with(INDEX_FILE) => {
            Ok(Located::Manifest { manifest: Box::new(checkpoint_in(folder_of(path))), config: Some(path.to_owned()) })
        }
        "json" => Ok(checkpoint_in(folder_of(path)).into()),
        "safetensors" => {
            Checkpoint::ensure_shard(folder_of(path), path)?;
            Ok(checkpoint_in(folder_of(path)).into())
        }
        "bin" | "ckpt" | "pkl" | "pt" | "pth" => {
            Err(CheckpointError::ForeignFormat { file: path.to_owned(), format: "PyTorch pickle" }.into())
        }
        _ => Ok(Located::Artifact(path.to_owned())),
    }
}

fn checkpoint_in(dir: &Path) -> Manifest {
    Source::Folder(dir.to_owned()).into()
}

fn extension(path: &Path) -> String {
    path.extension().and_then(OsStr::to_str).unwrap_or_default().to_ascii_lowercase()
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn not_found(name: &Path) -> Error {
    let listing = "`dsc models` lists the built-in models, and a hub id has the form OWNER/NAME";
    let advice = match nearest(name) {
        Some(nearest) => format!("did you mean `{}`? {listing}", nearest.display()),
        None => format!("check the path; {listing}"),
    };
    Error::NoSuchModel { name: name.display().to_string(), advice }
}

/// The built-in definition, or the entry of the same folder, whose name is most like this one.
fn nearest(name: &Path) -> Option<PathBuf> {
    let entries = fs::read_dir(folder_of(name)).into_iter().flatten().flatten();
    most_similar(name, builtin_names().chain(entries.map(|entry| name.with_file_name(entry.file_name()))))
}

fn builtin_names() -> impl Iterator<Item = PathBuf> {
    builtin::all().into_iter().map(|builtin| PathBuf::from(builtin.name))
}

fn most_similar(name: &Path, candidates: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
    let spelling = |path: &Path| Some(path.file_name()?.to_string_lossy().to_lowercase());
    let wanted = spelling(name)?;
    // A name that only lacks its last words is nearer than one that differs in a digit.
    let similarity = |other: &str| {
        let is_short_for_it = other.strip_prefix(&wanted).is_some_and(|rest| rest.starts_with('-'));
        strsim::jaro_winkler(&wanted, other) + f64::from(u8::from(is_short_for_it))
    };
    candidates
        .filter(|candidate| candidate != name)
        .filter_map(|candidate| Some((similarity(&spelling(&candidate)?), candidate)))
        .filter(|(similarity, _)| *similarity >= SIMILAR_ENOUGH)
        .max_by(|a, b| a.0.total_cmp(&b.0).then_with(|| b.1.cmp(&a.1)))
        .map(|(_, candidate)| candidate)
}
