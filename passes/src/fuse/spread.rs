//! Cuts kernels finely enough to fill a device that has more workers than a kernel has tiles, and prices what that
//! costs.

use dsc_ir::{Op, Rows, View};

use super::choices::{Choice, GoalId, Selection};
use super::cost::CostModel;
use super::graph::Step;
use super::heroes::{FEW_ROWS, op_of};
use super::survey::Survey;
use crate::{Place, Schedule, is_hero};

/// A work item that reads fewer bytes than this is not worth cutting. Its fixed costs would outweigh them.
const LEAST_CUT_BYTES: f64 = 30e3;
/// The columns that tensor cores take at a time. They need `FULL_RATE_COLUMNS` to reach their full rate.
const STRIP: usize = 16;
const FULL_RATE_COLUMNS: usize = 64;
/// The cost of a byte that another worker has just read, relative to one from memory.
const REREAD_COST: f64 = 0.4;
/// The wait for a matmul's first weights, as a fraction of a launch's fixed time.
const PRODUCT_START: f64 = 0.5;

/// What a unit of a kernel's tiles reads.
struct Unit {
    bytes: f64,
    columns: usize,
    /// The fewest columns worth a tile. The columns of a transposed matrix are adjacent, so a few would not fill a
    /// cache line.
    least_columns: usize,
    /// The experts of a grouped matmul, or else one. No block of rows spans two of them.
    groups: usize,
}

impl CostModel<'_> {
    /// `schedule`, with smaller work items if the target wants that.
    pub(super) fn spread(
        &self,
        mut schedule: Schedule,
        selection: &Selection,
        survey: &Survey,
        rows: Rows,
    ) -> Schedule {
        let Some(unit) = self.target.spreads.then(|| self.unit(selection, survey, schedule.units)).flatten() else {
            return schedule;
        };
        let (count, workers) = (self.workload.capacity(rows), self.target.workers);
        if unit.groups > 1 {
            // A block has room for twice an expert's usual rows, so that few experts' weights are read a second time.
            let ample = (2 * count.div_ceil(unit.groups)).next_power_of_two().max(FEW_ROWS / 2);
            schedule.rows_per_block = schedule.rows_per_block.min(ample);
        }
        while schedule.units_per_tile as f64 * unit.bytes > LEAST_CUT_BYTES {
            let Schedule { rows_per_block, units_per_tile, .. } = schedule;
            let items = count.div_ceil(rows_per_block).max(unit.groups.min(count)) * schedule.tiles();
            let is_wider =
                |than: usize| units_per_tile > 1 && units_per_tile * unit.columns > than.max(unit.least_columns);
            let narrows = match rows_per_block {
                // A second item for each worker hides the waits of the first.
                ..=FEW_ROWS => {
                    items < 2 * workers && is_wider(STRIP) || items < workers && is_wider(rows_per_block / 4)
                }
                _ => items < workers && is_wider(FULL_RATE_COLUMNS),
            };
            if narrows {
                schedule.units_per_tile = units_per_tile.next_power_of_two() / 2;
            } else if items < workers && rows_per_block > FEW_ROWS {
                schedule.rows_per_block = rows_per_block.next_power_of_two() / 2;
            } else {
                break;
            }
        }
        schedule
    }

    /// The two costs of small tiles: the bytes for each row that tiles read again, counted as if they came from memory,
    /// and the seconds that a work item waits for its first weights.
    pub(super) fn spreading_costs(&self, schedule: Schedule, selection: &Selection, survey: &Survey) -> (f64, f64) {
        if !self.target.spreads {
            return (0.0, 0.0);
        }
        let products =
            |&goal: &GoalId| match (&self.choices.chosen(selection, goal).step, &self.choices[goal].ty.shape[..]) {
                (Step::Compute(_, Op::RoutedMatmul), &[choices, _]) => choices * schedule.rows_per_block,
                (Step::Compute(Place::Tile(1), Op::Matmul), &[heads, _]) => heads,
                _ => 1,
            };
        let in_turn: usize = survey.heroes.iter().map(products).sum();
        let again = REREAD_COST * survey.whole_bytes * (schedule.tiles() - 1) as f64;
        (again, in_turn as f64 * PRODUCT_START * self.target.launch_seconds)
    }

    /// The share of the workers that a choice can keep busy, with so many `blocks` of rows.
    pub(super) fn busy_share(&self, goal: GoalId, choice: &Choice, blocks: f64) -> f64 {
        let tiles = match &choice.step {
            _ if !self.target.spreads => return 1.0,
            // Heads that share their keys stay together.
            Step::Compute(_, Op::Attend(options)) => {
                let is_projected = choice.needs.len() > 3;
                let heads = self.choices[choice.needs[usize::from(!is_projected)]].ty.shape[0];
                heads * options.split.map_or(1, |split| split.parts)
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
        let mut unit = Unit { bytes: 0.0, columns: 1, least_columns: 1, groups: 1 };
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
