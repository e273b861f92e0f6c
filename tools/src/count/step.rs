//! Counts the launches of one step, and each distinct kernel at its first use.

use std::iter::zip;

use dsc_abi::executable::{Argument, Code, Executable};
use dsc_ir::{Class, Format, Type};
use dsc_passes::{Invocation, Kernel, Location, Plan, Planned};
use dsc_runtime::cuda::{Counter, Counts, Reads};

use super::survey::Surveyor;
use super::{KernelCounts, LaunchCounts, Request, StepCounts};
use crate::figures::{Figures, Step};
use crate::{Error, Result};

/// The most thread blocks of a decode kernel that are run. Each of its tiles reads as much as any other, so the counts
/// can be scaled up.
const MOST_BLOCKS: usize = 160;
/// The number of warp instructions after which a prefill kernel's counts are estimated. They take about a tenth of a
/// second.
const SURVEY_INSTRUCTIONS: u64 = 4_000_000;

/// The simulator's hooks and the model whose steps they count.
pub(super) struct StepCounter<'a> {
    pub executable: &'a Executable,
    pub planned: &'a Planned,
    pub request: Request,
    pub counter: Counter,
    pub surveyor: Surveyor,
    pub multiprocessors: usize,
}

impl StepCounter<'_> {
    /// Counts a step of the plan with this index, with as many tokens as the plan takes.
    pub(super) fn count(&mut self, index: usize, is_decode: bool) -> Result<StepCounts> {
        let (plan, context) = (&self.planned.plans[index], self.executable.limits.max_context);
        let (depth, tokens) = (self.request.depth.unwrap_or(plan.depth), plan.rows.min(context));
        let step = depth..depth.saturating_add(tokens);
        if step.end > context {
            return Err(Error::TooDeep { depth, tokens, context });
        }
        self.counter.begin(index, step.clone())?;
        let step = Step::of(1, step, 1);
        let (mut keys, mut kernels, mut launches) =
            (Vec::new(), Vec::<KernelCounts>::new(), Vec::<LaunchCounts>::new());
        for (launch, invocations) in plan.launches.iter().enumerate().filter(|(at, _)| !plan.host_launches.contains(at))
        {
            let mut counted = LaunchCounts { calls: 1, ..LaunchCounts::default() };
            for (nth, (invocation, call)) in
                zip(invocations, &self.executable.plans[index].launches[launch]).enumerate()
            {
                let kernel = &self.planned.kernels[invocation.kernel.0];
                let key = (call.kernel, kernel.schedule, step.rows(kernel.rows.dim), self.blocks([index, launch, nth]));
                let known = dsc_ir::intern(&mut keys, key);
                match kernels.get_mut(known) {
                    Some(counts) => counts.calls += 1,
                    None => kernels.push(self.count_call([index, launch, nth], &step, is_decode)?),
                }
                counted.kernels.push(kernels[known].kernel.clone());
                counted.blocks += kernels[known].blocks;
                counted.working_blocks += kernels[known].working_blocks;
            }
            counted.sm_share = (counted.working_blocks as f64 / self.multiprocessors as f64).min(1.0);
            match launches
                .iter_mut()
                .find(|known| (&known.kernels, known.working_blocks) == (&counted.kernels, counted.working_blocks))
            {
                Some(known) => known.calls += 1,
                None => launches.push(counted),
            }
        }
        let ends = plan.layers.iter().map(|buffer| *plan.buffers[buffer.0].live.start());
        let layer_launches = zip(ends.clone(), ends.skip(1)).map(|(before, end)| end - before).collect();
        let all = |figure: fn(&KernelCounts) -> f64| kernels.iter().map(|it| it.calls as f64 * figure(it)).sum();
        Ok(StepCounts {
            tokens,
            depth,
            needed_multiply_adds: all(|it| it.needed_multiply_adds),
            executed_multiply_adds: all(KernelCounts::executed_multiply_adds),
            needed_bytes: all(|it| it.needed_bytes),
            requested_bytes: all(|it| it.requested_bytes),
            layer_launches,
            kernels,
            launches,
        })
    }

    /// The thread blocks of a call, which is given by its plan, its launch and its place in that.
    fn blocks(&self, [index, launch, nth]: [usize; 3]) -> usize {
        let Code::Cuda(code) = &self.executable.code else { unreachable!("it has a counter") };
        code.launches[index][self.executable.plans[index].device_launch(launch)].blocks[nth] as usize
    }

    fn count_call(&self, [index, launch, nth]: [usize; 3], step: &Step, is_decode: bool) -> Result<KernelCounts> {
        let (executable, plan) = (self.executable, &self.planned.plans[index]);
        let (invocation, call) = (&plan.launches[launch][nth], &executable.plans[index].launches[launch][nth]);
        let kernel = &self.planned.kernels[invocation.kernel.0];
        let blocks = self.blocks([index, launch, nth]);
        let indices = indices(kernel, invocation, plan, step.rows(kernel.rows.dim));
        let run = |blocks: usize| self.counter.count(launch, nth, blocks as u32, &indices);

        let is_long = call.tiles > MOST_BLOCKS && blocks > MOST_BLOCKS && invocation.rows == 1;
        let counted = if !is_decode {
            let instructions = if self.request.all_blocks { u64::MAX } else { SURVEY_INSTRUCTIONS };
            let (counts, survey) = self.surveyor.survey(instructions, || run(blocks))?;
            let scale = survey.busy_blocks as f64 / survey.counted_blocks.max(1) as f64;
            // Blocks of different rows share their sectors, so those of a few blocks are only a lower bound.
            let distinct_bytes = summed(&counts, 1.0, executable).distinct_bytes;
            KernelCounts {
                counted_blocks: survey.counted_blocks as usize,
                distinct_bytes,
                ..summed(&counts, scale, executable)
            }
        } else if is_long && !self.request.all_blocks {
            let done: usize = (0..MOST_BLOCKS).map(|block| (call.tiles - block).div_ceil(blocks)).sum();
            let counts = run(MOST_BLOCKS)?;
            let working_blocks = counts.totals.working_blocks as usize * blocks / MOST_BLOCKS;
            let scale = call.tiles as f64 / done as f64;
            KernelCounts { counted_blocks: MOST_BLOCKS, working_blocks, ..summed(&counts, scale, executable) }
        } else {
            KernelCounts { counted_blocks: blocks, ..summed(&run(blocks)?, 1.0, executable) }
        };
        let needs = Figures::of_call(self.planned, invocation, step, 1);
        Ok(KernelCounts {
            kernel: executable.kernels[call.kernel].clone(),
            calls: 1,
            blocks,
            needed_bytes: needs.bytes,
            needed_multiply_adds: needs.operations / 2.0,
            ..counted
        })
    }
}

/// The fields of a kernel's counts that come from the simulator, scaled up by `scale`.
fn summed(Counts { totals, reads }: &Counts, scale: f64, executable: &Executable) -> KernelCounts {
    let is_large = |argument: Option<Argument>| match argument {
        None | Some(Argument::Cache(_)) => true,
        Some(Argument::Weight(weight)) => executable.weights[weight].shape.len() > 1,
        Some(_) => false,
    };
    let sum = |large: bool, bytes: fn(&Reads) -> u64| {
        let some = reads.iter().filter(|&&(argument, _)| is_large(argument) == large);
        some.map(|(_, reads)| bytes(reads) as f64 * scale).sum()
    };
    KernelCounts {
        working_blocks: (totals.working_blocks as f64 * scale).round() as usize,
        requested_bytes: sum(true, |reads| reads.requested_bytes),
        fetched_bytes: sum(true, |reads| reads.fetched_bytes),
        distinct_bytes: sum(true, |reads| reads.distinct_bytes),
        other_bytes: sum(false, |reads| reads.requested_bytes),
        tensor_multiply_adds: totals.tensor_multiply_adds as f64 * scale,
        scalar_multiply_adds: totals.scalar_multiply_adds as f64 * scale,
        shared_passes: 1.0 + totals.conflict_passes as f64 / totals.least_passes.max(1) as f64,
        main_loop_ways: totals.main_loop_ways,
        ..KernelCounts::default()
    }
}

/// Makes up the index buffers that a call on this many `tokens` reads. Each list counts up, and a sort has groups of
/// equal size.
fn indices(kernel: &Kernel, invocation: &Invocation, plan: &Plan, tokens: usize) -> Vec<(Argument, Vec<u32>)> {
    let made_up = |(ty, location): (&Type, &Location)| {
        let Location::Buffer(id) = location else { return None };
        let bytes = &plan.buffers[id.0].bytes;
        let contents = match ty.class {
            Class::Groups(_) => {
                let (slots, groups) = (tokens * ty.shape[0], ty.shape[1]);
                let starts = (0..=groups).map(|group| group * slots / groups);
                starts.chain((0..slots).flat_map(|slot| [slot; 2])).map(|index| index as u32).collect()
            }
            _ if ty.format == Format::I32 => (0..ty.elements() as u32).cycle().take(bytes.len() / 4).collect(),
            _ => return None,
        };
        Some((Argument::Arena { offset: bytes.start, bytes: bytes.len() }, contents))
    };
    zip(kernel.body.types(kernel.body.params()), &invocation.inputs).filter_map(made_up).collect()
}
