//! The costs of heroes (matmuls, attention and selection), and the sizes of work item that suit them.

use dsc_ir::{Attend, Class, Format, Op, Rows, Sets, TokenDim, Type};

use super::choices::{Choice, GoalId};
use super::cost::{CostModel, rows_written};
use super::graph::Step;
use crate::{Place, Work};

/// The most rows at which a matmul is bound by reading its weights.
pub(super) const FEW_ROWS: usize = 16;
/// The most rows in a work item of a GPU's per-head matmul whose inputs stay in f32. The tensor cores take each input
/// as three narrower terms, and those of this many rows fit one tile.
const F32_HEAD_ROWS: usize = 64;
/// The bytes of each chosen expert's weights that a tile should read in one run. A CPU reaches its full bandwidth only
/// on runs of about this length.
const EXPERT_RUN_BYTES: usize = 32 << 10;
/// The fewest heads in a tile of sparse attention. Each tile decodes its cache entries anew, which this many heads
/// repay.
const LEAST_SHARING_HEADS: usize = 16;

/// The work of one hero in the typical step.
pub(super) struct HeroWork {
    pub(super) blocks: f64,
    /// The hero's reads, as the bytes from main memory that would take as long.
    pub(super) bytes: f64,
    /// The hero's arithmetic, as the multiply-adds at the target's full rate that would take as long.
    pub(super) multiply_adds: f64,
    /// The work if nothing were read or computed twice.
    pub(super) least: Work,
}

impl CostModel<'_> {
    /// The most rows and units that a work item with this hero should have.
    pub(super) fn item_limits(&self, goal: GoalId, choice: &Choice, rows: Rows, units: usize) -> (usize, usize) {
        let (ty, operand) = (&self.choices[goal].ty, |index: usize| &self.choices[choice.needs[index]].ty);
        let capacity = self.workload.capacity(rows.dim.into());
        match choice.step {
            Step::Compute(_, Op::Attend(options)) => {
                let projected = choice.needs.len() > 3;
                let sharing = self.sharing_heads(choice, options.value_width);
                let (all, widths) = (operand(0).shape[0] * capacity, [operand(0).shape[1], options.value_width]);
                let queries = self.target.queries_together(widths, options.products, all);
                let fitting = (queries / sharing).max(1);
                // Projecting a page pays only if many rows use it. Otherwise, short blocks skip more masked positions.
                let most = if projected || operand(1).keep().is_none() {
                    fitting
                } else {
                    fitting.min(self.target.page_positions)
                };
                (capacity.min(1 << most.ilog2()), 1)
            }
            Step::Compute(_, Op::AttendSets(options)) => {
                let (heads, widths) = (operand(0).shape[0], [operand(0).shape[1], options.value_width]);
                let fitting =
                    1 << self.target.queries_together(widths, options.products, heads * capacity).max(1).ilog2();
                let most = (heads * capacity / self.target.workers).max(LEAST_SHARING_HEADS);
                let most = if self.target.gpu.is_some() { most.next_power_of_two() } else { most }.min(fitting);
                (self.rows_apart(capacity), (most * units / heads).clamp(1, units))
            }
            Step::Compute(_, Op::Select(_)) => (self.rows_apart(capacity), 1),
            Step::Compute(Place::Tile(axis), _) if axis + 1 == ty.shape.len() => {
                let mut columns = self.target.tile_columns[usize::from(capacity > FEW_ROWS)];
                if self.target.gpu.is_none() && *op_of(choice) == Op::RoutedMatmul {
                    let row_bytes = operand(1).bytes() / (operand(1).shape[0] * operand(1).shape[1]);
                    let most = (ty.shape[axis] / self.target.workers).min(EXPERT_RUN_BYTES / row_bytes.max(1));
                    columns = columns.max(1 << most.max(1).ilog2());
                }
                (capacity.min(self.target.block_rows), (columns * units / ty.shape[axis]).clamp(1, units))
            }
            _ if self.target.gpu.is_some() && operand(0).format == Format::F32 => (capacity.min(F32_HEAD_ROWS), 1),
            _ => (capacity.min(self.target.block_rows), 1),
        }
    }

    pub(super) fn hero_work(&self, goal: GoalId, choice: &Choice, rows_per_block: usize) -> HeroWork {
        let (ty, operand) = (&self.choices[goal].ty, |index: usize| &self.choices[choice.needs[index]].ty);
        let rows = rows_written(ty);
        let count = self.workload.typical(rows) as f64;
        let blocks = (count / rows_per_block as f64).ceil();
        let operands = || (0..choice.needs.len()).map(operand).collect::<Vec<&Type>>();
        match op_of(choice) {
            Op::Attend(options) => {
                let one_cache = choice.needs[1] == choice.needs[2];
                let mut work = self.attention_work(options, &operands(), one_cache, rows.dim, rows_per_block);
                if self.target.gpu.is_some() {
                    let per_group = operand(0).shape[0] / operand(1).shape[0];
                    let passes = (per_group / self.sharing_heads(choice, options.value_width)) as f64;
                    work.bytes = self.with_rereads(passes * work.bytes, work.least.cache_bytes);
                }
                return work;
            }
            op @ (Op::AttendSets(_) | Op::Select(_)) => {
                let (bytes, multiply_adds) = self.sparse_work(op, &operands());
                let sequences: usize = self.workload.runs(rows.dim).map(|(sequences, _)| sequences).sum();
                let cache_bytes = (sequences * bytes) as f64;
                let (bytes, multiply_adds) = (count * bytes as f64, count * multiply_adds as f64);
                let least = Work { cache_bytes, cache_multiply_adds: multiply_adds, ..Work::default() };
                let cost = match op {
                    Op::AttendSets(options) => self.target.product_costs.of_attention(options.products),
                    _ => 1.0,
                };
                return HeroWork { blocks, bytes, multiply_adds: cost * multiply_adds, least };
            }
            _ => {}
        }

        let weights = operand(1);
        let matrices = if let Class::Stack(Some(all)) = weights.class { all } else { weights.shape[0] } as f64;
        let held = weights.shape[0] as f64 / matrices;
        let multiply_adds = held * count * (ty.elements() * weights.shape[weights.shape.len() - 1]) as f64;
        let all = weights.bytes() as f64;
        // This is the share of the experts that are chosen at least once, if routing is uniform.
        let touched = |choices: usize| {
            let missed = (1.0 - choices as f64 / matrices).max(0.0);
            1.0 - missed.powi(self.workload.typical(rows.dim.into()).min(i32::MAX as usize) as i32)
        };
        let (blocks, bytes, weight_bytes) = match op_of(choice) {
            Op::RoutedMatmul => (blocks, count * ty.shape[0] as f64 * all / matrices, all * touched(ty.shape[0])),
            Op::GroupedMatmul => {
                let blocks = blocks.max(matrices * touched(rows.fan_out()));
                (held * blocks, blocks * all / matrices, all * touched(rows.fan_out()))
            }
            _ => (blocks, self.with_rereads(blocks * all, all), all),
        };
        // A GPU multiplies the columns of a head in whole tiles.
        let padding = match (&choice.step, &ty.shape[..], self.target.tile_columns[1]) {
            (Step::Compute(Place::Tile(0), _), &[_, columns], tile) if self.target.gpu.is_some() && columns > tile => {
                columns.next_multiple_of(tile) as f64 / columns as f64
            }
            _ => 1.0,
        };
        let costs = self.target.product_costs;
        let cost = if self.choices.rounds_to_int8 && weights.takes_int8() {
            costs.int8 * multiply_adds
        } else {
            let each = if operand(0).format == Format::F32 { costs.f32 } else { costs.bf16 };
            let decoded = if weights.format.is_encoded() { bytes / all * weights.elements() as f64 } else { 0.0 };
            each * padding * multiply_adds + costs.decoding * decoded
        };
        let least = Work { weight_bytes, multiply_adds, ..Work::default() };
        HeroWork { blocks, bytes, multiply_adds: cost, least }
    }

    /// How many heads of the attention `choice` share one pass over the keys.
    pub(super) fn sharing_heads(&self, choice: &Choice, value_width: usize) -> usize {
        let [queries, keys] = [0, 1].map(|index| &self.choices[choice.needs[index]].ty.shape);
        match op_of(choice) {
            _ if choice.needs.len() > 3 => 1,
            Op::Attend(options) if options.split.is_some() => queries[0] / keys[0],
            _ => self.target.heads_together(queries[0] / keys[0], queries[1], value_width),
        }
    }

    /// The cost, in bytes from main memory, of reading `bytes` of which only so many are `distinct`. A GPU finds the
    /// repeated ones in its L2 cache, if the distinct ones fit there.
    pub(super) fn with_rereads(&self, bytes: f64, distinct: f64) -> f64 {
        match self.target.gpu.filter(|gpu| distinct <= gpu.l2_bytes as f64) {
            Some(gpu) => distinct + (bytes - distinct) * self.target.bytes_per_second / gpu.l2_bytes_per_second,
            None => bytes,
        }
    }

    fn attention_work(
        &self,
        &Attend { value_width, products, .. }: &Attend,
        operands: &[&Type],
        one_cache: bool,
        dim: TokenDim,
        rows_per_block: usize,
    ) -> HeroWork {
        let (heads, key_width) = (operands[0].shape[0], operands[0].shape[1]);
        let position_bytes = (operands[1].bytes() + if one_cache { 0 } else { operands[2].bytes() }) as f64;
        let projection = operands[3..].iter().map(|up| up.elements() as f64).sum::<f64>();
        let weight_bytes = operands[3..].iter().map(|up| up.bytes() as f64).sum();

        // On a GPU, attention that projects its keys as it goes cannot use the tensor cores.
        let product_cost = match self.target.gpu {
            Some(gpu) if operands.len() > 3 => {
                self.target.multiply_adds_per_second / gpu.scalar_multiply_adds_per_second
            }
            _ => self.target.product_costs.of_attention(products),
        };

        let least = Work { weight_bytes, ..Work::default() };
        let mut work = HeroWork { blocks: 0.0, bytes: weight_bytes, multiply_adds: 0.0, least };
        for (sequences, len) in self.workload.runs(dim) {
            let (rows, blocks) = ((sequences * len) as f64, (sequences * len.div_ceil(rows_per_block)) as f64);
            // These are the entries that a row and a block see, on average.
            let [per_row, per_block] = [1, len.min(rows_per_block)].map(|together| match operands[1].keep() {
                Some(_) => self.workload.depth as f64 + (len + together) as f64 / 2.0,
                None => len as f64,
            });
            work.blocks += blocks;
            work.bytes += blocks * per_block * position_bytes;
            let products = rows * per_row * (heads * (key_width + value_width)) as f64;
            work.least.cache_bytes += (sequences * (self.workload.depth + len)) as f64 * position_bytes;
            work.least.cache_multiply_adds += products;
            work.multiply_adds += products * product_cost;
            work.multiply_adds += blocks * per_block * projection * self.target.product_costs.f32;
            work.least.multiply_adds += rows * projection;
        }
        work
    }

    /// The bytes and the multiply-adds of a sparse attention or a selection for one row, which shares its entries with
    /// no other.
    fn sparse_work(&self, op: &Op, operands: &[&Type]) -> (usize, usize) {
        let seen = |cache: &Type| cache.keep().map_or(0, |keep| keep.seen_from(self.workload.depth).count());
        let (heads, width) = (operands[0].shape[0], operands[0].shape[1]);
        let Op::AttendSets(options) = op else {
            return (seen(operands[2]) * operands[2].bytes(), seen(operands[2]) * heads * width);
        };
        Sets::among(operands).into_iter().fold((0, 0), |(bytes, multiply_adds), set| {
            let cache = operands[set.cache];
            let entries = seen(cache).min(set.selection.map_or(usize::MAX, |selection| operands[selection].shape[0]));
            (bytes + entries * cache.bytes(), multiply_adds + entries * heads * (width + options.value_width))
        })
    }
}

pub(super) fn op_of(choice: &Choice) -> &Op {
    let Step::Compute(_, op) = &choice.step else { unreachable!("a hero is a body") };
    op
}
