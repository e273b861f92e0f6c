//! What the passes assume about the machine and about the steps that it will run.

use dsc_abi::{Entry, Limits};
use dsc_ir::{Products, Rows, TokenDim};

use crate::{Switch, Switches, Work};

/// A device, as the cost model sees it. Rates are for all workers together, in units per second.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// How many work items run at once.
    pub workers: usize,
    pub launch_seconds: f64,
    pub bytes_per_second: f64,
    /// The peak rate of multiply-adds in matmuls and attention. [`ProductCosts`] are relative to it.
    pub multiply_adds_per_second: f64,
    pub product_costs: ProductCosts,
    /// The rate of operations in element-wise code.
    pub maps_per_second: f64,
    /// Whether a worker that takes several tiles of one block computes the block's prologue only once.
    pub keeps_prologue: bool,
    /// The figures that only a GPU has. A GPU's kernels are cut finer than the sizes below, where those would leave
    /// workers idle.
    pub gpu: Option<Gpu>,
    /// The most rows in a work item of a row kernel.
    pub row_kernel_rows: usize,
    /// The most parts of split-KV attention. Each adds a pass over the result to the kernel that combines them.
    pub attention_parts: usize,
    /// The most parts of split-KV attention in invariant plans. All of those split alike, so prefill pays for what
    /// decode gains.
    pub invariant_attention_parts: usize,
    /// The number of positions in a page of a KV cache.
    pub page_positions: usize,
    /// The most rows that are multiplied with one tile of weights.
    pub block_rows: usize,
    /// The columns of a tile of weights, for few rows and for many.
    pub tile_columns: [usize; 2],
    /// The most bytes of queries and running sums that one attention work item should hold.
    pub attention_bytes: usize,
    /// How many bytes ahead a matmul prefetches its weights.
    pub prefetch: usize,
    /// The host, for a device with memory of its own.
    pub host: Option<Box<Host>>,
}

/// The relative cost of a multiply-add, by the format of its activations. Numerics round those to what the instruction
/// set multiplies best, so a plan is priced for the instructions that it will run on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProductCosts {
    pub f32: f64,
    pub bf16: f64,
    pub int8: f64,
    /// The cost in attention whose products are in f32.
    pub attention_f32: f64,
    /// The cost in attention whose products are in f16 or int16.
    pub attention_narrow: f64,
    /// The cost of decoding one encoded weight to a float, which is done once for each block of rows.
    pub decoding: f64,
}

impl ProductCosts {
    pub(crate) fn of_attention(&self, products: Products) -> f64 {
        match products {
            Products::F32 => self.attention_f32,
            Products::F16 | Products::Int16 => self.attention_narrow,
        }
    }
}

/// The further figures that the cost model needs for a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gpu {
    /// The size of the cache that all workers share.
    pub l2_bytes: usize,
    pub l2_bytes_per_second: f64,
    /// The rate at which one worker can read, when the others leave it the bandwidth.
    pub worker_bytes_per_second: f64,
    /// The rate of multiply-adds outside the tensor cores.
    pub scalar_multiply_adds_per_second: f64,
    /// How long a matmul waits for its first weights.
    pub latency_seconds: f64,
    /// The most workers among which the back end divides the KV cache of one work item.
    pub attention_workers: usize,
    /// The most queries that share one pass over the keys, however narrow they are.
    pub attention_queries: usize,
    pub latents: Option<Latents>,
    /// Whether the matmuls of one row with several matrices wait for their first weights only once.
    pub pipelines_matmuls: bool,
    /// Whether each part of a matmul that is cut along its reduction dimension may be a work item of its own.
    pub splits_depth: bool,
}

/// The shapes of absorbed MLA for which a GPU has a special template. Each value is the start of its wide key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latents {
    pub key_widths: [usize; 2],
    pub value_width: usize,
    /// The queries that a worker takes together, in small steps and in large ones.
    pub queries: [usize; 2],
}

impl Latents {
    pub fn has(&self, key_width: usize, value_width: usize, products: Products) -> bool {
        self.key_widths.contains(&key_width) && value_width == self.value_width && products == Products::F16
    }
}

/// The CPU beside a GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub target: Target,
    /// The bandwidth of copies from the host to the device.
    pub link_bytes_per_second: f64,
}

impl Target {
    /// A copy of this target with the optimisations in `off` turned off.
    pub(crate) fn without(&self, off: Switches) -> Self {
        let reduced = |gpu: Gpu| Gpu {
            attention_workers: if off.has(Switch::SplitKv) { 1 } else { gpu.attention_workers },
            pipelines_matmuls: gpu.pipelines_matmuls && !off.has(Switch::DotPipeline),
            splits_depth: gpu.splits_depth && !off.has(Switch::SplitDepth),
            latents: gpu.latents.filter(|_| !off.has(Switch::Latents)),
            ..gpu
        };
        Self { gpu: self.gpu.map(reduced), ..self.clone() }
    }

    /// How many of the `heads` that share their keys stay in one tile of attention. On a GPU, heads that a worker
    /// cannot hold at once would need another pass over the keys, and so may as well have another worker.
    pub(crate) fn heads_together(&self, mut heads: usize, key_width: usize, value_width: usize) -> usize {
        let is_crowded = |heads: usize| 4 * heads * (key_width + value_width) > self.attention_bytes;
        while self.gpu.is_some() && is_crowded(heads) && heads.is_multiple_of(2) {
            heads /= 2;
        }
        heads
    }

    /// How many queries a work item of attention should hold, of up to `all` in a step. A GPU holds twice as many if
    /// their products are in f16.
    pub(crate) fn queries_together(&self, [key, value]: [usize; 2], products: Products, all: usize) -> usize {
        let fitting = self.attention_bytes / (4 * (key + value));
        match self.gpu {
            Some(Gpu { latents: Some(latents), .. }) if latents.has(key, value, products) => {
                let [few, many] = latents.queries;
                if all / many >= self.workers / 2 { many } else { few }
            }
            Some(gpu) if products == Products::F16 => (2 * fitting).min(gpu.attention_queries),
            _ => fitting,
        }
    }

    /// The time of a launch: its fixed cost plus the time of its kernels, or of its longest work item if that is more.
    pub fn seconds(&self, launch: impl Iterator<Item = Work>) -> f64 {
        let (total, longest) =
            launch.fold((0.0, 0.0), |(total, longest), work| (total + work.seconds, work.item_seconds.max(longest)));
        self.launch_seconds + f64::max(total, longest)
    }
}

/// The step that a plan is chosen for: one sequence brings a chunk, and each other one brings a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Workload {
    pub(crate) entry: Entry,
    pub(crate) rows: usize,
    pub(crate) outputs: usize,
    pub(crate) sequences: usize,
    /// The number of positions that each sequence has cached already.
    pub(crate) depth: usize,
    /// The number of data-parallel replicas, each of which has such a step.
    pub(crate) replicas: usize,
}

impl Workload {
    /// The context length that attention is planned for. In a much shorter context attention is too cheap to matter,
    /// and a longer one changes no choice.
    const TYPICAL_DEPTH: usize = 2048;

    pub(crate) fn new(rows: usize, limits: Limits) -> Self {
        Self {
            entry: Entry::Main,
            rows,
            outputs: limits.max_outputs.min(rows),
            sequences: limits.max_batch.min(rows),
            depth: limits.max_context.saturating_sub(rows).min(Self::TYPICAL_DEPTH),
            replicas: 1,
        }
    }

    /// The most rows that any step of this plan can have.
    pub(crate) fn capacity(&self, rows: Rows) -> usize {
        rows.fan_out()
            * match rows.dim {
                TokenDim::Tokens | TokenDim::Long(_) | TokenDim::Reach(_) => self.rows,
                TokenDim::Outputs => self.outputs,
                TokenDim::Short(limit) => self.rows.min(self.sequences * limit.saturating_sub(1)).max(1),
                TokenDim::Pooled(_) => self.replicas * self.capacity(rows.dim.own().into()),
            }
    }

    /// The sequences in `dim` during the typical step, as pairs of how many there are and how many rows each has.
    /// Every token counts as within reach, as those of a prompt's last chunks are.
    pub(crate) fn runs(&self, dim: TokenDim) -> impl Iterator<Item = (usize, usize)> {
        let (replicas, dim) = (if dim == dim.own() { 1 } else { self.replicas }, dim.own());
        let others = self.sequences - 1;
        let chunk =
            if dim == TokenDim::Outputs { self.outputs.saturating_sub(others).max(1) } else { self.rows - others };
        [(replicas, chunk), (replicas * others, 1)].into_iter().filter(move |&(count, len)| match dim {
            TokenDim::Tokens | TokenDim::Outputs | TokenDim::Reach(_) | TokenDim::Pooled(_) => count > 0,
            TokenDim::Long(least) => count > 0 && len >= least,
            TokenDim::Short(limit) => count > 0 && len < limit,
        })
    }

    /// The share of the typical step's tokens that lie within `reach` of its outputs.
    pub(crate) fn share_within(&self, reach: usize) -> f64 {
        ((self.outputs + reach) as f64 / self.rows as f64).min(1.0)
    }

    /// The rows of the typical step.
    pub(crate) fn typical(&self, rows: Rows) -> usize {
        self.runs(rows.dim).map(|(count, len)| count * len).sum::<usize>() * rows.fan_out()
    }
}
