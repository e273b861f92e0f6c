//! The encodings of GGUF files, which the ggml library defined.
//!
//! Each keeps a block's scales among its codes, so a matrix is one plane. Their numbers are defined in f32, and the
//! reference decoders round as ggml's do.

pub mod grids;
mod i_quants;
mod k_quants;
mod small;

use half::f16;
use serde::{Deserialize, Serialize};

pub use self::small::{IQ4_LEVELS, MXFP4_LEVELS};
use super::{Declaration, Geometry, Plane};
use crate::Dtype;

/// Declares [`Ggml`]. A row gives a type's name and number in GGUF, how many numbers and bytes its block has, where its
/// [`Factors`] are, and the function that gives one number of a block.
macro_rules! types {
    ($($variant:ident $name:literal = $id:literal: $len:literal in $bytes:literal, $factors:expr, $number:path;)+) => {
        /// An encoding of GGUF files.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Ggml {
            $($variant,)+
        }

        impl Ggml {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            const fn facts(self) -> &'static Facts {
                use Factors::*;
                match self {
                    $(Self::$variant => &const {
                        let dtypes = &[Dtype::Block(Self::$variant)];
                        Facts { name: $name, id: $id, len: $len, bytes: $bytes, dtypes, factors: $factors, number: $number }
                    },)+
                }
            }
        }
    };
}

types! {
    Q4_0 "Q4_0" = 2: 32 in 18, Scale(0), small::q4_0;
    Q4_1 "Q4_1" = 3: 32 in 20, WithMinimum(0, -7.5), small::q4_1;
    Q5_0 "Q5_0" = 6: 32 in 22, Scale(0), small::q5_0;
    Q5_1 "Q5_1" = 7: 32 in 24, WithMinimum(0, -15.5), small::q5_1;
    Q8_0 "Q8_0" = 8: 32 in 34, Scale(0), small::q8_0;
    Q2K "Q2_K" = 10: 256 in 84, WithMinimum(80, 1.5), k_quants::q2;
    Q3K "Q3_K" = 11: 256 in 110, Scale(108), k_quants::q3;
    Q4K "Q4_K" = 12: 256 in 144, WithMinimum(0, 7.5), k_quants::q4;
    Q5K "Q5_K" = 13: 256 in 176, WithMinimum(0, 15.5), k_quants::q5;
    Q6K "Q6_K" = 14: 256 in 210, Scale(208), k_quants::q6;
    Iq1S "IQ1_S" = 19: 256 in 50, Scale(0), i_quants::iq1_s;
    Iq1M "IQ1_M" = 29: 256 in 56, Scattered(48), i_quants::iq1_m;
    Iq2Xxs "IQ2_XXS" = 16: 256 in 66, Scale(0), i_quants::iq2_xxs;
    Iq2Xs "IQ2_XS" = 17: 256 in 74, Scale(0), i_quants::iq2_xs;
    Iq2S "IQ2_S" = 22: 256 in 82, Scale(0), i_quants::iq2_s;
    Iq3Xxs "IQ3_XXS" = 18: 256 in 98, Scale(0), i_quants::iq3_xxs;
    Iq3S "IQ3_S" = 21: 256 in 110, Scale(0), i_quants::iq3_s;
    Iq4Nl "IQ4_NL" = 20: 32 in 18, Scale(0), small::iq4_nl;
    Iq4Xs "IQ4_XS" = 23: 256 in 136, Scale(0), i_quants::iq4_xs;
    Mxfp4 "MXFP4" = 39: 32 in 17, Exponent, small::mxfp4;
}

/// One row of the table of encodings above.
struct Facts {
    name: &'static str,
    id: u32,
    len: usize,
    bytes: usize,
    dtypes: &'static [Dtype],
    factors: Factors,
    number: fn(Block<'_>, usize) -> f32,
}

/// The location of a block's floating-point factors, which all its numbers share.
#[derive(Clone, Copy)]
enum Factors {
    /// The scale is an f16 at this byte.
    Scale(usize),
    /// The scale is an f16 at this byte, and the factor of the minima follows it. Random codes have a mean of zero if
    /// the two have this ratio.
    WithMinimum(usize, f32),
    /// The scale is an f16 in the top nibbles of the four 16-bit words from this byte on.
    Scattered(usize),
    /// The scale is a power of two, whose exponent is the first byte.
    Exponent,
}

impl Ggml {
    /// The encoding with this number in a GGUF file.
    pub fn with_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|encoding| encoding.id() == id)
    }

    pub const fn id(self) -> u32 {
        self.facts().id
    }

    /// The name that GGUF's tools show, such as `Q4_K`.
    pub const fn label(self) -> &'static str {
        self.facts().name
    }

    /// The numbers in a block.
    pub const fn block_len(self) -> usize {
        self.facts().len
    }

    pub const fn block_bytes(self) -> usize {
        self.facts().bytes
    }
}

impl Declaration for Ggml {
    fn name(&self) -> String {
        self.label().to_ascii_lowercase()
    }

    fn geometry(&self) -> Geometry {
        let &Facts { len, bytes, dtypes, .. } = self.facts();
        let codes = Plane { dtypes, block_bytes: bytes };
        Geometry { block_rows: 1, block_columns: len, is_padded: true, codes, scales: None }
    }

    fn decode(&self, block: &[u8], _: &[u8], numbers: &mut [f64]) {
        for (index, number) in numbers.iter_mut().enumerate() {
            *number = (self.facts().number)(Block(block), index).into();
        }
    }

    fn has_integer_codes(&self) -> bool {
        true
    }

    fn make_typical(&self, codes: &mut [u8], scale: f32) {
        let half = |number: f32| f16::from_f32(number).to_le_bytes();
        for block in codes.chunks_exact_mut(self.block_bytes()) {
            match self.facts().factors {
                Factors::Scale(at) => block[at..at + 2].copy_from_slice(&half(scale)),
                Factors::WithMinimum(at, ratio) => {
                    block[at..at + 4].copy_from_slice([scale, scale * ratio].map(half).as_flattened());
                }
                Factors::Scattered(at) => {
                    for nibble in 0..4 {
                        let byte = &mut block[at + 2 * nibble + 1];
                        *byte = *byte & 0xf | half(scale)[nibble / 2] >> (nibble % 2 * 4) << 4;
                    }
                }
                Factors::Exponent => block[0] = (scale.log2().round() + 128.0) as u8,
            }
        }
    }

    fn typical_mean_square(&self) -> f64 {
        const SAMPLE: usize = 2048;
        let scrambled = |index: u32| (index.wrapping_mul(0x9e37_79b9).wrapping_pow(3) >> 24) as u8;
        let mut codes: Vec<u8> = (0..self.geometry().code_bytes(SAMPLE) as u32).map(scrambled).collect();
        self.make_typical(&mut codes, 1.0);
        self.decode_row(&codes, &[], SAMPLE).iter().map(|number| number * number).sum::<f64>() / SAMPLE as f64
    }
}

/// The bytes of one block.
#[derive(Clone, Copy)]
struct Block<'a>(&'a [u8]);

impl Block<'_> {
    /// The `count` bits that start `bit` bits after the byte `at`. Bits are counted from the lowest, across bytes.
    fn bits(self, at: usize, bit: usize, count: usize) -> usize {
        let bytes = &self.0[at + bit / 8..at + (bit + count).div_ceil(8)];
        bytes.iter().rfold(0, |all, &byte| all << 8 | usize::from(byte)) >> (bit % 8) & ((1 << count) - 1)
    }

    /// Item `index` of the array of `count`-bit numbers that starts at the byte `at`.
    fn item(self, at: usize, index: usize, count: usize) -> usize {
        self.bits(at, index * count, count)
    }

    /// Like [`Self::item`], where each run of `run` bytes is filled from its lowest bits up: one item in every byte,
    /// then a second one in every byte, and so on.
    fn striped(self, at: usize, run: usize, index: usize, count: usize) -> usize {
        let per_run = run * 8 / count;
        self.bits(at + index / per_run * run + index % run, index % per_run / run * count, count)
    }

    fn f16(self, at: usize) -> f32 {
        f16::from_bits(self.bits(at, 0, 16) as u16).to_f32()
    }
}
