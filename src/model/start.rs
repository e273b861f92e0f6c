//! Gives a model its weights and its memory, having made sure that it fits.

use std::path::Path;
use std::sync::Arc;
use std::{panic, thread};

use dsc_abi::Packings;
use dsc_abi::executable::Executable;
use dsc_checkpoint::Checkpoint;
use dsc_runtime::cuda::{CudaError, SpotChecker, first_device};
use dsc_runtime::{Member, Random, Session, Weights, World, ensure_ranks};
use miette::Diagnostic;

use super::bundle::{self, Folder};
use super::files::Files;
use super::room::Room;
use super::{Model, tensors};
use crate::engine::Text;
use crate::target::local_chip;
use crate::{Compiled, Conversation, Engine, Error, Notice, Result, Target, check, count, is_simulator, quantize};

/// The seed of random weights. It is fixed, so that a run with them can be repeated.
const RANDOM_WEIGHTS_SEED: u64 = 0;

/// A model in memory, ready to turn token ids into logits.
pub struct Instance {
    /// The compiled code, and its limits.
    pub compiled: Compiled,
    /// The session, which holds the model's memory and sequences.
    pub session: Session,
}

impl Model {
    /// Downloads what is missing, compiles the model and maps its weights, while another thread reads its tokenizer.
    pub fn load(&self) -> Result<Engine> {
        let (dir, config) = (self.text_dir()?, self.config()?);
        thread::scope(|scope| {
            let text = scope.spawn(|| Text::open(dir.as_deref(), &config));
            let instance = self.start()?;
            instance.session.touch_weights(|| text.is_finished());
            let text = text.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
            Ok(Engine::new(self.name.clone(), instance, text, &self.options.notify))
        })
    }

    /// Like [`Self::load`], but reads the tokenizer first, and goes no further if it cannot write `conversation`.
    #[doc(hidden)]
    pub fn load_for(&self, conversation: &Conversation) -> Result<Engine> {
        let text = Text::open(self.text_dir()?.as_deref(), &self.config()?)?;
        // A long conversation is tokenised only once the context is known.
        let tokenizer = text.tokenizer(&self.name)?;
        if tokenizer.tokens_beyond(&tokenizer.render_chat(conversation)?, 0)?.is_none() {
            tokenizer.encode_chat(conversation)?;
        }
        Ok(Engine::new(self.name.clone(), self.start()?, text, &self.options.notify))
    }

    /// The folder with the tokenizer, which is fetched unless the weights are random.
    fn text_dir(&self) -> Result<Option<Folder>> {
        self.ensure_device()?;
        match self.options.random_weights && self.bundle.is_none() {
            true => Ok(self.files.as_ref().and_then(Files::dir).map(Folder::Lasting)),
            false => self.fetch_text_files().map(Some),
        }
    }

    fn fetch_text_files(&self) -> Result<Folder> {
        match &self.bundle {
            Some(bundle) => bundle.unpack_text(),
            None => self.required_files()?.fetch_text_files().map(Folder::Lasting),
        }
    }

    /// Writes a `.dsc` file that holds the weights and the tokenizer too, fetching them if need be.
    pub fn save_bundle(&self, path: impl AsRef<Path>) -> Result<Compiled> {
        let dir = self.fetch_text_files()?;
        let (compiled, weights) = self.with_mapped(|_| Ok(None))?;
        bundle::save(path.as_ref(), &compiled, &weights.repacked(self.packings(&compiled)), &dir)?;
        Ok(compiled)
    }

    /// Like [`Self::load`], but with no tokenizer.
    #[doc(hidden)]
    pub fn start(&self) -> Result<Instance> {
        let (compiled, weights) = self.with_weights()?;
        let session = self.session(&compiled, Arc::clone(&compiled.executable), weights)?;
        Ok(Instance { compiled, session })
    }

    /// For a rank of `world` other than 0: runs its part of the model that `open` gives, until rank 0 has finished.
    /// Its [`Options::world`](crate::Options::world) need not be set. Rank 0 reports any failure to start.
    pub fn follow(world: &World, open: impl FnOnce() -> Result<Self>) -> Result<()> {
        let member = || {
            let mut model = open()?;
            model.options.world = Some(world.clone());
            let (compiled, weights) = model.with_weights()?;
            let (threads, isa) = (model.options.thread_count(), model.options.chosen_isa());
            Ok(Member { executable: compiled.executable, weights: Arc::new(weights), threads, isa })
        };
        let describe = |error: Error| error.help().map_or_else(|| error.to_string(), |help| format!("{error}; {help}"));
        Ok(world.follow(|| member().map_err(describe))?)
    }

    /// For a sampled check: the model's CUDA code on the simulator, and an instance in which the CPU stands in for it.
    #[doc(hidden)]
    pub fn start_sampled(&self) -> Result<(Instance, SpotChecker)> {
        self.ensure_single_rank("a sampled check")?;
        if !self.is_simulated()? {
            return Err(dsc_runtime::Error::from(CudaError::CannotSample).into());
        }
        let (compiled, weights) = self.with_weights()?;
        let executable = &compiled.executable;
        let stand_in = check::stand_in(executable)?;
        let session = self.session(&compiled, Arc::new(stand_in), weights)?;
        let spot_checker = SpotChecker::new(Arc::clone(executable), &session)?;
        Ok((Instance { compiled, session }, spot_checker))
    }

    /// Compiles the model for CUDA, and has the simulator count what its kernels do. It needs no weights.
    #[doc(hidden)]
    pub fn count(&self) -> Result<count::Report> {
        self.ensure_single_rank("counting")?;
        // With no driver at all, the usual advice to install one would mislead.
        if std::env::var_os("DSC_CUDA_DRIVER").is_none() || !self.is_simulated()? {
            return Err(dsc_runtime::Error::from(CudaError::CannotCount).into());
        }
        count::count(&self.compile()?.executable)
    }

    fn is_simulated(&self) -> Result<bool> {
        Ok(self.target != Target::Cpu && is_simulator(&first_device()?.name))
    }

    fn with_weights(&self) -> Result<(Compiled, Weights)> {
        self.ensure_device()?;
        if self.options.random_weights {
            return self.with_random();
        }
        let (compiled, weights) = self.with_mapped(|compiled| self.ensure_fit(compiled).map(Some))?;
        if self.target == Target::Cpu {
            self.ensure_fit(&compiled)?;
        }
        self.warn_of_paging(&compiled);
        Ok((compiled, weights))
    }

    fn session(&self, compiled: &Compiled, executable: Arc<Executable>, weights: Weights) -> Result<Session> {
        let (world, weights) = (self.options.world.as_ref(), Arc::new(weights));
        let sharers = if world.is_none() && self.options.threads.is_none() { executable.layout.ranks() } else { 1 };
        let options = dsc_runtime::Options {
            threads: (self.options.thread_count() / sharers).max(1),
            isa: self.options.chosen_isa(),
            limits: compiled.limits(),
            shared: compiled.pools,
            show_progress: self.options.show_progress,
        };
        Ok(match world {
            Some(world) => Session::leading(world, executable, weights, options)?,
            None => Session::new(executable, weights, options)?,
        })
    }

    /// Fails unless the GPUs or ranks that the model is for are here. It fetches and compiles nothing.
    #[doc(hidden)]
    pub fn ensure_device(&self) -> Result<()> {
        let is_for_gpus = self.target != Target::Cpu;
        if is_for_gpus {
            local_chip()?;
        }
        Ok(ensure_ranks(self.layout()?, self.options.world.as_ref(), is_for_gpus)?)
    }

    fn with_random(&self) -> Result<(Compiled, Weights)> {
        let compiled = self.compile()?;
        self.ensure_fit(&compiled)?;
        let (overlaps, packings) = (self.options.overlap_random_weights, self.packings(&compiled));
        let random = Random { seed: RANDOM_WEIGHTS_SEED, overlaps, packings };
        let weights = Weights::random_with(&compiled.executable.weights, random, Vec::new())?;
        Ok((compiled, weights))
    }

    fn packings(&self, compiled: &Compiled) -> Packings {
        self.options.packings(self.target, &compiled.executable.weights)
    }

    /// Compiles the model and maps its weights, fetching them if need be. `needs` is asked before a download, and
    /// answers as [`Self::ensure_fit`] does if the model is to run here.
    fn with_mapped(&self, needs: impl Fn(&Compiled) -> Result<Option<Room>>) -> Result<(Compiled, Weights)> {
        if let Some(bundle) = &self.bundle {
            let compiled = self.compile()?;
            let supplied =
                tensors::from_tokenizer(compiled.definition.config().architecture(), &bundle.unpack_text()?)?;
            let weights =
                Weights::from_bundle(&compiled.executable.weights, bundle.open()?, bundle.tensors.version, supplied)?;
            // A CPU has kernels for every packing, so it need not copy a bundle, which may be larger than its memory.
            let weights = if self.target == Target::Cpu { weights } else { weights.repacked(self.packings(&compiled)) };
            return Ok((compiled, weights));
        }
        let files = self.required_files()?;
        // The weights will be fetched in any case, so their own configuration need not be guessed at.
        files.fetch_config()?;
        let mut definition = self.define_without_weights()?;
        let dir = files.fetch_weights(|bytes| {
            let compiled = self.compile_as(definition.clone())?;
            let Room { needed, available } =
                needs(&compiled)?.unwrap_or(Room { needed: compiled.footprint(1).total(), available: None });
            self.options.notify.send(Notice::Download { source: files.source().to_string(), bytes, needed, available });
            Ok(())
        })?;

        let mut checkpoint = Checkpoint::open(&dir)?;
        self.adopt(&checkpoint, &mut definition)?;
        tensors::check_routes(&checkpoint, definition.config().architecture())?;
        let supplied = tensors::from_tokenizer(definition.config().architecture(), &dir)?;
        let compiled = self.compile_as(definition)?;
        if let Some(quantized) = quantize::get_or_make(&checkpoint, &compiled.definition, &self.options)? {
            checkpoint.extend(quantized);
        }
        let weights = Weights::from_checkpoint(&compiled.executable.weights, checkpoint, supplied)?;
        Ok((compiled, weights))
    }

    fn required_files(&self) -> Result<&Files> {
        self.files.as_ref().ok_or_else(|| Error::NoSource { model: self.name.clone() })
    }
}
