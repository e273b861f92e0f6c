//! Packed numbers, as the prelude's templates read and write them.

use dsc_ir::{Code, Scale, Scaled};

use super::WARP;
use super::translate::Translator;
use crate::kernel::{Address, Index, Packed};

/// What a thread unpacks at a time: one wide store.
const UNPACKED_AT_ONCE: usize = 4;

impl Translator<'_> {
    pub(super) fn pack(&mut self, numbers: &Address, to: &Packed) {
        self.note_write(&to.codes);
        self.note_write(&to.scales);
        let (members, block) = (self.team.names().1, to.format.columns);
        let lanes = (block / 2).next_power_of_two().min(WARP);
        let arguments = [numbers, &to.codes, &to.scales].map(|address| self.pointer(address)).join(", ");
        self.call(format!("pack_row<{members}, {lanes}, {}, {}, {block}>({arguments});", types(to.format), to.len));
    }

    pub(super) fn unpack(&mut self, from: &Packed, row: &Index, numbers: &Address) {
        self.note_write(numbers);
        let is_wide = numbers.offset.is_multiple_of(UNPACKED_AT_ONCE) && from.can_read(UNPACKED_AT_ONCE);
        let width = if is_wide { UNPACKED_AT_ONCE } else { 1 };
        let ((ty, fields), numbers) = (self.packed(from, row, &Index::ZERO), self.pointer(numbers));
        self.call(format!("unpack_row<{}, {}, {width}>({ty}{{{fields}}}, {numbers});", self.team.names().1, from.len));
    }

    /// The type and the fields of the prelude's `Packed`, for the matrix that starts with the row `first`.
    pub(super) fn packed(&mut self, first: &Packed, row: &Index, column: &Index) -> (String, String) {
        let Packed { format, codes, scales, len } = first;
        let [_, len] = format.padded([1, *len]);
        let ty = reader(*format, len, scales.offset.is_multiple_of(format.scale.bytes()));
        let (codes, scales, row, column) =
            (self.pointer(codes), self.pointer(scales), self.index(row), self.index(column));
        (ty, format!("{codes}, {scales}, (unsigned)({row}), (unsigned)({column})"))
    }
}

/// The reader of an entry of a cache that starts on a word.
pub(super) fn entry_type(format: Scaled, len: usize) -> String {
    reader(format, len, format.code_bytes(len).is_multiple_of(format.scale.bytes()))
}

fn reader(format: Scaled, len: usize, has_aligned_scales: bool) -> String {
    format!("Packed<{}, {len}, {}, {}, {has_aligned_scales}>", types(format), format.rows, format.columns)
}

/// Whether each product of a code and a scale has no more significant bits than bf16.
pub(super) fn bf16_holds(format: Scaled) -> bool {
    matches!((format.code, format.scale), (Code::E4M3 | Code::E2M1, Scale::E8M0 | Scale::E4M3))
}

impl Packed {
    /// Whether this row, and those after it, divide into aligned runs of `width` codes that have one scale each.
    pub(super) fn can_read(&self, width: usize) -> bool {
        self.len.is_multiple_of(width)
            && self.format.columns.is_multiple_of(width)
            && self.codes.offset.is_multiple_of(self.format.code_bytes(width))
    }
}

fn types(format: Scaled) -> String {
    let code = match format.code {
        Code::E4M3 => "E4M3",
        Code::E2M1 => "E2M1",
        Code::I8 => "I8",
        Code::L4 => "L4",
    };
    let scale = match format.scale {
        Scale::E8M0 => "E8M0",
        Scale::E4M3 => "E4M3",
        Scale::Bf16 => "BF16",
        Scale::F32 => "F32",
    };
    format!("{code}, {scale}")
}
