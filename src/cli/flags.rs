//! The arguments of every command that takes a model.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::value_parser;
use dsc::settings::{
    Activations, CacheFormat, Count, Device, Draft, DraftTokens, ExpertBudget, ExpertPlacement, Split, WeightFormat,
};
use dsc::{Isa, Notify, Options, Settings, TuningStore};
use dsc_driver::Model;
use dsc_tools::workbench::Choice;

use super::{Failure, Outcome, ranks};

const MAX_THREADS: i64 = 1024;

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub(super) struct ModelFlags {
    /// A model.toml, a checkpoint folder, a .gguf file, a hub id, OWNER/REPO:QUANT, a built-in model, or a .ir or .dsc file
    /// [default: ./model.toml if there is one, else smollm2-135m]
    #[arg(help_heading = None)]
    model: Option<PathBuf>,
    /// Override a key of [architecture], or a size of a .ir file; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    set: Vec<(String, String)>,
    /// Take weights and tokenizer from this folder or GGUF file, with no network
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Make up the weights, so that no checkpoint is needed
    #[arg(long)]
    random_weights: bool,
    /// What to compile for: cpu, cuda, or chips as in cuda:sm_80,sm_90 [default: cuda if it is usable, else cpu]
    #[arg(long, value_name = "DEVICE")]
    target: Option<Device>,
    /// How to hold the weights: native, q8 or q4 [default: native]
    #[arg(long, value_name = "FORMAT")]
    weights: Option<WeightFormat>,
    /// The precision of activations: auto or f32 [default: auto]
    #[arg(long, value_name = "FORMAT")]
    activations: Option<Activations>,
    /// The precision of the attention cache: auto or f32 [default: auto]
    #[arg(long, value_name = "FORMAT")]
    cache: Option<CacheFormat>,
    /// Short for --activations f32 --cache f32
    #[arg(long)]
    exact: bool,
    /// Give the same bits whatever the batch, the chunking and the threads [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    invariant: Option<bool>,
    /// Let last bits vary with the shape of a step, where that is faster
    #[arg(long, overrides_with = "invariant")]
    no_invariant: bool,
    /// A store of tuning results, or none [default: the one in the cache]
    #[arg(long, value_name = "FILE")]
    tuning: Option<PathBuf>,
    /// Tokens in one sequence [default: the model's own, up to 16384; serve: the most that fits]
    #[arg(long, value_name = "N")]
    max_context: Option<Count>,
    /// Sequences in flight [default: 1; serve and batch: 8]
    #[arg(long, value_name = "N")]
    max_batch: Option<Count>,
    /// Prompt tokens in one step [default: 512; on a GPU: 2048]
    #[arg(long, value_name = "N")]
    prefill_chunk: Option<Count>,
    /// Where guesses at the next tokens come from, which speed a reply up and never change it: auto, none, lookup, or
    /// native for the checkpoint's MTP or DSpark [default: auto; bench: none]
    #[arg(long, value_name = "SOURCE")]
    draft: Option<Draft>,
    /// Verify this many guesses in each round, from 1 to 8 [default: chosen anew in each round]
    #[arg(long, value_name = "K")]
    draft_tokens: Option<DraftTokens>,
    /// A smaller model with the same vocabulary, to guess with
    #[arg(long, value_name = "MODEL")]
    draft_model: Option<PathBuf>,
    /// Fail unless the model has a vision tower [default: use the checkpoint's, if it has one]
    #[arg(long)]
    vision: bool,
    /// Leave the vision tower out, which saves its memory
    #[arg(long, overrides_with = "vision")]
    no_vision: bool,
    /// Turn the compiler's rewrites off
    #[arg(long)]
    no_fuse: bool,
    /// Compute every row of a prompt in every layer, even those that nothing needs
    #[arg(long)]
    no_skip: bool,
    /// Threads that run the model on the CPU in each rank [default: the cores, shared out]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_THREADS))]
    threads: Option<u16>,
    /// The CPU's primitives: portable, neon, avx2, avx-vnni, avx512, avx512-vnni, avx512-bf16 or amx
    /// [default: the fastest that this CPU has, but never amx]
    #[arg(long)]
    isa: Option<Isa>,

    /// Ranks that share each sequence's heads, matrices and vocabulary [default: 1]
    #[arg(long, value_name = "N")]
    tp: Option<Count>,
    /// Groups of such ranks, each with sequences and limits of its own [default: 1]
    #[arg(long, value_name = "N")]
    dp: Option<Count>,
    /// Ranks that share the experts out: 1, or all of them [default: 1]
    #[arg(long, value_name = "N")]
    ep: Option<Count>,
    /// Where a GPU's routed experts are kept and computed: device, host, or auto for the host if they do not fit
    /// [default: auto]
    #[arg(long, value_name = "PLACE")]
    experts: Option<ExpertPlacement>,
    /// How much of its host's experts a GPU caches, as in 12GB, or 0.4 of them [default: all that it has room for]
    #[arg(long, value_name = "SIZE")]
    expert_cache: Option<ExpertBudget>,
    /// How much of its experts the CPU keeps in memory, reading the others from disk [default: all that fit]
    #[arg(long, value_name = "SIZE")]
    resident_experts: Option<ExpertBudget>,
    /// The layers of the host and then of each GPU, as in 7,20 [default: split only if one GPU is too small]
    #[arg(long, value_name = "COUNTS")]
    split: Option<Split>,
}

/// The arguments that name a part of a model.
#[derive(clap::Args)]
pub(super) struct PartFlags {
    /// One kernel, as `dsc plan` names it
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// One block, as `dsc compile --emit ir` names it; NAME@LAYER picks the one in that layer
    #[arg(long, value_name = "NAME", conflicts_with = "kernel")]
    block: Option<String>,
}

impl PartFlags {
    pub(super) fn choice(self) -> Choice {
        self.kernel.map(Choice::Kernel).or(self.block.map(Choice::Block)).unwrap_or_default()
    }
}

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, as in hidden_size=1024")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

impl ModelFlags {
    /// Whether the model is a bare block.
    pub(super) fn names_a_block(&self) -> bool {
        let options = Options { set: self.set.clone(), notify: Notify::new(drop), ..Options::default() };
        let is_text = |name: &&PathBuf| name.to_string_lossy().to_lowercase().contains(".ir");
        self.model
            .as_ref()
            .filter(is_text)
            .is_some_and(|name| Model::open(name, options).is_ok_and(|model| model.is_block()))
    }

    /// Opens the model with these flags, and with what the command itself has set in `options`.
    pub(super) fn open(self, options: Options) -> Outcome<Model> {
        Ok(self.try_open(options)??)
    }

    /// Like [`Self::open`], but the flags may ask for other code than a `.dsc` file holds.
    pub(super) fn open_to_compile(self, options: Options) -> Outcome<Model> {
        match &self.model {
            Some(name) => Ok(Model::open_to_compile(name, self.options(options)?)?),
            None => self.open(options),
        }
    }

    /// Like [`Self::open`], but keeps the model's own failure apart from a misuse of flags.
    pub(super) fn try_open(self, options: Options) -> Outcome<dsc::Result<Model>> {
        Ok(open(self.model.as_deref(), self.options(options)?))
    }

    /// Like [`Self::open`], for a command that runs the model on every rank that a launcher has started.
    pub(super) fn open_to_run(self, options: Options) -> Outcome<Model> {
        ranks::lead_or_follow(self.options(options)?, |options| open(self.model.as_deref(), options))
    }

    /// Like [`Self::open_to_run`], for a command whose prompts repeat earlier ones. Only such commands have a
    /// prefix cache.
    pub(super) fn open_with_prefix_cache(self, options: Options) -> Outcome<Model> {
        let options = self.options_with_prefix_cache(options).map_err(Failure::Usage)?;
        ranks::lead_or_follow(options, |options| open(self.model.as_deref(), options))
    }

    /// Adds these flags and a prefix cache to `options`, or says which flags contradict each other.
    pub(super) fn options_with_prefix_cache(&self, options: Options) -> Result<Options, &'static str> {
        if self.exact && (self.activations == Some(Activations::Auto) || self.cache == Some(CacheFormat::Auto)) {
            return Err("--exact cannot be used with `--activations auto` or `--cache auto`");
        }
        let asks_for_guesses = self.draft_tokens.is_some() || self.draft_model.is_some();
        let settings = Settings {
            device: self.target.clone().or(options.settings.device),
            weights: self.weights,
            activations: self.exact.then_some(Activations::F32).or(self.activations),
            cache: self.exact.then_some(CacheFormat::F32).or(self.cache),
            invariant: self.no_invariant.then_some(false).or(self.invariant),
            max_context: self.max_context,
            max_batch: self.max_batch,
            prefill_chunk: self.prefill_chunk,
            tp: self.tp,
            dp: self.dp,
            ep: self.ep,
            experts: self.experts,
            expert_cache: self.expert_cache.or(options.settings.expert_cache),
            resident_experts: self.resident_experts,
            split: self.split,
            draft: self.draft.or(options.settings.draft.filter(|_| !asks_for_guesses)),
            draft_tokens: self.draft_tokens,
            vision: (self.vision || self.no_vision).then_some(self.vision),
        };
        Ok(Options {
            settings,
            set: self.set.clone(),
            checkpoint: self.checkpoint.clone(),
            draft_model: self.draft_model.clone(),
            random_weights: self.random_weights,
            no_fuse: self.no_fuse,
            no_skip: self.no_skip,
            threads: self.threads.and_then(|threads| NonZeroUsize::new(threads.into())),
            isa: self.isa,
            tuning: self.tuning.clone().map_or(TuningStore::Usual, |path| {
                if path == Path::new("none") { TuningStore::None } else { TuningStore::File(path) }
            }),
            no_prefix_cache: false,
            show_progress: true,
            ..options
        })
    }

    fn options(&self, options: Options) -> Outcome<Options> {
        Ok(Options { no_prefix_cache: true, ..self.options_with_prefix_cache(options).map_err(Failure::Usage)? })
    }
}

/// Options for a command that drafts only if a flag asks for that.
pub(super) fn without_drafting() -> Options {
    Options { settings: Settings { draft: Some(Draft::None), ..Settings::default() }, ..Options::default() }
}

/// Turns the cache of experts off, for a command that starts several sessions at once. Otherwise the first session
/// would fill the GPU with experts.
pub(super) fn sharing_the_gpu(options: Options) -> Options {
    Options { settings: Settings { expert_cache: Some(ExpertBudget::NONE), ..options.settings }, ..options }
}

fn open(name: Option<&Path>, options: Options) -> dsc::Result<Model> {
    match name {
        Some(name) => Model::open(name, options),
        None => Model::open_default(options),
    }
}
