//! The names of GGUF files. A split model is `NAME-00001-of-00003.gguf` and so on.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::header::MAGIC;

pub const EXTENSION: &str = ".gguf";

const DIGITS: usize = 5;

/// The prefixes of the files that hold drafters or importance matrices. Like vision towers, they lie beside a model
/// without being one.
const COMPANIONS: [&str; 5] = ["mtp-", "dspark-", "dflash-", "eagle3-", "imatrix"];

/// Whether `path` is named as a GGUF file, or starts as one.
pub fn is_gguf(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    let is_named = stem(&path.to_string_lossy()).is_some() && !path.is_dir();
    is_named
        || path.is_file() && File::open(path).and_then(|mut it| it.read_exact(&mut start)).is_ok() && start == *MAGIC
}

fn stem(name: &str) -> Option<&str> {
    let (stem, extension) = name.split_at_checked(name.len().checked_sub(EXTENSION.len())?)?;
    extension.eq_ignore_ascii_case(EXTENSION).then_some(stem)
}

/// The name of a split model without its numbers, and how many parts it has.
fn split(name: &str) -> Option<(&str, usize)> {
    let parse = |digits: &str| digits.parse::<usize>().ok().filter(|number| format!("{number:0DIGITS$}") == digits);
    let (rest, count) = stem(name)?.rsplit_once("-of-")?;
    let (model, number) = rest.rsplit_once('-')?;
    let count = parse(count).filter(|_| count.len() == DIGITS)?;
    (1..=count).contains(&parse(number)?).then_some((model, count))
}

/// The names of all files of the model that `name` belongs to, in order.
pub fn part_names(name: &str) -> Vec<String> {
    let Some((model, count)) = split(name) else { return vec![name.to_owned()] };
    let extension = &name[name.len() - EXTENSION.len()..];
    (1..=count).map(|number| format!("{model}-{number:0DIGITS$}-of-{count:0DIGITS$}{extension}")).collect()
}

/// The models among `files`, sorted. Each is given as its name without part numbers or extension, and one of its files.
pub fn models_among<'a>(files: impl IntoIterator<Item = &'a str>) -> Vec<(&'a str, &'a str)> {
    let is_model = |file: &&str| {
        let name = file.rsplit('/').next().unwrap_or_default();
        !name.starts_with('.')
            && !name.ends_with("imatrix.gguf")
            && !name.contains("mmproj")
            && !COMPANIONS.iter().any(|start| name.starts_with(start))
    };
    let named = |file| Some((split(file).map(|(model, _)| model).or(stem(file))?, file));
    let mut models: Vec<_> = files.into_iter().filter(is_model).filter_map(named).collect();
    models.sort_unstable();
    models.dedup_by_key(|&mut (model, _)| model);
    models
}

/// One file of each model in `dir`.
pub fn models_in(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    models_among(names.iter().map(String::as_str)).into_iter().map(|(_, file)| dir.join(file)).collect()
}
