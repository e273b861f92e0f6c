//! The header of one GGUF file.
//!
//! After a magic number, a version and two counts come the metadata's keys and values, then a record for each tensor,
//! and from the next multiple of the alignment on, the tensors. All numbers are little-endian. A count is trusted only
//! as far as the file has bytes for it.

use std::path::{Path, PathBuf};

use dsc_abi::encoding::Ggml;
use serde_json::{Map, Value};

use crate::convention::JSON_LIMIT;
use crate::header::Entry;
use crate::{CheckpointError, Dtype};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";

const DEFAULT_ALIGNMENT: u64 = 32;
const MOST_AXES: u32 = 4;

/// The most keys, list items and tensors in one header. The largest published tokenizers take a quarter of that.
const MOST_ITEMS: u64 = 1 << 22;

/// The codes of the two types of value that have no fixed size.
const STRING: u32 = 8;
const LIST: u32 = 9;

/// Types of tensor that ggml has and dsc does not read.
const UNREAD: [(u32, &str); 11] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (24, "I8"),
    (25, "I16"),
    (28, "F64"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

/// Types that only ik_llama.cpp has. It numbers its repacked ones from 200 on.
const OF_IK_LLAMA: [(u32, &str); 18] = [
    (133, "Q6_0"),
    (134, "IQ1_BN"),
    (135, "IQ2_BN"),
    (137, "IQ2_K"),
    (138, "IQ3_K"),
    (139, "IQ4_K"),
    (140, "IQ5_K"),
    (141, "IQ6_K"),
    (144, "IQ4_KS"),
    (145, "IQ2_KS"),
    (146, "IQ4_KSS"),
    (152, "IQ5_KS"),
    (153, "IQ2_KT"),
    (154, "IQ3_KT"),
    (155, "IQ4_KT"),
    (156, "IQ3_KS"),
    (157, "IQ2_KL"),
    (158, "IQ1_KT"),
];

/// How much of a header's metadata is to be read.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// The tokenizer's lists are skipped, as they are nearly all of a header.
    WithoutVocabulary,
    Whole,
}

/// The header of one file of a model.
pub struct Part {
    pub(super) file: PathBuf,
    pub(super) metadata: Map<String, Value>,
    pub(super) entries: Vec<Entry>,
}

impl Part {
    /// Parses the `start` of a file of `len` bytes. It gives `None` if the header goes on beyond that start.
    pub fn parse(file: &Path, start: &[u8], len: u64, reading: Reading) -> Result<Option<Self>, CheckpointError> {
        let file = file.to_owned();
        match (Reader { bytes: start, at: 0, len, items: 0 }).header(reading) {
            Ok((metadata, entries)) => Ok(Some(Self { file, metadata, entries })),
            Err(Stop::Unfinished) => Ok(None),
            Err(Stop::NotGguf) => Err(CheckpointError::NotGguf { file }),
            Err(Stop::Version(version)) => Err(CheckpointError::GgufVersion { file, version }),
            Err(Stop::Damaged(problem)) => Err(CheckpointError::DamagedHeader { file, problem }),
            Err(Stop::EndsInHeader) => Err(CheckpointError::EndsInHeader { file }),
            Err(Stop::Truncated { missing }) => Err(CheckpointError::Truncated { file, missing }),
            Err(Stop::Encoding { name, id }) => {
                Err(CheckpointError::UnknownEncoding { file, name, encoding: unknown_encoding(id) })
            }
        }
    }
}

fn unknown_encoding(id: u32) -> String {
    let name_in = |table: &[(u32, &'static str)]| table.iter().find(|row| row.0 == id).map(|row| row.1);
    match (name_in(&UNREAD), name_in(&OF_IK_LLAMA), id) {
        (Some(name), ..) => name.to_owned(),
        (_, Some(name), _) => format!("ik_llama.cpp's own {name}"),
        (.., 31..=33) => "a Q4_0 that an old llama.cpp repacked for Arm".to_owned(),
        (.., 200..400) => format!("ik_llama.cpp's repacked type {id}"),
        _ => format!("the unknown type {id}"),
    }
}

/// Why a header was not read to its end.
enum Stop {
    Unfinished,
    NotGguf,
    Version(String),
    Damaged(String),
    EndsInHeader,
    Truncated { missing: u64 },
    Encoding { name: String, id: u32 },
}

struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    /// The length of the whole file.
    len: u64,
    /// The items that counts have announced so far.
    items: u64,
}

impl<'a> Reader<'a> {
    fn header(mut self, reading: Reading) -> Result<(Map<String, Value>, Vec<Entry>), Stop> {
        if self.take(MAGIC.len() as u64)? != MAGIC {
            return Err(Stop::NotGguf);
        }
        match self.u32()? {
            2 | 3 => {}
            version if version.trailing_zeros() >= 16 && version > 0 => return Err(Stop::Version("big-endian".into())),
            version => return Err(Stop::Version(format!("version {version}"))),
        }
        let (tensors, keys) = (self.count("tensors")?, self.count("keys")?);
        let mut metadata = Map::new();
        for _ in 0..keys {
            let (key, kind) = (self.string()?, self.u32()?);
            let is_wanted = kind != LIST || reading == Reading::Whole || !key.starts_with("tokenizer.");
            let value = if kind == LIST { self.list(&key, is_wanted)? } else { self.value(&key, kind)? };
            if is_wanted && metadata.insert(key.clone(), value).is_some() {
                return Err(Stop::Damaged(format!("the key `{}` is listed twice", shown(&key))));
            }
        }
        let alignment = match metadata.get("general.alignment") {
            None => DEFAULT_ALIGNMENT,
            Some(stated) => (stated.as_u64().filter(|it| it.is_power_of_two()))
                .ok_or_else(|| Stop::Damaged("`general.alignment` is not a power of two".to_owned()))?,
        };
        let mut entries = Vec::new();
        for _ in 0..tensors {
            entries.push(self.tensor(alignment)?);
        }
        self.place(&mut entries, alignment)?;
        Ok((metadata, entries))
    }

    /// Reads the record of a tensor, whose span counts from the start of the data.
    fn tensor(&mut self, alignment: u64) -> Result<Entry, Stop> {
        let (name, axes) = (self.string()?, self.u32()?);
        let damaged = |problem: String| Stop::Damaged(format!("`{}` {problem}", shown(&name)));
        if !(1..=MOST_AXES).contains(&axes) {
            return Err(damaged(format!("has {axes} axes")));
        }
        // The file lists the innermost extent first.
        let mut shape = (0..axes).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>, Stop>>()?;
        let (id, offset) = (self.u32()?, self.u64()?);
        let dtype = match id {
            0 => Dtype::F32,
            1 => Dtype::F16,
            26 => Dtype::I32,
            27 => Dtype::I64,
            30 => Dtype::Bf16,
            _ => Dtype::Block(Ggml::with_id(id).ok_or_else(|| Stop::Encoding { name: shown(&name), id })?),
        };
        if let Dtype::Block(encoding) = dtype {
            if !shape[0].is_multiple_of(encoding.block_len()) {
                return Err(damaged(format!(
                    "has rows of {} numbers, which are not whole blocks of {dtype}",
                    shape[0]
                )));
            }
            shape[0] /= encoding.block_len();
        }
        shape.reverse();
        let bytes = shape.iter().try_fold(dtype.bytes().expect("the type is known"), |all, &len| all.checked_mul(len));
        let bytes = bytes.ok_or_else(|| damaged(format!("has shape {shape:?}, whose size overflows")))?;
        match (offset as usize).checked_add(bytes).filter(|_| offset.is_multiple_of(alignment)) {
            Some(end) => Ok(Entry { name, dtype, shape, span: offset as usize..end }),
            None => Err(damaged(format!("has the impossible offset {offset}"))),
        }
    }

    /// Makes the spans count from the start of the file, whose header has just ended.
    fn place(&self, entries: &mut [Entry], alignment: u64) -> Result<(), Stop> {
        entries.sort_by_key(|entry| (entry.span.start, entry.span.end));
        if let Some([a, b]) = entries.array_windows().find(|[a, b]| a.span.end > b.span.start) {
            return Err(Stop::Damaged(format!("`{}` and `{}` overlap", shown(&a.name), shown(&b.name))));
        }
        let start = self.at.next_multiple_of(alignment as usize);
        let end = entries.last().map_or(0, |last| last.span.end.saturating_add(start)) as u64;
        if end > self.len {
            return Err(Stop::Truncated { missing: end - self.len });
        }
        entries.iter_mut().for_each(|entry| entry.span = start + entry.span.start..start + entry.span.end);
        Ok(())
    }

    fn list(&mut self, key: &str, is_wanted: bool) -> Result<Value, Stop> {
        let (kind, count, mut items) = (self.u32()?, self.count(&format!("items in `{}`", shown(key)))?, Vec::new());
        for _ in 0..count {
            match (is_wanted, kind) {
                (true, _) => items.push(self.value(key, kind)?),
                (false, STRING) => drop(self.string_bytes()?),
                (false, _) => drop(self.value(key, kind)?),
            }
        }
        Ok(items.into())
    }

    fn value(&mut self, key: &str, kind: u32) -> Result<Value, Stop> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            // Going through the shortest decimal restores the number that `config.json` had, such as 1e-5.
            6 => f32::from_le_bytes(self.array()?).to_string().parse::<f64>().ok().into(),
            7 => (self.array()? != [0]).into(),
            STRING => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => return Err(Stop::Damaged(format!("`{}` has a value of type {kind}", shown(key)))),
        })
    }

    fn count(&mut self, what: &str) -> Result<u64, Stop> {
        let count = self.u64()?;
        self.items = self.items.saturating_add(count);
        match self.items <= MOST_ITEMS {
            true => Ok(count),
            false => {
                Err(Stop::Damaged(format!("it claims {count} {what}, and the limit is {MOST_ITEMS} items in all")))
            }
        }
    }

    fn string(&mut self) -> Result<String, Stop> {
        Ok(String::from_utf8_lossy(self.string_bytes()?).into_owned())
    }

    fn string_bytes(&mut self) -> Result<&'a [u8], Stop> {
        let len = self.u64()?;
        self.take(len)
    }

    fn u32(&mut self) -> Result<u32, Stop> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Stop> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Stop> {
        Ok(self.take(N as u64)?.try_into().expect("so many were taken"))
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8], Stop> {
        let end = count.saturating_add(self.at as u64);
        if end > JSON_LIMIT {
            return Err(Stop::Damaged(format!("it claims {end} bytes or more, and the limit is {JSON_LIMIT}")));
        }
        if end > self.len {
            return Err(Stop::EndsInHeader);
        }
        let taken = self.bytes.get(self.at..end as usize).ok_or(Stop::Unfinished)?;
        self.at = end as usize;
        Ok(taken)
    }
}

/// A name from the file, as a message can show it.
fn shown(name: &str) -> String {
    const MOST_LETTERS: usize = 80;
    name.chars().take(MOST_LETTERS).flat_map(char::escape_debug).collect()
}
