//! Has the CUDA simulator count what decides each kernel's speed, in a decode step and in a chunk of prefill.

use std::iter::zip;
use std::sync::Arc;

use dsc_abi::executable::{Argument, Code, Executable};
use dsc_driver::{Model, compile};
use dsc_ir::{Class, Format, Type};
use dsc_passes::{Invocation, Kernel, Location, Plan};
use dsc_runtime::cuda::{Blocks, Counter, Counts, CudaError, Reads};

use crate::simulator::is_simulated;
use crate::{Result, ensure_single_rank};

/// The most thread blocks of a decode kernel that are run. Each of its tiles reads as much as any other, so the counts
/// can be scaled up.
const MOST_BLOCKS: usize = 160;

/// The counts of a model's kernels.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Report {
    pub device: String,
    pub decode: StepCounts,
    /// The counts of a prefill chunk. They come from three thread blocks of each kernel, so only their ratios mean
    /// anything.
    pub prefill: StepCounts,
}

/// The counts of the kernels of one step.
#[derive(Clone, Debug, serde::Serialize)]
pub struct StepCounts {
    pub tokens: usize,
    /// The number of tokens that are cached before the step.
    pub depth: usize,
    /// The number of launches from the end of each layer to the end of the next.
    pub layer_launches: Vec<usize>,
    pub kernels: Vec<KernelCounts>,
}

/// The counts for one call of a kernel.
#[derive(Clone, Debug, serde::Serialize)]
pub struct KernelCounts {
    pub kernel: String,
    pub calls: usize,
    pub blocks: usize,
    /// The bytes of matrices and KV caches that the kernel has to read. The next three fields are the bytes of them
    /// that it requests, that the sectors of those requests hold, and that the distinct sectors hold.
    pub needed_bytes: f64,
    pub requested_bytes: f64,
    pub fetched_bytes: f64,
    pub distinct_bytes: f64,
    /// The bytes that it requests of anything else: activations, vectors of weights, tables and its own scratch memory.
    pub other_bytes: f64,
    /// The multiply-adds that the model's matmuls and attention need, on average over the calls.
    pub needed_multiply_adds: f64,
    pub tensor_multiply_adds: f64,
    pub scalar_multiply_adds: f64,
    /// The ratio of passes through shared memory to the passes that it would take with no bank conflicts.
    pub shared_passes: f64,
    pub main_loop_ways: u64,
}

impl KernelCounts {
    /// The fraction of the kernel's multiply-adds that runs on tensor cores.
    pub fn tensor_share(&self) -> f64 {
        self.tensor_multiply_adds / (self.tensor_multiply_adds + self.scalar_multiply_adds).max(1.0)
    }
}

impl StepCounts {
    /// The fraction of the multiply-adds that the step needs which runs on tensor cores.
    pub fn tensor_share(&self) -> f64 {
        let needed = |kernel: &KernelCounts| kernel.calls as f64 * kernel.needed_multiply_adds;
        let on_tensor_cores: f64 = self.kernels.iter().map(|kernel| needed(kernel) * kernel.tensor_share()).sum();
        on_tensor_cores / self.kernels.iter().map(needed).sum::<f64>()
    }
}

/// Compiles `model` for CUDA, and has the simulator count what its kernels do. It needs no weights.
pub fn count(model: &Model) -> Result<Report> {
    ensure_single_rank(model, "counting")?;
    // With no driver at all, the usual advice to install one would mislead.
    if std::env::var_os("DSC_CUDA_DRIVER").is_none() || !is_simulated(model)? {
        return Err(dsc_runtime::Error::from(CudaError::CannotCount).into());
    }
    count_kernels(model.compile()?.executable())
}

/// Counts each distinct kernel of `executable` at its first use.
fn count_kernels(executable: &Arc<Executable>) -> Result<Report> {
    let mut counter = Counter::new(Arc::clone(executable))?;
    let planned = compile::debug_info(executable)?.planned;
    let Code::Cuda(code) = &executable.code else { unreachable!("it has a counter") };
    let mut step = |index: usize, is_decode: bool| -> Result<StepCounts> {
        let plan = &planned.plans[index];
        let tokens = plan.rows.min(executable.limits.max_context);
        counter.begin(index, plan.depth..plan.depth + tokens)?;
        let mut kernels: Vec<(_, KernelCounts)> = Vec::new();
        for (launch, invocations) in plan.launches.iter().enumerate().filter(|(at, _)| !plan.host_launches.contains(at))
        {
            for (nth, (invocation, call)) in zip(invocations, &executable.plans[index].launches[launch]).enumerate() {
                let (kernel, work) = (&planned.kernels[invocation.kernel.0], invocation.work);
                let (key, multiply_adds) =
                    ((call.kernel, kernel.schedule), work.multiply_adds + work.cache_multiply_adds);
                if let Some((_, known)) = kernels.iter_mut().find(|(known, _)| *known == key) {
                    known.calls += 1;
                    known.needed_multiply_adds += (multiply_adds - known.needed_multiply_adds) / known.calls as f64;
                    continue;
                }
                let blocks = code.launches[index][executable.plans[index].device_launch(launch)].blocks[nth] as usize;
                let (run, scale) = match is_decode {
                    true if call.tiles > MOST_BLOCKS && invocation.rows == 1 => {
                        let done: usize = (0..MOST_BLOCKS).map(|block| (call.tiles - block).div_ceil(blocks)).sum();
                        (Blocks::First(MOST_BLOCKS as u32), call.tiles as f64 / done as f64)
                    }
                    true => (Blocks::First(blocks as u32), 1.0),
                    false => (Blocks::Sample, 1.0),
                };
                let counts = counter.count(launch, nth, run, &indices(kernel, invocation, plan))?;
                let counted = KernelCounts {
                    kernel: executable.kernels[call.kernel].clone(),
                    blocks,
                    needed_bytes: work.weight_bytes + work.cache_bytes,
                    needed_multiply_adds: multiply_adds,
                    ..summed(&counts, scale, executable)
                };
                kernels.push((key, counted));
            }
        }
        let ends = plan.layers.iter().map(|buffer| *plan.buffers[buffer.0].live.start());
        let layer_launches = zip(ends.clone(), ends.skip(1)).map(|(before, end)| end - before).collect();
        let kernels = kernels.into_iter().map(|(_, counts)| counts).collect();
        Ok(StepCounts { tokens, depth: plan.depth, layer_launches, kernels })
    };
    let (decode, prefill) = (step(0, true)?, step(planned.plans.len() - 1, false)?);
    Ok(Report { device: counter.device_name().to_owned(), decode, prefill })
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
        kernel: String::new(),
        calls: 1,
        blocks: 0,
        needed_bytes: 0.0,
        requested_bytes: sum(true, |reads| reads.requested_bytes),
        fetched_bytes: sum(true, |reads| reads.fetched_bytes),
        distinct_bytes: sum(true, |reads| reads.distinct_bytes),
        other_bytes: sum(false, |reads| reads.requested_bytes),
        needed_multiply_adds: 0.0,
        tensor_multiply_adds: totals.tensor_multiply_adds as f64 * scale,
        scalar_multiply_adds: totals.scalar_multiply_adds as f64 * scale,
        shared_passes: 1.0 + totals.conflict_passes as f64 / totals.least_passes.max(1) as f64,
        main_loop_ways: totals.main_loop_ways,
    }
}

/// Contents for the buffers of indices that a call reads: each list counts up, and a sort has even groups.
fn indices(kernel: &Kernel, invocation: &Invocation, plan: &Plan) -> Vec<(Argument, Vec<u32>)> {
    let made_up = |(ty, location): (&Type, &Location)| {
        let Location::Buffer(id) = location else { return None };
        let bytes = &plan.buffers[id.0].bytes;
        let contents = match ty.class {
            Class::Groups(_) => {
                let (slots, groups) = (invocation.rows / kernel.rows.fan_out() * ty.shape[0], ty.shape[1]);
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
