//! Chooses how each dot goes through shared memory and tensor cores. The sizes here are those of the prelude's
//! `Planes`, `Codes` and `Dot`, which checks that it is given room enough.

use dsc_ir::{Encoding, Format};
use dsc_passes::Switch;

use super::calls::is_wide;
use super::encoded::bf16_holds;
use super::epilogues::Epilogue;
use super::numbers::number_type;
use super::translate::Translator;
use super::{ROOM_BYTES, STAGE_BYTES, THREADS, WARPS};
use crate::kernel::{Address, Dot, DotEncoded, Index, Item, Memory, Statement, Strided, Var};

/// How much of the reduction dimension a warp takes at a time.
const SPAN: usize = 64;
/// The most of it in one stage: a piece of 16 bytes for each thread to copy.
const LONGEST_STEP: usize = 8 * THREADS;
/// The most rows, and the most columns, whose sums a thread block holds.
const MOST_LINES: usize = 128;
/// The limits on rows and columns where an operand is split into several bf16 terms. They are lower, as each term takes
/// shared memory and instructions.
const MOST_ROWS_OF_TERMS: usize = 32;
const MOST_COLUMNS_OF_TERMS: usize = 64;
/// The columns of one `wgmma`, and the rows from which it reaches its full rate.
const GROUP_LINES: usize = 64;
/// The most sums of a tile whose warps take turns along the reduction dimension. Each span's sums then go through
/// shared memory, where a larger tile does better to share out its rows.
const MOST_SPLIT_SUMS: usize = 4 * THREADS;
const MOST_PARTIAL_BYTES: usize = 24 << 10;
/// The most shared memory for warpgroups that take turns, which need two more stages. It leaves room for the sums of
/// one tile.
const PING_PONG_ROOM_BYTES: usize = 160 << 10;

/// The counter and the count of a loop whose body is one dot.
type Turns = Option<(Var, usize)>;

/// The prelude's `Order`, in which the spans of a sum are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Order {
    Chained,
    BySpans,
    Split,
}

/// How one side of a dot is brought to shared memory.
struct Operand {
    /// The prelude's `Plain` or `Packed`.
    ty: String,
    fields: String,
    form: Form,
    /// Whether it is the matrix of a block's group. Such a block has one expert's rows, which seldom fill it.
    is_of_group: bool,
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

    /// The length of a span, if each span's sums have a factor of their own.
    fn scaled_span(&self) -> Option<usize> {
        match *self {
            Self::Codes(format) if !bf16_holds(format) => Some(format.geometry().block_columns.min(SPAN)),
            _ => None,
        }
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

fn is_of_group(address: &Address) -> bool {
    matches!(&address.memory, Memory::Stacked(_, entry) if **entry == Index::Item(Item::Group))
}

impl Translator<'_> {
    /// Emits a dot, or all `turns` of a loop around it as one pipeline. With an `epilogue`, it leaves its stage unused.
    pub(super) fn dots(&mut self, statement: &Statement, turns: Turns, epilogue: Option<Epilogue>) {
        let counter = turns.map_or(String::new(), |(var, _)| format!(" {var}"));
        let turns = (&counter[..], turns.map_or(1, |(_, count)| count));
        let output = match statement {
            Statement::Dot(dot) => {
                let weights = self.plain_weights(dot);
                self.multiply(&dot.input, weights, dot.output.first.shape[0], &dot.rows, turns);
                &dot.output
            }
            Statement::DotEncoded(dot) if dot.input.first.address.format.is_encoded() => {
                self.multiply_integers(dot, turns);
                &dot.output
            }
            Statement::DotEncoded(dot) => {
                let weights = self.encoded_weights(dot);
                self.multiply(&dot.input, weights, dot.output.first.shape[0], &dot.rows, turns);
                &dot.output
            }
            _ => unreachable!("it is a dot"),
        };
        self.finish_sums(&output.first, output.row_stride, &counter, epilogue);
        self.meet();
    }

    fn plain_weights(&mut self, Dot { weights, .. }: &Dot) -> Operand {
        let is_transposed = !weights.is_adjacent(1);
        let (stride, len) = (weights.strides[usize::from(is_transposed)], weights.shape[usize::from(!is_transposed)]);
        let mut operand = self.plain(&weights.address, stride, len, is_transposed);
        let is_wide = matches!(operand.form, Form::Planes { is_wide: true, .. });
        if weights.address.format == Format::F32 && is_wide && !is_transposed && len.is_multiple_of(16) {
            operand.ty = "Paired".to_owned();
        }
        operand
    }

    fn encoded_weights(&mut self, dot: &DotEncoded) -> Operand {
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
        } else {
            let is_wide = matrix.can_read(8) && first_column.is_multiple_of(8) && len.is_multiple_of(8);
            Form::Planes { terms: terms(Format::Encoded(format)), is_wide, copied: false.to_string(), is_transposed }
        };
        let (ty, fields) = self.packed(matrix, first_row, first_column);
        Operand { ty, fields, form, is_of_group: is_of_group(&matrix.codes) }
    }

    fn plain(&mut self, address: &Address, stride: usize, len: usize, is_transposed: bool) -> Operand {
        let is_wide = is_wide(address, stride, len) && len.is_multiple_of(8);
        let copied = if is_wide && address.format == Format::Bf16 { self.is_global(address) } else { "false".into() };
        Operand {
            ty: format!("Plain<{}>", number_type(address.format)),
            fields: format!("{}, {stride}", self.pointer(address)),
            form: Form::Planes { terms: terms(address.format), is_wide, copied, is_transposed },
            is_of_group: is_of_group(address),
        }
    }

    /// Opens a call of the prelude's `multiply`, for `count` dots whose number is named by `counter`.
    fn multiply(
        &mut self,
        input: &Strided,
        weights: Operand,
        columns: usize,
        rows: &Index,
        (counter, count): (&str, usize),
    ) {
        let depth = input.first.shape[0];
        let inputs = self.plain(&input.first.address, input.row_stride, depth, false);
        let has_terms = inputs.form.terms() * weights.form.terms() > 1;
        let lines = self.most_rows(rows).min(if has_terms { MOST_ROWS_OF_TERMS } else { MOST_LINES });
        let tile = columns.min(if weights.form.terms() > 1 { MOST_COLUMNS_OF_TERMS } else { MOST_LINES });
        let teams = WARPS / tile.div_ceil(16).next_power_of_two();
        // A wgmma adds 16 products to a sum just as an mma of sm_90 does, so plans may mix them and stay invariant.
        let has_wgmma = self.setting.chip.has_wgmma && self.setting.uses(Switch::Wgmma);
        let by_groups = has_wgmma && !has_terms && lines.is_multiple_of(GROUP_LINES) && teams <= 2;

        let stage_bytes = |step| {
            let bytes = inputs.form.bytes(lines, step) + weights.form.bytes(tile, step);
            bytes.next_multiple_of(if by_groups { 1024 } else { 128 })
        };
        let mut step = SPAN;
        while step < depth.min(LONGEST_STEP) && stage_bytes(2 * step) <= STAGE_BYTES {
            step *= 2;
        }
        let (steps, scaled_span) = (depth.div_ceil(step), weights.form.scaled_span());
        let spans = step / scaled_span.unwrap_or(SPAN);
        let partial_bytes = 4 * steps.min(2) * spans * (lines + usize::from(scaled_span.is_some())) * (tile + 4);
        let may_split =
            teams > 1 && spans > 1 && lines * tile <= MOST_SPLIT_SUMS && partial_bytes <= MOST_PARTIAL_BYTES;
        let (order, partial_bytes) = if may_split && self.setting.uses(Switch::SplitK) {
            (Order::Split, partial_bytes)
        } else if self.setting.is_invariant || has_terms || scaled_span.is_some() {
            (Order::BySpans, 0)
        } else {
            (Order::Chained, 0)
        };

        let is_tall = !matches!(rows, Index::Constant(_) | Index::Item(Item::Rows)) || self.most_rows(rows) > lines;
        let all_steps = if is_tall { usize::MAX } else { count * columns.div_ceil(tile) * steps };
        let ahead = (self.routine.prefetch / STAGE_BYTES).clamp(1, all_steps);
        let is_ping_pong = by_groups && self.setting.chip.is_all_hopper && self.setting.uses(Switch::PingPong);
        let (wanted, most_room) =
            if is_ping_pong { (3 + ahead, PING_PONG_ROOM_BYTES) } else { (1 + ahead, ROOM_BYTES) };
        let stages = wanted.min((most_room - partial_bytes) / stage_bytes(step));
        let room = stages.min(all_steps) * stage_bytes(step) + partial_bytes;
        self.reserve_room(room);

        let own_lines = if order == Order::Split { lines } else { lines.div_ceil(teams) };
        let sums = if by_groups { own_lines.max(GROUP_LINES) } else { own_lines } / 2;
        let fresh = match order {
            Order::BySpans if by_groups => sums,
            Order::BySpans => sums.min(16),
            Order::Chained | Order::Split => 0,
        };
        self.hold(sums + fresh + 16 * weights.form.terms() + if has_terms { 32 } else { 0 });

        let rows = self.index(rows);
        self.line(format!("multiply<{count}, {is_tall}, {room}>({rows}, shared, LAMBDA(int64{counter}) {{"));
        let is_ragged = weights.is_of_group && self.setting.uses(Switch::RaggedRows);
        let forms = format!("Order::{order:?}, {by_groups}, {is_ping_pong}, {is_ragged}");
        self.line(format!("  return Dot<{columns}, {depth}, {step}, {stages}, {forms},"));
        self.line(format!("      {},", inputs.text(lines, depth, step)));
        self.line(format!("      {}>{{", weights.text(tile, depth, step)));
        self.line(format!("      {{{}}},", inputs.fields));
        self.line(format!("      {{{}}}}};", weights.fields));
    }
}
