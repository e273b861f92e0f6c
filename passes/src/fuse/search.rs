//! Extraction on the DAG: a first guess from tree costs, then local search under the true cost.
//!
//! The true cost of a choice depends on the other choices, so no bottom-up pass can find the best. The search takes a move
//! whenever it lowers the cost, and stops when none does. It is deterministic, and tests hold it to brute force.

use super::choices::{Choices, GoalId, Selection};
use super::cost::CostModel;
use super::graph::Step;

/// A gain below this fraction is rounding noise.
const NOISE: f64 = 1e-9;

/// Choices to make together.
type Move = Vec<(GoalId, usize)>;

pub(super) fn cheapest(model: &mut CostModel) -> Selection {
    let choices = model.choices;
    let moves = moves(choices);
    let mut best = first_guess(model);
    let mut seconds = model.seconds(&best);
    let mut live = choices.live(&best);
    let mut improved = true;
    while std::mem::take(&mut improved) {
        for step in &moves {
            if !step.iter().any(|&(goal, choice)| live[goal.0] && best[goal.0] != choice) {
                continue;
            }
            let mut trial = best.clone();
            step.iter().for_each(|&(goal, choice)| trial[goal.0] = choice);
            let trial_seconds = settle(model, &mut trial, &live, step);
            if trial_seconds < seconds * (1.0 - NOISE) {
                live = choices.live(&trial);
                (best, seconds, improved) = (trial, trial_seconds, true);
            }
        }
    }
    best
}

/// A move brings goals to life whose choices were made without regard to the rest. Gives each its best choice now.
fn settle(model: &mut CostModel, trial: &mut Selection, was_live: &[bool], step: &Move) -> f64 {
    let choices = model.choices;
    let mut seconds = model.seconds(trial);
    let mut settled = was_live.to_vec();
    step.iter().for_each(|&(goal, _)| settled[goal.0] = true);
    let mut live = choices.live(trial);
    while let Some(goal) = (0..live.len()).find(|&g| live[g] && !settled[g] && choices.goals[g].choices.len() > 1) {
        settled[goal] = true;
        let first = trial[goal];
        let mut kept = first;
        for choice in (0..choices.goals[goal].choices.len()).filter(|&choice| choice != first) {
            trial[goal] = choice;
            let candidate = model.seconds(trial);
            if candidate < seconds * (1.0 - NOISE) {
                (kept, seconds) = (choice, candidate);
            }
        }
        trial[goal] = kept;
        if kept != first {
            live = choices.live(trial);
        }
    }
    seconds
}

/// Every single choice, and for each buffer with several uses: all of them load it, or none that need not.
fn moves(choices: &Choices) -> Vec<Move> {
    let mut moves: Vec<Move> = Vec::new();
    let mut loads: Vec<Move> = vec![Vec::new(); choices.goals.len()];
    for (index, goal) in choices.goals.iter().enumerate().filter(|(_, goal)| goal.choices.len() > 1) {
        for (number, choice) in goal.choices.iter().enumerate() {
            moves.push(vec![(GoalId(index), number)]);
            if let Step::Load(_) = choice.step {
                loads[choice.needs[0].0].push((GoalId(index), number));
            }
        }
    }
    for all_load in loads.into_iter().filter(|uses| uses.len() > 1) {
        moves.push(all_load.iter().map(|&(goal, load)| (goal, usize::from(load == 0))).collect());
        moves.push(all_load);
    }
    moves
}

/// The cheapest tree for each goal. It has no cycle, because a choice is taken only when it is strictly cheaper.
fn first_guess(model: &CostModel) -> Selection {
    let goals = &model.choices.goals;
    let (mut selection, mut seconds) = (vec![0; goals.len()], vec![f64::INFINITY; goals.len()]);
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for (index, goal) in goals.iter().enumerate().rev() {
            for (number, choice) in goal.choices.iter().enumerate() {
                let needs: f64 = choice.needs.iter().map(|need| seconds[need.0]).sum();
                let total = needs + model.local_seconds(GoalId(index), choice);
                if total < seconds[index] {
                    (selection[index], seconds[index], changed) = (number, total, true);
                }
            }
        }
    }
    selection
}
