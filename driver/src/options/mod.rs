//! The options with which a user compiles and runs a model.

mod drafting;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use dsc_abi::executable::Weight;
use dsc_abi::{MAX_RANKS, Packings, ParallelConfig};
use dsc_kernels::Isa;
use dsc_models::Settings;
use dsc_models::manifest::{Count, Device, Draft};
use dsc_runtime::{Topology, World};

use crate::compile::{self, Numerics};
use crate::{Error, Notify, Result, Target, cache};

/// The choices of how to compile and run a model. The default leaves everything to the model's own definition.
///
/// Write a literal with `..Options::default()` at its end, as later releases may add fields.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The model's settings. Each one that is stated overrides its key in a `model.toml`.
    pub settings: Settings,
    /// Keys of `[architecture]` and their values, or sizes of a `.ir` file, that override the model's own. A value is
    /// written as in TOML, except that a word needs no quotes.
    pub set: Vec<(String, String)>,
    /// A folder that supplies the weights and the tokenizer in place of the model's source.
    pub checkpoint: Option<PathBuf>,
    /// A smaller model with the same vocabulary, which drafts in place of the checkpoint's own drafter. It is named as
    /// for `Model::open`, and runs on the same device and threads.
    pub draft_model: Option<PathBuf>,
    /// Uses random weights, so that no checkpoint is needed.
    pub random_weights: bool,
    /// Lets [random weights](Self::random_weights) overlap in memory, so that a model of any size fits. Timings then
    /// mean nothing.
    pub overlap_random_weights: bool,
    /// Turns the compiler's rewrites off.
    pub no_fuse: bool,
    /// Computes every row of a prompt in every layer, even those that nothing needs.
    pub no_skip: bool,
    /// The store in which measured choices of schedules are looked for.
    pub tuning: TuningStore,
    /// Plans memory for the logits of a whole prefill chunk, not only of its last token.
    pub all_logits: bool,
    /// The work that the model is for. Limits that are not stated are chosen to suit it.
    pub workload: Workload,
    /// Turns the prefix cache off. Sequences then share no pages of the KV cache, and each has room for a whole
    /// context.
    pub no_prefix_cache: bool,
    /// The ranks that a launcher has started. Rank 0 uses the model as usual, and the others call
    /// `Model::follow`. Several GPUs in one machine need none.
    pub world: Option<World>,
    /// The number of threads for each rank. By default, the machine's cores are shared out.
    pub threads: Option<NonZeroUsize>,
    /// The instruction set of the CPU's primitives, which also decides what `auto` activations mean. By default, the
    /// fastest that this CPU can run.
    pub isa: Option<Isa>,
    /// Shows a bar while weights are quantised or go to a GPU, if standard error is a terminal.
    pub show_progress: bool,
    /// Receives notes and warnings. By default they are printed on standard error.
    pub notify: Notify,
}

/// The work that a model is for, which decides the limits that are not stated and the size of the KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Workload {
    /// One conversation at a time, or as many as `max_batch` says, in the model's own context up to 16,384 tokens.
    #[default]
    Interactive,
    /// A server's requests: a batch of 8, and the longest context that the KV cache holds. Without the prefix cache,
    /// the context is that of [`Self::Interactive`].
    Server {
        /// The size in tokens of the KV cache that requests share. By default, it follows from the free memory.
        cache_tokens: Option<NonZeroUsize>,
    },
    /// An amount of work that is known beforehand. A stated limit that does not allow it is an error.
    Fixed {
        /// The number of sequences in flight.
        sequences: usize,
        /// The number of tokens in each sequence.
        tokens: usize,
    },
}

/// The place where the results of `dsc tune` are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TuningStore {
    /// The file `tuning.json` in dsc's cache.
    #[default]
    Usual,
    /// The given file.
    File(PathBuf),
    /// No store: the cost model makes every choice.
    None,
}

impl TuningStore {
    /// The file, unless results are kept nowhere. It need not exist.
    pub fn path(&self) -> Option<PathBuf> {
        match self {
            Self::Usual => Some(cache::root().ok()?.join("tuning.json")),
            Self::File(path) => Some(path.clone()),
            Self::None => None,
        }
    }
}

impl Options {
    /// The number of threads that will run the model in this process.
    pub fn thread_count(&self) -> usize {
        let cores = || Topology::detect().default_threads();
        self.threads.map_or_else(|| self.world.as_ref().map_or_else(cores, World::cores), NonZeroUsize::get)
    }

    /// The instruction set whose primitives will be called.
    pub(crate) fn chosen_isa(&self) -> Isa {
        self.isa.unwrap_or_else(Isa::detect)
    }

    /// The formats that the settings mean for a target, with `auto` resolved.
    pub(crate) fn numerics(&self, target: Target) -> Numerics {
        compile::numerics(target, &self.settings, self.chosen_isa())
    }

    /// The packings in which `target` wants the weights of `table`. A GPU reads them as stored, and so does its host,
    /// since a long step sends the host's experts to the GPU.
    pub(crate) fn packings(&self, target: Target, table: &[Weight]) -> Packings {
        let encodings: BTreeSet<_> = table.iter().filter_map(|weight| weight.format.encoding()).collect();
        let for_cpu = encodings.into_iter().filter(|_| target == Target::Cpu);
        for_cpu.map(|encoding| (encoding, dsc_kernels::best_packing(encoding, self.chosen_isa()))).collect()
    }

    /// Whether the chips to compile for are named, and not left to this machine's GPUs.
    pub(crate) fn states_chips(&self) -> bool {
        matches!(&self.settings.device, Some(Device::Cuda(chips)) if !chips.is_empty())
    }

    /// Whether this process is a follower: a rank other than 0.
    pub(crate) fn follows(&self) -> bool {
        self.world.as_ref().is_some_and(|world| world.rank() > 0)
    }

    /// How many processes share this machine's memory.
    pub(crate) fn local_ranks(&self) -> u64 {
        self.world.as_ref().map_or(1, World::local_ranks) as u64
    }

    /// Refuses what this CPU cannot do, and options that contradict each other.
    pub(crate) fn validate(&self) -> Result<()> {
        if self.draft_model.is_some() && self.draft() != Draft::Auto {
            return Err(Error::TwoDrafters { draft: self.draft().to_string() });
        }
        match self.isa {
            Some(isa) if !Isa::supported().contains(&isa) => Err(dsc_runtime::Error::UnsupportedIsa { isa }.into()),
            _ => Ok(()),
        }
    }
}

/// The parallel configuration that `settings` ask for.
pub fn parallel_config(settings: &Settings) -> Result<ParallelConfig> {
    parallel_config_over(settings, ParallelConfig { tp: 1, dp: 1, ep: 1 })
}

/// Like [`parallel_config`], but what `settings` do not state is as in `base`.
pub(crate) fn parallel_config_over(settings: &Settings, base: ParallelConfig) -> Result<ParallelConfig> {
    let counts = [(settings.tp, base.tp), (settings.dp, base.dp), (settings.ep, base.ep)];
    let [tp, dp, ep] = counts.map(|(stated, base)| stated.map_or(base, Count::get));
    match (ParallelConfig { tp, dp, ep }) {
        layout if layout.ranks() > MAX_RANKS => Err(Error::TooManyRanks { tp, dp, ep }),
        layout if ep != 1 && ep != layout.ranks() => Err(Error::ExpertRanks { tp, dp, ep }),
        layout => Ok(layout),
    }
}
