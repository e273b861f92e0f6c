//! The cost model of fusion: finds the kernels that a selection from the e-graph implies, schedules them, and prices
//! them.
//!
//! A kernel takes `max(bytes / bandwidth, multiply-adds / peak)`, plus its element-wise work. Kernels that do not
//! depend on each other share a launch. Within a launch, row kernels over the same rows merge into one kernel with
//! several results.

use std::rc::Rc;

use dsc_ir::{Class, Op, Rows, TokenDim, Type};

use super::choices::{Choice, Choices, GoalId, Selection};
use super::graph::Step;
use super::heroes::op_of;
use super::survey::{Frequency, Survey, Surveyor, stored_bytes};
use crate::kernel::is_hero;
use crate::target::Workload;
use crate::{Place, Schedule, Switches, Target, Work};

/// The most bytes that a row kernel reads for a row that counts as short, and how many short rows a GPU's thread block
/// takes at once.
const SHORT_ROW_BYTES: f64 = 4096.0;
const WARP_ROWS: usize = 8;

pub(super) struct CostModel<'a> {
    pub(super) choices: &'a Choices,
    pub(super) target: &'a Target,
    pub(super) workload: &'a Workload,
    share_launches: bool,
    surveyor: Surveyor<'a>,
}

/// A block cut into kernels, in an order that they can run in.
#[derive(Debug)]
pub(super) struct Partition {
    pub(super) kernels: Vec<Priced>,
    pub(super) seconds: f64,
}

#[derive(Debug)]
pub(super) struct Priced {
    pub(super) buffers: Vec<GoalId>,
    pub(super) rows: Rows,
    pub(super) schedule: Schedule,
    pub(super) work: Work,
}

/// A kernel before it is priced.
struct UnpricedKernel {
    buffers: Vec<GoalId>,
    launch: usize,
    survey: Rc<Survey>,
}

#[derive(Clone, Copy)]
enum Visit {
    Unseen,
    Open,
    /// The buffer is filled once this many launches have run.
    ReadyAfter(usize),
}

impl<'a> CostModel<'a> {
    pub(super) fn new(choices: &'a Choices, target: &'a Target, workload: &'a Workload, share_launches: bool) -> Self {
        Self { choices, target, workload, share_launches, surveyor: Surveyor::new(choices, target) }
    }

    /// The estimated time of `selection`, which is infinite if it cannot run.
    pub(super) fn seconds(&mut self, selection: &Selection) -> f64 {
        self.partition(selection).map_or(f64::INFINITY, |partition| partition.seconds)
    }

    /// The kernels that `selection` implies, with their schedules and costs. Returns `None` if it has a cycle, a kernel
    /// whose heroes need different blocks of rows, or a kernel that the typical step leaves idle.
    pub(super) fn partition(&mut self, selection: &Selection) -> Option<Partition> {
        self.partition_as(selection, &[])
    }

    /// Like [`Self::partition`], but the first kernels take the given `schedules`.
    pub(super) fn partition_as(&mut self, selection: &Selection, schedules: &[Schedule]) -> Option<Partition> {
        let (mut visits, mut found) = (vec![Visit::Unseen; self.choices.goals.len()], Vec::new());
        for &root in &self.choices.roots {
            self.find_kernels(selection, root, &mut visits, &mut found)?;
        }
        found.sort_by_key(|kernel| kernel.launch);

        let mut partition = Partition { kernels: Vec::with_capacity(found.len()), seconds: 0.0 };
        for launch in found.chunk_by(|a, b| a.launch == b.launch) {
            let first = partition.kernels.len();
            for kernel in launch {
                let given = schedules.get(partition.kernels.len()).copied();
                partition.kernels.push(self.price(selection, kernel, given)?);
            }
            partition.seconds += self.target.seconds(partition.kernels[first..].iter().map(|priced| priced.work));
        }
        Some(partition)
    }

    /// Adds the kernels that `buffer` needs to `found`, and returns the number of launches after which it is filled.
    fn find_kernels(
        &mut self,
        selection: &Selection,
        buffer: GoalId,
        visits: &mut [Visit],
        found: &mut Vec<UnpricedKernel>,
    ) -> Option<usize> {
        match visits[buffer.0] {
            Visit::ReadyAfter(launches) => return Some(launches),
            Visit::Open => return None,
            Visit::Unseen if self.choices.chosen(selection, buffer).step != Step::Kernel => return Some(0),
            Visit::Unseen => visits[buffer.0] = Visit::Open,
        }
        let survey = self.surveyor.survey(selection, &[buffer])?;
        let mut launch = 0;
        for &load in &survey.loads {
            launch = launch.max(self.find_kernels(selection, load, visits, found)?);
        }
        if !self.share_launches {
            launch = found.len();
        }
        visits[buffer.0] = Visit::ReadyAfter(launch + 1);

        let rows = self.row_kernel_rows(selection, buffer);
        let joins = |other: &&mut UnpricedKernel| {
            other.launch == launch && self.row_kernel_rows(selection, other.buffers[0]) == rows
        };
        match rows.and_then(|_| found.iter_mut().find(joins)) {
            Some(sibling) => {
                sibling.buffers.push(buffer);
                sibling.survey = self.surveyor.survey(selection, &sibling.buffers)?;
            }
            None => found.push(UnpricedKernel { buffers: vec![buffer], launch, survey }),
        }
        Some(launch + 1)
    }

    /// The rows of `buffer`, if a kernel fills it one row at a time.
    fn row_kernel_rows(&self, selection: &Selection, buffer: GoalId) -> Option<Rows> {
        let ty = &self.choices[buffer].ty;
        let by_row = self.surveyor.place(selection, buffer) == Place::Row && !matches!(ty.class, Class::Groups(_));
        by_row.then(|| rows_written(ty))
    }

    fn price(
        &self,
        selection: &Selection,
        UnpricedKernel { buffers, survey, .. }: &UnpricedKernel,
        given: Option<Schedule>,
    ) -> Option<Priced> {
        let ty = &self.choices[buffers[0]].ty;
        let rows = rows_written(ty);
        let heroes = || survey.heroes.iter().map(|&goal| (goal, self.choices.chosen(selection, goal)));
        let mut sorts = heroes().filter(|(_, choice)| *op_of(choice) == Op::GroupedMatmul).map(|(_, c)| c.needs[2]);
        if sorts.next().is_some_and(|first| sorts.any(|other| other != first)) || self.workload.typical(rows) == 0 {
            return None;
        }

        let units = survey.units.max(1);
        let capacity = self.workload.capacity(rows);
        // A short row is work for one warp, and a GPU cannot hold enough thread blocks at once to give each row its
        // own.
        let is_short = survey.bytes <= SHORT_ROW_BYTES;
        let without_hero = match ty.class {
            Class::Groups(_) => capacity,
            _ if is_short && self.target.gpu.is_some() && capacity >= WARP_ROWS * self.target.workers => WARP_ROWS,
            _ => self.rows_apart(capacity),
        };
        let limits = heroes().map(|(goal, choice)| self.item_limits(goal, choice, rows, units));
        let (rows_per_block, units_per_tile) =
            limits.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1))).unwrap_or((without_hero, units));
        let (prefetch, without) = (self.target.prefetch, Switches::NONE);
        let schedule = Schedule { rows_per_block, units, units_per_tile, prefetch, threads: None, without };
        let schedule = given.unwrap_or_else(|| self.spread(schedule, selection, survey, ty));
        let rows_per_block = schedule.rows_per_block;

        let count = self.workload.typical(rows) as f64;
        let stored: f64 = buffers.iter().map(|&buffer| stored_bytes(&self.choices[buffer].ty)).sum();
        let mut blocks = (count / rows_per_block as f64).ceil();
        let (mut bytes, mut multiply_adds, mut work) = (count * (survey.bytes + stored), 0.0, Work::default());
        for (goal, choice) in heroes() {
            let hero = self.hero_work(goal, choice, rows_per_block);
            blocks = blocks.max(hero.blocks);
            bytes += hero.bytes;
            multiply_adds += hero.multiply_adds;
            work.weight_bytes += hero.least.weight_bytes;
            work.multiply_adds += hero.least.multiply_adds;
            work.cache_bytes += hero.least.cache_bytes;
            work.cache_multiply_adds += hero.least.cache_multiply_adds;
        }

        let (tiles, workers) = (schedule.tiles() as f64, self.target.workers as f64);
        let members = self.members(schedule, selection, survey, ty) as f64;
        let prologues = if self.target.keeps_prologue { (workers / blocks).clamp(1.0, tiles) } else { tiles * members };
        let (read_again, waiting) = self.spreading_costs(schedule, selection, survey);
        bytes += count * (survey.prologue_bytes * (prologues - 1.0) + read_again);
        let maps = survey.maps[Frequency::Once as usize]
            + survey.maps[Frequency::PerWorker as usize] * prologues
            + survey.maps[Frequency::PerTile as usize] * tiles;
        work.seconds = self.roofline(bytes, multiply_adds) + count * maps / self.target.maps_per_second;
        let (sharing, joining) = self.split_kv(schedule, selection, survey, blocks * tiles);
        work.item_seconds = work.seconds * workers / (blocks * tiles * members * sharing) + waiting + joining;
        Some(Priced { buffers: buffers.clone(), rows, schedule, work })
    }

    /// The rows of one work item, for a kernel whose rows share no work.
    pub(super) fn rows_apart(&self, capacity: usize) -> usize {
        (capacity / self.target.workers).clamp(1, self.target.row_kernel_rows)
    }

    fn roofline(&self, bytes: f64, multiply_adds: f64) -> f64 {
        (bytes / self.target.bytes_per_second).max(multiply_adds / self.target.multiply_adds_per_second)
    }

    /// The cost of a choice without that of its operands. It knows nothing of kernels, and only guides the first
    /// selection.
    pub(super) fn local_seconds(&self, goal: GoalId, choice: &Choice) -> f64 {
        let ty = &self.choices[goal].ty;
        let count = self.workload.typical(rows_written(ty)) as f64;
        match &choice.step {
            Step::Kernel if count == 0.0 => f64::INFINITY,
            Step::Kernel => self.target.launch_seconds + self.roofline(count * stored_bytes(ty), 0.0),
            Step::Compute(_, op) if is_hero(op) => {
                let hero = self.hero_work(goal, choice, self.item_limits(goal, choice, rows_written(ty), 1).0);
                self.roofline(hero.bytes, hero.multiply_adds) / self.busy_share(goal, choice, hero.blocks)
            }
            Step::Compute(..) => {
                count * choice.maps / (self.target.maps_per_second * self.busy_share(goal, choice, count))
            }
            Step::Given(..) | Step::Load(_) | Step::Inline | Step::Narrow(_) => 0.0,
        }
    }
}

/// The rows that a kernel iterates over to compute a value of this type.
pub(super) fn rows_written(ty: &Type) -> Rows {
    match ty.class {
        Class::Rows(rows) => rows,
        Class::Groups(dim) => dim.into(),
        Class::Cache(cache) => cache.written.into(),
        Class::Fixed | Class::Stack(_) => TokenDim::Tokens.into(),
    }
}
