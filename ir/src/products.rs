//! The precisions in which attention can multiply its operands.

use std::fmt;

use dsc_abi::cpu::int16::{KEY_BLOCK, key_scale, value_scale};
use serde::{Deserialize, Serialize};

use crate::Format;

/// The precision that an attention rounds its queries, keys and values to before it multiplies them. Sums stay in f32.
///
/// Below f32, a back end also rounds the weights of the softmax to the same precision. The interpreter does not, since
/// an online softmax holds them relative to the greatest score that it has seen so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Products {
    /// Nothing is rounded.
    #[default]
    F32,
    F16,
    /// Whole numbers of 16 bits, times the powers of two that [`dsc_abi::cpu::int16`] defines.
    Int16,
}

impl Products {
    /// Rounds a query or a key to this precision.
    pub(crate) fn round_key(self, key: &[f64]) -> Vec<f64> {
        let scale = |block: &[f64]| key_scale(block.iter().map(|number| number * number).sum::<f64>() as f32);
        key.chunks(KEY_BLOCK).flat_map(|block| self.round(block, scale(block))).collect()
    }

    /// Rounds a value to this precision.
    pub(crate) fn round_value(self, value: &[f64]) -> Vec<f64> {
        let largest = value.iter().map(|&number| (number as f32).abs()).max_by(f32::total_cmp);
        self.round(value, value_scale(largest.unwrap_or(0.0))).collect()
    }

    fn round(self, numbers: &[f64], int16_scale: f32) -> impl Iterator<Item = f64> {
        let scale = f64::from(int16_scale);
        numbers.iter().map(move |&number| match self {
            Self::F32 => number,
            Self::F16 => Format::F16.round(number),
            Self::Int16 => (Format::F32.round(number) / scale).round_ties_even() * scale,
        })
    }
}

impl fmt::Display for Products {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Int16 => "int16",
        })
    }
}
