//! Resolves a model to its definition, and checks that against the checkpoint if one is on this machine.

use std::path::PathBuf;

use dsc_checkpoint::gguf::{self, Header, Reading};
use dsc_checkpoint::{Checkpoint, CheckpointError};
use dsc_models::Config;
use dsc_models::config::Overrides;
use dsc_models::tensors::{Head, TensorLayout};

use super::configure::ensure_same;
use super::{Model, Origin, tensors};
use crate::definition::Canonical;
use crate::files::Files;
use crate::{Definition, Error, Notice, Result};

impl Model {
    /// Makes every choice that compiling needs. Fetches `config.json` if that is needed, but never weights.
    ///
    /// For a `.dsc` file, this is the definition that it holds, with any lowered limits.
    pub fn define(&self) -> Result<Definition> {
        let mut definition = self.define_without_weights()?;
        if let (None, Some(dir)) = (self.artifact(), self.files.as_ref().and_then(Files::path)) {
            let adopted = Checkpoint::open(&dir).map_err(Error::from).and_then(|it| self.adopt(&it, &mut definition));
            adopted.or_else(|problem| self.tolerate(problem))?;
        }
        definition.check_split()?;
        if definition.written().is_some() {
            return Ok(definition);
        }
        self.require_tower(&definition)?;
        self.require_drafter(&definition).map(|()| definition)
    }

    /// Like [`Self::define`], but takes the tensors to be as the configuration suggests, or as the header of a
    /// GGUF model on the hub lists them.
    pub(crate) fn define_without_weights(&self) -> Result<Definition> {
        match &self.origin {
            Origin::Described(description) => {
                let config = self.config()?.expect("a described model has a configuration");
                if let Some(file) = self.checkpoint_config().filter(|_| self.options.checkpoint.is_some()) {
                    description.compare_with(&file, &config)?.into_iter().for_each(|it| self.notify(it));
                }
                self.warn_of_keys(&config);
                let provenance = description.provenance(&config, self.files.as_ref());
                let mut definition = Definition::new(Some(config), provenance, self.target, &self.options)?;
                self.assume_drafter(&mut definition)?;
                self.assume_tower(&mut definition)?;
                if let Some(header) = self.files.as_ref().map(Files::fetch_header).transpose()?.flatten() {
                    let tensors = header.tensors();
                    let names = Vec::from_iter(tensors.keys().copied());
                    definition.recipe.tensors = TensorLayout::of_gguf(&names);
                    self.adopt_drafter(&names, &mut definition)?;
                    self.adopt_tower(&names, &mut definition)?;
                    definition.adopt_formats(|name| Some(tensors.get(name)?.0));
                }
                self.warn_of_replication(self.in_local_gguf(&definition).as_ref().unwrap_or(&definition));
                Ok(definition)
            }
            Origin::Written(program) => self.define_written(program),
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

    /// A copy of `definition` with the tensor names and formats of its GGUF file, if it has one on this machine and is
    /// sharded. The warning of replicated weights comes before the checkpoint is adopted, yet names a tensor of it.
    fn in_local_gguf(&self, definition: &Definition) -> Option<Definition> {
        let file = self.files.as_ref().filter(|_| definition.layout().tp > 1)?.config_file();
        let header = Header::open(&file.filter(|file| gguf::is_gguf(file))?, Reading::WithoutVocabulary).ok()?;
        let (tensors, mut stored) = (header.tensors(), definition.without_drafter().without_tower());
        stored.recipe.tensors = TensorLayout::of_gguf(&Vec::from_iter(tensors.keys().copied()));
        stored.adopt_formats(|name| Some(tensors.get(name)?.0));
        Some(stored)
    }

    /// The `config.json` beside the weights that will be used, if it is on this machine. Random weights have none.
    fn checkpoint_config(&self) -> Option<PathBuf> {
        self.files.as_ref().filter(|_| !self.options.random_weights)?.config_file()
    }

    /// Makes `definition` follow what `checkpoint` holds, or for compiled code checks that it does.
    ///
    /// Fails if a tensor is missing or misshapen, and warns of those that will not be read.
    pub(crate) fn adopt(&self, checkpoint: &Checkpoint, definition: &mut Definition) -> Result<()> {
        if definition.written().is_some() {
            return self.adopt_for_program(checkpoint, definition);
        }
        let dtype_of = |name: &str| Some(checkpoint.get(name)?.dtype);
        let layout = tensors::layout(checkpoint, definition.family())?;
        let names = Vec::from_iter(checkpoint.tensors().map(|tensor| tensor.name));
        self.adopt_tower(&names, definition)?;
        if let Origin::Described(_) = self.origin {
            definition.recipe.tensors = layout;
            self.adopt_drafter(&names, definition)?;
            definition.adopt_formats(dtype_of);
        } else if let Some(difference) = definition.recipe.tensors.conflict_with(layout) {
            let (artifact, dir) = (self.name.clone(), checkpoint.dir().to_owned());
            return Err(Error::LayoutDiffers { artifact, dir, difference });
        }
        if self.options.random_weights {
            return Ok(());
        }
        if layout.head == Head::Distinct {
            let [embedding, head] = definition.family().embedding_and_head();
            self.notify(Notice::UntiedHead { embedding, head });
        }
        let unread = self.drop_unusable_parts(checkpoint, definition)?;
        if !unread.is_empty() {
            self.notify(Notice::UnreadTensors(unread));
        }
        Ok(())
    }

    /// Checks the tensors that `definition` reads, and leaves out a drafter or a vision tower whose tensors are at
    /// fault, unless the options demand it. Returns the names of the tensors that go unread.
    fn drop_unusable_parts(&self, checkpoint: &Checkpoint, definition: &mut Definition) -> Result<Vec<String>> {
        let problem = match tensors::unread_tensors(checkpoint, definition) {
            Err(problem) if self.artifact().is_none() => problem,
            checked => return checked,
        };
        let may_go = [
            self.may_drop_drafter() && definition.drafter().is_some(),
            self.may_drop_tower() && definition.tower().is_some(),
        ];
        for [drafter, tower] in [[true, false], [false, true], [true, true]] {
            if drafter && !may_go[0] || tower && !may_go[1] {
                continue;
            }
            let mut less = if drafter { definition.without_drafter() } else { definition.clone() };
            less.recipe.tower.take_if(|_| tower);
            less.adopt_formats(|name| Some(checkpoint.get(name)?.dtype));
            if let Ok(unread) = tensors::unread_tensors(checkpoint, &less) {
                let notices = [(drafter, Notice::UnusableDrafter as fn(_) -> _), (tower, Notice::UnusableTower)];
                notices
                    .iter()
                    .filter(|(goes, _)| *goes)
                    .for_each(|(_, notice)| self.notify(notice(problem.to_string())));
                *definition = less;
                return Ok(unread);
            }
        }
        Err(problem)
    }

    /// Handles a `problem` with the weights. Compiling needs none, so it is only a warning, unless it shows that they
    /// are of another model, or cannot give the drafter or the tower that is asked for.
    fn tolerate(&self, problem: Error) -> Result<()> {
        let is_on_hub = self.files.as_ref().is_some_and(Files::is_on_hub);
        match &problem {
            _ if self.options.random_weights => {}
            Error::ForeignLayout { .. }
            | Error::NoDrafter { .. }
            | Error::NoTower { .. }
            | Error::LimitTooLow { .. } => return Err(problem),
            Error::Checkpoint(cause) if cause.is_foreign() => return Err(problem),
            Error::Checkpoint(CheckpointError::NoWeights { .. } | CheckpointError::NoIndex { .. }) => {}
            // The rest of the download is still to come.
            Error::Checkpoint(CheckpointError::MissingFile { .. }) if is_on_hub => {}
            _ => self.notify(Notice::UnusableWeights(problem.to_string())),
        }
        Ok(())
    }

    /// Gives notice of the weights that `definition` cannot divide among its ranks, if there are any.
    pub fn warn_of_replication(&self, definition: &Definition) {
        let (tp, undivided) = (definition.layout().tp, definition.undivided());
        if let Some((example, _)) = undivided.iter().max_by_key(|(_, bytes)| bytes).cloned() {
            let bytes = undivided.iter().map(|(_, bytes)| bytes).sum();
            self.notify(Notice::Replicated { tp, weights: undivided.len(), example, bytes });
        }
    }

    fn warn_of_keys(&self, config: &Config) {
        let with_value = |key: &String| config.get(key).map_or_else(|| key.clone(), |value| format!("{key} = {value}"));
        let keys: Vec<String> = config.defaulted_keys().iter().map(with_value).collect();
        if !keys.is_empty() {
            self.notify(Notice::DefaultedKeys(keys));
        }
        if !config.unknown_keys().is_empty() {
            self.notify(Notice::UnknownKeys(config.unknown_keys().to_vec()));
        }
    }
}
