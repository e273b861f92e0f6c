//! How a checkpoint stores its tensors: what the configuration suggests, and what its headers show.

use dsc_ir::{Format, Named, Scale, Scaled};
use serde::{Deserialize, Serialize};

use crate::config::Quantization;

/// How a tensor turned out to be stored.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub enum Found {
    F32,
    F16,
    Bf16,
    I32,
    /// Packed as expected, but with scales of this type.
    F32Scales,
    E8m0Scales,
}

impl Found {
    /// The format of a tensor that was `expected` to have another. That stays if this cannot stand for it.
    pub fn in_place_of(self, expected: Format) -> Format {
        match (self, expected) {
            (Self::I32, Format::I64) => Format::I32,
            (_, Format::I32 | Format::I64) => expected,
            (Self::F32, _) => Format::F32,
            (Self::F16, _) => Format::F16,
            (Self::Bf16, _) => Format::Bf16,
            (Self::F32Scales, Format::Scaled(scaled)) => Format::Scaled(Scaled { scale: Scale::F32, ..scaled }),
            (Self::E8m0Scales, Format::Scaled(scaled)) => Format::Scaled(Scaled { scale: Scale::E8M0, ..scaled }),
            (Self::I32 | Self::F32Scales | Self::E8m0Scales, _) => expected,
        }
    }
}

/// The tensor of the checkpoint that the `quantized` weight is made from.
pub fn original_name(quantized: &Named) -> &str {
    quantized.name.rsplit_once('.').map_or(&quantized.name, |(original, _)| original)
}

/// What is known of a checkpoint.
#[derive(Clone, Copy)]
pub struct Stored<'f> {
    /// For tensors that are not packed.
    pub(crate) plain: Format,
    pub(crate) quantization: Option<Quantization>,
    /// Takes the place of `weight` in the name of a packed matrix's scales.
    pub(crate) scales: &'static str,
    /// For tensors that are stored otherwise.
    pub(crate) found: &'f dyn Fn(&str) -> Option<Found>,
}

impl Stored<'_> {
    /// A checkpoint whose tensors are all in one format.
    pub fn all(plain: Format) -> Self {
        Self { plain, quantization: None, scales: "", found: &|_| None }
    }

    pub(super) fn format(&self, name: &str, expected: Format) -> Format {
        (self.found)(name).map_or(expected, |found| found.in_place_of(expected))
    }

    pub(super) fn named(&self, name: String, format: Format) -> Named {
        if let Format::Scaled(scaled) = format
            && scaled.is_quantized()
        {
            let name = format!("{name}.q{}", scaled.code.bits());
            return Named { scales: Some(format!("{name}_scales")), name };
        }
        Named { scales: format.is_packed().then(|| name.trim_end_matches("weight").to_owned() + self.scales), name }
    }
}
