//! Chooses the tile, the pipeline and the template with which a dot runs on tensor cores.
//!
//! The sizes here mirror those of the prelude's `Dot` and `SplitDot`, which assert that they are given enough shared
//! memory.

use dsc_passes::Switch;

use super::epilogues::Epilogue;
use super::operands::{BAND, Operand};
use super::translate::Translator;
use super::{ROOM_BYTES, STAGE_BYTES, THREADS, WARPS};
use crate::kernel::{Dot, DotEncoded, Index, Item, Statement, Var};

/// The longest step along the reduction dimension. It gives each thread one piece of 16 bytes to copy.
const LONGEST_STEP: usize = 8 * THREADS;
/// The most rows, and the most columns, whose sums a thread block holds.
pub(super) const MOST_LINES: usize = 128;
/// The most rows of a tile in code for sm_90 alone, which has `wgmma` and more shared memory. Smaller tiles would wait
/// for the L2 cache.
pub(super) const MOST_HOPPER_ROWS: usize = 256;
/// The limits on rows and columns where an operand is split into several bf16 terms. They are lower, as each term takes
/// shared memory and instructions.
const MOST_ROWS_OF_TERMS: usize = 32;
const MOST_COLUMNS_OF_TERMS: usize = 64;
/// The columns of one `wgmma`, and the rows from which it reaches its full rate.
const WGMMA_LINES: usize = 64;
/// The most sums in a tile of `SplitDot`, whose warps share out the reduction dimension. The sums of every span go
/// through shared memory, so a larger tile does better to share out its rows.
const MOST_SPLIT_SUMS: usize = 4 * THREADS;
const MOST_PARTIAL_BYTES: usize = 28 << 10;
/// The most bands that a warp of `SplitDot` takes in a step, and the most octets (the sums of eight rows over one span)
/// that it holds.
const MOST_OWN_BANDS: usize = 4;
const MOST_OWN_OCTETS: usize = 8;
/// The most shared memory for one step of `SplitDot`, and the most steps that its copies run ahead by.
const SPLIT_STAGE_BYTES: usize = 26 << 10;
const MOST_AHEAD: usize = 4;
/// The fixed cost of a step's barrier and copies, measured in the time of a band: one whose weights are decoded, and a
/// plain one.
const DECODED_STEP_BANDS: usize = 2;
const PLAIN_STEP_BANDS: usize = 8;
/// The fewest registers that a thread of `SplitDot` needs. The assembler uses any further ones to overlap its waits.
const SPLIT_REGISTERS: usize = 24;
/// The most shared memory for the stages of `wgmma` on sm_90.
const HOPPER_ROOM_BYTES: usize = 192 << 10;

/// The counter and the iteration count of a loop whose body is one dot, if there is such a loop.
type Iterations = Option<(Var, usize)>;

/// The prelude's `Order`, in which the spans of a sum are added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Order {
    Chained,
    BySpans,
}

/// One or more dots of the same shape, and the tile of their sums that a thread block holds.
struct TiledDot {
    inputs: Operand,
    weights: Operand,
    count: usize,
    columns: usize,
    depth: usize,
    tile_rows: usize,
    tile_columns: usize,
    /// Whether there may be more rows than a tile has.
    is_tall: bool,
}

/// The template of the prelude that computes a [`TiledDot`], with its pipeline's sizes.
struct Pipeline {
    template: &'static str,
    step: usize,
    stages: usize,
    /// The template's arguments that come after the number of stages and before the operands.
    options: String,
    room: usize,
    /// The numbers that each thread keeps in registers.
    held: usize,
}

impl TiledDot {
    /// The number of teams that the warps form. Within a team, each warp has a strip of 16 columns.
    fn teams(&self) -> usize {
        WARPS / self.tile_columns.div_ceil(16).next_power_of_two()
    }

    fn has_terms(&self) -> bool {
        self.inputs.form.terms() * self.weights.form.terms() > 1
    }

    fn stage_bytes(&self, step: usize, alignment: usize) -> usize {
        let bytes = self.inputs.form.bytes(self.tile_rows, step) + self.weights.form.bytes(self.tile_columns, step);
        bytes.next_multiple_of(alignment)
    }

    /// The number of steps in all tiles together, or `usize::MAX` if that depends on the rows at run time.
    fn all_steps(&self, step: usize) -> usize {
        let tiles = self.count * self.columns.div_ceil(self.tile_columns);
        if self.is_tall { usize::MAX } else { tiles * self.depth.div_ceil(step) }
    }

    /// The registers for the weights of a span, and for splitting operands into terms.
    fn operand_registers(&self) -> usize {
        16 * self.weights.form.terms() + if self.has_terms() || self.weights.form.has_groups() { 32 } else { 0 }
    }

    /// The `SplitDot` that is estimated to be fastest, or `None` if the tile suits none. It copies about `prefetch`
    /// bytes ahead.
    fn split(&self, prefetch: usize) -> Option<Pipeline> {
        (self.tile_rows * self.tile_columns <= MOST_SPLIT_SUMS).then_some(())?;
        let scaled_span = self.weights.form.scaled_span();
        let spans = |bands: usize| bands * BAND / scaled_span.unwrap_or(BAND);
        let partial_bytes = |own: usize, step: usize| {
            let width = 1 << spans(own).trailing_zeros().min(2);
            let row = (self.tile_columns + 4 / width) * ((spans(step / BAND) / width) | 1) * width;
            4 * self.all_steps(step).min(2) * (self.tile_rows + usize::from(scaled_span.is_some())) * row
        };
        let octets = |own: usize| spans(own) * self.tile_rows.div_ceil(8);
        let fits = |&(own, step): &(usize, usize)| {
            let is_small = self.stage_bytes(step, 128) <= SPLIT_STAGE_BYTES && octets(own) <= MOST_OWN_OCTETS;
            is_small && partial_bytes(own, step) <= MOST_PARTIAL_BYTES && step.is_multiple_of(self.weights.form.grain())
        };
        let choices = (1..=MOST_OWN_BANDS.div_ceil(self.inputs.form.terms() * self.weights.form.terms()))
            .flat_map(|own| (2..=self.teams()).map(move |teams| (own, own * teams * BAND)));
        let (own, step) = choices.filter(fits).min_by_key(|&(own, step)| {
            // A multiprocessor has four warp schedulers, and the busiest of them sets the time.
            let warps = step / (own * BAND) * WARPS / self.teams();
            let fixed =
                if self.has_terms() || self.weights.form.is_decoded() { DECODED_STEP_BANDS } else { PLAIN_STEP_BANDS };
            (self.depth.div_ceil(step) * (fixed + own * warps.div_ceil(4)), own, step)
        })?;
        let (stage_bytes, partial_bytes) = (self.stage_bytes(step, 128), partial_bytes(own, step));
        let ahead = (prefetch / stage_bytes).clamp(2, MOST_AHEAD).min(self.all_steps(step));
        let stages = (1 + ahead).min((ROOM_BYTES - partial_bytes) / stage_bytes);
        let room = stages.min(self.all_steps(step)) * stage_bytes + partial_bytes;
        let held = if self.weights.form.has_groups() && self.tile_rows > 1 {
            self.operand_registers()
        } else {
            SPLIT_REGISTERS
        };
        (self.depth > BAND).then(|| Pipeline {
            template: "SplitDot",
            step,
            stages,
            options: own.to_string(),
            room,
            held,
        })
    }
}

impl Translator<'_> {
    /// Emits a dot, or a whole loop of `iterations` around it as one pipeline. `rest` has the statements that follow
    /// the dot. Returns whether those were emitted too, as its epilogue.
    pub(super) fn dots(&mut self, statement: &Statement, iterations: Iterations, rest: &[Statement]) -> bool {
        let counter = iterations.map_or(String::new(), |(var, _)| format!(" {var}"));
        let iterations = (&counter[..], iterations.map_or(1, |(_, count)| count));
        let (Statement::Dot(Dot { input, output, rows, .. })
        | Statement::DotEncoded(DotEncoded { input, output, rows, .. })) = statement
        else {
            unreachable!("it is a dot")
        };
        let weights = match statement {
            Statement::DotEncoded(dot) if input.first.address.format.is_encoded() => {
                self.multiply_integers(dot, iterations);
                None
            }
            Statement::DotEncoded(dot) => Some(self.encoded_weights(dot)),
            Statement::Dot(dot) => Some(self.plain_weights(dot)),
            _ => unreachable!("it is a dot"),
        };
        let free_bytes = weights.map_or(0, |weights| {
            let depth = input.first.shape[0];
            let inputs = self.plain(&input.first.address, input.row_stride, depth, false);
            let product = self.product([inputs, weights], [iterations.1, output.first.shape[0], depth], rows);
            self.multiply(&product, rows, iterations.0)
        });
        let is_in_room = *rows == Index::Item(Item::Rows) && self.keep_in_room(&output.first, free_bytes, rest);
        let epilogue =
            Epilogue::of(statement, rest).filter(|_| !is_in_room && self.setting.uses(Switch::RegisterEpilogue));
        self.finish_sums(&output.first, output.row_stride, &counter, epilogue);
        self.barrier();
        epilogue.is_some()
    }

    fn product(&self, [inputs, weights]: [Operand; 2], [count, columns, depth]: [usize; 3], rows: &Index) -> TiledDot {
        let has_weight_terms = weights.form.terms() > 1;
        let tile_columns = columns.min(if has_weight_terms { MOST_COLUMNS_OF_TERMS } else { MOST_LINES });
        let may_use_wgmma = self.may_use_wgmma(&weights, tile_columns);
        let most_rows = match inputs.form.terms() * weights.form.terms() {
            1 if may_use_wgmma && self.setting.chip.is_all_hopper => MOST_HOPPER_ROWS,
            1 => MOST_LINES,
            _ if may_use_wgmma && self.most_rows(rows) >= WGMMA_LINES => WGMMA_LINES,
            _ => MOST_ROWS_OF_TERMS,
        };
        // A tile of more than `MOST_LINES` rows has to consist of whole batches of `wgmma`.
        let is_odd = self.most_rows(rows) < MOST_HOPPER_ROWS;
        let tile_rows = self.most_rows(rows).min(if is_odd { most_rows.min(MOST_LINES) } else { most_rows });
        let is_tall = self.may_exceed(rows, tile_rows);
        TiledDot { inputs, weights, count, columns, depth, tile_rows, tile_columns, is_tall }
    }

    /// Whether `wgmma` can multiply a tile of these weights. It adds 16 products to a sum exactly as `mma.sync` does on
    /// sm_90, so plans may mix the two and stay invariant.
    fn may_use_wgmma(&self, weights: &Operand, tile_columns: usize) -> bool {
        let has_wgmma = self.setting.chip.has_wgmma && self.setting.uses(Switch::Wgmma);
        has_wgmma && weights.form.terms() == 1 && !weights.form.has_groups() && tile_columns > WGMMA_LINES / 2
    }

    /// Opens a call of the prelude's `multiply`. `counter` declares the index of a dot in its loop, if there is one.
    ///
    /// Returns how many bytes of the room the sums may take afterwards. That is zero unless the dot is one large tile,
    /// for which an epilogue from the room is faster than one from registers.
    fn multiply(&mut self, product: &TiledDot, rows: &Index, counter: &str) -> usize {
        let &TiledDot { ref inputs, ref weights, count, columns, depth, tile_rows, tile_columns, is_tall } = product;
        let split = product.split(self.routine.prefetch).filter(|_| self.setting.uses(Switch::SplitK));
        let is_one_large_tile =
            split.is_none() && !is_tall && count == 1 && columns == tile_columns && tile_rows >= WGMMA_LINES;
        let Pipeline { template, step, stages, options, room, held } = split.unwrap_or_else(|| self.by_rows(product));
        self.reserve_room(room);
        self.need_registers(held);

        let rows = self.index(rows);
        self.line(format!("multiply<{count}, {is_tall}, {room}>({rows}, shared, LAMBDA(int64{counter}) {{"));
        self.line(format!("  return {template}<{columns}, {depth}, {step}, {stages}, {options},"));
        self.line(format!("      {},", inputs.text(tile_rows, depth, step)));
        self.line(format!("      {}>{{{{", weights.text(tile_columns, depth, step)));
        self.line(format!("      {{{}}},", inputs.fields));
        self.line(format!("      {{{}}}}}}};", weights.fields));
        if is_one_large_tile { room.max(ROOM_BYTES) } else { 0 }
    }

    /// The pipeline of the prelude's `Dot`, whose teams share out the rows.
    fn by_rows(&self, product: &TiledDot) -> Pipeline {
        let TiledDot { weights, depth, tile_rows, tile_columns, .. } = product;
        let by_warpgroups = self.may_use_wgmma(weights, *tile_columns)
            && tile_rows.is_multiple_of(WGMMA_LINES * if product.has_terms() { 1 } else { product.teams() });
        let stage_bytes = |step| product.stage_bytes(step, if by_warpgroups { 1024 } else { 128 });
        let mut step = BAND;
        while step < LONGEST_STEP.min(*depth) && stage_bytes(2 * step) <= STAGE_BYTES {
            step *= 2;
        }
        let has_scales = weights.form.scaled_span().is_some() || weights.form.has_groups();
        let needs_spans = self.setting.is_invariant || product.has_terms() || has_scales;
        let order = if needs_spans { Order::BySpans } else { Order::Chained };

        let ahead = (self.routine.prefetch / STAGE_BYTES).clamp(1, product.all_steps(step));
        let is_on_hopper = by_warpgroups && self.setting.chip.is_all_hopper && !product.has_terms();
        let is_ping_pong = is_on_hopper && self.setting.uses(Switch::PingPong);
        let (wanted, most_room) = if is_on_hopper { (3 + ahead, HOPPER_ROOM_BYTES) } else { (1 + ahead, ROOM_BYTES) };
        let stages = wanted.min(most_room / stage_bytes(step));
        let room = stages.min(product.all_steps(step)) * stage_bytes(step);

        let own_rows = tile_rows.div_ceil(product.teams());
        let sums = if by_warpgroups { own_rows.max(WGMMA_LINES) } else { own_rows } / 2;
        let fresh = match order {
            Order::BySpans => sums.min(if by_warpgroups { WGMMA_LINES } else { 16 }),
            Order::Chained => 0,
        };
        let is_ragged = weights.is_of_one_expert && self.setting.uses(Switch::RaggedRows);
        let options = format!("Order::{order:?}, {by_warpgroups}, {is_ping_pong}, {is_ragged}");
        Pipeline { template: "Dot", step, stages, options, room, held: sums + fresh + product.operand_registers() }
    }
}
