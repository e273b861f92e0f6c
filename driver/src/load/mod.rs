//! Gives a model its weights, its memory and its tokenizer, having made sure that it fits.

mod disk;
mod fit;
mod gpus;
mod inputs;
mod text;
mod weights;

use std::path::Path;
use std::sync::Arc;
use std::{panic, thread};

use dsc_abi::executable::Executable;
use dsc_engine::{DraftModel, Drafting, Engine, native_drafter};
use dsc_models::manifest::Draft;
use dsc_runtime::{Member, Session, Weights, World, release_free_heap};
use dsc_text::Conversation;
use miette::Diagnostic;

pub use self::fit::ensure_device;
pub use self::text::Text;
use self::text::{fetch_text_files, text_files};
use self::weights::{Purpose, packings, with_mapped};
pub use self::weights::{quantize_ahead, random_weights, with_weights};
use crate::{Compiled, Error, Model, Options, Overwrite, Result, bundle};

/// A model in memory together with its tokenizer, which is all that generating text takes.
pub struct Loaded {
    /// The name that the model was opened by.
    pub name: String,
    /// The code, the weights and the KV cache.
    pub instance: Instance,
    /// The tokenizer, sampling defaults and end tokens.
    pub text: Text,
}

/// A model in memory, ready to turn token ids into logits.
pub struct Instance {
    /// The compiled code, and its limits.
    pub compiled: Compiled,
    /// The session, which holds the model's memory and sequences.
    pub session: Session,
    /// The sources of guesses that the options ask for.
    pub drafting: Drafting,
}

impl Instance {
    /// An engine that runs the model, and drafts as asked.
    pub fn into_engine(self) -> Engine {
        Engine::with_drafting(self.session, self.drafting)
    }
}

impl Loaded {
    fn new(model: &Model, instance: Instance, text: Text) -> Self {
        text.warn_of_ignored_keys(&model.options.notify);
        release_free_heap();
        Self { name: model.name.clone(), instance, text }
    }
}

/// Downloads what is missing, compiles `model` and maps its weights, while another thread reads its tokenizer.
pub fn load(model: &Model) -> Result<Loaded> {
    let (files, config) = (text_files(model)?, model.config()?);
    thread::scope(|scope| {
        let text = scope.spawn(|| Text::open(files.as_ref(), config.as_ref()));
        let instance = start(model)?;
        instance.session.touch_weights(|| text.is_finished());
        let text = text.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        Ok(Loaded::new(model, instance, text))
    })
}

/// Like [`load`], but reads the tokenizer first, and stops before the weights if `conversation` cannot be rendered and
/// tokenised.
pub fn load_for(model: &Model, conversation: &Conversation) -> Result<Loaded> {
    let text = Text::open(text_files(model)?.as_ref(), model.config()?.as_ref())?;
    // A long conversation is tokenised only once the context is known.
    let tokenizer = text.tokenizer(&model.name)?;
    if dsc_text::tokens_beyond(tokenizer, &tokenizer.render_chat(conversation)?, 0)?.is_none() {
        tokenizer.encode_chat(conversation)?;
    }
    Ok(Loaded::new(model, start(model)?, text))
}

/// Like [`load`], but with no tokenizer.
pub fn start(model: &Model) -> Result<Instance> {
    // A draft model comes first, as a server's KV cache takes the memory that is left.
    let draft_model = model.draft_model()?.map(|draft| start_draft_model(model, &draft)).transpose()?;
    let (compiled, weights) = with_weights(model)?;
    let mut session = session(model, &compiled, Arc::clone(&compiled.executable), weights)?;
    disk::announce(model, &compiled, &session);
    let drafting = guess_sources(&model.options, &compiled, &mut session, draft_model);
    Ok(Instance { compiled, session, drafting })
}

/// Starts the session of a `draft` model, after checking that its tokens are those of `model`.
fn start_draft_model(model: &Model, draft: &Model) -> Result<Session> {
    let text_of = |model: &Model| Text::open(text_files(model)?.as_ref(), model.config()?.as_ref());
    if let Some(id) = text_of(model)?.first_difference(&text_of(draft)?, model.vocabulary()?) {
        return Err(model.other_vocabulary(draft, format!("the id {id} is another token")));
    }
    let mut session = start(draft)?.session;
    // Otherwise the first draft would be timed with the reading of these weights.
    session.warm_up()?;
    Ok(session)
}

/// Runs a rank of `world` other than 0, with its part of the model that `open` gives, until rank 0 has finished. That
/// model's [`Options::world`](Options::world) need not be set. Rank 0 reports any failure to start.
pub fn follow(world: &World, open: impl FnOnce() -> Result<Model>) -> Result<()> {
    let member = |lead| {
        let mut model = open()?;
        (model.options.world, model.lead) = (Some(world.clone()), Some(lead));
        let (compiled, weights) = with_weights(&model)?;
        let (threads, isa) = (model.options.thread_count(), model.options.chosen_isa());
        Ok(Member {
            executable: compiled.executable,
            weights: Arc::new(weights),
            threads,
            isa,
            expert_cache: model.options.settings.expert_cache,
        })
    };
    let describe = |error: Error| error.help().map_or_else(|| error.to_string(), |help| format!("{error}; {help}"));
    Ok(dsc_runtime::follow(world, |lead| member(lead).map_err(describe))?)
}

/// Starts a session with the limits of `compiled`. `executable` is its code, or other code that makes the same calls.
pub fn session(model: &Model, compiled: &Compiled, executable: Arc<Executable>, weights: Weights) -> Result<Session> {
    let (world, weights) = (model.options.world.as_ref(), Arc::new(weights));
    let sharers = if world.is_none() && model.options.threads.is_none() { executable.layout.ranks() } else { 1 };
    let options = dsc_runtime::SessionOptions {
        threads: (model.options.thread_count() / sharers).max(1),
        isa: model.options.chosen_isa(),
        limits: compiled.limits(),
        shared: compiled.pools,
        expert_cache: model.options.settings.expert_cache,
        resident_experts: compiled.resident_experts,
        show_progress: model.options.show_progress,
    };
    Ok(match world {
        Some(world) => Session::leading(world, executable, weights, options)?,
        None => Session::new(executable, weights, options)?,
    })
}

/// Writes a `.dsc` file that holds the weights and the tokenizer too, fetching them if need be.
pub fn save_bundle(model: &Model, path: &Path, overwrite: Overwrite) -> Result<Compiled> {
    // The destination is checked first, so that another program's file is refused before anything slow is done.
    overwrite.protects_bundle(path)?;
    model.ensure_whole()?;
    let texts = fetch_text_files(model)?;
    let (compiled, weights) = with_mapped(model, Purpose::Bundling)?;
    // A bundle that is made from itself keeps its weights, though perhaps in another packing.
    let must_match = overwrite.protects_bundle(path)? && !model.bundle.as_ref().is_some_and(|own| own.is_at(path));
    bundle::save(path, &compiled, &weights.repacked(packings(model, &compiled)), &texts, must_match)?;
    Ok(compiled)
}

/// Chooses the sources of guesses for a `session` of `compiled`. `draft_model` is the session of a separate draft
/// model, if there is one.
fn guess_sources(
    options: &Options,
    compiled: &Compiled,
    session: &mut Session,
    draft_model: Option<Session>,
) -> Drafting {
    if !compiled.sizes.guesses {
        return Drafting::default();
    }
    let drafter = match draft_model {
        Some(mut own) => {
            own.share_threads_of(session);
            Some(Box::new(DraftModel::new(own)) as _)
        }
        None => native_drafter(session).filter(|_| options.wants_native_drafter()),
    };
    let tokens = options.draft_tokens();
    // A fixed number of guesses is for judging one drafter, so no other source steps in for it.
    let lookup = options.draft() != Draft::Native && !(tokens.is_some() && drafter.is_some());
    Drafting { lookup, drafter, tokens }
}
