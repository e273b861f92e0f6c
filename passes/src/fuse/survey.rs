//! Walks the body that a selection gives a kernel, and notes what the cost model needs.

use std::collections::VecDeque;
use std::rc::Rc;

use dsc_ir::{Class, Map, Op, Rounding, Type, View};

use super::choices::{Choices, GoalId, Selection};
use super::graph::Step;
use crate::kernel::is_hero;
use crate::{Place, Target};

/// How many surveys are remembered for each buffer.
const REMEMBERED: usize = 8;

/// The facts about a kernel's body that the cost model needs. Counts are for one row.
#[derive(Debug, Default)]
pub(super) struct Survey {
    /// The buffers that the kernel reads.
    pub(super) loads: Vec<GoalId>,
    pub(super) heroes: Vec<GoalId>,
    /// The greatest common divisor of the lengths of the tiled axes, or zero if there are none.
    pub(super) units: usize,
    /// The number of element-wise operations at each [`Frequency`].
    pub(super) maps: [f64; 3],
    /// The bytes of activations and tables that the kernel reads.
    pub(super) bytes: f64,
    /// The part of `bytes` that a prologue gathers from other rows, and so reads again each time that it runs.
    pub(super) prologue_bytes: f64,
    /// The part of `bytes` that is whole rows, of which every tile reads all.
    pub(super) whole_bytes: f64,
}

/// How often a part of a body is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frequency {
    Once,
    /// Once by each worker that takes tiles of the block, as for a prologue on whole rows.
    PerWorker,
    /// Once for each tile, as for a whole row of which a tile uses a part.
    PerTile,
}

/// Surveys kernels. A move of the search changes few of them, so it remembers the latest surveys.
pub(super) struct Surveyor<'c> {
    choices: &'c Choices,
    target: &'c Target,
    /// A mark for each goal and [`Frequency`], which is `stamp` while the goal is being visited and `stamp + 1`
    /// afterwards. Marks therefore need no clearing between surveys.
    marks: Vec<[u64; 3]>,
    stamp: u64,
    /// The goals that the current survey has visited.
    visited: Vec<GoalId>,
    /// The latest surveys, newest first, of the kernels that end with each buffer.
    remembered: Vec<VecDeque<Remembered>>,
}

/// A survey, with all that it depends on.
#[derive(Clone)]
struct Remembered {
    buffers: Vec<GoalId>,
    /// The choice that was made for each goal in the kernel that has several.
    choices: Vec<(GoalId, usize)>,
    survey: Rc<Survey>,
}

impl<'c> Surveyor<'c> {
    pub(super) fn new(choices: &'c Choices, target: &'c Target) -> Self {
        let goals = choices.goals.len();
        let (marks, remembered) = (vec![[0; 3]; goals], vec![VecDeque::new(); goals]);
        Self { choices, target, marks, stamp: 0, visited: Vec::new(), remembered }
    }

    /// Surveys the one kernel that fills all of `buffers`. Returns `None` if a value in it needs itself.
    pub(super) fn survey(&mut self, selection: &Selection, buffers: &[GoalId]) -> Option<Rc<Survey>> {
        let last = buffers[buffers.len() - 1].0;
        let holds = |known: &Remembered| {
            known.choices.iter().all(|&(goal, choice)| selection[goal.0] == choice) && known.buffers == buffers
        };
        let known = match self.remembered[last].iter().position(holds) {
            Some(0) => return Some(Rc::clone(&self.remembered[last][0].survey)),
            Some(nth) => self.remembered[last].remove(nth)?,
            None => self.survey_anew(selection, buffers)?,
        };
        let survey = Rc::clone(&known.survey);
        self.remembered[last].truncate(REMEMBERED - 1);
        self.remembered[last].push_front(known);
        Some(survey)
    }

    fn survey_anew(&mut self, selection: &Selection, buffers: &[GoalId]) -> Option<Remembered> {
        self.stamp += 2;
        buffers.clone_into(&mut self.visited);
        let mut survey = Survey::default();
        for &buffer in buffers {
            self.visit(selection, self.choices.chosen(selection, buffer).needs[0], Frequency::Once, &mut survey)?;
        }
        let open = self.visited.iter().filter(|&&goal| self.choices[goal].choices.len() > 1);
        let choices = open.map(|&goal| (goal, selection[goal.0])).collect();
        Some(Remembered { buffers: buffers.to_vec(), choices, survey: Rc::new(survey) })
    }

    fn visit(&mut self, selection: &Selection, goal: GoalId, frequency: Frequency, survey: &mut Survey) -> Option<()> {
        let mark = &mut self.marks[goal.0][frequency as usize];
        if *mark >= self.stamp {
            return (*mark > self.stamp).then_some(());
        }
        *mark = self.stamp;
        self.visited.push(goal);

        let choices = self.choices;
        let (choice, ty) = (choices.chosen(selection, goal), &choices[goal].ty);
        let bytes = choices[goal].bytes;
        let (place, row_frequency) = match &choice.step {
            Step::Given(..) | Step::Kernel => unreachable!("a body reaches buffers only through loads"),
            Step::Inline => (None, frequency),
            Step::Narrow(place) => (Some(*place), Frequency::PerTile),
            Step::Load(place) => {
                survey.whole_bytes += if *place == Place::Whole { bytes } else { 0.0 };
                if !survey.loads.contains(&choice.needs[0]) {
                    survey.loads.push(choice.needs[0]);
                    survey.bytes += if *place == Place::Memory { 0.0 } else { bytes };
                }
                (Some(*place), frequency)
            }
            Step::Compute(place, op) if is_hero(op) => {
                survey.heroes.push(goal);
                if let (Op::Attend(options), [queries, keys, _]) = (op, &choice.needs[..])
                    && options.split.is_none()
                {
                    // Heads that share their keys stay in one tile.
                    let (queries, groups) = (&choices[*queries].ty.shape, choices[*keys].ty.shape[0]);
                    let together = self.target.heads_together(queries[0] / groups, queries[1], options.value_width);
                    survey.units = gcd(survey.units, queries[0] / together);
                }
                if let Op::Select(_) = op {
                    survey.units = 1;
                }
                (Some(*place), Frequency::PerWorker)
            }
            Step::Compute(place, op) => {
                survey.maps[frequency as usize] += choice.maps;
                if matches!(
                    op,
                    Op::Gather
                        | Op::GatherRows
                        | Op::Dispatch
                        | Op::Collect
                        | Op::Restrict(_)
                        | Op::Merge
                        | Op::Recall(_)
                ) {
                    survey.bytes += bytes;
                    survey.prologue_bytes += if frequency == Frequency::PerWorker { bytes } else { 0.0 };
                }
                (Some(*place), frequency)
            }
        };
        if let Some(axis) = place.and_then(Place::axis) {
            survey.units = gcd(survey.units, ty.shape[axis]);
        }
        let whole_bytes = survey.whole_bytes;
        if !matches!(choice.step, Step::Load(_)) {
            for &need in &choice.needs {
                let is_alike = frequency == row_frequency || self.place(selection, need).axis().is_some();
                self.visit(selection, need, if is_alike { frequency } else { row_frequency }, survey)?;
            }
        }
        if matches!(choice.step, Step::Narrow(_)) && self.lies_in_buffer(selection, choice.needs[0]) {
            // A tile reads only its own part of such a row.
            survey.whole_bytes = whole_bytes;
        }
        self.marks[goal.0][frequency as usize] = self.stamp + 1;
        Some(())
    }

    /// Whether a body or a use is only a buffer's row in another shape.
    fn lies_in_buffer(&self, selection: &Selection, goal: GoalId) -> bool {
        let choice = self.choices.chosen(selection, goal);
        match choice.step {
            Step::Inline | Step::Compute(_, Op::View(View::Reshape(_))) => {
                self.lies_in_buffer(selection, choice.needs[0])
            }
            _ => matches!(choice.step, Step::Load(_)),
        }
    }

    /// The place of a body or a use.
    pub(super) fn place(&self, selection: &Selection, goal: GoalId) -> Place {
        let choice = self.choices.chosen(selection, goal);
        match choice.step {
            Step::Compute(place, _) | Step::Load(place) | Step::Narrow(place) => place,
            Step::Inline | Step::Kernel => self.place(selection, choice.needs[0]),
            Step::Given(..) => Place::Memory,
        }
    }
}

/// Roughly how many element-wise operations one row of `op` takes.
pub(super) fn map_count(op: &Op, first_operand: Option<&Type>, result: &Type) -> f64 {
    let (read, written) = (first_operand.map_or(0, Type::elements), result.elements());
    (match op {
        Op::Map(Map::Exp) => 3 * written,
        Op::Map(Map::Log | Map::Sin | Map::Cos | Map::Tanh) => 40 * written,
        Op::Map(_) | Op::Concat(_) | Op::Take | Op::Collect | Op::Merge | Op::Write => written,
        Op::Quantize(Rounding::Int8) => 2 * written,
        Op::Quantize(_) => 8 * written,
        Op::Repeat(repeat) => repeat.times * repeat.body.insts().len() * written,
        Op::Recall(_) | Op::GatherRows => written,
        Op::Reduce(..) => read,
        Op::TopK(k) => read * k,
        Op::Sort(_) => 20 * read,
        Op::Param(..) | Op::Token(_) | Op::Position(_) | Op::Scalar(_) | Op::View(_) => 0,
        Op::Gather | Op::Dispatch | Op::Restrict(_) | Op::Collective(_) => 0,
        Op::Matmul | Op::RoutedMatmul | Op::GroupedMatmul | Op::Attend(_) | Op::AttendSets(_) | Op::Select(_) => 0,
    }) as f64
}

/// The bytes that a kernel writes for one row of a buffer.
pub(super) fn stored_bytes(ty: &Type) -> f64 {
    if let Class::Groups(_) = ty.class { 8.0 * ty.shape[0] as f64 } else { ty.bytes() as f64 }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 || a == b { a } else { gcd(b, a % b) }
}
