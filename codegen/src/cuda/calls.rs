//! Translates the statements that call the prelude's templates for attention by tiles, searches, top-k and sorts.

use dsc_ir::{Format, Products, Real};

use super::numbers::literal;
use super::stages::Need;
use super::translate::{ALIGNMENT, Team, Translator};
use super::{THREADS, WARPS};
use crate::kernel::{Address, Index, Stage, StageId, Strided};

/// The words that the prelude's `Best` needs for its counts and sums.
const SELECTION_NUMBERS: usize = THREADS + WARPS + 2;

/// How many candidates a search for the best `k` holds before it drops some. Dropping costs time in proportion to this.
pub(super) fn candidates(k: usize) -> usize {
    k + k / 2 + THREADS
}

impl Translator<'_> {
    pub(super) fn attend_begin(&mut self, state: StageId, from: &Strided, rows: &Index, position: &Index, scale: Real) {
        let Stage::Softmax { queries, key_width, value_width, products, .. } = self.routine.stages[state.0] else {
            unreachable!("attention keeps its state in a softmax")
        };
        self.note_use(state);
        let in_f16 = products == Products::F16;
        let (heads, rows, position) = (from.first.shape[0], self.index(rows), self.index(position));
        self.line(format!(
            "const Softmax<{queries}, {heads}, {key_width}, {value_width}, {in_f16}> softmax{}{{{state}, \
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
        let width = |Strided { first, row_stride }: &Strided, len| {
            if is_wide(&first.address, *row_stride, len) { ALIGNMENT / first.address.format.bytes() } else { 1 }
        };
        let widths =
            format!("{}, {}", width(keys, keys.first.shape[0]), width(values, self.routine.value_width(state)));
        let (keys, values, count, position) =
            (self.rows(keys), self.rows(values), self.index(count), self.index(position));
        self.call(format!("softmax{}.add<{widths}>({keys}, {values}, {count}, {position});", state.0));
    }

    pub(super) fn attend_end(&mut self, state: StageId, output: &Strided) {
        self.note_write(&output.first.address);
        let with_log_sum = output.first.shape[1] > self.routine.value_width(state);
        let call =
            format!("softmax{}.finish<{with_log_sum}>({}, {});", state.0, self.rows(output), output.first.strides[0]);
        self.call(call);
    }

    pub(super) fn best_begin(&mut self, state: StageId) {
        let k = self.routine.kept_entries(state);
        let best = self.best(k);
        self.line(format!("auto best{} = {best};", state.0));
    }

    /// The C++ expression for a new search for the best `k`.
    pub(super) fn best(&mut self, k: usize) -> String {
        let state = self.add_storage(Format::I32, 2 * candidates(k), Need::Plain);
        format!("Best<{k}, {}>{{(unsigned*){state}, (int*){}}}", candidates(k), self.workspace(SELECTION_NUMBERS))
    }

    pub(super) fn best_offer(&mut self, state: StageId, scores: &Address, count: &Index, first: &Index) {
        let (scores, count, first) = (self.pointer(scores), self.index(count), self.index(first));
        self.call(format!("best{}.offer({scores}, {count}, {first});", state.0));
    }

    pub(super) fn best_end(&mut self, state: StageId, output: &Address) {
        self.note_write(output);
        let call = format!("best{}.finish({});", state.0, self.pointer(output));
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
        let counts = self.workspace(WARPS * (groups + 1));
        let call = format!(
            "sort_groups<{groups}>({}, {}, {}, (int*){counts});",
            self.pointer(choices),
            self.index(slots),
            self.pointer(output)
        );
        self.call(call);
    }

    /// The C++ arguments that describe `rows`: a pointer and a stride.
    pub(super) fn rows(&mut self, rows: &Strided) -> String {
        format!("{}, {}", self.pointer(&rows.first.address), rows.row_stride)
    }

    /// Emits a call, and the barrier that has to follow it.
    pub(super) fn call(&mut self, call: String) {
        self.line(call);
        self.barrier();
    }
}

/// Whether rows of `len` numbers, which start at `address` and lie `stride` apart, consist of aligned pieces of 16
/// bytes.
pub(super) fn is_wide(address: &Address, stride: usize, len: usize) -> bool {
    let width = ALIGNMENT / address.format.bytes();
    address.offset.is_multiple_of(width) && stride.is_multiple_of(width) && len.is_multiple_of(width)
}
