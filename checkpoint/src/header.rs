//! The header of one safetensors file.
//!
//! A file is a little-endian `u64` length, that many bytes of JSON, and then the data, which the JSON's offsets
//! count from. The `safetensors` crate's own reader refuses a whole file over one type that it does not know, and
//! cannot say how much of a file is missing, so the header is read here.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use serde::de::value::{self, StrDeserializer};
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::convention::JSON_LIMIT;
use crate::{CheckpointError, Dtype};

/// One tensor of a file.
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    /// Where the elements lie, counted from the start of the file.
    pub(crate) span: Range<usize>,
}

/// The tensors of the file whose contents are `bytes`, sorted by name, and its metadata. Only the header is touched.
pub(crate) fn parse(path: &Path, bytes: &[u8]) -> Result<(Vec<Entry>, Value), CheckpointError> {
    let file = || path.to_owned();
    let damaged = |problem: String| CheckpointError::DamagedHeader { file: file(), problem };

    let Some((prefix, rest)) = bytes.split_first_chunk::<8>() else {
        return Err(damaged("the file is shorter than a header's 8-byte length".to_owned()));
    };
    let claimed = u64::from_le_bytes(*prefix);
    if claimed > JSON_LIMIT {
        return Err(match prefix {
            [b'G', b'G', b'U', b'F', ..] => CheckpointError::MisnamedGguf { file: file() },
            // These bytes start a zip archive or, from before PyTorch 1.6, a bare pickle.
            [b'P', b'K', 3, 4, ..] | [0x80, 2, ..] => {
                CheckpointError::ForeignFormat { file: file(), format: "PyTorch pickle" }
            }
            _ => CheckpointError::HeaderTooLarge { file: file(), claimed },
        });
    }
    let Some(json) = rest.get(..claimed as usize) else {
        return Err(CheckpointError::Truncated { file: file(), missing: claimed - rest.len() as u64 });
    };

    let data_start = prefix.len() + json.len();
    let Header { records, metadata } = serde_json::from_slice(json).map_err(|error| damaged(error.to_string()))?;
    let entries = records.into_iter().map(|(name, record)| record.into_entry(name, data_start));
    let mut entries = entries.collect::<Result<Vec<_>, _>>().map_err(damaged)?;

    entries.sort_by_key(|entry| (entry.span.start, entry.span.end));
    if let Some([a, b]) = entries.array_windows().find(|[a, b]| a.span.end > b.span.start) {
        return Err(damaged(format!("`{}` and `{}` overlap", a.name, b.name)));
    }
    let end = entries.last().map_or(data_start, |entry| entry.span.end);
    if end > bytes.len() {
        return Err(CheckpointError::Truncated { file: file(), missing: (end - bytes.len()) as u64 });
    }
    if end < bytes.len() {
        return Err(CheckpointError::Overlong { file: file(), extra: (bytes.len() - end) as u64 });
    }

    entries.sort_by(|a, b| a.name.cmp(&b.name));
    if let Some([twice, _]) = entries.array_windows().find(|[a, b]| a.name == b.name) {
        return Err(damaged(format!("`{}` is listed twice", twice.name)));
    }
    Ok((entries, metadata))
}

/// The header's record of one tensor, not yet checked.
#[derive(Deserialize)]
#[serde(expecting = "an object with `dtype`, `shape` and `data_offsets`")]
struct Record {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

impl Record {
    fn into_entry(self, name: String, data_start: usize) -> Result<Entry, String> {
        let Record { dtype, shape, data_offsets: [start, end] } = self;
        let dtype = Dtype::named(dtype);
        if start > end || end.checked_add(data_start).is_none() {
            return Err(format!("`{name}` has the impossible offsets [{start}, {end}]"));
        }
        let Some(elements) = shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent)) else {
            return Err(format!("`{name}` has shape {shape:?}, whose size overflows"));
        };
        if let Some(bits) = element_bits(&dtype) {
            let (needed, found) = ((elements as u128 * bits as u128).div_ceil(8), end - start);
            if needed != found as u128 {
                return Err(format!("`{name}` has {found} bytes, but {dtype} {shape:?} takes {needed}"));
            }
        }
        Ok(Entry { name, dtype, shape, span: data_start + start..data_start + end })
    }
}

/// A header's records in the order in which they were written. They are a list, since a map would hide repeated names.
#[derive(Default)]
struct Header {
    records: Vec<(String, Record)>,
    metadata: Value,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Header, D::Error> {
        deserializer.deserialize_map(Header::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Header;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Header, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                self.metadata = map.next_value()?;
            } else {
                let record = map.next_value().map_err(|error| de::Error::custom(format!("`{name}`: {error}")))?;
                self.records.push((name, record));
            }
        }
        Ok(self)
    }
}

/// The width of one element, if the safetensors format defines this type or it is a GGUF block, as bundles have.
fn element_bits(dtype: &Dtype) -> Option<usize> {
    if let Dtype::Block(encoding) = dtype {
        return Some(8 * encoding.block_bytes());
    }
    let dtype = safetensors::Dtype::deserialize(StrDeserializer::<value::Error>::new(dtype.name())).ok()?;
    Some(dtype.bitsize())
}
