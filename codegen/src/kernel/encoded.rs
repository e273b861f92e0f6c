//! Encoded operands. Their addresses count bytes.

use dsc_ir::{BlockFloat, Encoding, Format};

use super::{Address, Index, Memory, Strided};

/// Where encoded numbers lie: a row of a KV cache, or the first row of a weight.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Encoded {
    pub(crate) format: Encoding,
    pub(crate) codes: Address,
    /// The start of the scales, or the same as `codes` if the encoding has one plane.
    pub(crate) scales: Address,
    pub(crate) len: usize,
}

impl Encoded {
    /// A row whose scales follow its codes, as in a cache.
    pub(crate) fn whole(format: BlockFloat, start: Address, len: usize) -> Self {
        let scales = Address { offset: start.offset.clone() + format.code_bytes(len), ..start.clone() };
        Self { format: Encoding::BlockFloat(format), codes: start, scales, len }
    }

    /// A weight whose rows have `len` numbers. Only primitives address its rows, as only they know its packing.
    pub(crate) fn matrix(format: Encoding, planes: [Memory; 2], len: usize) -> Self {
        let [codes, scales] =
            planes.map(|memory| Address { memory, format: Format::Encoded(format), offset: Index::ZERO });
        Self { format, codes, scales, len }
    }

    /// The format of a row that was made by [`Self::whole`].
    pub(crate) fn block_float(&self) -> BlockFloat {
        Format::Encoded(self.format).block_float().expect("kernels write only block floats")
    }
}

/// `output[row, c] = Σ input[row, d] · matrix[first_row + c, first_column + d]`, or with `c` and `d` swapped in the
/// matrix if it is transposed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DotEncoded {
    /// Each row's `[depth]` adjacent numbers: in f32, or in bf16 unless the matrix is transposed. If it has the
    /// matrix's own format, it is what [`super::Statement::RoundToInt8`] wrote, and the dot is over whole rows.
    pub(crate) input: Strided,
    /// The whole matrix, from its very first row.
    pub(crate) matrix: Encoded,
    pub(crate) first_row: Index,
    pub(crate) first_column: Index,
    pub(crate) is_transposed: bool,
    /// Each row's `[columns]` adjacent results, in f32.
    pub(crate) output: Strided,
    pub(crate) rows: Index,
}
