//! Chooses a template for each dot, and how many weights it reads at a time.

use super::calls::load_width;
use super::translate::Translator;
use super::{THREADS, WARP};
use crate::kernel::{Dot, DotScaled, Index, Strided};

/// Up to this many rows, reading the weights is all that a dot costs, and panels in shared memory would be mostly
/// empty.
const MOST_STREAMED_ROWS: usize = 16;
/// Rows that use a streamed weight while it is in a register.
const ROWS_IN_REGISTERS: usize = 4;
/// The sums of `dot_streamed_transposed`: 16 columns from each warp.
const PARTIAL_NUMBERS: usize = 16 * THREADS / WARP;
/// The two panels of `dot_tiled`.
const PANEL_NUMBERS: usize = 2 * 32 * 68;
/// The most codes that a thread reads at a time. Only a stream is long enough to give all threads the larger share.
const STREAMED_CODES: usize = 16;
const CODES: usize = 8;

/// The weights of a dot.
struct Matrix {
    /// An expression for the prelude's `Plain` or `Packed`.
    reader: String,
    is_transposed: bool,
    /// How many can be read at a time.
    width: usize,
}

impl Translator<'_> {
    pub(super) fn dot(&mut self, Dot { input, weights, output, rows }: &Dot) {
        let is_transposed = !weights.is_adjacent(1);
        let (stride, len) = (weights.strides[usize::from(is_transposed)], weights.shape[usize::from(!is_transposed)]);
        let reader = format!("plain({}, {stride})", self.pointer(&weights.address));
        let matrix = Matrix { reader, is_transposed, width: load_width(&weights.address, stride, len) };
        self.multiply(input, matrix, output, rows);
    }

    pub(super) fn dot_scaled(&mut self, dot: &DotScaled) {
        let &DotScaled { ref input, ref matrix, ref first_row, ref first_column, is_transposed, ref output, ref rows } =
            dot;
        let len = if is_transposed { output } else { input }.first.shape[0];
        let most = if is_transposed || self.most_rows(rows) > MOST_STREAMED_ROWS { CODES } else { STREAMED_CODES };
        let fits =
            |&width: &usize| matrix.can_read(width) && first_column.is_multiple_of(width) && len.is_multiple_of(width);
        let width = [most, CODES].into_iter().find(fits).unwrap_or(1);
        let reader = self.packed(matrix, first_row, first_column);
        self.multiply(input, Matrix { reader, is_transposed, width }, output, rows);
    }

    fn multiply(&mut self, input: &Strided, matrix: Matrix, output: &Strided, rows: &Index) {
        let Matrix { reader, is_transposed, mut width } = matrix;
        let (columns, depth, most_rows) = (output.first.shape[0], input.first.shape[0], self.most_rows(rows));
        if !is_transposed && load_width(&input.first.address, input.row_stride, depth) == 1 {
            width = 1;
        }

        self.note_write(&output.first.address);
        let arguments = format!("{}, {reader}, {}, {}", self.rows(input), self.rows(output), self.index(rows));
        let sizes = format!("{columns}, {depth}, {width}");
        let call = if most_rows > MOST_STREAMED_ROWS {
            format!("dot_tiled<{is_transposed}, {sizes}>({arguments}, {});", self.workspace(PANEL_NUMBERS))
        } else if is_transposed {
            format!("dot_streamed_transposed<{sizes}>({arguments}, {});", self.workspace(PARTIAL_NUMBERS))
        } else {
            format!("dot_streamed<{}, {sizes}>({arguments});", most_rows.min(ROWS_IN_REGISTERS))
        };
        self.call(call);
    }
}
