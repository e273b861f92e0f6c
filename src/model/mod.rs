//! A model as its user names it, and the way from that name to a running instance.

mod bundle;
mod configure;
mod files;
pub mod fit;
mod locate;
mod pools;
mod room;
mod start;
mod tensors;
mod tied;

use std::fmt;
use std::path::{Path, PathBuf};

use dsc_abi::ParallelConfig;
use dsc_checkpoint::{Checkpoint, CheckpointError};
use dsc_models::config::Overrides;
use dsc_models::manifest::{Activations, CacheFormat, WeightFormat};
use dsc_models::tensors::Head;
use dsc_models::{Config, Manifest, builtin};

use self::bundle::Bundle;
use self::configure::{Description, ensure_same};
use self::files::Files;
pub use self::locate::find_builtin;
use self::locate::{Found, MANIFEST_FILE};
pub use self::start::Instance;
use crate::definition::Canonical;
use crate::{Compiled, Definition, Error, Notice, Options, Result, Target, quantize};

const DEFAULT_MODEL: &str = "smollm2-135m";

/// A model that has been found, with the options to compile and run it with.
pub struct Model {
    name: String,
    origin: Origin,
    target: Target,
    /// Where the weights and the tokenizer are, if anything says.
    files: Option<Files>,
    /// The weights and tokenizer within a `.dsc` file, which take the place of `files`.
    bundle: Option<Bundle>,
    /// The caller's options, with the settings of a `model.toml` filled in.
    options: Options,
}

enum Origin {
    Described(Description),
    Artifact(Box<Compiled>),
}

impl Model {
    /// Finds a `model.toml`, a checkpoint folder or one of its files, a `.dsc` file, a built-in definition, or a hub
    /// id or address. Uses no network, and compiles only a `.dsc` file of another format version.
    ///
    /// A `.dsc` file holds machine code: load one only if you would run it as a program.
    pub fn open(name: impl AsRef<Path>, mut options: Options) -> Result<Self> {
        let name = name.as_ref();
        let supplied = options.checkpoint.as_deref().map(Files::in_folder).transpose()?;
        let mut bundle = None;
        let (origin, own) = match locate::locate(name)? {
            Found::Manifest { manifest, config } => {
                let Manifest { source, overrides, settings } = *manifest;
                options.settings = settings.overridden_by(options.settings);
                options.validate()?;
                let builtin = source.as_ref().and_then(builtin::describing);
                let own = source.map(Files::new).transpose()?;
                // A built-in model takes the configuration of whichever checkpoint it is run with.
                let file = config.or_else(|| own.as_ref().filter(|_| builtin.is_none())?.config_file());
                (Origin::Described(Description { file, builtin, overrides }), own)
            }
            Found::Artifact(path) => {
                options.validate()?;
                let (compiled, tensors) = Compiled::load(&path, &options)?;
                bundle = tensors.filter(|_| supplied.is_none()).map(|tensors| Bundle { path, tensors });
                let source = compiled.definition.provenance.source.clone().filter(|_| bundle.is_none());
                let own = source.map(Files::new).transpose()?;
                (Origin::Artifact(Box::new(compiled)), own)
            }
        };
        let target = match &origin {
            Origin::Described(_) => Target::choose(options.settings.device.as_ref(), &options.notify)?,
            Origin::Artifact(compiled) => compiled.target(),
        };
        Ok(Self { name: name.display().to_string(), origin, target, files: supplied.or(own), bundle, options })
    }

    /// Opens `./model.toml` if there is one, or else a small built-in model, and gives notice of which.
    pub fn open_default(options: Options) -> Result<Self> {
        let name = if Path::new(MANIFEST_FILE).symlink_metadata().is_ok() { MANIFEST_FILE } else { DEFAULT_MODEL };
        options.notify.send(Notice::DefaultModel(name));
        Self::open(name, options)
    }

    /// The same model on its native weights, with no rounding.
    #[doc(hidden)]
    pub fn into_exact(mut self) -> Result<Self> {
        let settings = &mut self.options.settings;
        (settings.weights, settings.activations, settings.cache) =
            (Some(WeightFormat::Native), Some(Activations::F32), Some(CacheFormat::F32));
        if let Origin::Artifact(compiled) = &mut self.origin {
            if self.bundle.is_some() && compiled.definition.numerics().weights.is_some() {
                return Err(Error::NoNativeWeights { artifact: self.name });
            }
            let exact = compiled.definition.clone().exact().compile(&self.options.notify)?;
            **compiled = Compiled { sizes: compiled.sizes, ..exact };
        }
        Ok(self)
    }

    /// The name that the model was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The options that the model was opened with, and the settings of its `model.toml` where those state none.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The parallel configuration that the model runs in.
    #[doc(hidden)]
    pub fn layout(&self) -> Result<ParallelConfig> {
        match &self.origin {
            Origin::Described(_) => self.options.layout(),
            Origin::Artifact(compiled) => Ok(compiled.definition.layout()),
        }
    }

    /// Refuses to do `what` for several ranks.
    #[doc(hidden)]
    pub fn ensure_single_rank(&self, what: &'static str) -> Result<()> {
        match self.layout()? {
            ParallelConfig::SINGLE => Ok(()),
            layout => Err(Error::SingleRankOnly { what, layout }),
        }
    }

    /// How many layers the model has. Needs only the configuration.
    #[doc(hidden)]
    pub fn layer_count(&self) -> Result<usize> {
        Ok(self.config()?.architecture().layers)
    }

    fn config(&self) -> Result<Config> {
        match &self.origin {
            Origin::Described(description) => {
                let config = description.resolve(self.files.as_ref());
                // This comes second as resolving may fetch the files, but its error is the one that names the cause.
                if let Some(dir) = self.weights_dir() {
                    dsc_checkpoint::refuse_marker_files(&dir)?;
                }
                Ok(config?)
            }
            Origin::Artifact(compiled) => Ok(compiled.definition.config().clone()),
        }
    }

    /// Makes every choice that compiling needs. Fetches `config.json` if that is needed, but never weights.
    ///
    /// For a `.dsc` file, this is the definition that it holds, with any lowered limits.
    #[doc(hidden)]
    pub fn define(&self) -> Result<Definition> {
        let mut definition = self.define_without_weights()?;
        if let (Origin::Described(_), Some(dir)) = (&self.origin, self.files.as_ref().and_then(Files::dir)) {
            let adopted = Checkpoint::open(&dir).map_err(Error::from).and_then(|it| self.adopt(&it, &mut definition));
            adopted.or_else(|problem| self.tolerate(problem))?;
        }
        Ok(definition)
    }

    /// Quantises the weights, if `definition` asks for that and they are at hand. A first run would otherwise do it.
    #[doc(hidden)]
    pub fn quantize(&self, definition: &Definition) -> Result<()> {
        let dir = self.weights_dir();
        // `define` has warned of weights that cannot be used.
        match dir.filter(|_| definition.numerics().weights.is_some()).and_then(|dir| Checkpoint::open(&dir).ok()) {
            Some(checkpoint) if tensors::unread_tensors(&checkpoint, definition).is_ok() => {
                quantize::get_or_make(&checkpoint, definition, &self.options).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// The code in the `.dsc` file or in the compile cache, or else new code. Needs no weights.
    pub fn compile(&self) -> Result<Compiled> {
        self.compile_as(self.define()?)
    }

    /// Like [`Self::compile`], but new CUDA code is left out, so it needs no NVRTC. It is for reading plans and sizes.
    #[doc(hidden)]
    pub fn outline(&self) -> Result<Compiled> {
        self.outline_as(self.define()?)
    }

    fn outline_as(&self, definition: Definition) -> Result<Compiled> {
        match (&self.origin, self.target) {
            (Origin::Described(_), Target::Cuda(_)) => definition.outline(),
            _ => self.compile_as(definition),
        }
    }

    fn compile_as(&self, definition: Definition) -> Result<Compiled> {
        let compiled = match &self.origin {
            Origin::Described(_) => definition.compile(&self.options.notify)?,
            Origin::Artifact(compiled) => (**compiled).clone(),
        };
        pools::share(compiled, &self.options)
    }

    fn define_without_weights(&self) -> Result<Definition> {
        match &self.origin {
            Origin::Described(description) => {
                let config = self.config()?;
                if let Some(file) = self.checkpoint_config().filter(|_| self.options.checkpoint.is_some()) {
                    description.compare_with(&file, &config)?.into_iter().for_each(|it| self.options.notify.send(it));
                }
                self.warn_of_keys(&config);
                let provenance = description.provenance(&config, self.files.as_ref());
                Definition::new(config, provenance, self.target, &self.options)
                    .inspect(|it| self.warn_of_replication(it))
            }
            Origin::Artifact(compiled) => {
                let mut definition = compiled.definition.clone();
                if let (Some(file), Some(Canonical(expected))) =
                    (self.checkpoint_config(), &definition.provenance.config)
                {
                    ensure_same(&file, &Overrides::default(), expected)?;
                }
                definition.provenance.source = self.files.as_ref().and_then(Files::lasting_source);
                definition.recipe.limits = compiled.sizes;
                Ok(definition)
            }
        }
    }

    /// The `config.json` beside the weights that will be used, if there are such and it is at hand.
    fn checkpoint_config(&self) -> Option<PathBuf> {
        self.files.as_ref().filter(|_| !self.options.random_weights)?.config_file()
    }

    /// The folder of the weights that will be used, if there are such and it is at hand.
    fn weights_dir(&self) -> Option<PathBuf> {
        self.files.as_ref().filter(|_| !self.options.random_weights)?.dir()
    }

    /// Makes `definition` follow what `checkpoint` holds, or for compiled code checks that it does.
    ///
    /// Fails if a tensor is missing or misshapen, and warns of those that will not be read.
    fn adopt(&self, checkpoint: &Checkpoint, definition: &mut Definition) -> Result<()> {
        let layout = tensors::layout(checkpoint, definition.config().architecture())?;
        if let Origin::Described(_) = self.origin {
            definition.recipe.tensors = layout;
            definition.adopt_formats(checkpoint);
        } else if let Some(difference) = definition.recipe.tensors.conflict_with(layout) {
            let (artifact, dir) = (self.name.clone(), checkpoint.dir().to_owned());
            return Err(Error::LayoutDiffers { artifact, dir, difference });
        }
        if self.options.random_weights {
            return Ok(());
        }
        if layout.head == Head::Distinct {
            let [embedding, head] = definition.config().architecture().embedding_and_head();
            self.options.notify.send(Notice::UntiedHead { embedding, head });
        }
        let unread = tensors::unread_tensors(checkpoint, definition)?;
        if !unread.is_empty() {
            self.options.notify.send(Notice::UnreadTensors(unread));
        }
        Ok(())
    }

    /// Handles a `problem` with the weights. Compiling needs none, so it is only a warning, unless it shows that they
    /// are of another model.
    fn tolerate(&self, problem: Error) -> Result<()> {
        let is_on_hub = self.files.as_ref().is_some_and(Files::is_on_hub);
        match &problem {
            _ if self.options.random_weights => {}
            Error::ForeignLayout { .. } => return Err(problem),
            Error::Checkpoint(cause) if cause.is_foreign() => return Err(problem),
            Error::Checkpoint(CheckpointError::NoWeights { .. } | CheckpointError::NoIndex { .. }) => {}
            // The rest of the download is still to come.
            Error::Checkpoint(CheckpointError::MissingFile { .. }) if is_on_hub => {}
            _ => self.options.notify.send(Notice::UnusableWeights(problem.to_string())),
        }
        Ok(())
    }

    fn warn_of_replication(&self, definition: &Definition) {
        let (tp, undivided) = (definition.layout().tp, definition.undivided());
        if let Some((example, _)) = undivided.iter().max_by_key(|(_, bytes)| bytes).cloned() {
            let bytes = undivided.iter().map(|(_, bytes)| bytes).sum();
            self.options.notify.send(Notice::Replicated { tp, weights: undivided.len(), example, bytes });
        }
    }

    fn warn_of_keys(&self, config: &Config) {
        let with_value = |key: &String| config.get(key).map_or_else(|| key.clone(), |value| format!("{key} = {value}"));
        let keys: Vec<String> = config.defaulted_keys().iter().map(with_value).collect();
        if !keys.is_empty() {
            self.options.notify.send(Notice::DefaultedKeys(keys));
        }
        if !config.unknown_keys().is_empty() {
            self.options.notify.send(Notice::UnknownKeys(config.unknown_keys().to_vec()));
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.name).field("target", &self.target).finish_non_exhaustive()
    }
}
