//! The errors of opening and reading a checkpoint.

use std::io;
use std::path::PathBuf;

use dsc_abi::encoding::Ggml;
use miette::Diagnostic;
use thiserror::Error;

use crate::convention::{INDEX_FILE, JSON_LIMIT, SINGLE_FILE};

/// Why a checkpoint cannot be opened, or lacks what a model needs.
#[derive(Debug, Error, Diagnostic)]
#[non_exhaustive]
pub enum CheckpointError {
    #[error("cannot read {path}: {cause}")]
    #[diagnostic(help("check the path and its permissions"))]
    Unreadable { path: PathBuf, cause: io::Error },

    #[error("{dir} has neither {SINGLE_FILE} nor {INDEX_FILE}")]
    #[diagnostic(help("name the folder that holds the model's weights"))]
    NoWeights { dir: PathBuf },

    #[error("{dir} has {found}, but neither {SINGLE_FILE} nor {INDEX_FILE}")]
    #[diagnostic(help("fetch the index that lists the shards or, if one file holds the model, name it {SINGLE_FILE}"))]
    NoIndex { dir: PathBuf, found: String },

    #[error("{file} is a {format} file, and only safetensors and GGUF checkpoints can be read")]
    #[diagnostic(help("download the model's safetensors release"))]
    ForeignFormat { file: PathBuf, format: &'static str },

    #[error("{dir} has the GGUF models {}", files.join(", "))]
    #[diagnostic(help("name the file of the one to use"))]
    WhichGguf { dir: PathBuf, files: Vec<String> },

    #[error("{file} is a GGUF file under the name of a safetensors file")]
    #[diagnostic(help("rename it to end in .gguf"))]
    MisnamedGguf { file: PathBuf },

    #[error("{file} does not start as a GGUF file does")]
    #[diagnostic(help("it may be a web page or another format under this name; fetch it again"))]
    NotGguf { file: PathBuf },

    #[error("{file} is a {version} GGUF file")]
    #[diagnostic(help("dsc reads versions 2 and 3, in little-endian order"))]
    GgufVersion { file: PathBuf, version: String },

    #[error("{file} ends within its header")]
    #[diagnostic(help("the download was cut off, or the header is damaged; fetch this file again"))]
    EndsInHeader { file: PathBuf },

    #[error("{file} is missing{}", if *count > 1 { format!(", which is one of the model's {count} parts") } else { String::new() })]
    #[diagnostic(help("check the path; all parts of a split model have to be in one folder"))]
    MissingPart { file: PathBuf, count: usize },

    #[error("{file} says that it is part {number} of {count}, and its name does not")]
    #[diagnostic(help("fetch every part, and keep the ends of their names, as in NAME-00001-of-00003.gguf"))]
    MisnamedPart { file: PathBuf, number: u64, count: u64 },

    #[error("{file} stores `{name}` as {encoding}, which dsc does not read")]
    #[diagnostic(help("choose a file whose encodings are among F32, F16, BF16, {}", ggml_names()))]
    UnknownEncoding { file: PathBuf, name: String, encoding: String },

    #[error("{file} {sign}, so this checkpoint is stored as {scheme}, which dsc does not read")]
    #[diagnostic(help("use the release that it was made from; `--weights q8` or `q4` quantises that"))]
    ForeignScheme { file: PathBuf, sign: String, scheme: String },

    #[error("{file} describes a PEFT adapter, such as LoRA, which dsc does not apply")]
    #[diagnostic(help(
        "merge it into the weights with peft's `merge_and_unload`; to run the weights without it, remove this file"
    ))]
    Adapter { file: PathBuf },

    #[error("{file} is not part of the checkpoint in its folder, which is given by {listing}")]
    #[diagnostic(help("name the folder; or, to use this file, put it in a folder of its own as {SINGLE_FILE}"))]
    StrayFile { file: PathBuf, listing: &'static str },

    #[error("{file} is missing")]
    #[diagnostic(help("the checkpoint is incomplete; fetch this file"))]
    MissingFile { file: PathBuf },

    #[error("{file} is a symbolic link to {target}, which is missing")]
    #[diagnostic(help("fetch this file again; to copy a folder out of the hub's cache, use `cp -rL`"))]
    BrokenLink { file: PathBuf, target: PathBuf },

    #[error("{file} is empty")]
    #[diagnostic(help("the download was cut off; fetch this file again"))]
    Empty { file: PathBuf },

    #[error("{file} is a Git LFS pointer, not the file that it stands for")]
    #[diagnostic(help("install Git LFS and run `git lfs pull` in that folder"))]
    LfsPointer { file: PathBuf },

    #[error("{file} is {} shorter than its header says", size(*missing))]
    #[diagnostic(help("the download was cut off; fetch this file again"))]
    Truncated { file: PathBuf, missing: u64 },

    #[error("{file} is {} longer than its header says", size(*extra))]
    #[diagnostic(help("the file is damaged; fetch it again"))]
    Overlong { file: PathBuf, extra: u64 },

    #[error("{file} can no longer be read, as it has been written to since it was opened")]
    #[diagnostic(help("start again once it is whole; to change it during a run, rename a new file over it"))]
    Changed { file: PathBuf },

    #[error("{file} claims a header of {claimed} bytes, and the limit is {}", size(JSON_LIMIT))]
    #[diagnostic(help("this is not a safetensors file, or it is damaged; fetch it again"))]
    HeaderTooLarge { file: PathBuf, claimed: u64 },

    #[error("the header of {file} is damaged: {problem}")]
    #[diagnostic(help("fetch this file again"))]
    DamagedHeader { file: PathBuf, problem: String },

    #[error("{file} is damaged: {problem}")]
    #[diagnostic(help("fetch this file again"))]
    DamagedIndex { file: PathBuf, problem: String },

    #[error("{file} puts `{name}` in `{shard}`, which is not a file inside its folder")]
    #[diagnostic(help("an index may name shards only by relative paths without `..`"))]
    OutsideFolder { file: PathBuf, name: String, shard: String },

    #[error("{file} has no tensor `{name}`, though the index puts it there")]
    #[diagnostic(help("the index and the shards may come from different revisions; fetch them again"))]
    NotInShard { file: PathBuf, name: String },

    #[error("{file} has no tensor `{name}`")]
    #[diagnostic(help("check that the weights and the configuration belong to the same model"))]
    MissingTensor { file: PathBuf, name: String },
}

impl CheckpointError {
    /// Whether the checkpoint is undamaged, but was quantised or adapted by a tool whose output dsc does not read.
    pub fn is_foreign(&self) -> bool {
        matches!(self, Self::ForeignScheme { .. } | Self::Adapter { .. })
    }
}

fn ggml_names() -> String {
    Ggml::ALL.iter().map(|encoding| encoding.label()).collect::<Vec<_>>().join(", ")
}

/// Formats a byte count in the largest unit that leaves two digits or more.
fn size(bytes: u64) -> String {
    let units = [(1_000_000_000, "GB"), (1_000_000, "MB"), (1_000, "kB")];
    match units.into_iter().find(|(unit, _)| bytes >= 10 * unit) {
        Some((unit, symbol)) => format!("{:.0} {symbol}", bytes as f64 / unit as f64),
        None if bytes == 1 => "1 byte".to_owned(),
        None => format!("{bytes} bytes"),
    }
}
