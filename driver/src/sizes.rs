//! The limits that a model is compiled for and run with, as they follow from the options.

use dsc_abi::{Limits, MAX_GUESSES};
use dsc_models::manifest::{Count, Draft};
use serde::{Deserialize, Serialize};

use crate::{Error, Notice, Options, Result, Target, Workload, parallel_config};

pub(crate) const DEFAULT_MAX_CONTEXT: usize = 16384;
const DEFAULT_PREFILL_CHUNK: usize = 512;
/// The default prefill chunk on a GPU. In a shorter chunk, each expert has so few rows that the GPU waits for its
/// weights.
const GPU_PREFILL_CHUNK: usize = 2048;
pub(crate) const SERVER_BATCH: usize = 8;

/// The most cached positions in all. Kernels hold positions and rows as i32.
const MAX_POSITIONS: usize = 1 << 30;

/// The limits as users state them, from which the runtime's [`Limits`] follow. They hold for each data-parallel
/// replica.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Sizes {
    pub(crate) max_context: usize,
    pub(crate) max_batch: usize,
    pub(crate) prefill_chunk: usize,
    pub(crate) all_logits: bool,
    /// Whether steps have rows of logits for guesses.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) guesses: bool,
}

impl Sizes {
    /// The sizes to compile for, given the context that the model was `trained` with.
    pub(crate) fn choose(options: &Options, target: Target, trained: usize) -> Result<Self> {
        let groups = parallel_config(&options.settings)?.dp;
        let usual_context = DEFAULT_MAX_CONTEXT.min(trained);
        let (max_batch, max_context) = match options.workload {
            Workload::Server { .. } => {
                let max_batch = options.settings.max_batch.map_or(SERVER_BATCH, Count::get);
                // Only a shared KV cache lowers the context to what fits.
                let longest = if options.no_prefix_cache { usual_context } else { trained };
                (max_batch, longest.min(MAX_POSITIONS / max_batch).max(1))
            }
            Workload::Interactive => (1, usual_context),
            Workload::Fixed { sequences: 0 | 1, tokens } => (1, usual_context.max(tokens)),
            // The usual context for each of many sequences might not fit, and would go unused.
            Workload::Fixed { sequences, tokens } => (sequences.div_ceil(groups), tokens.max(1)),
        };
        // The logits of every row of a long chunk would take a gigabyte.
        let is_long = target != Target::Cpu && !options.all_logits;
        let prefill_chunk = if is_long { GPU_PREFILL_CHUNK } else { DEFAULT_PREFILL_CHUNK };
        let guesses = options.wants_guesses(options.settings.invariant.unwrap_or(true));
        Self { max_context, max_batch, prefill_chunk, all_logits: false, guesses }.revised(options, groups, trained)
    }

    /// Returns these sizes with whatever `options` state in their place, and warns of a context beyond the `trained`
    /// one.
    pub(crate) fn revised(self, options: &Options, groups: usize, trained: usize) -> Result<Self> {
        let sizes =
            Self { all_logits: self.all_logits || options.all_logits, ..self }.overridden_by(options, groups)?;
        if let Some(stated) = options.settings.max_context.filter(|stated| stated.get() > trained) {
            options.notify.send(Notice::LongContext { max_context: stated.get(), trained });
        }
        Ok(sizes)
    }

    /// The sizes with which to run `artifact`, which was compiled for `self`. `options` may only lower them.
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
        let conflict = |flag, compiled| Err(Error::Conflict { artifact: artifact.to_owned(), flag, compiled });
        match (options.drafting_flag(), options.draft_tokens()) {
            (Some(flag), _) if !self.guesses => return conflict(flag, "--draft none".to_owned()),
            (_, Some(count)) if count >= self.prefill_chunk.max(self.max_batch) => {
                return conflict(format!("--draft-tokens {count}"), format!("--prefill-chunk {}", self.prefill_chunk));
            }
            _ => {}
        }
        let sizes = self.overridden_by(options, groups)?;
        let guesses = self.guesses && options.draft() != Draft::None;
        Ok(Self { prefill_chunk: sizes.prefill_chunk.min(self.prefill_chunk), guesses, ..sizes })
    }

    pub(crate) fn is_valid(self) -> bool {
        self.prefill_chunk > 0 && (1..=MAX_POSITIONS).contains(&self.max_context.saturating_mul(self.max_batch))
    }

    pub(crate) fn limits(self) -> Limits {
        let Self { max_context, max_batch, prefill_chunk, all_logits, guesses } = self;
        let max_rows = prefill_chunk.max(max_batch).min(max_context * max_batch);
        let round = 1 + MAX_GUESSES;
        let max_outputs = match (all_logits, guesses) {
            (true, _) => max_rows,
            // Rows of logits are large, and guesses do not pay in a step that is nearly as long as a prefill chunk.
            (false, true) => (max_rows / 4).max(round.min(max_rows)).clamp(max_batch, round * max_batch),
            (false, false) => max_batch,
        };
        Limits { max_context, max_batch, max_rows, max_outputs }
    }

    fn overridden_by(self, options: &Options, groups: usize) -> Result<Self> {
        let max_context = options.settings.max_context.map_or(self.max_context, Count::get);
        let max_batch = options.settings.max_batch.map_or(self.max_batch, Count::get);
        let prefill_chunk =
            options.settings.prefill_chunk.map_or(self.prefill_chunk, Count::get).max(options.least_rows());
        if max_context.saturating_mul(max_batch) > MAX_POSITIONS {
            return Err(Error::TooManyPositions { max_batch, max_context, limit: MAX_POSITIONS });
        }
        if let Workload::Fixed { sequences, tokens } = options.workload {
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
