//! Integer formats: those that weights are quantised to, and the bytes that meet them in a product.
//!
//! A quantised matrix is padded to whole blocks, and to whole groups of [`GROUP_ROWS`] rows. A group's rows are
//! interleaved: four bytes of codes from each in turn, and likewise one scale from each. One vector then holds the same
//! columns of a whole group, and a product needs no sum across lanes.

use crate::{Code, Scale, Scaled};

/// The rows of a quantised matrix that are interleaved.
pub const GROUP_ROWS: usize = 8;

/// The bytes of one row's codes that stay together.
pub const WORD_BYTES: usize = 4;

/// What each [`Code::L4`] stands for.
///
/// They lie closer where weights are dense, which leaves about a seventh less squared error than even steps. They are
/// not symmetric, so the sign of a scale gives a block a second set to choose from. None is beyond ±16, so sixteen
/// products with bytes fit sixteen bits.
pub const LEVELS: [i8; 16] = [-16, -13, -10, -8, -6, -4, -2, -1, 0, 1, 3, 5, 7, 9, 12, 16];

impl Scaled {
    /// Weights of 8.5 bits.
    pub const Q8: Self = Self::by_row(Code::I8, Scale::Bf16, 32);
    /// Weights of 4.5 bits.
    pub const Q4: Self = Self::by_row(Code::L4, Scale::Bf16, 32);
    /// The input of an integer product.
    pub const BYTES: Self = Self::by_row(Code::I8, Scale::F32, 32);
    /// Four-bit floats, whose codes are whole numbers once they are doubled.
    pub const FP4: Self = Self::by_row(Code::E2M1, Scale::E8M0, 32);

    /// Whether it is one of the formats whose rows are interleaved.
    pub fn is_quantized(self) -> bool {
        self == Self::Q8 || self == Self::Q4
    }

    /// Whether a matrix of this shape can be multiplied with [`Self::BYTES`] in integers.
    pub fn takes_bytes(self, [rows, len]: [usize; 2]) -> bool {
        self.is_quantized()
            || (self == Self::FP4 && rows.is_multiple_of(GROUP_ROWS) && len.is_multiple_of(self.columns))
    }

    /// The shape that a matrix is stored in.
    pub fn padded(self, [rows, len]: [usize; 2]) -> [usize; 2] {
        if self.is_quantized() {
            [rows.next_multiple_of(GROUP_ROWS), len.next_multiple_of(self.columns)]
        } else {
            [rows, len]
        }
    }
}

/// The bytes of one row of an interleaved matrix, whose rows have `row_bytes` and take turns every `unit`.
pub(crate) fn untangled(matrix: &[u8], row: usize, row_bytes: usize, unit: usize) -> Vec<u8> {
    let group = &matrix[row / GROUP_ROWS * GROUP_ROWS * row_bytes..][..GROUP_ROWS * row_bytes];
    let mut bytes = Vec::with_capacity(row_bytes);
    group.chunks(unit).skip(row % GROUP_ROWS).step_by(GROUP_ROWS).for_each(|part| bytes.extend(part));
    bytes
}
