//! Cuts kernels into enough work items to fill a GPU, which may have more workers than a kernel has tiles, and prices
//! what that costs.

use dsc_ir::{Format, Op, Type, View};

use super::choices::{Choice, GoalId, Selection};
use super::cost::{CostModel, rows_written};
use super::graph::Step;
use super::heroes::{FEW_ROWS, op_of};
use super::survey::{Survey, stored_bytes};
use crate::{Place, Schedule, is_hero};

/// A work item that reads fewer bytes than this is not worth cutting. Its fixed costs would outweigh them.
const LEAST_CUT_BYTES: f64 = 30e3;
/// The columns that tensor cores take at a time. They need `FULL_RATE_COLUMNS` to reach their full rate.
const STRIP: usize = 16;
const FULL_RATE_COLUMNS: usize = 64;
/// The rows of a tile on most GPUs. On an H100, a tile with twice as many takes `TALL_COST` times as long, or
/// `TALL_ENCODED_COST` times with encoded weights, which it decodes only once.
const FULL_RATE_ROWS: usize = 128;
const TALL_COST: f64 = 1.75;
const TALL_ENCODED_COST: f64 = 1.4;
/// The fewest cached positions that a GPU's back end gives to a worker that shares an attention.
const LEAST_SHARED_POSITIONS: usize = 128;
/// The most rows of a matmul in integers. It uses no tensor cores, and its rounded inputs should fit shared memory.
const INT8_ROWS: usize = 8;

/// The weights or activations that one unit of a kernel's tiles reads: see [`Schedule::units`].
struct Unit {
    bytes: f64,
    columns: usize,
    /// The fewest columns worth a tile. The columns of a transposed matrix are adjacent, so a few would not fill a
    /// cache line.
    least_columns: usize,
    /// The experts of a grouped matmul, or else one. No block of rows spans two of them.
    groups: usize,
    /// The time of a tile with twice `FULL_RATE_ROWS` rows, relative to that of a tile with `FULL_RATE_ROWS`.
    tall_cost: f64,
}

impl CostModel<'_> {
    /// Shrinks the work items of `schedule` until they fill a GPU. On a CPU it changes nothing.
    pub(super) fn spread(
        &self,
        mut schedule: Schedule,
        selection: &Selection,
        survey: &Survey,
        result: &Type,
    ) -> Schedule {
        let Some(unit) = self.target.gpu.and_then(|_| self.unit(selection, survey, schedule.units)) else {
            return schedule;
        };
        // Leaving a few workers idle costs less than halving every tile would.
        let workers = self.target.workers - self.target.workers / 8;
        let count = self.workload.capacity(rows_written(result));
        if unit.groups > 1 {
            // A block has room for twice an expert's usual rows, so that few experts' weights are read a second time.
            let ample = (2 * count.div_ceil(unit.groups)).next_power_of_two().max(FEW_ROWS / 2);
            schedule.rows_per_block = schedule.rows_per_block.min(ample);
        }
        if self.choices.rounds_to_int8 && !survey.heroes.is_empty() {
            schedule.rows_per_block = schedule.rows_per_block.min(INT8_ROWS);
        }
        while schedule.units_per_tile as f64 * unit.bytes > LEAST_CUT_BYTES {
            let Schedule { rows_per_block, units_per_tile, .. } = schedule;
            let items = count.div_ceil(rows_per_block).max(unit.groups.min(count)) * schedule.tiles();
            let items = items * self.members(schedule, selection, survey, result);
            let is_wider =
                |than: usize| units_per_tile > 1 && units_per_tile * unit.columns > than.max(unit.least_columns);
            let narrows = match rows_per_block {
                // A second item for each worker hides the waits of the first.
                ..=FEW_ROWS => {
                    items < 2 * workers && is_wider(STRIP)
                        || items < workers && is_wider((rows_per_block / 4).max(STRIP / 2))
                }
                // Halving this tile's columns would save no more reads than halving its rows, and would multiply more
                // slowly.
                _ if rows_per_block > FULL_RATE_ROWS => false,
                _ => items < workers && is_wider(FULL_RATE_COLUMNS),
            };
            if narrows {
                schedule.units_per_tile = units_per_tile.next_power_of_two() / 2;
            } else if items < workers && rows_per_block > FEW_ROWS || self.is_too_tall(rows_per_block, items, &unit) {
                schedule.rows_per_block = rows_per_block.next_power_of_two() / 2;
            } else {
                break;
            }
        }
        schedule
    }

    /// Whether `items` work items of `rows` rows would take longer than twice as many of half the rows, which leave
    /// fewer workers idle in the last wave.
    fn is_too_tall(&self, rows: usize, items: usize, unit: &Unit) -> bool {
        let waves = |items: usize| items.div_ceil(self.target.workers) as f64;
        rows > FULL_RATE_ROWS && waves(items) * unit.tall_cost > waves(2 * items)
    }

    /// The number of workers among which the back end divides each work item of a kernel that only stores its matmuls'
    /// `result`. Each takes one matrix, or one tile of a head's columns.
    pub(super) fn members(&self, schedule: Schedule, selection: &Selection, survey: &Survey, result: &Type) -> usize {
        let (Some(_), Some(&hero)) = (self.target.gpu, survey.heroes.first()) else { return 1 };
        let (ty, is_few) = (&self.choices[hero].ty, schedule.rows_per_block <= FEW_ROWS);
        match (&self.choices.chosen(selection, hero).step, &ty.shape[..]) {
            _ if ty.elements() != result.elements() => 1,
            (Step::Compute(Place::Tile(1), Op::Matmul | Op::RoutedMatmul), &[matrices, _]) if is_few => matrices,
            (Step::Compute(Place::Tile(0), Op::Matmul), &[_, columns]) if !is_few && survey.loads.len() <= 2 => {
                (columns / self.target.tile_columns[1]).max(1)
            }
            _ => 1,
        }
    }

    /// The two costs of small tiles: the bytes for each row that tiles read again, counted as if they came from memory,
    /// and the seconds that a work item waits for its first weights.
    pub(super) fn spreading_costs(&self, schedule: Schedule, selection: &Selection, survey: &Survey) -> (f64, f64) {
        let Some(gpu) = self.target.gpu else { return (0.0, 0.0) };
        let waits = |matrices: usize| if gpu.pipelines_matmuls { 1 } else { matrices };
        let products =
            |&goal: &GoalId| match (&self.choices.chosen(selection, goal).step, &self.choices[goal].ty.shape[..]) {
                (Step::Compute(_, Op::RoutedMatmul), &[choices, _]) => waits(choices) * schedule.rows_per_block,
                // Each head has inputs of its own, which no copy brings ahead of time.
                (Step::Compute(Place::Tile(1), Op::Matmul), &[heads, _]) => heads,
                _ => 1,
            };
        let in_turn: usize = survey.heroes.iter().map(products).sum();
        let again = self.with_rereads(survey.whole_bytes * (schedule.tiles() - 1) as f64, 0.0);
        (again, in_turn as f64 * gpu.latency_seconds)
    }

    /// The number of workers that share each of a kernel's `items`, and the seconds that the last of them takes to join
    /// their sums. A GPU's back end divides the KV cache of an attention that is alone in its kernel.
    pub(super) fn split_kv(
        &self,
        schedule: Schedule,
        selection: &Selection,
        survey: &Survey,
        items: f64,
    ) -> (f64, f64) {
        let (Some(gpu), &[hero]) = (self.target.gpu, &survey.heroes[..]) else { return (1.0, 0.0) };
        let choice = self.choices.chosen(selection, hero);
        let positions = match op_of(choice) {
            Op::Attend(options) if choice.needs.len() == 3 => {
                self.workload.depth / options.split.map_or(1, |split| split.parts)
            }
            _ => return (1.0, 0.0),
        };
        let parts = (positions / LEAST_SHARED_POSITIONS).min(gpu.attention_workers) as f64;
        let sharing = (self.target.workers as f64 / items).floor().min(parts);
        if sharing < 2.0 {
            return (1.0, 0.0);
        }
        let sums = stored_bytes(&self.choices[hero].ty) * schedule.rows_per_block as f64 / schedule.tiles() as f64;
        (sharing, gpu.latency_seconds + parts * sums / gpu.worker_bytes_per_second)
    }

    /// The share of the workers that a choice can keep busy with `blocks` blocks of rows.
    pub(super) fn busy_share(&self, goal: GoalId, choice: &Choice, blocks: f64) -> f64 {
        let tiles = match &choice.step {
            _ if self.target.gpu.is_none() => return 1.0,
            // Heads that share their keys stay together.
            Step::Compute(_, Op::Attend(options)) => {
                let heads = self.choices[choice.needs[0]].ty.shape[0];
                heads / self.sharing_heads(choice, options.value_width) * options.split.map_or(1, |split| split.parts)
            }
            Step::Compute(_, op) if is_hero(op) => return 1.0,
            Step::Compute(place, _) => place.axis().map_or(1, |axis| self.choices[goal].ty.shape[axis]),
            _ => return 1.0,
        };
        (blocks.max(1.0) * tiles as f64 / self.target.workers as f64).min(1.0)
    }

    /// What one unit of the kernel reads. Returns `None` for attention and selections, whose schedules follow from
    /// their heads.
    fn unit(&self, selection: &Selection, survey: &Survey, units: usize) -> Option<Unit> {
        let mut unit = Unit { bytes: 0.0, columns: 1, least_columns: 1, groups: 1, tall_cost: TALL_COST };
        if survey.heroes.is_empty() {
            return Some(Unit { bytes: (survey.bytes - survey.whole_bytes).max(0.0) / units as f64, ..unit });
        }
        for &goal in &survey.heroes {
            let choice = self.choices.chosen(selection, goal);
            let (ty, weights) = (&self.choices[goal].ty, &self.choices[choice.needs[1]].ty);
            let share = match op_of(choice) {
                Op::Matmul => 1.0,
                Op::RoutedMatmul => ty.shape[0] as f64 / weights.shape[0] as f64,
                Op::GroupedMatmul => {
                    unit.groups = weights.shape[0];
                    1.0 / unit.groups as f64
                }
                _ => return None,
            };
            unit.bytes += share * weights.bytes() as f64 / units as f64;
            unit.columns = ty.shape[ty.shape.len() - 1].div_ceil(units);
            match weights.format {
                // Blocks with their scales among their codes have no taller tile.
                Format::Encoded(encoding) if encoding.geometry().scales.is_none() => unit.tall_cost = f64::INFINITY,
                Format::Encoded(_) => unit.tall_cost = TALL_ENCODED_COST,
                // An expert's weights come from memory, for which a taller tile has too few stages.
                _ if unit.groups > 1 => unit.tall_cost = f64::INFINITY,
                _ => {}
            }
            if self.is_transposed(selection, choice.needs[1]) {
                unit.least_columns = FULL_RATE_COLUMNS;
            }
        }
        Some(unit)
    }

    fn is_transposed(&self, selection: &Selection, weights: GoalId) -> bool {
        let choice = self.choices.chosen(selection, weights);
        match choice.step {
            Step::Compute(_, Op::View(View::Transpose(..))) => true,
            Step::Compute(_, Op::View(_)) | Step::Inline => self.is_transposed(selection, choice.needs[0]),
            _ => false,
        }
    }
}
