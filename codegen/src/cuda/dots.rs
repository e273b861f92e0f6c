//! Chooses how each dot goes through shared memory and tensor cores. The sizes here are those of the prelude's
//! `Planes`, `Codes` and `Dot`, which checks that it is given room enough.

use dsc_ir::{Encoding, Format};

use super::calls::is_wide;
use super::encoded::bf16_holds;
use super::numbers::number_type;
use super::translate::Translator;
use super::{ROOM_BYTES, STAGE_BYTES, WARPS};
use crate::kernel::{Address, Dot, DotEncoded, Index, Strided};

/// How much of the reduction dimension a warp takes at a time.
const SPAN: usize = 64;
/// The most rows, and the most columns, whose sums a thread block holds.
const MOST_LINES: usize = 128;
/// The limits on rows and columns where an operand is split into several bf16 terms. They are lower, as each term takes
/// shared memory and instructions.
const MOST_ROWS_OF_TERMS: usize = 32;
const MOST_COLUMNS_OF_TERMS: usize = 64;
/// The rows and the columns of one `wgmma`.
const GROUP_LINES: usize = 64;

/// How one side of a dot is brought to shared memory.
struct Operand {
    /// The prelude's `Plain` or `Packed`.
    ty: String,
    fields: String,
    form: Form,
}

enum Form {
    /// The operand is held as a sum of planes of bf16. `copied` is a constant expression of C++, as it is not yet known
    /// whether a stage will lie in global memory.
    Planes {
        terms: usize,
        is_wide: bool,
        copied: String,
        is_transposed: bool,
    },
    Codes(Encoding),
}

impl Form {
    fn terms(&self) -> usize {
        if let Self::Planes { terms, .. } = *self { terms } else { 1 }
    }

    fn bytes(&self, lines: usize, step: usize) -> usize {
        match *self {
            Self::Planes { terms, is_transposed: true, .. } => 2 * terms * step * lines.next_multiple_of(64),
            Self::Planes { terms, .. } => 2 * terms * step * lines,
            Self::Codes(format) => {
                let scale_words = (format.geometry().scale_bytes(step) + 6) / 4;
                (lines * (format.geometry().code_bytes(step) + 16 + 4 * (scale_words | 1))).next_multiple_of(128)
            }
        }
    }
}

impl Operand {
    fn text(&self, lines: usize, depth: usize, step: usize) -> String {
        let start = format!("{}, {lines}, {depth}, {step}", self.ty);
        match &self.form {
            Form::Planes { terms, is_wide, copied, is_transposed } => {
                format!("Planes<{start}, {terms}, {is_wide}, {copied}, {is_transposed}>")
            }
            Form::Codes(format) => format!("Codes<{start}, {}>", bf16_holds(*format)),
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

impl Translator<'_> {
    pub(super) fn dot(&mut self, Dot { input, weights, output, rows }: &Dot) {
        let is_transposed = !weights.is_adjacent(1);
        let (stride, len) = (weights.strides[usize::from(is_transposed)], weights.shape[usize::from(!is_transposed)]);
        let mut operand = self.plain(&weights.address, stride, len, is_transposed);
        let is_wide = matches!(operand.form, Form::Planes { is_wide: true, .. });
        if weights.address.format == Format::F32 && is_wide && !is_transposed && len.is_multiple_of(16) {
            operand.ty = "Paired".to_owned();
        }
        self.multiply(input, operand, output, rows);
    }

    pub(super) fn dot_encoded(&mut self, dot: &DotEncoded) {
        let &DotEncoded { ref input, ref matrix, ref first_row, ref first_column, is_transposed, ref output, ref rows } =
            dot;
        let (format, len) = (matrix.format, if is_transposed { output } else { input }.first.shape[0]);
        let (geometry, block) = (format.geometry(), format.geometry().block_columns);
        let has_whole_pieces =
            [len, matrix.len].iter().all(|len| (len * geometry.codes.block_bytes).is_multiple_of(16 * block));
        let has_whole_blocks = *first_column == Index::ZERO && block >= 32 && block.is_power_of_two();
        // The prelude's `Codes` copies the two planes apart.
        let has_two_planes = geometry.scales.is_some();
        let form = if has_two_planes && has_whole_pieces && has_whole_blocks && !is_transposed {
            Form::Codes(format)
        } else {
            let is_wide = matrix.can_read(8) && first_column.is_multiple_of(8) && len.is_multiple_of(8);
            Form::Planes { terms: terms(Format::Encoded(format)), is_wide, copied: false.to_string(), is_transposed }
        };
        let (ty, fields) = self.packed(matrix, first_row, first_column);
        self.multiply(input, Operand { ty, fields, form }, output, rows);
    }

    fn plain(&mut self, address: &Address, stride: usize, len: usize, is_transposed: bool) -> Operand {
        let is_wide = is_wide(address, stride, len) && len.is_multiple_of(8);
        let copied = if is_wide && address.format == Format::Bf16 { self.is_global(address) } else { "false".into() };
        Operand {
            ty: format!("Plain<{}>", number_type(address.format)),
            fields: format!("{}, {stride}", self.pointer(address)),
            form: Form::Planes { terms: terms(address.format), is_wide, copied, is_transposed },
        }
    }

    fn multiply(&mut self, input: &Strided, weights: Operand, output: &Strided, rows: &Index) {
        let (columns, depth) = (output.first.shape[0], input.first.shape[0]);
        let inputs = self.plain(&input.first.address, input.row_stride, depth, false);
        let has_terms = inputs.form.terms() * weights.form.terms() > 1;
        let lines = self.most_rows(rows).min(if has_terms { MOST_ROWS_OF_TERMS } else { MOST_LINES });
        let tile = columns.min(if weights.form.terms() > 1 { MOST_COLUMNS_OF_TERMS } else { MOST_LINES });
        let strips = tile.div_ceil(16).next_power_of_two();
        // A wgmma is not known to round as an mma does.
        let by_groups =
            !has_terms && lines.is_multiple_of(GROUP_LINES) && 16 * strips >= GROUP_LINES && !self.is_invariant;

        let stage_bytes = |step| {
            let bytes = inputs.form.bytes(lines, step) + weights.form.bytes(tile, step);
            bytes.next_multiple_of(if by_groups { 1024 } else { 128 })
        };
        let partial_bytes = |split: usize| if split > 1 { 4 * split * lines * (tile + 4) } else { 0 };
        let mut step = SPAN;
        while step < depth && stage_bytes(2 * step) <= STAGE_BYTES {
            step *= 2;
        }
        let mut split = if self.is_invariant { 1 } else { (WARPS / strips).min(step / SPAN) };
        while partial_bytes(split) > ROOM_BYTES / 2 {
            split /= 2;
        }
        let steps = depth.div_ceil(step);
        let ahead = (self.routine.prefetch / STAGE_BYTES).max(1);
        let stages = if steps == 1 { 1 } else { (1 + ahead).min(ROOM_BYTES / stage_bytes(step)) };
        let room = (stages.min(steps) * stage_bytes(step)).max(partial_bytes(split));
        self.reserve_room(room);
        self.hold(lines / 2 + 16 * weights.form.terms() + if has_terms { 32 } else { 0 });

        self.note_write(&output.first.address);
        let (output, rows) = (self.rows(output), self.index(rows));
        self.line(format!("Dot<{columns}, {depth}, {step}, {stages}, {split}, {by_groups},"));
        self.line(format!("    {},", inputs.text(lines, depth, step)));
        self.line(format!("    {}>{{", weights.text(tile, depth, step)));
        self.line(format!("    {{{}}},", inputs.fields));
        self.call(format!("    {{{}}}}}.into<{room}>({output}, {rows}, shared);", weights.fields));
    }
}
