//! Gives each launch of each plan an entry point, and gathers those into the modules of an executable.

use dsc_ir::Program;
use dsc_passes::{Invocation, Planned};
use dsc_runtime::executable::{
    Argument, Blocks, Call, Code, CudaCode, CudaEstimate, CudaFunction, CudaLaunch, Executable, Limits, Plan,
};

use super::{Entry, Nvrtc, PRELUDE, Part, Style, entry};
use crate::Error;
use crate::kernel::Kernel;
use crate::link::Lowered;

/// Enough to make NVRTC's fixed cost small, and few enough to leave work for several cores. It is not derived from the
/// number of cores, so that an artifact does not depend on where it was made.
const ENTRIES_PER_MODULE: usize = 8;

/// The functions that the runtime launches by name.
const SUPPORT: &str = include_str!("support.cuh");

/// A program as CUDA C++.
#[derive(Clone, Debug)]
pub struct Generated {
    /// Whole, except that it has code for no chip.
    pub executable: Executable,
    /// The translation unit of each module.
    pub units: Vec<String>,
    entries: Vec<String>,
}

/// The executable for `planned`, with cubins for each of `chips`. It keeps launches and calls in their order.
pub fn link(program: &Program, planned: &Planned, limits: Limits, chips: &[u16]) -> Result<Executable, Error> {
    let nvrtc = Nvrtc::find()?;
    let Generated { mut executable, units, .. } = generate(program, planned, limits)?;
    let Code::Cuda(code) = &mut executable.code else { unreachable!("it was generated for CUDA") };
    code.chips = nvrtc.cubins(&units, chips)?;
    Ok(executable)
}

/// All of [`link`] that needs no NVRTC.
pub fn generate(program: &Program, planned: &Planned, limits: Limits) -> Result<Generated, Error> {
    let lowered = Lowered::new(planned, limits)?;
    let style = Style::default();
    let mut entries = Entries { kernels: &lowered.distinct, limits, style, shapes: Vec::new(), distinct: Vec::new() };
    let (mut functions, mut units) = (Vec::new(), Vec::new());
    let executable = lowered.link(program, limits, |plans| {
        let launches: Vec<Vec<CudaLaunch>> = (plans.iter().zip(&planned.plans))
            .map(|(plan, fused)| plan.launches.iter().zip(&fused.launches))
            .map(|launches| launches.map(|(calls, invocations)| entries.launch(calls, invocations)).collect())
            .collect();
        // Neighbours cost about the same to compile, so dealing them out makes the modules even.
        units = vec![PRELUDE.to_owned(); entries.distinct.len().div_ceil(ENTRIES_PER_MODULE)];
        for (index, Function { name, entry, .. }) in entries.distinct.iter().enumerate() {
            let module = index % units.len();
            units[module].extend(["\n", &entry.source]);
            let (threads, shared_bytes) = (entry.threads, entry.shared_bytes);
            functions.push(CudaFunction { name: name.clone(), module, threads, shared_bytes });
        }
        let scratch_bytes = entries.shapes.iter().map(|(_, grid)| grid.scratch_bytes).max().unwrap_or(0);
        let (estimates, support_module) = (entries.estimates(plans, planned, &launches), units.len());
        Ok(Code::Cuda(CudaCode { chips: Vec::new(), functions, launches, support_module, scratch_bytes, estimates }))
    })?;
    units.push(SUPPORT.to_owned());
    let entries = entries.distinct.into_iter().map(|function| function.entry.source).collect();
    Ok(Generated { executable, units, entries })
}

impl Generated {
    /// The generated code as one file, with the entry points in order of first use.
    pub fn text(&self) -> String {
        format!("{PRELUDE}\n{}", self.entries.join("\n"))
    }
}

/// The entry points so far.
struct Entries<'a> {
    kernels: &'a [Kernel],
    limits: Limits,
    style: Style,
    /// Most launches are like one of an earlier layer, and need no code to be generated.
    shapes: Vec<(Vec<Shape>, Grid)>,
    distinct: Vec<Function>,
}

/// All that an entry point knows of one call.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    kernel: usize,
    blocks: Blocks,
    rows_per_block: usize,
    tiles: usize,
    most_blocks: usize,
}

/// How to launch calls of some shapes.
#[derive(Clone)]
struct Grid {
    function: usize,
    blocks: Vec<u32>,
    scratch_bytes: usize,
}

struct Function {
    name: String,
    entry: Entry,
    /// Its source under a name that all share. Plans that differ only in the size of a grid use one function.
    anonymous: String,
}

impl Entries<'_> {
    fn launch(&mut self, calls: &[Call], invocations: &[Invocation]) -> CudaLaunch {
        let shape = |(call, invocation): (&Call, &Invocation)| Shape {
            kernel: call.kernel,
            blocks: call.blocks,
            rows_per_block: call.rows_per_block,
            tiles: call.tiles,
            most_blocks: most_blocks(call.blocks, call.rows_per_block, invocation.rows, self.limits.max_batch),
        };
        let shapes: Vec<Shape> = calls.iter().zip(invocations).map(shape).collect();
        let known = self.shapes.iter().find(|(known, _)| *known == shapes).map(|(_, grid)| grid.clone());
        let Grid { function, blocks, .. } = known.unwrap_or_else(|| self.add(shapes));
        let arguments = calls.iter().flat_map(|call| self.arguments(call)).chain([Argument::Scratch]).collect();
        CudaLaunch { function, blocks, arguments }
    }

    fn add(&mut self, shapes: Vec<Shape>) -> Grid {
        let part = |&Shape { kernel, blocks, rows_per_block, tiles, most_blocks }: &Shape| {
            let kernel = &self.kernels[kernel];
            Part { name: &kernel.name, kernel, blocks, rows_per_block, tiles, most_blocks }
        };
        let parts: Vec<Part> = shapes.iter().map(part).collect();
        let Entry { source, threads, shared_bytes, blocks, scratch_bytes, .. } = entry("anonymous", &parts, self.style);
        let is_same = |Function { entry, anonymous, .. }: &Function| {
            (anonymous, entry.threads, entry.shared_bytes) == (&source, threads, shared_bytes)
        };
        let function = self.distinct.iter().position(is_same).unwrap_or_else(|| {
            let name = entry_name(self.distinct.len(), &parts);
            self.distinct.push(Function { entry: entry(&name, &parts, self.style), name, anonymous: source });
            self.distinct.len() - 1
        });
        let grid = Grid { function, blocks, scratch_bytes };
        self.shapes.push((shapes, grid.clone()));
        grid
    }

    fn estimates(&self, plans: &[Plan], planned: &Planned, launches: &[Vec<CudaLaunch>]) -> Vec<CudaEstimate> {
        let mut estimates: Vec<CudaEstimate> = Vec::new();
        for (plan, launches) in launches.iter().enumerate() {
            for (number, launch) in launches.iter().enumerate() {
                let Entry { registers, shared_bytes, .. } = self.distinct[launch.function].entry;
                for (nth, &Call { kernel, .. }) in plans[plan].launches[number].iter().enumerate() {
                    let (work, blocks) = (planned.plans[plan].launches[number][nth].work, launch.blocks[nth]);
                    let bytes = (work.weight_bytes + work.cache_bytes) as u64;
                    let multiply_adds = (work.multiply_adds + work.cache_multiply_adds) as u64;
                    if !estimates.iter().any(|known| (known.plan, known.kernel) == (plan, kernel)) {
                        estimates.push(CudaEstimate {
                            plan,
                            kernel,
                            blocks,
                            registers,
                            shared_bytes,
                            bytes,
                            multiply_adds,
                        });
                    }
                }
            }
        }
        estimates
    }

    fn arguments(&self, call: &Call) -> impl Iterator<Item = Argument> {
        let sort = match call.blocks {
            Blocks::Groups { argument, .. } => Some(call.arguments[argument]),
            Blocks::Rows { .. } | Blocks::Sequences => None,
        };
        let params = &call.arguments[..self.kernels[call.kernel].params.len()];
        params.iter().copied().chain([Argument::Runs(call.space)]).chain(sort)
    }
}

/// The number keeps it apart from other entry points, and from CUDA's own `exp` or `round`.
fn entry_name(number: usize, parts: &[Part]) -> String {
    let mut names: Vec<&str> = parts.iter().map(|part| part.name).collect();
    names.dedup();
    format!("k{number}_{}", names.join("_and_")).replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")
}

/// At worst, every run of rows but one has a block with a single row.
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
