//! What a user can choose about a model, and the sizes that those choices come to.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::thread;

use dsc_models::Settings;
use dsc_models::manifest::Count;
use dsc_runtime::executable::{Layout, Limits};
use dsc_runtime::{MAX_RANKS, World};
use serde::{Deserialize, Serialize};

use crate::{Error, Isa, Notice, Result, TuningStore};

const DEFAULT_MAX_CONTEXT: usize = 16384;
const DEFAULT_PREFILL_CHUNK: usize = 512;
const SERVER_BATCH: usize = 8;

/// Kernels hold positions and rows as i32.
const MAX_POSITIONS: usize = 1 << 30;

/// How to compile and run a model. The default leaves everything to the model's own definition.
///
/// End it with `..Options::default()`.
#[derive(Clone, Debug)]
pub struct Options {
    /// Each one that is stated overrides its key in a `model.toml`.
    pub settings: Settings,
    /// A folder that supplies the weights and the tokenizer in place of the model's source.
    pub checkpoint: Option<PathBuf>,
    /// Makes up the weights, so that no checkpoint is needed.
    pub random_weights: bool,
    /// Lets random weights overlap in memory, so that a model of any size fits. Timings then mean nothing.
    #[doc(hidden)]
    pub overlap_random_weights: bool,
    /// Turns the compiler's rewrites off.
    pub no_fuse: bool,
    /// Computes every row of a prompt in every layer, even those that nothing needs.
    pub no_skip: bool,
    /// Where measured choices of schedules are looked for.
    pub tuning: TuningStore,
    /// Plans memory for the logits of a whole prefill chunk, not only of its last token.
    pub all_logits: bool,
    /// Work that the limits have to allow. Those that are not stated grow to suit it.
    #[doc(hidden)]
    pub workload: Option<Workload>,
    /// Who shares the cache, which then keeps prefixes.
    #[doc(hidden)]
    pub sharing: Option<Sharing>,
    /// The ranks that a launcher has started. Rank 0 uses the model as usual, and the others
    /// [follow](crate::Model::follow). Several GPUs in one machine need none.
    pub world: Option<World>,
    /// For each rank. By default, the machine's cores are shared out.
    pub threads: Option<NonZeroUsize>,
    /// The primitives to call. By default, the fastest that this CPU can run.
    pub isa: Option<Isa>,
    /// Shows a bar while weights are quantised or go to a GPU, if standard error is a terminal.
    pub show_progress: bool,
    /// Receives notes and warnings. By default they are printed on standard error.
    pub notify: fn(Notice),
}

/// The users of a cache that outlives its sequences.
#[derive(Clone, Copy, Debug)]
pub enum Sharing {
    /// The turns of one conversation.
    Turns,
    /// A server's requests. Limits that are not stated become a batch of 8 and the longest context that fits.
    Requests {
        /// By default, it follows from the free memory.
        cache_tokens: Option<NonZeroUsize>,
    },
}

/// An amount of work.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Sequences in flight.
    pub sequences: usize,
    /// Tokens in each.
    pub tokens: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            checkpoint: None,
            random_weights: false,
            overlap_random_weights: false,
            no_fuse: false,
            no_skip: false,
            tuning: TuningStore::Usual,
            all_logits: false,
            workload: None,
            sharing: None,
            world: None,
            threads: None,
            isa: None,
            show_progress: false,
            notify: Notice::print,
        }
    }
}

impl Options {
    /// The number of threads that will run the model in this process.
    pub fn thread_count(&self) -> usize {
        let cores = || thread::available_parallelism().map_or(1, NonZeroUsize::get);
        self.threads.map_or_else(|| self.world.as_ref().map_or_else(cores, World::cores), NonZeroUsize::get)
    }

    /// The ranks that the settings ask for.
    pub(crate) fn layout(&self) -> Result<Layout> {
        let [tp, dp, ep] =
            [self.settings.tp, self.settings.dp, self.settings.ep].map(|count| count.map_or(1, Count::get));
        match (Layout { tp, dp, ep }) {
            layout if layout.ranks() > MAX_RANKS => Err(Error::TooManyRanks { layout }),
            layout if ep != 1 && ep != layout.ranks() => Err(Error::ExpertRanks { layout }),
            layout => Ok(layout),
        }
    }

    /// Whether it is for a rank that only does as rank 0 says.
    pub(crate) fn follows(&self) -> bool {
        self.world.as_ref().is_some_and(|world| world.rank() > 0)
    }

    /// How many processes share this machine's memory.
    pub(crate) fn local_ranks(&self) -> u64 {
        self.world.as_ref().map_or(1, World::local_ranks) as u64
    }

    /// Refuses what this CPU cannot do.
    pub(crate) fn validate(&self) -> Result<()> {
        match self.isa {
            Some(isa) if !Isa::supported().contains(&isa) => Err(dsc_runtime::Error::UnsupportedIsa { isa }.into()),
            _ => Ok(()),
        }
    }
}

/// The limits as users state them, from which the runtime's follow. Each group of ranks has them to itself.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Sizes {
    pub(crate) max_context: usize,
    pub(crate) max_batch: usize,
    pub(crate) prefill_chunk: usize,
    pub(crate) all_logits: bool,
}

impl Sizes {
    /// The sizes to compile for, given the context that the model was `trained` with.
    pub(crate) fn choose(options: &Options, trained: usize) -> Result<Self> {
        let groups = options.layout()?.dp;
        let usual_context = DEFAULT_MAX_CONTEXT.min(trained);
        let (max_batch, max_context) = match options.workload {
            None if matches!(options.sharing, Some(Sharing::Requests { .. })) => {
                let max_batch = options.settings.max_batch.map_or(SERVER_BATCH, Count::get);
                (max_batch, trained.min(MAX_POSITIONS / max_batch).max(1))
            }
            None => (1, usual_context),
            Some(Workload { sequences: 0 | 1, tokens }) => (1, usual_context.max(tokens)),
            // The usual context for each of many sequences might not fit, and would go unused.
            Some(Workload { sequences, tokens }) => (sequences.div_ceil(groups), tokens.max(1)),
        };
        let defaults =
            Self { max_context, max_batch, prefill_chunk: DEFAULT_PREFILL_CHUNK, all_logits: options.all_logits };
        let sizes = defaults.overridden_by(options, groups)?;
        if let Some(stated) = options.settings.max_context.filter(|stated| stated.get() > trained) {
            (options.notify)(Notice::LongContext { max_context: stated.get(), trained });
        }
        Ok(sizes)
    }

    /// The sizes with which to run `artifact`, which was compiled for these.
    pub(crate) fn lowered_by(self, options: &Options, groups: usize, artifact: &str) -> Result<Self> {
        for (flag, stated, compiled) in [
            ("--max-context", options.settings.max_context, self.max_context),
            ("--max-batch", options.settings.max_batch, self.max_batch),
            ("--prefill-chunk", options.settings.prefill_chunk, self.prefill_chunk),
        ] {
            if let Some(stated) = stated.filter(|stated| stated.get() > compiled) {
                let (flag, compiled) = (format!("{flag} {stated}"), format!("{flag} {compiled}"));
                return Err(Error::Conflict { artifact: artifact.to_owned(), flag, compiled });
            }
        }
        self.overridden_by(options, groups)
    }

    pub(crate) fn is_valid(self) -> bool {
        self.prefill_chunk > 0 && (1..=MAX_POSITIONS).contains(&self.max_context.saturating_mul(self.max_batch))
    }

    pub(crate) fn limits(self) -> Limits {
        let Self { max_context, max_batch, prefill_chunk, all_logits } = self;
        let max_rows = prefill_chunk.max(max_batch).min(max_context * max_batch);
        Limits { max_context, max_batch, max_rows, max_wanted: if all_logits { max_rows } else { max_batch } }
    }

    fn overridden_by(self, options: &Options, groups: usize) -> Result<Self> {
        let max_context = options.settings.max_context.map_or(self.max_context, Count::get);
        let max_batch = options.settings.max_batch.map_or(self.max_batch, Count::get);
        let prefill_chunk = options.settings.prefill_chunk.map_or(self.prefill_chunk, Count::get);
        if max_context.saturating_mul(max_batch) > MAX_POSITIONS {
            return Err(Error::TooManyPositions { max_batch, max_context, limit: MAX_POSITIONS });
        }
        if let Some(Workload { sequences, tokens }) = options.workload {
            for (flag, needed, limit) in
                [("--max-context", tokens, max_context), ("--max-batch", sequences.div_ceil(groups), max_batch)]
            {
                if needed > limit {
                    return Err(Error::LimitTooLow { flag, needed, limit });
                }
            }
        }
        Ok(Self { max_context, max_batch, prefill_chunk, ..self })
    }
}
