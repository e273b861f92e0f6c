//! Encoded numbers, as the prelude's templates read and write them.

use dsc_abi::encoding::{Geometry, Q4};
use dsc_ir::{BlockFloat, Encoding, Scale};

use super::WARP;
use super::translate::Translator;
use crate::kernel::{Address, Encoded, Index};

/// The numbers that a thread decodes at a time: one wide store.
const UNPACKED_AT_ONCE: usize = 4;

impl Translator<'_> {
    pub(super) fn pack(&mut self, numbers: &Address, to: &Encoded) {
        self.note_write(&to.codes);
        self.note_write(&to.scales);
        let (members, block) = (self.team.names().1, to.block_float().columns);
        let lanes = (block / 2).next_power_of_two().min(WARP);
        let arguments = [numbers, &to.codes, &to.scales].map(|address| self.pointer(address)).join(", ");
        self.call(format!(
            "pack_row<{members}, {lanes}, {}, {}, {block}>({arguments});",
            float_types(to.block_float()),
            to.len
        ));
    }

    pub(super) fn unpack(&mut self, from: &Encoded, row: &Index, numbers: &Address) {
        self.note_write(numbers);
        let is_wide = numbers.offset.is_multiple_of(UNPACKED_AT_ONCE) && from.can_read(UNPACKED_AT_ONCE);
        let width = if is_wide { UNPACKED_AT_ONCE } else { 1 };
        let ((ty, fields), numbers) = (self.packed(from, row, &Index::ZERO), self.pointer(numbers));
        self.call(format!("unpack_row<{}, {}, {width}>({ty}{{{fields}}}, {numbers});", self.team.names().1, from.len));
    }

    /// The type and the fields of the prelude's `Packed`, for the matrix that starts with the row `first`.
    pub(super) fn packed(&mut self, first: &Encoded, row: &Index, column: &Index) -> (String, String) {
        let Encoded { format, codes, scales, len } = first;
        let geometry = format.geometry();
        let has_aligned_scales = scales.offset.is_multiple_of(geometry.scale_bytes(1).max(1));
        let ty = Decoder::of(*format).reader(geometry, *len, has_aligned_scales);
        let (codes, scales, row, column) =
            (self.pointer(codes), self.pointer(scales), self.index(row), self.index(column));
        (ty, format!("{codes}, {scales}, (unsigned)({row}), (unsigned)({column})"))
    }
}

/// The prelude's type that reads an encoded entry of a KV cache, which starts on a word.
pub(super) fn entry_type(format: BlockFloat, len: usize) -> String {
    let (encoding, is_aligned) =
        (Encoding::BlockFloat(format), format.code_bytes(len).is_multiple_of(format.scale.bytes()));
    Decoder::of(encoding).reader(encoding.geometry(), len, is_aligned)
}

/// Whether each number of an encoding has no more significant bits than bf16.
pub(super) fn bf16_holds(encoding: Encoding) -> bool {
    Decoder::of(encoding).bf16_holds
}

/// How the prelude reads an encoding.
struct Decoder {
    /// A template and its first arguments. The length of a row, the shape of a block and whether scales are aligned
    /// follow. It has the fields of `Packed`, and its method `read`.
    template: String,
    bf16_holds: bool,
}

impl Decoder {
    fn of(encoding: Encoding) -> Self {
        match encoding {
            Encoding::BlockFloat(format) => {
                Self { template: format!("Packed<{}", float_types(format)), bf16_holds: format.scale != Scale::F32 }
            }
            Encoding::Q8 => Self { template: "Packed<I8, BF16".to_owned(), bf16_holds: false },
            Encoding::Q4 => Self { template: format!("Packed<{}, BF16", codebook(Q4::CODEBOOK)), bf16_holds: false },
        }
    }

    fn reader(&self, geometry: Geometry, len: usize, has_aligned_scales: bool) -> String {
        let (len, Geometry { block_rows, block_columns, .. }) = (geometry.padded_len(len), geometry);
        format!("{}, {len}, {block_rows}, {block_columns}, {has_aligned_scales}>", self.template)
    }
}

impl Encoded {
    /// Whether this row, and those after it, divide into aligned runs of `width` codes that have one scale each.
    pub(super) fn can_read(&self, width: usize) -> bool {
        let geometry = self.format.geometry();
        self.len.is_multiple_of(width)
            && geometry.block_columns.is_multiple_of(width)
            && self.codes.offset.is_multiple_of(geometry.code_bytes(width))
    }
}

/// The prelude names the codes and the scales of block floats as the ABI does.
fn float_types(format: BlockFloat) -> String {
    format!("{:?}, {:?}", format.code, format.scale)
}

fn codebook(levels: [i8; 16]) -> String {
    let bytes = levels.map(i8::cast_unsigned);
    let words: Vec<String> =
        bytes.as_chunks().0.iter().map(|&word| format!("{:#010x}u", u32::from_le_bytes(word))).collect();
    format!("Codebook<{}>", words.join(", "))
}
