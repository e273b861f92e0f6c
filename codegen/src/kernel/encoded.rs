//! The kernel IR's operands in quantised encodings. Their addresses count bytes, as a number may be less than one.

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

/// A dot with encoded weights: `output[row, c] = Σ input[row, d] · matrix[first_row + c, first_column +
/// d]`. If the matrix is transposed, `c` and `d` swap places in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DotEncoded {
    /// The `[depth]` adjacent inputs of each row. They are f32, or may be bf16 if the matrix is not transposed. An
    /// input with the matrix's own format is the int8 that [`super::Statement::RoundToInt8`] wrote, and then the dot
    /// covers whole rows of the matrix.
    pub(crate) input: Strided,
    /// The whole matrix, from its very first row.
    pub(crate) matrix: Encoded,
    pub(crate) first_row: Index,
    pub(crate) first_column: Index,
    pub(crate) is_transposed: bool,
    /// The `[columns]` adjacent results of each row, in f32.
    pub(crate) output: Strided,
    pub(crate) rows: Index,
}
