//! Finds the codes and the scales of a matmul's weights in memory.

use dsc_abi::cpu::DotEncoded;
use dsc_abi::encoding::{Code, Scale};

use crate::matrix::{F32, Matrix};
use crate::minifloat::{E4M3_VALUES, E8M0_VALUES};

/// The values of E8M0 scales as matmuls read them. The one subnormal counts as zero.
const NORMAL_E8M0_VALUES: [f32; 256] = {
    let mut values = E8M0_VALUES;
    values[0] = 0.0;
    values
};

/// A stored matrix, and the element of it that a product starts at.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    codes: *const u8,
    row_bytes: usize,
    pub first_scales: Scales,
    code: Code,
    pub scale: Scale,
    scale_row_bytes: usize,
    block_rows: usize,
    pub block_columns: usize,
    first_row: usize,
    pub first_column: usize,
}

impl Stored {
    pub(super) fn new(dot: &DotEncoded, code: Code, scale: Scale) -> Self {
        Self {
            codes: dot.codes,
            row_bytes: code.bytes(dot.row_len),
            first_scales: Scales::new(dot.scales, scale, &NORMAL_E8M0_VALUES),
            code,
            scale,
            scale_row_bytes: dot.row_len.div_ceil(dot.block_columns) * scale.bytes(),
            block_rows: dot.block_rows,
            block_columns: dot.block_columns,
            first_row: dot.first_row,
            first_column: dot.first_column,
        }
    }

    /// The start of the stored row that is `row` past the first.
    #[inline(always)]
    pub(super) fn codes(&self, row: usize) -> *const u8 {
        self.codes.wrapping_add((self.first_row + row) * self.row_bytes)
    }

    /// The address of the byte that holds the code at this `row` and `column`, counted from the first.
    #[inline(always)]
    pub(super) fn address(&self, row: usize, column: usize) -> *const u8 {
        self.codes(row).wrapping_add(self.code.bytes(self.first_column + column))
    }

    /// A view of the codes that serves only for prefetching.
    #[inline(always)]
    pub(super) fn memory(&self) -> Matrix<F32> {
        Matrix::with_row_bytes(self.address(0, 0), self.row_bytes)
    }

    /// The row of scales for the stored row that is `row` past the first.
    #[inline(always)]
    pub(super) fn scales(&self, row: usize) -> Scales {
        self.first_scales.shifted((self.first_row + row) / self.block_rows * self.scale_row_bytes)
    }
}

/// A row of scales.
#[derive(Clone, Copy)]
pub(super) struct Scales {
    pub start: *const u8,
    /// The value of each byte, unless a scale is an f32.
    pub table: Option<&'static [f32; 256]>,
}

impl Scales {
    #[inline(always)]
    pub(super) fn new(start: *const u8, scale: Scale, e8m0_values: &'static [f32; 256]) -> Self {
        let table = match scale {
            Scale::E8M0 => Some(e8m0_values),
            Scale::E4M3 => Some(&E4M3_VALUES),
            Scale::F32 => None,
        };
        Self { start, table }
    }

    #[inline(always)]
    pub(super) fn shifted(self, bytes: usize) -> Self {
        Self { start: self.start.wrapping_add(bytes), ..self }
    }

    #[inline(always)]
    pub(super) unsafe fn get(self, index: usize) -> f32 {
        // SAFETY: the caller vouches for the index.
        unsafe {
            match self.table {
                Some(table) => table[usize::from(self.start.add(index).read())],
                None => self.start.cast::<f32>().add(index).read_unaligned(),
            }
        }
    }
}
