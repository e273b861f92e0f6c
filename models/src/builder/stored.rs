//! How a checkpoint stores its tensors: what the configuration suggests, and what its headers show.

use dsc_ir::{BlockFloat, Encoding, Format, Ggml, Scale, WeightRef};
use serde::{Deserialize, Serialize};

use crate::gguf::{Dialect, GgufLayout};
use crate::keys::Quantization;

/// The storage of a tensor as a checkpoint's header shows it, which may differ from what its configuration suggests.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum StoredAs {
    F32,
    F16,
    Bf16,
    I32,
    /// The tensor has the expected encoding, but with f32 scales.
    F32Scales,
    E8m0Scales,
    Blocks(Ggml),
}

impl StoredAs {
    /// The actual format of a tensor that was `expected` to have another. It stays `expected` if the type that was
    /// found cannot stand in for that.
    pub fn in_place_of(self, expected: Format) -> Format {
        let with_scales =
            |scale| expected.block_float().map_or(expected, |format| BlockFloat { scale, ..format }.into());
        match (self, expected) {
            (Self::I32, Format::I64) => Format::I32,
            (Self::I32, _) | (_, Format::I32 | Format::I64) => expected,
            (Self::F32, _) => Format::F32,
            (Self::F16, _) => Format::F16,
            (Self::Bf16, _) => Format::Bf16,
            (Self::Blocks(encoding), _) => Format::Encoded(Encoding::Ggml(encoding)),
            (Self::F32Scales, _) => with_scales(Scale::F32),
            (Self::E8m0Scales, _) => with_scales(Scale::E8M0),
        }
    }
}

/// What is known of how a checkpoint stores its tensors.
#[derive(Clone, Copy)]
pub struct Stored<'f> {
    /// The format of the tensors that are not encoded.
    pub(crate) plain: Format,
    pub(crate) quantization: Option<Quantization>,
    /// The suffix that replaces `weight` in an encoded matrix's name to give the name of its scales.
    pub(crate) scales: &'static str,
    /// The converter's choices and the family's names, if the checkpoint is a GGUF file.
    pub(crate) gguf: Option<(GgufLayout, &'static Dialect)>,
    /// Looks up, by name, a tensor that is stored otherwise than the configuration suggests.
    pub(crate) found: &'f dyn Fn(&str) -> Option<StoredAs>,
}

impl Stored<'_> {
    /// A checkpoint whose tensors are all in one format.
    pub fn all(plain: Format) -> Self {
        Self { plain, quantization: None, scales: "", gguf: None, found: &|_| None }
    }

    pub(super) fn format(&self, name: &str, expected: Format) -> Format {
        (self.found)(name).map_or(expected, |found| found.in_place_of(expected))
    }

    pub(super) fn reference(&self, name: String, format: Format) -> WeightRef {
        let has_scales = format.has_scale_plane();
        let scales = has_scales.then(|| name.trim_end_matches("weight").to_owned() + self.scales);
        WeightRef { name, scales, slice: None }
    }
}
