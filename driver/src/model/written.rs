//! Models and blocks that are read from `.ir` files, or taken out of other models.

use std::collections::BTreeMap;
use std::path::Path;

use dsc_checkpoint::Checkpoint;
use dsc_ir::Program;
use dsc_models::config::Overrides;
use dsc_models::manifest::{Count, Draft, ExpertPlacement};
use dsc_models::{Config, Settings, text_file};
use dsc_runtime::Weights;

use super::{Model, Origin, configure, tensors};
use crate::definition::{Canonical, Provenance};
use crate::files::Files;
use crate::{Definition, Error, Options, Result, Workload, nearest_names};

/// Reads a `.ir` file, whose sizes `set` may override.
pub(super) fn read(path: &Path, set: &[(String, String)]) -> Result<Program> {
    let file = path.display().to_string();
    let text = text_file::read(path).map_err(|cause| Error::UnreadableIr { file: file.clone(), cause })?;
    let bad_set = |key: &String, problem| Error::BadSet { key: key.clone(), problem };
    let size = |(key, value): &'_ (String, String)| {
        value.parse().map_err(|_| bad_set(key, format!("`{value}` is not a whole number")))
    };
    let sizes = set.iter().map(|pair| Ok((&*pair.0, size(pair)?))).collect::<Result<BTreeMap<_, usize>>>()?;
    let (program, known) = Program::from_source(&text, &sizes).map_err(|error| Error::BadIr {
        place: format!("{file}:{}:{}", error.line, error.column),
        problem: error.problem,
    })?;
    match set.iter().find(|(key, _)| !known.contains(key)) {
        Some((key, _)) => Err(bad_set(key, format!("{file} has no such size; {}", nearest_names(key, &known)))),
        None => Ok(program),
    }
}

impl Model {
    /// Makes a model of a bare `block` with random weights. It has the device and the limits of `whole`, which is this
    /// model's definition.
    pub fn of_block(&self, whole: &Definition, block: Program) -> Self {
        let (limits, passes) = (whole.recipe.limits, whole.compile_options().passes);
        let [max_context, max_batch, prefill_chunk] =
            [limits.max_context, limits.max_batch, limits.prefill_chunk].map(|limit| Count::try_from(limit).ok());
        let settings = Settings {
            max_context,
            max_batch,
            prefill_chunk,
            invariant: Some(passes.invariant),
            draft: Some(if limits.guesses { Draft::Lookup } else { Draft::None }),
            experts: Some(ExpertPlacement::Device),
            ..Settings::default()
        };
        let options = Options {
            settings,
            random_weights: true,
            no_fuse: !passes.fuse,
            no_prefix_cache: true,
            all_logits: limits.all_logits,
            workload: Workload::Interactive,
            draft_model: None,
            ..self.options.clone()
        };
        let (name, origin) = (self.name.clone(), Origin::Written(Box::new(block)));
        Self { name, origin, target: self.target, files: None, bundle: None, options, lead: None }
    }

    /// The program, if the user has written it.
    pub fn written(&self) -> Option<&Program> {
        match &self.origin {
            Origin::Described(_) => None,
            Origin::Written(program) => Some(program),
            Origin::Artifact(compiled) => compiled.definition.written(),
        }
    }

    /// Whether the model is a bare block, which gives no logits.
    pub fn is_block(&self) -> bool {
        self.written().is_some_and(Program::is_block)
    }

    /// Refuses a bare block, for work that needs logits.
    pub fn ensure_whole(&self) -> Result<()> {
        if self.is_block() { Err(Error::BareBlock { model: self.name.clone() }) } else { Ok(()) }
    }

    /// The configuration of a written model's checkpoint. A model that is being ported has none that can be read.
    pub(super) fn config_beside_program(&self) -> Option<Config> {
        let file = self.files.as_ref().filter(|_| !self.is_block())?.config_file()?;
        configure::load(&file, &Overrides::default()).ok()
    }

    pub(super) fn define_written(&self, program: &Program) -> Result<Definition> {
        let config = self.config_beside_program();
        let source = self.files.as_ref().and_then(Files::lasting_source);
        let provenance = Provenance { source, config: config.clone().map(Canonical) };
        Definition::of_program((&self.name, program), config, provenance, self.target, &self.options)
    }

    /// Makes the configuration of a written `definition` follow `checkpoint`, and checks the tensors that the program
    /// reads.
    pub(super) fn adopt_for_program(&self, checkpoint: &Checkpoint, definition: &mut Definition) -> Result<()> {
        if let (Origin::Written(program), Some(config)) = (&self.origin, definition.config()) {
            let names = Vec::from_iter(checkpoint.tensors().map(|tensor| tensor.name));
            let hidden = config.architecture().hidden;
            definition.recipe.tensors = tensors::layout(checkpoint, config.architecture()).unwrap_or_default();
            let (architecture, vision) = (definition.architecture(), program.vision.map(|vision| vision.tower));
            definition.recipe.drafter = architecture.drafter_among(&names).ok().filter(|_| program.drafter.is_some());
            definition.recipe.tower =
                architecture.tower_among(&names).ok().filter(|it| Some(it.protocol(hidden)) == vision);
            definition.adopt_formats(|name| Some(checkpoint.get(name)?.dtype));
        }
        // Quantised weights are made later, and are checked as they are mapped.
        if !self.options.random_weights && definition.numerics().weights.is_none() {
            Weights::check(&dsc_codegen::weight_table(&definition.program()), checkpoint)?;
        }
        Ok(())
    }
}
