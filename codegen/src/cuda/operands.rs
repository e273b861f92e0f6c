//! Chooses how each operand of a dot lies in shared memory. The sizes here mirror those of the prelude's `Planes`,
//! `Codes` and `BlockCodes`.

use dsc_ir::{Encoding, Format};

use super::calls::is_wide;
use super::encoded::bf16_holds;
use super::numbers::number_type;
use super::translate::Translator;
use crate::kernel::{Address, Dot, DotEncoded, Index, Item, Memory};

/// How much of the reduction dimension a warp takes at a time.
pub(super) const BAND: usize = 64;

/// One operand of a dot: where it is read from, and the form that it has in shared memory.
pub(super) struct Operand {
    /// The prelude's type that reads the matrix, such as `Plain` or `Packed`.
    ty: String,
    pub(super) fields: String,
    pub(super) form: Form,
    /// Whether this is one expert's matrix in a grouped matmul. A block then has only that expert's rows, which seldom
    /// fill it.
    pub(super) is_of_one_expert: bool,
}

/// The form of an operand in shared memory. Each variant is a template of the prelude.
pub(super) enum Form {
    /// The operand is held as a sum of planes of bf16. `copied` is a constant expression of C++, as it is not yet known
    /// whether a stage will lie in global memory.
    Planes { terms: usize, is_wide: bool, copied: String, is_transposed: bool },
    /// The operand stays encoded, with its codes and its scales in separate planes.
    Codes(Encoding),
    /// The operand stays encoded, in GGUF blocks that have their scales among their codes.
    BlockCodes(Encoding),
}

impl Form {
    pub(super) fn terms(&self) -> usize {
        if let Self::Planes { terms, .. } = *self { terms } else { 1 }
    }

    /// The length of a span, if the sums of each span have to be multiplied by a scale of their own.
    pub(super) fn scaled_span(&self) -> Option<usize> {
        match *self {
            Self::Codes(format) if !bf16_holds(format) => Some(format.geometry().block_columns.min(BAND)),
            _ => None,
        }
    }

    /// The number that the length of a step has to be a multiple of, unless it is a power of two.
    pub(super) fn grain(&self) -> usize {
        match *self {
            Self::Planes { .. } => BAND,
            // Four scales fill a word, which is cheaper to copy.
            Self::Codes(format) => format.geometry().block_columns.max(2 * BAND),
            Self::BlockCodes(format) => format.geometry().block_columns.max(BAND),
        }
    }

    pub(super) fn is_decoded(&self) -> bool {
        !matches!(self, Self::Planes { .. })
    }

    /// Whether a span has several scales, which are applied between its products.
    pub(super) fn has_groups(&self) -> bool {
        matches!(self, Self::BlockCodes(_))
    }

    /// The shared memory for one step of so many `lines`.
    pub(super) fn bytes(&self, lines: usize, step: usize) -> usize {
        match *self {
            Self::Planes { terms, is_transposed: true, .. } => 2 * terms * step * lines.next_multiple_of(64),
            Self::Planes { terms, .. } => 2 * terms * step * lines,
            Self::Codes(format) => {
                let scale_words = (format.geometry().scale_bytes(step) + 6) / 4;
                (lines * (format.geometry().code_bytes(step) + 16 + 4 * (scale_words | 1))).next_multiple_of(128)
            }
            Self::BlockCodes(format) => {
                let geometry = format.geometry();
                let bytes = step.div_ceil(geometry.block_columns) * geometry.codes.block_bytes;
                (lines * 16 * ((bytes + 15).div_ceil(16) | 1)).next_multiple_of(128)
            }
        }
    }
}

impl Operand {
    /// The operand's C++ type.
    pub(super) fn text(&self, lines: usize, depth: usize, step: usize) -> String {
        let start = format!("{}, {lines}, {depth}, {step}", self.ty);
        match &self.form {
            Form::Planes { terms, is_wide, copied, is_transposed } => {
                format!("Planes<{start}, {terms}, {is_wide}, {copied}, {is_transposed}>")
            }
            Form::Codes(format) => format!("Codes<{start}, {}>", bf16_holds(*format)),
            Form::BlockCodes(_) => format!("BlockCodes<{start}>"),
        }
    }
}

/// How many bf16 terms it takes for their sum to hold one number of `format`.
pub(super) fn terms(format: Format) -> usize {
    match format {
        Format::Bf16 => 1,
        Format::F16 => 2,
        Format::Encoded(scaled) if bf16_holds(scaled) => 1,
        _ => 3,
    }
}

fn is_of_one_expert(address: &Address) -> bool {
    matches!(&address.memory, Memory::Stacked(_, entry) if **entry == Index::Item(Item::Group))
}

impl Translator<'_> {
    pub(super) fn plain_weights(&mut self, Dot { weights, .. }: &Dot) -> Operand {
        let is_transposed = !weights.is_adjacent(1);
        let (stride, len) = (weights.strides[usize::from(is_transposed)], weights.shape[usize::from(!is_transposed)]);
        let mut operand = self.plain(&weights.address, stride, len, is_transposed);
        let is_wide = matches!(operand.form, Form::Planes { is_wide: true, .. });
        if weights.address.format == Format::F32 && is_wide && !is_transposed && len.is_multiple_of(16) {
            operand.ty = "Paired".to_owned();
        }
        operand
    }

    pub(super) fn encoded_weights(&mut self, dot: &DotEncoded) -> Operand {
        let &DotEncoded { ref input, ref matrix, ref first_row, ref first_column, is_transposed, ref output, .. } = dot;
        let (format, len) = (matrix.format, if is_transposed { output } else { input }.first.shape[0]);
        let (geometry, block) = (format.geometry(), format.geometry().block_columns);
        let has_whole_pieces =
            [len, matrix.len].iter().all(|len| (len * geometry.codes.block_bytes).is_multiple_of(16 * block));
        let has_whole_blocks = *first_column == Index::ZERO && block >= 32 && block.is_power_of_two();
        // The prelude's `Codes` copies the two planes apart.
        let has_two_planes = geometry.scales.is_some();
        let form = if has_two_planes && has_whole_pieces && has_whole_blocks && !is_transposed {
            Form::Codes(format)
        } else if !has_two_planes && has_whole_blocks && !is_transposed {
            Form::BlockCodes(format)
        } else {
            let is_wide = matrix.can_read(8) && first_column.is_multiple_of(8) && len.is_multiple_of(8);
            Form::Planes { terms: terms(Format::Encoded(format)), is_wide, copied: false.to_string(), is_transposed }
        };
        let (ty, fields) = self.packed(matrix, first_row, first_column);
        Operand { ty, fields, form, is_of_one_expert: is_of_one_expert(&matrix.codes) }
    }

    pub(super) fn plain(&mut self, address: &Address, stride: usize, len: usize, is_transposed: bool) -> Operand {
        let is_wide = is_wide(address, stride, len) && len.is_multiple_of(8);
        let copied = if is_wide && address.format == Format::Bf16 { self.is_global(address) } else { "false".into() };
        Operand {
            ty: format!("Plain<{}>", number_type(address.format)),
            fields: format!("{}, {stride}", self.pointer(address)),
            form: Form::Planes { terms: terms(address.format), is_wide, copied, is_transposed },
            is_of_one_expert: is_of_one_expert(address),
        }
    }
}
