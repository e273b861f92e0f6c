//! A saturated e-graph, cut down to the steps that can be carried out and laid out for fast extraction.

use std::collections::BTreeMap;
use std::ops::Index;

use dsc_ir::{Op, Rounding, Type, entity};
use egg::Id;

use super::graph::{Graph, Head, Step};
use super::survey::map_count;
use crate::Place;
use crate::kernel::is_hero;

entity!(
    /// A goal: a buffer, a body or a use.
    GoalId,
    "g"
);

/// The goals of a block, each with the ways to meet it.
#[derive(Debug)]
pub(super) struct Choices {
    pub(super) goals: Vec<Alternatives>,
    /// The buffers of the block's results.
    pub(super) roots: Vec<GoalId>,
    /// Whether the block's matmuls are in integers where their weights allow it.
    pub(super) rounds_to_int8: bool,
}

/// One goal: an e-class of the frozen graph.
#[derive(Debug)]
pub(super) struct Alternatives {
    pub(super) ty: Type,
    /// The bytes of `ty`, cached because the search asks for them often.
    pub(super) bytes: f64,
    /// The ways to meet the goal. If there are none, no remaining choice needs the goal.
    pub(super) choices: Vec<Choice>,
}

/// One way to meet a goal: an e-node of the frozen graph, with the goals that it needs in turn.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    pub(super) step: Step,
    pub(super) needs: Vec<GoalId>,
    /// The element-wise operations of one row.
    pub(super) maps: f64,
}

/// The index of the choice that is selected for each goal. Only the goals that the roots lead to matter.
pub(super) type Selection = Vec<usize>;

impl Choices {
    /// Extracts the goals that `roots` lead to from a saturated e-graph. Returns `None` if some root cannot be met.
    pub(super) fn freeze(graph: &Graph, roots: &[Id]) -> Option<Self> {
        let mut classes: Vec<Id> = Vec::new();
        let mut numbers: BTreeMap<Id, GoalId> = BTreeMap::new();
        let mut number = |class: Id, classes: &mut Vec<Id>| {
            *numbers.entry(graph.egraph.find(class)).or_insert_with(|| {
                classes.push(class);
                GoalId(classes.len() - 1)
            })
        };
        let roots = roots.iter().map(|&root| number(root, &mut classes)).collect();
        let mut frozen = Self { goals: Vec::new(), roots, rounds_to_int8: false };
        while let Some(&class) = classes.get(frozen.goals.len()) {
            let (ty, mut choices) = (graph.egraph[class].data.clone(), Vec::new());
            for term in graph.egraph[class].iter() {
                if let Head::Step(step) = &term.head {
                    let needs = term.children.iter().map(|&child| number(child, &mut classes)).collect();
                    let operand = term.children.first().map(|&child| &graph.egraph[child].data);
                    let maps = if let Step::Compute(_, op) = step { map_count(op, operand, &ty) } else { 0.0 };
                    frozen.rounds_to_int8 |= matches!(step, Step::Compute(_, Op::Quantize(Rounding::Int8)));
                    choices.push(Choice { step: step.clone(), needs, maps });
                }
            }
            frozen.goals.push(Alternatives { bytes: ty.bytes() as f64, ty, choices });
        }

        frozen.drop_impossible();
        frozen.drop_without_hero();
        frozen.drop_impossible();
        frozen.roots.iter().all(|&root| !frozen[root].choices.is_empty()).then_some(frozen)
    }

    pub(super) fn chosen(&self, selection: &Selection, goal: GoalId) -> &Choice {
        &self[goal].choices[selection[goal.0]]
    }

    /// Marks the goals that the roots lead to under `selection`.
    pub(super) fn live(&self, selection: &Selection) -> Vec<bool> {
        let (mut live, mut pending) = (vec![false; self.goals.len()], self.roots.clone());
        while let Some(goal) = pending.pop() {
            if !std::mem::replace(&mut live[goal.0], true) {
                pending.extend(self.chosen(selection, goal).needs.iter().filter(|need| !live[need.0]));
            }
        }
        live
    }

    fn drop_impossible(&mut self) {
        let possible = self.least_fixed_point(|choice, possible| choice.needs.iter().all(|need| possible[need.0]));
        self.retain(|choice| choice.needs.iter().all(|need| possible[need.0]));
    }

    /// Drops tiled kernels that can have no hero. A row kernel does the same, and they would only slow the search.
    fn drop_without_hero(&mut self) {
        let has_hero = self.least_fixed_point(|choice, has_hero| match &choice.step {
            Step::Compute(_, op) if is_hero(op) => true,
            Step::Compute(..) | Step::Inline => choice.needs.iter().any(|need| has_hero[need.0]),
            _ => false,
        });
        let is_tiled =
            |goal: &Alternatives| goal.choices.iter().any(|c| matches!(c.step, Step::Compute(Place::Tile(_), _)));
        let tiled: Vec<bool> = self.goals.iter().map(is_tiled).collect();
        self.retain(|choice| choice.step != Step::Kernel || !tiled[choice.needs[0].0] || has_hero[choice.needs[0].0]);
    }

    /// The smallest set that contains every goal with a choice that `qualifies`, where a choice is judged against the
    /// set itself.
    fn least_fixed_point(&self, qualifies: impl Fn(&Choice, &[bool]) -> bool) -> Vec<bool> {
        let mut set = vec![false; self.goals.len()];
        let mut grew = true;
        while std::mem::take(&mut grew) {
            for (index, goal) in self.goals.iter().enumerate().rev() {
                if !set[index] && goal.choices.iter().any(|choice| qualifies(choice, &set)) {
                    (set[index], grew) = (true, true);
                }
            }
        }
        set
    }

    fn retain(&mut self, keep: impl Fn(&Choice) -> bool) {
        self.goals.iter_mut().for_each(|goal| goal.choices.retain(&keep));
    }
}

impl Index<GoalId> for Choices {
    type Output = Alternatives;

    fn index(&self, goal: GoalId) -> &Alternatives {
        &self.goals[goal.0]
    }
}
