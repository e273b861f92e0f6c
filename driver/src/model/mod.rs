//! A model as its user names it: where its configuration, its files and any compiled code are.

mod code;
mod configure;
mod define;
mod drafter;
mod locate;
pub(crate) mod pools;
pub(crate) mod tensors;
mod tower;
mod written;

use std::fmt;
use std::path::{Path, PathBuf};

use dsc_abi::ParallelConfig;
use dsc_ir::Program;
use dsc_models::manifest::{Activations, CacheFormat, ExpertPlacement, WeightFormat};
use dsc_models::{Config, Manifest, builtin};
use dsc_runtime::{Bundled, Lead};

use self::configure::Description;
pub use self::locate::find_builtin;
use self::locate::{Located, MANIFEST_FILE};
use crate::bundle::Bundle;
use crate::files::Files;
use crate::{Compiled, Error, Notice, Options, Result, Target, choose_target, digest, parallel_config};

const DEFAULT_MODEL: &str = "smollm2-135m";

/// A model that has been found, with the options to compile and run it with.
pub struct Model {
    pub(crate) name: String,
    origin: Origin,
    pub(crate) target: Target,
    /// Where the weights and the tokenizer are, if anything says.
    pub(crate) files: Option<Files>,
    /// The weights and tokenizer within a `.dsc` file, which take the place of `files`.
    pub(crate) bundle: Option<Bundle>,
    /// The caller's options, with the settings of a `model.toml` filled in.
    pub(crate) options: Options,
    /// The drafting that rank 0 has compiled for, if this process is another rank.
    pub(crate) lead: Option<Lead>,
}

/// The form in which a model was given: by its configuration, as a `.ir` file or as a `.dsc` file.
enum Origin {
    Described(Description),
    Written(Box<Program>),
    Artifact(Box<Compiled>),
}

impl Model {
    /// Finds a `model.toml`, a checkpoint folder or one of its files, a GGUF file, a `.ir` or `.dsc` file, a built-in
    /// definition, or a hub id or address. Uses no network, and compiles only a `.dsc` file of another format version.
    ///
    /// A `.dsc` file holds machine code: load one only if you would run it as a program.
    pub fn open(name: impl AsRef<Path>, options: Options) -> Result<Self> {
        Self::open_with(name.as_ref(), options, Compiled::load)
    }

    /// Like [`Self::open`], but a `.dsc` file is compiled again if `options` ask for other code than it holds.
    pub fn open_to_compile(name: &Path, options: Options) -> Result<Self> {
        Self::open_with(name, options, Compiled::load_revised)
    }

    fn open_with(
        name: &Path,
        mut options: Options,
        load: impl FnOnce(&Path, &Options) -> Result<(Compiled, Option<Bundled>)>,
    ) -> Result<Self> {
        let supplied = options.checkpoint.as_deref().map(Files::at).transpose()?;
        let mut bundle = None;
        let (origin, own) = match locate::locate(name, &options.notify)? {
            Located::Manifest { manifest, config } => {
                let Manifest { source, overrides, settings } = *manifest;
                let overrides = options.set.iter().try_fold(overrides, |all, (key, value)| all.with(key, value))?;
                options.settings = settings.overridden_by(options.settings);
                options.validate()?;
                let builtin = source.as_ref().and_then(builtin::describing);
                let own = source.map(Files::new).transpose()?;
                // A built-in model takes the configuration of whichever checkpoint it is run with.
                let file = config.or_else(|| own.as_ref().filter(|_| builtin.is_none())?.config_file());
                (Origin::Described(Description { file, builtin, overrides }), own)
            }
            Located::Ir(path) => {
                options.validate()?;
                let program = written::read(&path, &options.set)?;
                options.random_weights |= program.is_block() && supplied.is_none();
                (Origin::Written(Box::new(program)), None)
            }
            Located::Artifact(path) => {
                options.validate()?;
                if let Some((key, _)) = options.set.first() {
                    return Err(Error::BadSet {
                        key: key.clone(),
                        problem: format!("{} is compiled already", path.display()),
                    });
                }
                let (compiled, tensors) = load(&path, &options)?;
                bundle = tensors.filter(|_| supplied.is_none()).map(|tensors| Bundle::new(path, tensors, &options));
                let source = compiled.definition.provenance.source.clone().filter(|_| bundle.is_none());
                let own = source.map(Files::new).transpose()?;
                (Origin::Artifact(Box::new(compiled)), own)
            }
        };
        let target = match &origin {
            Origin::Described(_) | Origin::Written(_) => {
                choose_target(options.settings.device.as_ref(), &options.notify)?
            }
            Origin::Artifact(compiled) => compiled.target(),
        };
        Ok(Self {
            name: name.display().to_string(),
            origin,
            target,
            files: supplied.or(own),
            bundle,
            options,
            lead: None,
        })
    }

    /// Opens `./model.toml` if there is one, or else a small built-in model, and gives notice of which.
    pub fn open_default(options: Options) -> Result<Self> {
        let name = if Path::new(MANIFEST_FILE).symlink_metadata().is_ok() { MANIFEST_FILE } else { DEFAULT_MODEL };
        options.notify.send(Notice::DefaultModel(name));
        Self::open(name, options)
    }

    /// Switches the model to its native weights, with no rounding.
    pub fn into_exact(mut self) -> Result<Self> {
        if self.written().is_some() {
            return Err(Error::StatedInIr { file: self.name, flag: "--against-exact" });
        }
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

    /// Drops any stated ranks, so that the model is defined for one. A `.dsc` file keeps the ranks of its code.
    pub fn without_ranks(mut self) -> Self {
        let settings = &mut self.options.settings;
        (settings.tp, settings.dp, settings.ep) = (None, None, None);
        self
    }

    /// Lets random weights overlap in the host's memory, unless the host multiplies with them. A GPU gets a copy of each,
    /// so its times stay fair, and the model need not fit the host as well.
    pub fn with_overlap_for_gpus(mut self) -> Self {
        if self.options.random_weights && self.target != Target::Cpu {
            let compiled = self.artifact().map(|code| (code.definition.experts(), code.definition.split()));
            let Options { settings, overlap_random_weights, .. } = &mut self.options;
            let (experts, split) =
                compiled.unwrap_or((settings.experts.unwrap_or(ExpertPlacement::Device), settings.split));
            if experts == ExpertPlacement::Device && split.is_none_or(|split| split.counts().next() == Some(0)) {
                (*overlap_random_weights, settings.experts) = (true, Some(ExpertPlacement::Device));
            }
        }
        self
    }

    /// The name that the model was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A string that tells this model from any other. It has a hash of the weights or their name on the hub, their
    /// format and the configuration.
    pub fn identity(&self) -> Result<String> {
        let Options { settings, random_weights, notify, .. } = &self.options;
        let weights = match (&self.bundle, &self.files) {
            _ if *random_weights => "random".to_owned(),
            (Some(bundle), _) => digest::of_all(&bundle.open()?, notify).to_string(),
            (None, Some(files)) if files.is_on_hub() => {
                // The snapshot's folder is named after its commit.
                format!("{} {:?}", files.source(), files.fetch_config()?.file_name())
            }
            (None, _) => {
                let dir = self.required_files()?.fetch_config()?;
                digest::of_all(&dsc_checkpoint::Checkpoint::open(&dir)?, notify).to_string()
            }
        };
        let format = self.artifact().map_or(settings.weights.unwrap_or_default(), |it| it.definition.weight_format());
        let maths = match self.written() {
            Some(program) => blake3::hash(program.to_string().as_bytes()).to_string(),
            None => self.config()?.map(|config| config.canonical().to_string()).unwrap_or_default(),
        };
        Ok(format!("{weights} {format} {maths}"))
    }

    /// Downloads whatever a run would need, and gives the path of the weights.
    pub fn pull(&self) -> Result<PathBuf> {
        if let Some(bundle) = &self.bundle {
            return Ok(bundle.path.clone());
        }
        let files = self.required_files()?;
        files.fetch_config()?;
        files.fetch_text_files(self.chat_format()?)?;
        let path = files.fetch_weights(|_| Ok(()))?;
        dsc_checkpoint::Checkpoint::open(&path)?;
        Ok(path)
    }

    /// The options that the model was opened with, and the settings of its `model.toml` where those state none.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The device that the model is for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The code in the model's `.dsc` file, if it was opened from one.
    pub fn artifact(&self) -> Option<&Compiled> {
        match &self.origin {
            Origin::Described(_) | Origin::Written(_) => None,
            Origin::Artifact(compiled) => Some(compiled),
        }
    }

    /// Passes `notice` to the receiver in the model's options.
    pub fn notify(&self, notice: Notice) {
        self.options.notify.send(notice);
    }

    /// The parallel configuration that the model runs in.
    pub fn layout(&self) -> Result<ParallelConfig> {
        match &self.origin {
            Origin::Described(_) => parallel_config(&self.options.settings),
            Origin::Written(program) => Ok(program.layout),
            Origin::Artifact(compiled) => Ok(compiled.definition.layout()),
        }
    }

    /// How many layers the model has. Needs only the configuration.
    pub fn layer_count(&self) -> Result<usize> {
        let configured = self.config()?.map(|config| config.architecture().layers);
        Ok(self.written().map(|program| program.layers.len()).or(configured).unwrap_or(0))
    }

    /// The number of logits in a row.
    pub(crate) fn vocabulary(&self) -> Result<usize> {
        self.ensure_whole()?;
        let written = self.written().and_then(|program| Some(program.type_of(program.output?)?.elements()));
        Ok(written.or(self.config()?.map(|config| config.architecture().vocab)).unwrap_or(0))
    }

    /// The built-in chat format of the model's family, if it has one.
    pub(crate) fn chat_format(&self) -> Result<Option<&'static str>> {
        Ok(self.config()?.and_then(|config| config.architecture().chat_format))
    }

    /// The model's configuration. A written program may have none.
    pub(crate) fn config(&self) -> Result<Option<Config>> {
        match &self.origin {
            Origin::Described(description) => {
                let config = description.resolve(self.files.as_ref());
                // This comes second as resolving may fetch the files, but its error is the one that names the cause.
                if let Some(dir) = self.weights_path() {
                    dsc_checkpoint::refuse_marker_files(&dir)?;
                }
                Ok(Some(config?))
            }
            Origin::Written(_) => Ok(self.config_beside_program()),
            Origin::Artifact(compiled) => Ok(compiled.definition.config().cloned()),
        }
    }

    pub(crate) fn required_files(&self) -> Result<&Files> {
        self.files.as_ref().ok_or_else(|| Error::NoSource { model: self.name.clone() })
    }

    /// The path of the weights that will be used, if it is on this machine. Random weights have none.
    pub(crate) fn weights_path(&self) -> Option<PathBuf> {
        self.files.as_ref().filter(|_| !self.options.random_weights)?.path()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.name).field("target", &self.target).finish_non_exhaustive()
    }
}
