//! Statements that are calls to the prelude's templates.

use dsc_ir::Real;

use super::tiles::literal;
use super::translate::{ALIGNMENT, Team, Translator};
use super::{THREADS, WARP};
use crate::kernel::{Address, Dot, Index, Stage, StageId, Strided};

/// Up to this many rows, reading the weights is all that a dot costs, and panels in shared memory would be mostly
/// empty.
const MOST_STREAMED_ROWS: usize = 16;
/// Rows that use a streamed weight while it is in a register.
const ROWS_IN_REGISTERS: usize = 4;
/// The sums of `dot_streamed_transposed`: 16 columns from each warp.
const PARTIAL_NUMBERS: usize = 16 * THREADS / WARP;
/// The two panels of `dot_tiled`.
const PANEL_NUMBERS: usize = 2 * 32 * 68;

impl Translator<'_> {
    pub(super) fn dot(&mut self, Dot { input, weights, output, rows }: &Dot) {
        let (columns, depth, most_rows) = (weights.shape[0], weights.shape[1], self.most_rows(rows));
        let is_transposed = !weights.is_adjacent(1);
        let weight_stride = weights.strides[usize::from(is_transposed)];
        let mut width = load_width(&weights.address, weight_stride, if is_transposed { columns } else { depth });
        if !is_transposed && load_width(&input.first.address, input.row_stride, depth) == 1 {
            width = 1;
        }

        self.note_write(&output.first.address);
        let arguments = format!(
            "{}, {}, {weight_stride}, {}, {}",
            self.rows(input),
            self.pointer(&weights.address),
            self.rows(output),
            self.index(rows)
        );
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

    pub(super) fn attend_begin(&mut self, state: StageId, from: &Strided, rows: &Index, position: &Index, scale: Real) {
        let Stage::Softmax { queries, key_width, value_width } = self.kernel.stages[state.0] else {
            unreachable!("attention keeps its state in a softmax")
        };
        let (heads, rows, position) = (from.first.shape[0], self.index(rows), self.index(position));
        self.line(format!(
            "const Softmax<{queries}, {heads}, {key_width}, {value_width}> softmax{}{{{state}, \
             (int)({rows}) * {heads}, (int)({position}), {}}};",
            state.0,
            literal(scale)
        ));
        let call = format!("softmax{}.begin({}, {});", state.0, self.rows(from), from.first.strides[0]);
        self.call(call);
    }

    pub(super) fn attend_tile(
        &mut self,
        state: StageId,
        keys: &Strided,
        values: &Strided,
        count: &Index,
        position: &Index,
    ) {
        let width = |rows: &Strided, len| load_width(&rows.first.address, rows.row_stride, len);
        let widths = format!("{}, {}", width(keys, keys.first.shape[0]), width(values, self.value_width(state)));
        let (keys, values, count, position) =
            (self.rows(keys), self.rows(values), self.index(count), self.index(position));
        self.call(format!("softmax{}.add<{widths}>({keys}, {values}, {count}, {position});", state.0));
    }

    pub(super) fn attend_end(&mut self, state: StageId, output: &Strided) {
        self.note_write(&output.first.address);
        let with_log_sum = output.first.shape[1] > self.value_width(state);
        let call =
            format!("softmax{}.finish<{with_log_sum}>({}, {});", state.0, self.rows(output), output.first.strides[0]);
        self.call(call);
    }

    pub(super) fn top_k(&mut self, values: &Address, len: usize, k: usize, output: &Address) {
        self.note_write(output);
        let guard = if self.team == Team::Block { "if (warp() == 0) " } else { "" };
        let call = format!("{guard}top_k<{len}, {k}>({}, {});", self.pointer(values), self.pointer(output));
        self.call(call);
    }

    pub(super) fn sort(&mut self, choices: &Address, slots: &Index, groups: usize, output: &Address) {
        self.note_write(output);
        let call = format!(
            "sort_groups<{groups}>({}, {}, {});",
            self.pointer(choices),
            self.index(slots),
            self.pointer(output)
        );
        self.call(call);
    }

    fn value_width(&self, state: StageId) -> usize {
        let Stage::Softmax { value_width, .. } = self.kernel.stages[state.0] else { unreachable!("not a softmax") };
        value_width
    }

    /// A pointer and a stride.
    fn rows(&mut self, rows: &Strided) -> String {
        format!("{}, {}", self.pointer(&rows.first.address), rows.row_stride)
    }

    fn call(&mut self, call: String) {
        self.line(call);
        self.meet();
    }
}

/// How many numbers to load at a time from rows of `len` that lie `stride` apart: 16 bytes' worth if all are aligned
/// so.
fn load_width(address: &Address, stride: usize, len: usize) -> usize {
    let width = ALIGNMENT / address.format.bytes();
    if address.offset.is_multiple_of(width) && stride.is_multiple_of(width) && len.is_multiple_of(width) {
        width
    } else {
        1
    }
}
