//! GGUF files, which hold a model's configuration and tokenizer as metadata beside its tensors.

mod header;
mod names;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

pub use self::header::{Part, Reading};
pub use self::names::{EXTENSION, is_gguf, models_among, models_in, part_names};
use crate::header::Entry;
use crate::mapped::{self, Mapped};
use crate::{CheckpointError, Dtype};

/// The joined headers of all files of a GGUF model.
pub struct Header {
    /// The first of the files.
    pub file: PathBuf,
    /// The metadata by its dotted keys: numbers, strings, flags and lists of them.
    pub metadata: Map<String, Value>,
    /// The tensors of each file.
    pub(crate) parts: Vec<Vec<Entry>>,
}

impl Header {
    /// Reads the headers of the model that `file` belongs to, which may be split over several files.
    pub fn open(file: &Path, reading: Reading) -> Result<Self, CheckpointError> {
        Ok(map(file, reading)?.0)
    }

    /// Joins the headers of all the files of a model, in order.
    ///
    /// # Panics
    /// If there are none.
    pub fn join(mut parts: Vec<Part>) -> Result<Self, CheckpointError> {
        for (index, Part { file, metadata, .. }) in parts.iter().enumerate() {
            let stated = |key: &str| metadata.get(key).and_then(Value::as_u64).unwrap_or(0);
            let (number, count) = (stated("split.no").saturating_add(1), stated("split.count").max(1));
            if (number, count) != (index as u64 + 1, parts.len() as u64) {
                return Err(CheckpointError::MisnamedPart { file: file.clone(), number, count });
            }
        }
        let (file, metadata) = (parts[0].file.clone(), std::mem::take(&mut parts[0].metadata));
        let header = Self { file, metadata, parts: parts.into_iter().map(|part| part.entries).collect() };
        let (listed, distinct) = (header.parts.iter().map(Vec::len).sum::<usize>(), header.tensors().len());
        let problem = match header.metadata.get("split.tensors.count").and_then(Value::as_u64) {
            _ if distinct < listed => "a tensor is listed twice".to_owned(),
            Some(stated) if stated != listed as u64 => {
                format!("it counts {stated} tensors, and its parts have {listed}")
            }
            _ => return Ok(header),
        };
        Err(CheckpointError::DamagedHeader { file: header.file, problem })
    }

    /// The type and the shape of each tensor, as [`crate::Tensor`] has them.
    pub fn tensors(&self) -> BTreeMap<&str, (&Dtype, &[usize])> {
        self.parts.iter().flatten().map(|entry| (&*entry.name, (&entry.dtype, &*entry.shape))).collect()
    }
}

/// Maps every file of the model that `file` belongs to.
pub(crate) fn map(file: &Path, reading: Reading) -> Result<(Header, Vec<(PathBuf, Mapped)>), CheckpointError> {
    let paths = match file.file_name().and_then(|name| name.to_str()) {
        Some(name) => part_names(name).into_iter().map(|name| file.with_file_name(name)).collect(),
        None => vec![file.to_owned()],
    };
    let (mut parts, mut files, count) = (Vec::new(), Vec::new(), paths.len());
    for path in paths {
        let bytes = mapped::map(&path).map_err(|error| match error {
            CheckpointError::MissingFile { file } => CheckpointError::MissingPart { file, count },
            other => other,
        })?;
        parts.push(Part::parse(&path, &bytes, bytes.len() as u64, reading)?.expect("the whole file is at hand"));
        files.push((path, bytes));
    }
    Ok((Header::join(parts)?, files))
}
