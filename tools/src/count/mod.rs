//! Counts the memory traffic, arithmetic and occupancy of each CUDA kernel on the simulator, in a decode step and in a
//! chunk of prefill.

mod step;
mod survey;

use std::sync::Arc;

use dsc_driver::{Model, compile};
use dsc_runtime::cuda::{Counter, CudaError};

use self::step::StepCounter;
use self::survey::Surveyor;
use crate::simulator::is_simulated;
use crate::{Result, ensure_single_rank};

/// The options of [`count`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// The number of tokens that are cached before each step. By default it is the one that the step was planned for.
    pub depth: Option<usize>,
    /// Whether to run every thread block, so that no count is an estimate.
    pub all_blocks: bool,
}

/// The counts of a model's kernels.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Report {
    pub device: String,
    pub multiprocessors: usize,
    pub decode: StepCounts,
    pub prefill: StepCounts,
}

/// The counts of the kernels of one step.
#[derive(Clone, Debug, serde::Serialize)]
pub struct StepCounts {
    pub tokens: usize,
    /// The number of tokens that are cached before the step.
    pub depth: usize,
    /// The multiply-adds that the step needs. This and the next three fields are sums over all calls of all kernels.
    pub needed_multiply_adds: f64,
    pub executed_multiply_adds: f64,
    pub needed_bytes: f64,
    pub requested_bytes: f64,
    /// The number of launches from the end of each layer to the end of the next.
    pub layer_launches: Vec<usize>,
    pub kernels: Vec<KernelCounts>,
    pub launches: Vec<LaunchCounts>,
}

/// The counts for a launch, which runs its kernels side by side.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct LaunchCounts {
    pub kernels: Vec<String>,
    /// The number of launches in the step that are like this one.
    pub calls: usize,
    pub blocks: usize,
    pub working_blocks: usize,
    /// The fraction of the chip's multiprocessors for which there is a working block.
    pub sm_share: f64,
}

/// The counts for one call of a kernel.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct KernelCounts {
    pub kernel: String,
    pub calls: usize,
    pub blocks: usize,
    /// The thread blocks that store something. A grid is sized for the largest step, so others may find no work.
    pub working_blocks: usize,
    /// The thread blocks that were run. If some that have work were not, the counts are scaled up from these.
    pub counted_blocks: usize,
    /// The bytes of matrices and KV caches that the kernel has to read.
    ///
    /// The next three fields are about the same tensors. `requested_bytes` is what the kernel's loads ask for,
    /// `fetched_bytes` is the size of the memory sectors that each load touches, and `distinct_bytes` counts each
    /// sector once. In prefill, the last covers only the counted blocks.
    pub needed_bytes: f64,
    pub requested_bytes: f64,
    pub fetched_bytes: f64,
    pub distinct_bytes: f64,
    /// The bytes that the kernel requests of anything else: activations, vectors of weights, tables and its own scratch
    /// memory.
    pub other_bytes: f64,
    /// The multiply-adds that the kernel's matmuls and attention need, in the form that was chosen for them.
    pub needed_multiply_adds: f64,
    pub tensor_multiply_adds: f64,
    pub scalar_multiply_adds: f64,
    /// The ratio of passes through shared memory to the passes that it would take with no bank conflicts.
    pub shared_passes: f64,
    pub main_loop_ways: u64,
}

impl KernelCounts {
    /// The multiply-adds on tensor cores and off them, with all padding and repetition.
    pub fn executed_multiply_adds(&self) -> f64 {
        self.tensor_multiply_adds + self.scalar_multiply_adds
    }

    /// The fraction of the kernel's multiply-adds that runs on tensor cores.
    pub fn tensor_share(&self) -> f64 {
        self.tensor_multiply_adds / self.executed_multiply_adds().max(1.0)
    }
}

impl StepCounts {
    /// The fraction of the step's needed multiply-adds that runs on tensor cores.
    pub fn tensor_share(&self) -> f64 {
        let needed = |kernel: &KernelCounts| kernel.calls as f64 * kernel.needed_multiply_adds;
        let on_tensor_cores: f64 = self.kernels.iter().map(|kernel| needed(kernel) * kernel.tensor_share()).sum();
        on_tensor_cores / self.needed_multiply_adds
    }

    /// The mean over the step's launches of the fraction of multiprocessors that they fill.
    pub fn sm_share(&self) -> f64 {
        let filled: f64 = self.launches.iter().map(|launch| launch.calls as f64 * launch.sm_share).sum();
        filled / self.launches.iter().map(|launch| launch.calls).sum::<usize>() as f64
    }
}

/// Compiles `model` for CUDA, and has the simulator count what its kernels do. It needs no weights.
pub fn count(model: &Model, request: Request) -> Result<Report> {
    ensure_single_rank(model, "counting")?;
    // With no driver at all, the usual advice to install one would mislead.
    if std::env::var_os("DSC_CUDA_DRIVER").is_none() || !is_simulated(model)? {
        return Err(dsc_runtime::Error::from(CudaError::CannotCount).into());
    }
    let compiled = model.compile()?;
    let executable = compiled.executable();
    let (counter, planned) = (Counter::new(Arc::clone(executable))?, compile::debug_info(executable)?.planned);
    let surveyor = Surveyor::find().map_err(dsc_runtime::Error::from)?;
    let multiprocessors = surveyor.multiprocessors().map_err(dsc_runtime::Error::from)?;
    let device = counter.device_name().to_owned();
    let mut steps = StepCounter { executable, planned: &planned, request, counter, surveyor, multiprocessors };
    // Decode is counted first, because prefill runs only some thread blocks, which leaves the counters of split work
    // items in a wrong state.
    let (decode, prefill) =
        (steps.count(0, true)?, steps.count(executable.plan_for(executable.limits.max_rows), false)?);
    Ok(Report { device, multiprocessors, decode, prefill })
}
