//! Extraction on the DAG: greedy first guesses, then local search under the true cost.
//!
//! The true cost of a choice depends on the other choices, so no bottom-up pass can find the best. The search takes a
//! move whenever it lowers the cost, and then tries detours through the moves that raise it least. It is deterministic,
//! and tests hold it to brute force on small graphs.

use fixedbitset::FixedBitSet;

use super::choices::{Choice, Choices, GoalId, Selection};
use super::cost::CostModel;
use super::graph::Step;
use crate::is_hero;

/// A gain below this fraction is rounding noise.
const NOISE: f64 = 1e-9;

/// The budget for detours: no new one starts once they have priced this many selections. A count, unlike a clock, is
/// repeatable.
const DETOUR_BUDGET: usize = 2000;

/// A move of the local search: choices to make together, each a goal and the index of its choice.
type Move = Vec<(GoalId, usize)>;

struct Candidate {
    selection: Selection,
    seconds: f64,
}

impl Candidate {
    fn beats(&self, other: &Self) -> bool {
        self.seconds < other.seconds * (1.0 - NOISE)
    }
}

/// Searches for the selection that `model` prices lowest.
pub(super) fn cheapest(model: &mut CostModel) -> Selection {
    let mut search = Search { moves: &moves(model.choices), model, priced: 0 };
    let [first, second] = [Sharing::Free, Sharing::PaidAgain].map(|sharing| {
        let selection = first_guess(search.model, sharing);
        let seconds = search.price(&selection);
        // A first guess places its values badly, so any other form of its heroes would beat it. Placement therefore
        // settles before forms may change.
        let choices = search.model.choices;
        let placed = search.descend(Candidate { selection, seconds }, |step| !changes_form(choices, step));
        search.descend(placed, |_| true)
    });
    let mut best = if second.beats(&first) { second } else { first };
    search.priced = 0;
    while let Some(better) = search.detour(&best) {
        best = search.descend(better, |_| true);
    }
    best.selection
}

/// Whether `step` is for a goal that may be a hero, and so may choose between forms.
fn changes_form(choices: &Choices, step: &Move) -> bool {
    let is_hero = |choice: &Choice| matches!(&choice.step, Step::Compute(_, op) if is_hero(op));
    step.iter().any(|&(goal, _)| choices[goal].choices.iter().any(is_hero))
}

/// The few cheapest selections that are one move away from `best`. Only one is listed for each cost.
pub(super) fn close_to(model: &mut CostModel, best: &Selection) -> Vec<Selection> {
    const MOST: usize = 4;
    /// The most that a close selection may cost, relative to the best. The cost model is seldom so wrong that a dearer
    /// one wins.
    const DEAREST: f64 = 1.25;

    let (moves, live, seconds) = (moves(model.choices), model.choices.live(best), model.seconds(best));
    let mut search = Search { moves: &moves, model, priced: 0 };
    let mut close: Vec<Candidate> = moves.iter().filter_map(|step| search.attempt(best, &live, step)).collect();
    close.retain(|other| other.seconds > seconds * (1.0 + NOISE) && other.seconds < seconds * DEAREST);
    close.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    close.dedup_by(|later, earlier| !earlier.beats(later));
    close.into_iter().take(MOST).map(|candidate| candidate.selection).collect()
}

struct Search<'s, 'm> {
    model: &'s mut CostModel<'m>,
    moves: &'s [Move],
    priced: usize,
}

impl Search<'_, '_> {
    fn price(&mut self, selection: &Selection) -> f64 {
        self.priced += 1;
        self.model.seconds(selection)
    }

    /// Takes moves that are allowed, until none lowers the cost.
    fn descend(&mut self, mut best: Candidate, is_allowed: impl Fn(&Move) -> bool) -> Candidate {
        let mut live = self.model.choices.live(&best.selection);
        let mut improved = true;
        while std::mem::take(&mut improved) {
            for step in self.moves.iter().filter(|step| is_allowed(step)) {
                if let Some(trial) = self.attempt(&best.selection, &live, step).filter(|trial| trial.beats(&best)) {
                    live = self.model.choices.live(&trial.selection);
                    (best, improved) = (trial, true);
                }
            }
        }
        best
    }

    /// Escapes a local minimum: takes a move that loses, descends from there, and returns the first result that beats
    /// `best`.
    fn detour(&mut self, best: &Candidate) -> Option<Candidate> {
        let (live, moves) = (self.model.choices.live(&best.selection), self.moves);
        let attempts = moves.iter().filter_map(|step| Some((self.attempt(&best.selection, &live, step)?, step)));
        let mut losses: Vec<_> = attempts.filter(|(trial, _)| best.beats(trial) && trial.seconds.is_finite()).collect();
        losses.sort_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds));
        let within_budget = |(trial, taken): (_, &Move)| {
            let keeps_it = |step: &Move| step.iter().all(|(goal, _)| taken.iter().all(|(other, _)| goal != other));
            (self.priced < DETOUR_BUDGET).then(|| self.descend(trial, keeps_it))
        };
        losses.into_iter().map_while(within_budget).find(|found| found.beats(best))
    }

    /// Applies `step` to a selection and prices the result, unless the step changes nothing that is live.
    ///
    /// A move makes goals live whose choices were made without regard to the rest, so each of those is given its best
    /// choice now.
    fn attempt(&mut self, from: &Selection, was_live: &[bool], step: &Move) -> Option<Candidate> {
        if !step.iter().any(|&(goal, choice)| was_live[goal.0] && from[goal.0] != choice) {
            return None;
        }
        let choices = self.model.choices;
        let (mut selection, mut settled) = (from.clone(), was_live.to_vec());
        for &(goal, choice) in step {
            (selection[goal.0], settled[goal.0]) = (choice, true);
        }
        let (mut seconds, mut live) = (self.price(&selection), choices.live(&selection));
        while let Some(goal) = (0..live.len()).find(|&g| live[g] && !settled[g] && choices.goals[g].choices.len() > 1) {
            settled[goal] = true;
            let first = selection[goal];
            let mut kept = first;
            for choice in (0..choices.goals[goal].choices.len()).filter(|&choice| choice != first) {
                selection[goal] = choice;
                let other = self.price(&selection);
                if other < seconds * (1.0 - NOISE) {
                    (kept, seconds) = (choice, other);
                }
            }
            selection[goal] = kept;
            if kept != first {
                live = choices.live(&selection);
            }
        }
        Some(Candidate { selection, seconds })
    }
}

/// The moves that the search tries: every single choice, and two for each buffer with several uses, in which all the
/// uses load it or all avoid loading it.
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

/// The price that a first guess puts on a goal that is needed twice. The true cost lies between the two, and depends on
/// the kernels.
#[derive(Clone, Copy)]
enum Sharing {
    Free,
    PaidAgain,
}

/// Selects for each goal the choice that costs least together with all that it needs.
fn first_guess(model: &CostModel, sharing: Sharing) -> Selection {
    let goals = &model.choices.goals;
    let mut selection = vec![0; goals.len()];
    // These hold, for each goal, its own cost, the goals that it leads to, and their total cost.
    let mut own = vec![0.0; goals.len()];
    let mut reached = vec![FixedBitSet::with_capacity(goals.len()); goals.len()];
    let mut seconds = vec![f64::INFINITY; goals.len()];
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for (index, goal) in goals.iter().enumerate().rev() {
            for (number, choice) in goal.choices.iter().enumerate() {
                if choice.needs.iter().any(|need| seconds[need.0].is_infinite() || reached[need.0].contains(index)) {
                    continue;
                }
                let mut all = FixedBitSet::with_capacity(goals.len());
                choice.needs.iter().for_each(|need| all.union_with(&reached[need.0]));
                let local = model.local_seconds(GoalId(index), choice);
                let needed: f64 = match sharing {
                    Sharing::Free => all.ones().map(|goal| own[goal]).sum(),
                    Sharing::PaidAgain => choice.needs.iter().map(|need| seconds[need.0]).sum(),
                };
                if local + needed < seconds[index] * (1.0 - NOISE) {
                    all.insert(index);
                    (selection[index], own[index], reached[index]) = (number, local, all);
                    (seconds[index], changed) = (local + needed, true);
                }
            }
        }
    }
    selection
}
