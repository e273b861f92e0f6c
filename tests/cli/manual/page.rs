//! Reads the manual's Markdown files, and finds their code blocks.

use std::fs;
use std::path::{Path, PathBuf};

pub(super) fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// One Markdown file.
pub(super) struct Page {
    /// The file's path within the repository.
    pub(super) name: String,
    pub(super) text: String,
}

/// A fenced block of code.
pub(super) struct Block<'a> {
    /// The prose between the previous block and this one.
    pub(super) before: &'a str,
    pub(super) language: &'a str,
    pub(super) code: &'a str,
}

impl Page {
    pub(super) fn read(name: &str) -> Self {
        Self { name: name.into(), text: fs::read_to_string(repository(name)).expect(name) }
    }

    pub(super) fn all() -> Vec<Self> {
        let files = fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names = Vec::from_iter(files.map(|file| format!("docs/{}", file.display())));
        names.retain(|name| name.ends_with(".md"));
        names.sort();
        names.extend(["README.md", "ARCHITECTURE.md", "CHANGELOG.md"].map(str::to_owned));
        names.iter().map(|name| Self::read(name)).collect()
    }

    pub(super) fn blocks(&self) -> Vec<Block<'_>> {
        let pieces = Vec::from_iter(self.text.split("```"));
        let pairs = pieces.as_chunks().0.iter().map(|&[before, fenced]| {
            let (language, code) = fenced.split_once('\n').expect(&self.name);
            Block { before, language, code }
        });
        pairs.collect()
    }

    pub(super) fn blocks_in(&self, language: &str) -> impl Iterator<Item = Block<'_>> {
        self.blocks().into_iter().filter(move |block| block.language == language)
    }

    /// The text outside the blocks of code.
    pub(super) fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }
}
