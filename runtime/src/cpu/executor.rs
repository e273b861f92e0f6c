//! Runs launches on a team of threads.
//!
//! A call's work items are its (block, tile) pairs, block-major. A thread that finds none left to claim goes straight
//! on to the launch's next call, so there is a barrier only between launches.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dsc_abi::cpu::{WORKSPACE_BYTES, WorkItem};
use dsc_abi::executable::{Blocks, Executable};

use super::blocks::{Block, Cutter};
use super::program::{BoundCall, Program};
use crate::error::{Error, Result};
use crate::region::{Address, Paging, Region};
use crate::tables::Tables;
use crate::threads::{Claimant, Grid, Padded, SharedTeam, Team};
use crate::topology::Placement;

pub(super) struct Executor {
    pub(super) team: SharedTeam,
    /// The state of each thread, which only that thread locks.
    workers: Vec<Padded<Mutex<Worker>>>,
    // The workers point into this.
    _memory: Region<u8>,
}

/// The private state of one thread.
struct Worker {
    claimant: Claimant,
    cutter: Cutter,
    workspace: Address,
    scratch: Address,
    /// The time spent in each call of each plan, and the time spent waiting after it. It is kept only while timing is
    /// on.
    times: Vec<Vec<[Duration; 2]>>,
}

impl Executor {
    pub(super) fn new(executable: &Executable, max_batch: usize, placement: &Placement) -> Result<Self> {
        let launches = || executable.plans.iter().flat_map(|plan| &plan.launches);
        let max_calls = launches().map(Vec::len).max().unwrap_or(0);
        let runs = launches().flatten().map(|call| match call.blocks {
            Blocks::Rows { .. } => 1,
            Blocks::Sequences => max_batch,
            Blocks::Groups { count, .. } => count,
        });
        let max_runs = runs.max().unwrap_or(0);

        let (threads, stride) = (placement.threads(), bytes_per_thread(executable));
        let memory = Region::new(stride * threads, Paging::Huge, "scratch")?;
        let workers = Claimant::team(placement, max_calls).enumerate().map(|(thread, claimant)| {
            let workspace = memory.address().plus(thread * stride);
            let scratch = workspace.plus(WORKSPACE_BYTES);
            Padded(Mutex::new(Worker {
                claimant,
                cutter: Cutter::new(max_runs),
                workspace,
                scratch,
                times: Vec::new(),
            }))
        });
        let team = Team::new(placement).map_err(|cause| Error::ThreadsRefused { threads, cause })?;
        Ok(Self { team: Arc::new(Mutex::new(team)), workers: workers.collect(), _memory: memory })
    }

    /// Runs `launches` of `plan` in order, and returns with all threads idle.
    ///
    /// # Safety
    /// The launches must be the next ones of the plan of `program` that `tables` were filled for, with a batch that
    /// fits it and has its pages. The program's operands must be alive, and its buffers not borrowed.
    pub(super) unsafe fn run(&mut self, program: &Program, plan: usize, launches: &[Vec<BoundCall>], tables: &Tables) {
        let has_rows = |call: &BoundCall| tables.rows(call.dim) > 0;
        self.team.lock().expect("a job that panics aborts").run(&|member| {
            let mut worker = self.workers[member.thread].0.lock().expect("a job that panics aborts");
            let mut clock = (!worker.times.is_empty()).then(Instant::now);
            let mut lap = |worker: &mut Worker, call: &BoundCall, column: usize| {
                let Some(last) = &mut clock else { return };
                let start = std::mem::replace(last, Instant::now());
                worker.times[plan][call.number][column] += *last - start;
            };
            for launch in launches.iter().filter(|launch| launch.iter().any(has_rows)) {
                worker.claimant.begin_launch(launch.len());
                for (index, call) in launch.iter().enumerate().filter(|(_, call)| has_rows(call)) {
                    // SAFETY: the caller's promise, and all threads have finished the launches before this one.
                    unsafe { worker.run_call(program, index, call, tables) };
                    lap(&mut worker, call, 0);
                }
                member.barrier();
                lap(&mut worker, &launch[0], 1);
            }
        });
    }

    /// Runs `job` on every thread, with the thread's number.
    pub(super) fn on_each_thread(&mut self, job: impl Fn(usize) + Sync) {
        self.team.lock().expect("a job that panics aborts").run(&|member| job(member.thread));
    }

    /// Turns timing on, and returns the seconds of each call of each plan since this was last called, as a mean over
    /// the threads. A launch's calls share the wait at its end in proportion to their work.
    pub(super) fn lap(&mut self, program: &Program) -> Vec<Vec<f64>> {
        let zeros = |plan: &Vec<Vec<BoundCall>>| vec![[Duration::ZERO; 2]; plan.iter().flatten().count()];
        let take = |worker: &mut Padded<Mutex<Worker>>| {
            let worker = worker.0.get_mut().expect("a job that panics aborts");
            std::mem::replace(&mut worker.times, program.plans.iter().map(zeros).collect())
        };
        let threads: Vec<_> = self.workers.iter_mut().map(take).collect();
        let seconds = |(plan, launches): (usize, &Vec<Vec<BoundCall>>)| {
            let mean = |call: &BoundCall, column: usize| {
                let times = threads.iter().filter_map(|times| Some(times.get(plan)?[call.number][column]));
                times.sum::<Duration>().as_secs_f64() / threads.len() as f64
            };
            let of_launch = |launch: &Vec<BoundCall>| {
                let [work, wait] = [0, 1].map(|column| launch.iter().map(|call| mean(call, column)).sum::<f64>());
                let stretch = if work > 0.0 { 1.0 + wait / work } else { 1.0 };
                launch.iter().map(|call| mean(call, 0) * stretch).collect::<Vec<_>>()
            };
            launches.iter().flat_map(of_launch).collect()
        };
        program.plans.iter().enumerate().map(seconds).collect()
    }
}

/// The bytes that each thread needs: a workspace and then the largest kernel's scratch, padded so that no two threads
/// share a cache line.
pub(super) fn bytes_per_thread(executable: &Executable) -> usize {
    let Some(code) = executable.cpu_code() else { return 0 };
    let scratch = code.kernels.iter().map(|kernel| kernel.scratch_bytes).max().unwrap_or(0);
    scratch.saturating_add(WORKSPACE_BYTES).checked_next_multiple_of(align_of::<Padded<u8>>()).unwrap_or(usize::MAX)
}

impl Worker {
    /// Takes part in the call that has this `index` in the current launch.
    ///
    /// # Safety
    /// As for [`Executor::run`], and earlier launches must be complete.
    unsafe fn run_call(&mut self, program: &Program, index: usize, call: &BoundCall, tables: &Tables) {
        let blocks = match call.blocks {
            Blocks::Rows { fan_out } => self.cutter.cut([0, tables.rows(call.dim) * fan_out], call.rows_per_block),
            Blocks::Sequences => self.cutter.cut(tables.bounds(call.dim).iter().copied(), call.rows_per_block),
            Blocks::Groups { argument, count } => {
                let starts = call.arguments[argument].0.cast::<u32>();
                // SAFETY: validation put the starts inside the arena, and an earlier launch wrote them.
                let start = |group| unsafe { starts.add(group).read_unaligned() } as usize;
                self.cutter.cut((0..count + 1).map(start), call.rows_per_block)
            }
        };
        let mut item = WorkItem {
            arguments: call.arguments.as_ptr().cast(),
            primitives: program.primitives.as_ptr(),
            scratch: self.scratch.0,
            workspace: self.workspace.0,
            first_row: 0,
            rows: 0,
            group: 0,
            tile: 0,
            run_prologue: 0,
        };
        // These are the work items of the block whose prologue results are in the scratch memory.
        let mut staged = 0..0;
        self.claimant.work(index, Grid { blocks, tiles: call.tiles }, call.threads, |number| {
            let is_new_block = !staged.contains(&number);
            if is_new_block {
                let block = number / call.tiles;
                staged = block * call.tiles..(block + 1) * call.tiles;
                let Block { run, rows } = self.cutter.block(block);
                (item.first_row, item.rows) = (rows.start, rows.len());
                item.group = if matches!(call.blocks, Blocks::Groups { .. }) { run } else { 0 };
            }
            item.tile = number - staged.start;
            item.run_prologue = usize::from(is_new_block);
            // SAFETY: the item is as the kernel's contract describes, and no other thread has claimed it.
            unsafe { (call.kernel)(&item) };
        });
    }
}
