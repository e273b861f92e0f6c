//! Encodings: what the bytes of a quantised weight mean.
//!
//! Each encoding is one [`Declaration`], in a file of its own. Everything that the compiler and the runtime know of its
//! sizes follows from its [`Geometry`], and its reference decoder defines its numbers, for the interpreter and for the
//! tests of every kernel. How the bytes are arranged for a CPU is a separate matter: see [`crate::Packing`].

mod block_float;
mod dtype;
pub mod ggml;
mod q4;
mod q8;
#[cfg(test)]
mod tests;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::block_float::{BlockFloat, Code, Scale};
pub use self::dtype::Dtype;
pub use self::ggml::Ggml;
pub use self::q4::Q4;
pub use self::q8::Q8;
use crate::{Packing, PlaneShape};

/// How many activations share a scale once they are rounded to int8.
pub const INT8_BLOCK: usize = 32;

/// A way to store real numbers in blocks of short codes.
///
/// No match over it has a catch-all arm, so a new encoding does not compile until each back end has kernels for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Encoding {
    BlockFloat(BlockFloat),
    Q8,
    Q4,
    Ggml(Ggml),
}

impl Encoding {
    /// The encodings that have no parameters.
    fn fixed() -> impl Iterator<Item = Self> {
        [Self::Q8, Self::Q4].into_iter().chain(Ggml::ALL.iter().copied().map(Self::Ggml))
    }

    pub fn declaration(&self) -> &dyn Declaration {
        match self {
            Self::BlockFloat(format) => format,
            Self::Q8 => &Q8,
            Self::Q4 => &Q4,
            Self::Ggml(encoding) => encoding,
        }
    }

    /// The encoding that displays as `name`.
    pub fn named(name: &str) -> Option<Self> {
        let fixed = Self::fixed().find(|encoding| encoding.to_string() == name);
        fixed.or_else(|| BlockFloat::named(name).map(Self::BlockFloat))
    }

    pub fn geometry(self) -> Geometry {
        self.declaration().geometry()
    }

    /// Whether dsc makes such weights from a checkpoint's.
    pub fn has_quantizer(self) -> bool {
        self.declaration().quantizer().is_some()
    }

    /// Whether a matrix with rows of `len` numbers can be multiplied with int8 activations in integers.
    pub fn takes_int8(self, len: usize) -> bool {
        let geometry = self.geometry();
        let stored = geometry.padded_len(len);
        let has_same_padding = stored == len.next_multiple_of(INT8_BLOCK);
        self.declaration().has_integer_codes() && has_same_padding && stored.is_multiple_of(geometry.block_columns)
    }

    /// See [`Declaration::decode_row`].
    pub fn decode_row(self, codes: &[u8], scales: &[u8], len: usize) -> Vec<f64> {
        self.declaration().decode_row(codes, scales, len)
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.declaration().name())
    }
}

/// The definition of one encoding: its name, its sizes and its reference decoder.
pub trait Declaration {
    /// The encoding's name in the IR's text, and in the names of the tensors that dsc makes.
    fn name(&self) -> String;

    fn geometry(&self) -> Geometry;

    /// The reference decoder. It fills `numbers` from the bytes that one block has in each plane. At the end of a row
    /// they may be fewer than a whole block.
    fn decode(&self, codes: &[u8], scales: &[u8], numbers: &mut [f64]);

    /// Whether each [`INT8_BLOCK`] of a row, or each half of one, decodes as small integers times a scale, plus an
    /// offset. Only such weights can be multiplied with int8 activations.
    fn has_integer_codes(&self) -> bool;

    /// Turns random bytes into codes that a trained model might have, for random weights. Blocks that keep their scales
    /// among their codes get about this `scale`.
    fn make_typical(&self, codes: &mut [u8], scale: f32);

    /// The mean square of the codes that [`Self::make_typical`] gives, with a scale of one.
    fn typical_mean_square(&self) -> f64;

    /// The function that rounds weights to this encoding, if dsc makes such weights itself.
    fn quantizer(&self) -> Option<Quantizer> {
        None
    }

    /// Decodes the first `len` numbers of the row at the start of `codes` and `scales`. `scales` is empty if there is
    /// only one plane.
    fn decode_row(&self, codes: &[u8], scales: &[u8], len: usize) -> Vec<f64> {
        let geometry = self.geometry();
        let (code_bytes, scale_bytes) = (geometry.codes.block_bytes, geometry.scale_bytes(1));
        let mut row = vec![0.0; len];
        for (block, numbers) in row.chunks_mut(geometry.block_columns).enumerate() {
            let codes = &codes[block * code_bytes..][..geometry.code_bytes(numbers.len())];
            self.decode(codes, &scales[block * scale_bytes..][..scale_bytes], numbers);
        }
        row
    }
}

/// Writes one block's bytes in each plane, given a whole block of finite numbers.
pub type Quantizer = fn(numbers: &[f32], codes: &mut [u8], scales: &mut [u8]);

/// The shape of an encoding's block, and the bytes that the block takes in each plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// How many rows of a matrix share an entry of the plane of scales. The last block of a column may be shorter.
    pub block_rows: usize,
    pub block_columns: usize,
    /// Whether a row is stored as whole blocks. Otherwise its codes end with its last number.
    pub is_padded: bool,
    /// The tensor of codes, which has a row for each row of the matrix.
    pub codes: Plane,
    /// A second tensor with an entry for each block. Without it, a block keeps its scales among its codes.
    pub scales: Option<Plane>,
}

/// One of the tensors that hold an encoded matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plane {
    /// The types that a checkpoint may declare for it, which all have one size. dsc writes the first.
    pub dtypes: &'static [Dtype],
    /// The bytes that a block takes in one row of the plane.
    pub block_bytes: usize,
}

impl Geometry {
    /// How many numbers a stored row has room for, if the matrix has rows of `len`.
    pub fn padded_len(self, len: usize) -> usize {
        if self.is_padded { len.div_ceil(self.block_columns).saturating_mul(self.block_columns) } else { len }
    }

    /// The bytes that a row of `len` numbers takes in the plane of codes.
    pub fn code_bytes(self, len: usize) -> usize {
        self.padded_len(len).saturating_mul(self.codes.block_bytes).div_ceil(self.block_columns)
    }

    /// Whether the codes of a row of `len` numbers, with any padding, fill a whole number of bytes.
    pub fn fills_bytes(self, len: usize) -> bool {
        self.padded_len(len).saturating_mul(self.codes.block_bytes).is_multiple_of(self.block_columns)
    }

    /// The bytes in a row of the plane of scales, if the matrix has rows of `len`.
    pub fn scale_bytes(self, len: usize) -> usize {
        self.scales.map_or(0, |plane| len.div_ceil(self.block_columns).saturating_mul(plane.block_bytes))
    }

    /// The plane of codes of a `[rows, len]` matrix.
    pub fn code_plane(self, rows: usize, len: usize) -> PlaneShape {
        PlaneShape { rows, row_bytes: self.code_bytes(len), word_bytes: Packing::CODE_WORD_BYTES }
    }

    /// The plane of scales of a `[rows, len]` matrix, if there is one.
    pub fn scale_plane(self, rows: usize, len: usize) -> Option<PlaneShape> {
        let (rows, row_bytes) = (rows.div_ceil(self.block_rows), self.scale_bytes(len));
        self.scales.map(|plane| PlaneShape { rows, row_bytes, word_bytes: plane.block_bytes })
    }

    /// The bytes of a matrix in both planes.
    pub fn matrix_bytes(self, rows: usize, len: usize) -> usize {
        rows * self.code_bytes(len) + rows.div_ceil(self.block_rows) * self.scale_bytes(len)
    }

    /// The bits that a number takes in the plane of codes.
    pub fn code_bits(self) -> f64 {
        (8 * self.codes.block_bytes) as f64 / self.block_columns as f64
    }
}

/// The element of a block that has the largest magnitude, or zero if that is too small to divide by.
fn extreme(block: &[f32]) -> f32 {
    let extreme =
        block.iter().fold(0.0f32, |extreme, &number| if number.abs() > extreme.abs() { number } else { extreme });
    if extreme.abs() < 1e-30 { 0.0 } else { extreme }
}
