//! Cuts contractions finely enough to fill a device that has more workers than a kernel has tiles.

use dsc_ir::{Op, Rows};

use super::anchors::{FEW_ROWS, op_of};
use super::choices::{GoalId, Selection};
use super::cost::CostModel;
use super::graph::Step;
use crate::{Place, Schedule};

/// A work item with fewer bytes of weights than this is not worth cutting. Its fixed costs would outweigh them.
const LEAST_CUT_BYTES: f64 = 30e3;
/// The columns that tensor cores take at a time, and those that they need to reach their rate.
const STRIP: usize = 16;
const FULL_RATE_COLUMNS: usize = 64;

impl CostModel<'_> {
    /// `schedule`, with smaller work items if its `anchors` are contractions and the target wants that.
    pub(super) fn spread(
        &self,
        mut schedule: Schedule,
        selection: &Selection,
        anchors: &[GoalId],
        rows: Rows,
    ) -> Schedule {
        let chosen = || anchors.iter().map(|&goal| (goal, self.choices.chosen(selection, goal)));
        let is_product = |op: &Op| matches!(op, Op::Contract | Op::ContractChosen | Op::ContractGroups);
        if !self.target.spreads || anchors.is_empty() || !chosen().all(|(_, choice)| is_product(op_of(choice))) {
            return schedule;
        }
        let (count, mut groups, mut unit_bytes, mut unit_columns) = (self.workload.capacity(rows), 1, 0.0, 1);
        for (goal, choice) in chosen() {
            let (ty, weights) = (&self.choices[goal].ty, &self.choices[choice.needs[1]].ty);
            let share = match op_of(choice) {
                Op::ContractChosen => ty.shape[0] as f64 / weights.shape[0] as f64,
                Op::ContractGroups => {
                    groups = weights.shape[0];
                    1.0 / groups as f64
                }
                _ => 1.0,
            };
            unit_bytes += share * weights.bytes() as f64 / schedule.units as f64;
            if let Step::Compute(Place::Tile(axis), _) = choice.step {
                unit_columns = ty.shape[axis] / schedule.units;
            }
        }
        if groups > 1 {
            // Room for twice the usual group, so that few read their weights a second time.
            let ample = (2 * count.div_ceil(groups)).next_power_of_two().max(FEW_ROWS / 2);
            schedule.rows_per_block = schedule.rows_per_block.min(ample);
        }

        let workers = self.target.workers;
        while schedule.units_per_tile as f64 * unit_bytes > LEAST_CUT_BYTES {
            let Schedule { rows_per_block, units_per_tile, .. } = schedule;
            let items = count.div_ceil(rows_per_block).max(groups.min(count)) * schedule.tiles();
            let is_wider = |columns: usize| units_per_tile > 1 && units_per_tile * unit_columns > columns;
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
}
