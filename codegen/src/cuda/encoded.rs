//! Translates reads and writes of quantised encodings to the prelude's decoders and encoders.

use std::collections::BTreeMap;

use dsc_abi::encoding::ggml::{IQ4_LEVELS, MXFP4_LEVELS, grids};
use dsc_abi::encoding::{Geometry, Ggml, Q4};
use dsc_ir::{BlockFloat, Encoding, Scale};

use super::WARP;
use super::translate::Translator;
use crate::kernel::{Address, Encoded, Index};

/// The numbers that a thread decodes at a time, which make one wide store.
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

    /// The C++ type and the field values of the prelude's reader for the matrix `first`, from `row` and `column` on.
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

/// The prelude's type that decodes an encoding.
struct Decoder {
    /// The type's template and its first arguments. The length of a row, the shape of a block and whether scales are
    /// aligned follow. Every such type has the fields of `Packed`, and its method `read`.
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
            Encoding::Ggml(encoding) => {
                let table = match table_of(encoding) {
                    Table::None => String::new(),
                    Table::Levels(levels) => format!("<{}>", codebook(levels)),
                    Table::Grid(name, _) => format!("<{name}>"),
                };
                let template = format!("Blocks<ggml::{}{table}, {}", encoding.label(), encoding.block_bytes());
                Self { template, bf16_holds: encoding == Ggml::Mxfp4 }
            }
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
            && (geometry.scales.is_none() || self.codes.offset.is_multiple_of(geometry.code_bytes(width)))
    }
}

/// The lookup table that the prelude's decoder of a GGUF encoding takes as a template argument.
enum Table {
    None,
    Levels([i8; 16]),
    /// The name of an array, and its points.
    Grid(&'static str, &'static [u16]),
}

fn table_of(encoding: Ggml) -> Table {
    match encoding {
        Ggml::Q4_0 | Ggml::Q4_1 | Ggml::Q5_0 | Ggml::Q5_1 | Ggml::Q8_0 => Table::None,
        Ggml::Q2K | Ggml::Q3K | Ggml::Q4K | Ggml::Q5K | Ggml::Q6K => Table::None,
        Ggml::Iq4Nl | Ggml::Iq4Xs => Table::Levels(IQ4_LEVELS),
        Ggml::Mxfp4 => Table::Levels(MXFP4_LEVELS),
        Ggml::Iq1S | Ggml::Iq1M => Table::Grid("IQ1_GRID", &grids::IQ1.points),
        Ggml::Iq2Xxs => Table::Grid("IQ2_XXS_GRID", &grids::IQ2_XXS.points),
        Ggml::Iq2Xs => Table::Grid("IQ2_XS_GRID", &grids::IQ2_XS.points),
        Ggml::Iq2S => Table::Grid("IQ2_S_GRID", &grids::IQ2_S.points),
        Ggml::Iq3Xxs => Table::Grid("IQ3_XXS_GRID", &grids::IQ3_XXS.points),
        Ggml::Iq3S => Table::Grid("IQ3_S_GRID", &grids::IQ3_S.points),
    }
}

/// The definitions of the grids that `source` names. They are not in the prelude, as most models need none.
pub(super) fn grids_for(source: &str) -> String {
    let grids = Ggml::ALL.iter().filter_map(|&encoding| match table_of(encoding) {
        Table::Grid(name, points) if source.contains(name) => Some((name, points)),
        Table::Grid(..) | Table::Levels(_) | Table::None => None,
    });
    let define = |(name, points): (&str, &[u16])| {
        let lines = points.chunks(16).map(|line| line.iter().map(|point| format!(" {point},")).collect::<String>());
        format!("\n__device__ const unsigned short {name}[] = {{\n {}\n}};\n", lines.collect::<Vec<_>>().join("\n "))
    };
    BTreeMap::from_iter(grids).into_iter().map(define).collect()
}

/// The prelude's types for the codes and the scales of `format`, which have the names of the ABI's variants.
fn float_types(format: BlockFloat) -> String {
    format!("{:?}, {:?}", format.code, format.scale)
}

fn codebook(levels: [i8; 16]) -> String {
    let bytes = levels.map(i8::cast_unsigned);
    let words: Vec<String> =
        bytes.as_chunks().0.iter().map(|&word| format!("{:#010x}u", u32::from_le_bytes(word))).collect();
    format!("Codebook<{}>", words.join(", "))
}
