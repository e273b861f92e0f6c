//! Translates dots of int8 activations, which give the same bits as on the CPU. The sizes here mirror those of the
//! prelude's `IntegerDot`.

use dsc_abi::cpu::int8_block_bytes;
use dsc_abi::encoding::INT8_BLOCK;

use super::translate::Translator;
use crate::kernel::{Address, DotEncoded, Index};

/// The most rows that share one decoding of the weights.
const MOST_ROWS: usize = 8;
/// The shared memory for a row: 16 columns, each with 33 places for a term and its factor.
const ROOM_BYTES_PER_ROW: usize = 16 * 33 * 8;
/// The registers for a part of the weights, and for a block of the input.
const REGISTERS: usize = 24;

impl Translator<'_> {
    pub(super) fn round_to_int8(&mut self, numbers: &Address, len: usize, to: &Address) {
        self.note_write(to);
        let (members, bytes) = (self.team.names().1, block_bytes(to));
        let call =
            format!("round_to_int8<{members}, {len}, {bytes}>({}, {});", self.pointer(numbers), self.pointer(to));
        self.call(call);
    }

    /// Opens a call of the prelude's `multiply` for a loop of `count` dots. `counter` declares the index of a dot in
    /// that loop.
    pub(super) fn multiply_integers(&mut self, dot: &DotEncoded, (counter, count): (&str, usize)) {
        let lines = self.most_rows(&dot.rows).min(MOST_ROWS);
        let is_tall = self.may_exceed(&dot.rows, lines);
        let room = lines * ROOM_BYTES_PER_ROW;
        self.reserve_room(room);
        self.need_registers(REGISTERS);

        let (columns, blocks) = (dot.output.first.shape[0], dot.matrix.len.div_ceil(INT8_BLOCK));
        let (bytes, (ty, fields)) =
            (block_bytes(&dot.input.first.address), self.packed(&dot.matrix, &dot.first_row, &Index::ZERO));
        let (rows, inputs) = (self.index(&dot.rows), self.rows(&dot.input));
        self.line(format!("multiply<{count}, {is_tall}, {room}>({rows}, shared, LAMBDA(int64{counter}) {{"));
        self.line(format!("  return IntegerDot<{lines}, {columns}, {blocks}, {bytes}, {ty}>{{"));
        self.line(format!("      {inputs}, {{{fields}}}}};"));
    }
}

/// The size of each block of the rounded activations at `address`.
fn block_bytes(address: &Address) -> usize {
    int8_block_bytes(address.format.encoding().expect("int8 has the format of its weights"))
}
