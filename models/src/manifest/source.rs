//! Where a checkpoint comes from: a folder or the hub.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use percent_encoding::percent_decode_str;

use super::document::Document;
use super::{ManifestError, ValueError, builtin};

const DEFAULT_REVISION: &str = "main";

/// The place of a model's weights and tokenizer.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Source {
    /// A local folder or GGUF file. It need not exist: a complete `[architecture]` compiles without it.
    Folder(PathBuf),
    /// A repository `owner/name`, at a branch, tag or commit.
    Hub { id: String, revision: String },
    /// One GGUF model of a repository. `choice` is its quantisation, as in `Q4_K_M`, or the path of one of its files.
    HubGguf { id: String, revision: String, choice: String },
}

impl Source {
    /// Interprets a path (relative to `base`, or starting with `~`), a hub id or a huggingface.co address.
    ///
    /// `owner/name` and `owner/name:QUANT` are paths if they exist under `base`, and are on the hub otherwise.
    pub fn resolve(text: &str, base: Option<&Path>) -> Result<Self, ValueError> {
        let expected = |what: &str| ValueError { expected: what.to_owned() };
        let text = text.trim();
        if text.is_empty() {
            return Err(expected("a hub id or a folder"));
        }
        let address = text.split_once("://").map(|(_, address)| address);
        let on_hub = ["huggingface.co/", "www.huggingface.co/", "hf.co/"]
            .iter()
            .find_map(|host| address.unwrap_or(text).strip_prefix(host));
        if address.is_some() || on_hub.is_some() {
            return on_hub.and_then(Self::from_page).ok_or_else(|| expected("a model's address on huggingface.co"));
        }
        if let Ok(rest) = Path::new(text).strip_prefix("~") {
            let home =
                std::env::home_dir().ok_or_else(|| expected("a path without `~`, as there is no home folder"))?;
            return Ok(Self::Folder(home.join(rest)));
        }
        let path = base.unwrap_or(Path::new("")).join(text);
        let on_hub = Self::on_hub(text, DEFAULT_REVISION).filter(|_| !(base.is_some() && path.exists()));
        Ok(on_hub.unwrap_or_else(|| Self::Folder(path.components().collect())))
    }

    /// Parses `owner/name` or `owner/name:choice`.
    fn on_hub(name: &str, revision: &str) -> Option<Self> {
        let (id, choice) = name.split_once(':').map_or((name, None), |(id, choice)| (id, Some(choice.to_owned())));
        let (id, revision) = (is_hub_id(id).then(|| id.to_owned())?, revision.replace("%2F", "/"));
        Some(match choice {
            None => Self::Hub { id, revision },
            Some(choice) if choice.is_empty() => return None,
            Some(choice) => Self::HubGguf { id, revision, choice },
        })
    }

    /// Parses the path in the address of a model's page, of its file list or of one of its files.
    fn from_page(path: &str) -> Option<Self> {
        let decoded = |part| percent_decode_str(part).decode_utf8().ok();
        let parts = path.split(['?', '#']).next()?.split('/').filter(|part| !part.is_empty()).map(decoded);
        let parts = parts.collect::<Option<Vec<_>>>()?;
        let parts = Vec::from_iter(parts.iter().map(|part| &**part));
        match parts[..] {
            [owner, name] => Self::on_hub(&format!("{owner}/{name}"), DEFAULT_REVISION),
            [owner, name, "blob" | "resolve", revision, .., file] if file.ends_with(".gguf") => {
                Self::on_hub(&format!("{owner}/{name}:{}", parts[4..].join("/")), revision)
            }
            [owner, name, "tree" | "blob" | "resolve", revision, ..] => {
                Self::on_hub(&format!("{owner}/{name}"), revision)
            }
            _ => None,
        }
    }

    pub(super) fn read(document: &Document, folder: Option<&Path>) -> Result<Option<Self>, ManifestError> {
        let mut source = match document.get("model", "source") {
            Some(entry) => {
                let text = entry.text()?;
                match (Self::resolve(text, folder).map_err(|error| entry.invalid(error.expected))?, builtin::find(text))
                {
                    (Self::Folder(path), Some(builtin)) if !path.exists() => Some(builtin.source()),
                    (source, _) => Some(source),
                }
            }
            None => None,
        };
        if let Some(entry) = document.get("model", "revision") {
            match (&mut source, entry.text()?.trim()) {
                (_, "") => return Err(entry.invalid("a branch, a tag or a commit")),
                (Some(Self::Hub { revision, .. } | Self::HubGguf { revision, .. }), stated)
                    if revision == DEFAULT_REVISION || revision == stated =>
                {
                    *revision = stated.to_owned();
                }
                (Some(Self::Hub { revision, .. } | Self::HubGguf { revision, .. }), _) => {
                    return Err(entry.invalid(format!("\"{revision}\", which the address in `source` names")));
                }
                // The default revision is harmless beside a folder, where it is left over from when the source was a
                // hub id.
                (_, DEFAULT_REVISION) => {}
                _ => return Err(entry.invalid("left out unless `source` is a hub id")),
            }
        }
        Ok(source)
    }
}

fn is_hub_id(text: &str) -> bool {
    let is_name = |name: &str| {
        !name.is_empty()
            && !name.starts_with(['.', '-'])
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Hub { id, revision } if revision == DEFAULT_REVISION => f.pad(id),
            Self::Hub { id, revision } => f.pad(&format!("{id} at {revision}")),
            Self::HubGguf { id, revision, choice } => {
                Self::Hub { id: format!("{id}:{choice}"), revision: revision.clone() }.fmt(f)
            }
        }
    }
}
