//! Reads `model.safetensors.index.json`, which says which shard holds each tensor.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::convention::JSON_LIMIT;
use crate::{CheckpointError, mapped};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Deserialize)]
#[serde(expecting = "an object with a `weight_map`")]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The shards that the index at `file` names, sorted. Each is a `/`-separated path that stays inside the folder.
pub fn shard_names(file: &Path) -> Result<Vec<String>, CheckpointError> {
    Ok(read(file)?.into_keys().collect())
}

/// The sorted tensor names of each shard.
pub(crate) fn read(file: &Path) -> Result<BTreeMap<String, Vec<String>>, CheckpointError> {
    let damaged = |problem: String| CheckpointError::DamagedIndex { file: file.to_owned(), problem };
    let bytes = mapped::map(file)?;
    if bytes.len() as u64 > JSON_LIMIT {
        return Err(damaged(format!("it has {} bytes, and the limit is {JSON_LIMIT}", bytes.len())));
    }
    if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        return Err(damaged("it was saved as UTF-16, not UTF-8".to_owned()));
    }
    let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
    let index: Index = serde_json::from_slice(json).map_err(|error| damaged(error.to_string()))?;
    if index.weight_map.is_empty() {
        return Err(damaged("its `weight_map` is empty".to_owned()));
    }

    let mut shards = BTreeMap::<String, Vec<String>>::new();
    for (name, shard) in index.weight_map {
        match confined(&shard) {
            Some(path) => shards.entry(path).or_default().push(name),
            None => return Err(CheckpointError::OutsideFolder { file: file.to_owned(), name, shard }),
        }
    }
    Ok(shards)
}

/// Normalises a relative path, or gives `None` if it could leave the folder on some platform.
///
/// Only the text is judged: the files of a folder in the hub's cache are all links that lead out of it.
fn confined(path: &str) -> Option<String> {
    let parts: Vec<&str> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let escapes = path.starts_with('/') || path.contains(['\\', ':']) || parts.contains(&"..");
    (!escapes && !parts.is_empty()).then(|| parts.join("/"))
}
