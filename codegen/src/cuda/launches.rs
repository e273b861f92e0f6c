//! Gives each launch of each plan an entry point, a grid and arguments.

use std::cmp::Reverse;
use std::iter::{once, repeat_n, zip};

use dsc_abi::Limits;
use dsc_abi::executable::{Argument, Blocks, Call, CudaCode, CudaEstimate, CudaFunction, CudaLaunch, Plan};
use dsc_ir::intern;
use dsc_passes::{Invocation, Planned, Switch, Switches};

use super::THREADS;
use super::chips::Profile;
use super::entry::{Entry, Part};
use super::overlap::Overlap;
use super::prefetch::FEW_ROWS;
use super::translate::Setting;
use crate::kernel::Kernel;

/// The entry points in one module: enough to make NVRTC's fixed cost small, and few enough to leave work for several
/// cores. It is not derived from the number of cores, so that an artifact does not depend on where it was made.
const ENTRIES_PER_MODULE: usize = 3;

/// The CUDA code for `plans`, which still lacks its cubins, and the source of each entry point.
pub(super) fn code(
    plans: &[Plan],
    planned: &Planned,
    kernels: &[Kernel],
    limits: Limits,
    chip: Profile,
) -> (CudaCode, Vec<String>) {
    // Most launches repeat one of an earlier layer, so calls, launches and parts are interned.
    let (mut shapes, mut distinct, mut parts) = (Vec::new(), Vec::new(), Vec::new());
    let mut number = |(calls, invocations): (&Vec<Call>, &Vec<Invocation>), before: &[Call], without: Switches| {
        let is_dependent = !without.has(Switch::DependentLaunch);
        let shape = |(call, invocation): (&Call, _)| {
            let overlap = match call.rows_per_block {
                _ if !is_dependent => Overlap::None,
                1..=FEW_ROWS => Overlap::beside(call, before, kernels),
                _ => Overlap::Prefetch,
            };
            intern(&mut shapes, Shape::of(call, invocation, limits, overlap, without))
        };
        let calls: Vec<usize> = zip(calls, invocations).map(shape).collect();
        intern(&mut distinct, (calls, is_dependent))
    };
    let numbers = zip(plans, &planned.plans).map(|(plan, fused)| {
        let earlier = once(&[][..]).chain(device_launches(plan, fused).map(|(calls, _)| &calls[..]));
        zip(device_launches(plan, fused), earlier)
            .map(|(launch, before)| number(launch, before, fused.without))
            .collect()
    });
    let numbers: Vec<Vec<usize>> = numbers.collect();
    let part = |&Shape { kernel, blocks, rows_per_block, tiles, items, overlap, without }: &Shape| {
        let (kernel, is_invariant) = (&kernels[kernel], planned.invariant);
        let without = without.union(kernel.routine.without);
        let most_members = 1 << (chip.multiprocessors / items).max(1).ilog2();
        let setting = Setting { rows_per_block, tiles, items, overlap, most_members, is_invariant, without, chip };
        intern(&mut parts, Part::new(kernel, blocks, setting))
    };
    let part_of: Vec<usize> = shapes.iter().map(part).collect();
    let grid = |(calls, is_dependent): &(Vec<usize>, bool)| {
        Grid::new(calls.iter().map(|&shape| (&parts[part_of[shape]], shapes[shape].items)).collect(), *is_dependent)
    };
    let grids: Vec<Grid> = distinct.iter().map(grid).collect();
    let (entries, used) = share_entries(&grids, chip);

    let (mut launches, mut estimates) = (vec![Vec::new(); plans.len()], Vec::<CudaEstimate>::new());
    for (plan, numbers) in numbers.iter().enumerate() {
        for (&number, (calls, _)) in zip(numbers, device_launches(&plans[plan], &planned.plans[plan])) {
            let (grid, function) = (&grids[number], used[number]);
            let entry = &entries[function];
            let blocks: Vec<u32> = grid.blocks.iter().map(|&blocks| blocks as u32).collect();
            for (&blocks, &Call { kernel, .. }) in zip(&blocks, calls) {
                if !estimates.iter().any(|known| (known.plan, known.kernel) == (plan, kernel)) {
                    estimates.push(CudaEstimate {
                        plan,
                        kernel,
                        blocks,
                        registers: entry.registers(),
                        shared_bytes: entry.shared_bytes(),
                    });
                }
            }
            launches[plan].push(CudaLaunch { function, blocks, arguments: grid.arguments(entry, calls, kernels) });
        }
    }
    // Entry points are sorted by length, so dealing them out in turn gives modules that take about as long to compile.
    let modules = entries.len().div_ceil(ENTRIES_PER_MODULE);
    let function = |(number, entry): (usize, &Entry)| CudaFunction {
        name: entry.name(number),
        module: number % modules,
        threads: THREADS as u32,
        shared_bytes: entry.shared_bytes(),
        is_dependent: entry.is_dependent,
    };
    let code = CudaCode {
        chips: Vec::new(),
        host: None,
        functions: entries.iter().enumerate().map(function).collect(),
        launches,
        support_module: modules,
        scratch_bytes: grids.iter().map(|grid| grid.scratch_bytes(usize::MAX)).max().unwrap_or(0),
        estimates,
    };
    (code, entries.iter().enumerate().map(|(number, entry)| entry.source(number)).collect())
}

/// All that the code and the grid of a call depend on. Calls of the same shape share their part.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    kernel: usize,
    blocks: Blocks,
    rows_per_block: usize,
    tiles: usize,
    /// The most work items that any step can have.
    items: usize,
    overlap: Overlap,
    without: Switches,
}

impl Shape {
    fn of(call: &Call, invocation: &Invocation, limits: Limits, overlap: Overlap, without: Switches) -> Self {
        let &Call { kernel, mut blocks, rows_per_block, tiles, .. } = call;
        if let Blocks::Groups { argument, .. } = &mut blocks {
            *argument = 0;
        }
        let items = most_blocks(blocks, rows_per_block, invocation.rows, limits.max_batch) * tiles;
        Self { kernel, blocks, rows_per_block, tiles, items, overlap, without }
    }
}

/// A distinct launch: for each call, its part and its count of thread blocks.
struct Grid<'p> {
    parts: Vec<&'p Part>,
    blocks: Vec<usize>,
    /// Whether the launch may start while the one before it still runs.
    is_dependent: bool,
}

impl<'p> Grid<'p> {
    fn new(calls: Vec<(&'p Part, usize)>, is_dependent: bool) -> Self {
        let scratch_users = calls.iter().filter(|(part, _)| part.scratch_bytes() > 0).count();
        let (parts, blocks) = calls.into_iter().map(|(part, items)| (part, part.grid(items, scratch_users))).unzip();
        Self { parts, blocks, is_dependent }
    }

    /// The scratch memory that the first `calls` calls need.
    fn scratch_bytes(&self, calls: usize) -> usize {
        zip(&self.parts, &self.blocks).take(calls).map(|(part, blocks)| part.scratch_bytes() * blocks).sum()
    }

    /// The arguments with which `entry` runs `calls`. The slots that this launch does not use get zeros, and so no
    /// thread blocks.
    fn arguments(&self, entry: &Entry, calls: &[Call], kernels: &[Kernel]) -> Vec<Argument> {
        let (slots, mut arguments) = (entry.find(&self.parts), Vec::new());
        for (slot, part) in entry.slots.iter().enumerate() {
            let Some(nth) = slots.iter().position(|&found| found == Some(slot)) else {
                arguments.extend(repeat_n(Argument::Number(0), part.params()));
                continue;
            };
            let call = &calls[nth];
            arguments.extend(&call.arguments[..kernels[call.kernel].routine.params.len()]);
            arguments.push(Argument::Runs(call.dim));
            if let Blocks::Groups { argument, .. } = call.blocks {
                arguments.push(call.arguments[argument]);
            }
            arguments.extend(
                [self.blocks[..nth].iter().sum(), self.blocks[nth], self.scratch_bytes(nth)].map(Argument::Number),
            );
        }
        arguments.push(Argument::Scratch);
        arguments
    }
}

/// The entry points for all `grids`, and the index of the one that each grid uses. Grids are taken longest first, and
/// each joins the entry point with which it has the most code in common.
fn share_entries<'p>(grids: &[Grid<'p>], chip: Profile) -> (Vec<Entry<'p>>, Vec<usize>) {
    let own = |grid: &Grid<'p>| Entry::new(grid.parts.clone(), grid.blocks.iter().sum(), chip, grid.is_dependent);
    let mut waiting: Vec<(usize, Entry)> = grids.iter().map(own).enumerate().collect();
    waiting.sort_by_key(|(_, entry)| Reverse(entry.code_len()));
    let (mut entries, mut used) = (Vec::<Entry>::new(), vec![0; grids.len()]);
    for (grid, own) in waiting {
        let joined = entries.iter().enumerate().filter_map(|(index, entry)| Some((index, entry.joined(&own)?)));
        match joined.max_by_key(|&(_, (_, saved))| saved) {
            Some((index, (both, _))) => (entries[index], used[grid]) = (both, index),
            None => {
                used[grid] = entries.len();
                entries.push(own);
            }
        }
    }
    (entries, used)
}

/// The launches whose indices are not listed in `on_host`.
fn on_device<'a, T>(launches: &'a [T], on_host: &'a [usize]) -> impl Iterator<Item = &'a T> {
    launches.iter().enumerate().filter(|(launch, _)| !on_host.contains(launch)).map(|(_, calls)| calls)
}

fn device_launches<'a>(
    plan: &'a Plan,
    fused: &'a dsc_passes::Plan,
) -> impl Iterator<Item = (&'a Vec<Call>, &'a Vec<Invocation>)> {
    zip(on_device(&plan.launches, &plan.host_launches), on_device(&fused.launches, &plan.host_launches))
}

/// The most blocks that `rows` rows can be cut into. At worst, every run of rows but one has a block with a single row.
fn most_blocks(blocks: Blocks, rows_per_block: usize, rows: usize, max_batch: usize) -> usize {
    let runs = rows.min(match blocks {
        Blocks::Rows { .. } => 1,
        Blocks::Sequences => max_batch,
        Blocks::Groups { count, .. } => count,
    });
    runs + (rows - runs) / rows_per_block
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_blocks_are_those_of_the_worst_division_into_sequences() {
        for (rows, per_block) in (1..20usize).flat_map(|rows| (1..7).map(move |per_block| (rows, per_block))) {
            let divisions = (0..=rows).flat_map(|a| (0..=rows - a).map(move |b| [a, b, rows - a - b]));
            let worst = divisions.map(|runs| runs.iter().map(|run| run.div_ceil(per_block)).sum()).max();
            assert_eq!(Some(most_blocks(Blocks::Sequences, per_block, rows, 3)), worst);
            assert_eq!(most_blocks(Blocks::Rows { fan_out: 1 }, per_block, rows, 3), rows.div_ceil(per_block));
        }
    }
}
