//! Names of repositories, commits, blobs and files. They come from the user or the server and become paths in the
//! cache, so each is validated once, here.

use std::fmt;

/// A repository's name: `OWNER/NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoId(String);

impl RepoId {
    /// Reads `OWNER/NAME`, or the address of the repository's front page on huggingface.co.
    pub fn parse(text: &str) -> Option<RepoId> {
        let id = match page_path(text) {
            Some(path) => path.strip_suffix("/tree/main").unwrap_or(path),
            None => text,
        };
        let is_word = |part: &str| {
            is_plain(part) && !part.starts_with(['-', '.']) && !part.ends_with(['-', '.']) && !part.contains("--")
        };
        let (owner, name) = id.split_once('/')?;
        (is_word(owner) && is_word(name)).then(|| RepoId(id.to_owned()))
    }

    /// The name of the repository's folder in the cache. No part has `--` in it, so no two ids share a folder.
    pub(crate) fn folder_name(&self) -> String {
        format!("models--{}", self.0.replace('/', "--"))
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// What follows the host in an address on the hub's website.
fn page_path(address: &str) -> Option<&str> {
    let address = address.strip_prefix("https://").or(address.strip_prefix("http://")).unwrap_or(address);
    let (host, rest) = address.split_once('/')?;
    let path = rest.split(['?', '#']).next()?.trim_end_matches('/');
    matches!(host, "huggingface.co" | "www.huggingface.co" | "hf.co").then_some(path)
}

/// A full Git commit hash.
#[derive(Clone, Debug)]
pub(crate) struct Commit(String);

impl Commit {
    pub(crate) fn parse(text: &str) -> Option<Commit> {
        is_hash(text, 40).then(|| Commit(text.to_ascii_lowercase()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

/// The hub's name for a file's contents, and so the name of its blob.
#[derive(Clone, Debug)]
pub(crate) struct Etag(String);

impl Etag {
    pub(crate) fn parse(header: &str) -> Option<Etag> {
        let tag = header.trim_start_matches("W/").trim_matches('"');
        (is_plain(tag) && !tag.contains('.')).then(|| Etag(tag.to_owned()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the tag is a hexadecimal hash of this many `digits`.
    pub(crate) fn is_hash(&self, digits: usize) -> bool {
        is_hash(&self.0, digits)
    }
}

/// Whether `text` is a revision that is safe to use as a path within the cache's `refs` folder. The rules are close to
/// Git's.
pub(crate) fn is_revision(text: &str) -> bool {
    text.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
        && !text.contains(|c: char| c == '\\' || c.is_whitespace() || c.is_control())
}

/// Whether a file that the hub lists would stay inside its snapshot.
pub(crate) fn is_inner_path(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | ".."))
        && !path.contains(|c: char| c == '\\' || c.is_control())
}

fn is_plain(text: &str) -> bool {
    (1..=96).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !text.contains("..")
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_and_addresses_name_a_repository() {
        for text in ["a-i/V3.2", "hf.co/a-i/V3.2/", "https://huggingface.co/a-i/V3.2/tree/main?x=1"] {
            assert_eq!(RepoId::parse(text).unwrap().folder_name(), "models--a-i--V3.2");
        }
    }

    #[test]
    fn paths_and_other_revisions_do_not() {
        for text in ["", "a", "a/", "/a", "./a", "../a", "~/a", "a/b/c", "a--b/c", "a/b c", "hf.co/a/b/tree/v2"] {
            assert_eq!(RepoId::parse(text), None, "{text}");
        }
    }
}
