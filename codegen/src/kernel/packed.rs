//! Operands in packed formats. Their addresses count bytes.

use dsc_ir::{Format, Scaled};

use super::{Address, Index, Memory, Strided};

/// A row of packed numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Packed {
    pub(crate) format: Scaled,
    pub(crate) codes: Address,
    pub(crate) scales: Address,
    pub(crate) len: usize,
}

impl Packed {
    /// A row whose scales follow its codes, as in a cache.
    pub(crate) fn whole(format: Scaled, start: Address, len: usize) -> Self {
        let scales = Address { offset: start.offset.clone() + format.code_bytes(len), ..start.clone() };
        Self { format, codes: start, scales, len }
    }

    /// A row of a matrix whose rows have `len` numbers.
    pub(crate) fn in_matrix(format: Scaled, [codes, scales]: [Memory; 2], row: Index, len: usize) -> Self {
        let address = |memory, offset| Address { memory, format: Format::Scaled(format), offset };
        let scales = address(scales, row.clone() / format.rows * format.scale_bytes(1, len));
        Self { format, codes: address(codes, row * format.code_bytes(len)), scales, len }
    }
}

/// `output[row, c] = Σ input[row, d] · matrix[first_row + c, first_column + d]`, or with `c` and `d` swapped in the
/// matrix if it is transposed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DotScaled {
    /// `[depth]`, adjacent: in f32, or in bf16 unless the matrix is transposed. If it has the matrix's own format, it
    /// is what [`super::Statement::RoundToBytes`] wrote. Such a dot, like any with a quantised matrix, is over whole
    /// rows.
    pub(crate) input: Strided,
    /// Its very first row.
    pub(crate) matrix: Packed,
    pub(crate) first_row: Index,
    pub(crate) first_column: Index,
    pub(crate) is_transposed: bool,
    /// `[columns]`, adjacent, in f32.
    pub(crate) output: Strided,
    pub(crate) rows: Index,
}
