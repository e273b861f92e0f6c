//! The ways to quantise activations in blocks that share a scale.

use std::fmt;

use dsc_abi::encoding::INT8_BLOCK;

use crate::BlockFloat;

/// The format that [`crate::Op::Quantize`] rounds to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rounding {
    /// The numbers that a cache of this format would hold.
    BlockFloat(BlockFloat),
    /// Whole numbers from -127 to 127 times an f32 scale, for a matmul with weights that
    /// [take them](crate::Type::takes_int8).
    Int8,
}

impl Rounding {
    /// How many numbers share a scale.
    pub fn block(self) -> usize {
        match self {
            Self::BlockFloat(format) => format.columns,
            Self::Int8 => INT8_BLOCK,
        }
    }

    /// Quantises `row` and dequantises it again. A block with a number that is not finite becomes NaN.
    pub fn round(self, row: &[f64]) -> Vec<f64> {
        match self {
            Self::BlockFloat(format) => format.round(row),
            Self::Int8 => row.chunks(INT8_BLOCK).flat_map(round_to_int8).collect(),
        }
    }
}

fn round_to_int8(block: &[f64]) -> impl Iterator<Item = f64> {
    let numbers = block.iter().map(|&number| number as f32);
    // The floor keeps the scale of a block of zeros above zero.
    let largest = numbers.clone().fold(2f32.powi(-64), |largest, number| largest.max(number.abs()));
    let scale = if numbers.clone().all(f32::is_finite) { largest / 127.0 } else { f32::NAN };
    numbers.map(move |number| f64::from((number / scale).round_ties_even() * scale))
}

impl From<BlockFloat> for Rounding {
    fn from(format: BlockFloat) -> Self {
        Self::BlockFloat(format)
    }
}

impl fmt::Display for Rounding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BlockFloat(format) => format.fmt(f),
            Self::Int8 => f.write_str("int8"),
        }
    }
}
