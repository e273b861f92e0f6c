//! The resolved definition of a model, which an artifact carries as JSON.
//!
//! It has two parts. The [`Recipe`] is all that the compiler is told, so it alone keys the compile cache. The
//! [`Provenance`] leads an artifact back to its checkpoint, and shows whether that has changed.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use dsc_checkpoint::{Checkpoint, Dtype};
use dsc_ir::{Class, Format, Function, Global, Op, Program, Scaled};
use dsc_models::config::Family;
use dsc_models::manifest::{Count, ExpertPlacement, WeightFormat};
use dsc_models::{Config, Found, Numerics, Settings, Source};
use dsc_passes::{Experts, Tuning};
use dsc_runtime::MAX_RANKS;
use dsc_runtime::abi::{Quantized, Storage};
use dsc_runtime::executable::Layout;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::compile::{self, CompileOptions, Passes};
use crate::options::Sizes;
use crate::tune::store::device_name;
use crate::{Compiled, Error, Notice, Options, Result, Target, TuningStore, cache};

/// Raised whenever the JSON of a definition changes its meaning.
const VERSION: u64 = 1;

/// A model with every choice made: enough to build its program and compile it, on any machine.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Definition {
    version: u64,
    pub(crate) provenance: Provenance,
    pub(crate) recipe: Recipe,
}

/// The checkpoint that a definition was made for.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Provenance {
    /// A folder is absolute.
    pub(crate) source: Option<Source>,
    /// What its `config.json` has to say. Where the recipe differs from this, a `model.toml` overrode it. Absent if
    /// the file is not valid without those overrides.
    pub(crate) config: Option<Canonical>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Recipe {
    config: Canonical,
    target: Target,
    activations: Storage,
    byte_inputs: bool,
    cache: Storage,
    weights: Option<Quantized>,
    pub(crate) limits: Sizes,
    layout: Layout,
    experts: Placement,
    fuse: bool,
    skip: bool,
    invariant: bool,
    tuning: Tuning,
    /// The tensors that are not stored as the configuration suggests.
    formats: BTreeMap<String, Found>,
}

/// Where a GPU's routed experts are. Those of a CPU count as on the device.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
enum Placement {
    Device,
    Host { byte_inputs: bool },
}

impl Placement {
    fn choose(target: Target, settings: &Settings) -> Self {
        match (target, settings.experts) {
            (Target::Cuda(_), Some(ExpertPlacement::Host)) => {
                Self::Host { byte_inputs: compile::numerics(Target::Cpu, settings).byte_inputs }
            }
            _ => Self::Device,
        }
    }
}

/// A configuration that is stored in its canonical form.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(into = "Value", try_from = "Value")]
pub(crate) struct Canonical(pub(crate) Config);

impl Definition {
    pub(crate) fn new(config: Config, provenance: Provenance, target: Target, options: &Options) -> Result<Self> {
        let numerics = compile::numerics(target, &options.settings);
        let recipe = Recipe {
            target,
            activations: storage(numerics.activations),
            byte_inputs: numerics.byte_inputs,
            cache: storage(numerics.cache),
            weights: numerics.weights.map(|format| if format == Scaled::Q8 { Quantized::Q8 } else { Quantized::Q4 }),
            limits: Sizes::choose(options, config.architecture().max_positions)?,
            layout: options.layout()?,
            experts: Placement::choose(target, &options.settings),
            fuse: !options.no_fuse,
            skip: !options.no_skip,
            invariant: options.settings.invariant.unwrap_or(false),
            tuning: options.tuning.read(&device_name(target, options), options.notify).winners,
            formats: BTreeMap::new(),
            config: Canonical(config),
        };
        Ok(Self { version: VERSION, provenance, recipe })
    }

    /// The model's configuration, overrides included.
    pub fn config(&self) -> &Config {
        &self.recipe.config.0
    }

    /// What the code is for.
    pub fn target(&self) -> Target {
        self.recipe.target
    }

    /// The ranks that run it.
    pub fn layout(&self) -> Layout {
        self.recipe.layout
    }

    /// Where its routed experts are kept.
    pub fn experts(&self) -> ExpertPlacement {
        if self.recipe.experts == Placement::Device { ExpertPlacement::Device } else { ExpertPlacement::Host }
    }

    /// The same model, with the ranks and the placement that `options` ask for.
    pub(crate) fn arranged(&self, options: &Options) -> Result<Self> {
        let (layout, experts) = (options.layout()?, Placement::choose(self.target(), &options.settings));
        Ok(Self { recipe: Recipe { layout, experts, ..self.recipe.clone() }, ..self.clone() })
    }

    /// The weights that every rank of a group holds whole only because they do not divide, and their bytes.
    pub fn undivided(&self) -> Vec<(String, u64)> {
        if self.layout().tp == 1 {
            return Vec::new();
        }
        let program = self.whole_program();
        dsc_passes::undivided(&program, self.ir_layout())
            .into_iter()
            .map(|global| (global.weights().0[0].name.clone(), global.ty.bytes() as u64))
            .collect()
    }

    fn ir_layout(&self) -> dsc_ir::Layout {
        let Layout { tp, dp, ep } = self.layout();
        dsc_ir::Layout { tp, dp, ep }
    }

    /// The formats of activations and caches, with `auto` resolved.
    pub fn numerics(&self) -> Numerics {
        let Recipe { activations, byte_inputs, cache, weights, .. } = self.recipe;
        let weights = weights.map(|codes| if codes == Quantized::Q8 { Scaled::Q8 } else { Scaled::Q4 });
        Numerics { activations: format(activations), cache: format(cache), weights, byte_inputs }
    }

    /// How its weights are held, as `--weights` spells it.
    pub fn weight_format(&self) -> WeightFormat {
        match self.recipe.weights {
            None => WeightFormat::Native,
            Some(Quantized::Q8) => WeightFormat::Q8,
            Some(Quantized::Q4) => WeightFormat::Q4,
        }
    }

    /// What the inputs of its projections are rounded to, in words.
    pub fn activation_formats(&self) -> String {
        let rounds_to_bytes = |block: &Function| block.insts().any(|(_, inst)| inst.op == Op::Quantize(Scaled::BYTES));
        let program = self.whole_program();
        let takes_bytes = |global: &Global| match (global.ty.class, global.ty.format, &global.ty.shape[..]) {
            (Class::Stack(_), Format::Scaled(scaled), &[_, rows, len]) => scaled.takes_bytes([rows, len]),
            _ => false,
        };
        let on_host =
            self.recipe.experts == Placement::Host { byte_inputs: true } && program.globals.iter().any(takes_bytes);
        let bytes = if on_host || program.blocks.iter().any(rounds_to_bytes) { "int8 and " } else { "" };
        format!("{bytes}{}", self.numerics().activations)
    }

    /// How its caches hold real numbers, in words.
    pub fn cache_formats(&self) -> String {
        match (&self.config().architecture().family, self.numerics().cache) {
            (Family::DeepseekV41(_), format) if format != Format::F32 => "fp8 and fp4".to_owned(),
            (_, format) => format.to_string(),
        }
    }

    /// The model as tensor IR, as each rank runs it.
    pub fn program(&self) -> Program {
        dsc_passes::shard(&self.whole_program(), self.ir_layout(), self.recipe.invariant)
    }

    /// The model as a single rank would run it.
    pub(crate) fn whole_program(&self) -> Program {
        self.program_with(self.numerics())
    }

    /// The model with its weights as the checkpoint stores them.
    pub(crate) fn native_program(&self) -> Program {
        self.program_with(Numerics { weights: None, ..self.numerics() })
    }

    fn program_with(&self, numerics: Numerics) -> Program {
        dsc_models::build(self.config().architecture(), numerics, &|name| self.recipe.formats.get(name).copied())
    }

    /// The same model on native weights, with no rounding.
    pub(crate) fn exact(mut self) -> Self {
        if let Placement::Host { byte_inputs } = &mut self.recipe.experts {
            *byte_inputs = false;
        }
        self.recipe =
            Recipe { activations: Storage::F32, byte_inputs: false, cache: Storage::F32, weights: None, ..self.recipe };
        self
    }

    /// The shape of one token's residual state after each layer.
    pub fn layer_shapes(&self) -> Vec<Vec<usize>> {
        let program = self.program();
        program.layers.iter().map(|&state| program.type_of(state).expect("a built program").shape.clone()).collect()
    }

    /// What the compiler needs besides the program.
    pub fn compile_options(&self) -> CompileOptions<'_> {
        let Recipe { fuse, skip, invariant, ref tuning, .. } = self.recipe;
        let experts = match self.recipe.experts {
            Placement::Device => Experts::OnDevice,
            Placement::Host { byte_inputs } => Experts::OnHost { byte_inputs },
        };
        let passes = Passes { fuse, skip, invariant, tuning, experts };
        CompileOptions { target: self.target(), limits: self.recipe.limits.limits(), passes }
    }

    /// Compiles the program, unless the compile cache has it.
    pub fn compile(self, notify: fn(Notice)) -> Result<Compiled> {
        let executable = cache::get_or_compile(&self, notify)?;
        Ok(Compiled { sizes: self.recipe.limits, definition: self, executable: Arc::new(executable), pools: None })
    }

    /// Compiles all but the cubins. That is quick, so the cache is not used.
    pub(crate) fn outline(self) -> Result<Compiled> {
        let (program, options) = (self.program(), self.compile_options());
        let executable = compile::outline(&program, &compile::plan(&program, options)?, options)?;
        Ok(Compiled { sizes: self.recipe.limits, definition: self, executable: Arc::new(executable), pools: None })
    }

    /// Takes each tensor's format from the headers of `checkpoint`.
    pub(crate) fn adopt_formats(&mut self, checkpoint: &Checkpoint) {
        self.recipe.formats.clear();
        let mut formats = BTreeMap::new();
        for global in &self.native_program().globals {
            // A stack's matrices are stored alike, or are refused.
            let Some(tensor) = global.weights().0.first().and_then(|named| checkpoint.get(&named.name)) else {
                continue;
            };
            let scales = global.weights().0[0].scales.as_ref().and_then(|name| checkpoint.get(name));
            let found = match (tensor.dtype, scales.map(|scales| scales.dtype)) {
                (Dtype::Bf16, _) => Found::Bf16,
                (Dtype::F16, _) => Found::F16,
                (Dtype::F32, _) => Found::F32,
                (Dtype::I32, _) => Found::I32,
                (_, Some(Dtype::F32)) => Found::F32Scales,
                (_, Some(Dtype::F8E8M0)) => Found::E8m0Scales,
                // It is as the configuration says, or is refused when the weights are bound.
                _ => continue,
            };
            if found.in_place_of(global.ty.format) != global.ty.format {
                formats.insert(tensor.name.to_owned(), found);
            }
        }
        self.recipe.formats = formats;
    }

    /// Refuses the options that ask for other code than `artifact` holds.
    pub(crate) fn refuse_conflicts(&self, options: &Options, artifact: &str) -> Result<()> {
        let conflict = |flag, compiled| Err(Error::Conflict { artifact: artifact.to_owned(), flag, compiled });
        if let Some(stated) = options.settings.device.as_ref().filter(|stated| !self.target().satisfies(stated)) {
            return conflict(format!("--target {stated}"), format!("--target {}", self.target()));
        }
        let Settings { weights, activations, cache, invariant, .. } = options.settings;
        let (asked, compiled) = (compile::numerics(self.target(), &options.settings), self.numerics());
        if let Some(stated) = weights.filter(|&stated| stated != self.weight_format()) {
            return conflict(format!("--weights {stated}"), format!("--weights {}", self.weight_format()));
        }
        let inputs = Numerics { activations: asked.activations, byte_inputs: asked.byte_inputs, ..compiled };
        if let Some(stated) = activations.filter(|_| self.program_with(inputs) != self.whole_program()) {
            return conflict(format!("--activations {stated}"), format!("{} activations", self.activation_formats()));
        }
        if let Some(stated) = invariant.filter(|&stated| stated != self.recipe.invariant) {
            return conflict(format!("--invariant={stated}"), format!("--invariant={}", !stated));
        }
        let (Settings { tp, dp, ep, experts, .. }, layout) = (&options.settings, self.layout());
        for (flag, stated, compiled) in [("--tp", tp, layout.tp), ("--dp", dp, layout.dp), ("--ep", ep, layout.ep)] {
            if let Some(stated) = stated.map(Count::get).filter(|&stated| stated != compiled) {
                return conflict(format!("{flag} {stated}"), layout.to_string());
            }
        }
        if let Some(stated) = experts.filter(|&stated| stated != self.experts() && self.target() != Target::Cpu) {
            return conflict(format!("--experts {stated}"), format!("--experts {}", self.experts()));
        }
        if let TuningStore::File(path) = &options.tuning {
            return conflict(format!("--tuning {}", path.display()), "its own schedules".to_owned());
        }
        if let Some(stated) = cache.filter(|_| asked.cache != compiled.cache) {
            return conflict(format!("--cache {stated}"), format!("an {} cache", self.cache_formats()));
        }
        if options.no_fuse && self.recipe.fuse {
            return conflict("--no-fuse".to_owned(), "fusion".to_owned());
        }
        if options.no_skip && self.recipe.skip {
            return conflict("--no-skip".to_owned(), "skipping".to_owned());
        }
        Ok(())
    }

    /// The JSON of this definition with nothing but its recipe.
    pub(crate) fn recipe_json(&self) -> String {
        Self { provenance: Provenance::default(), ..self.clone() }.to_json()
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a definition has only string keys and UTF-8 paths")
    }

    pub(crate) fn from_json(json: &str, artifact: &Path) -> Result<Self> {
        let bad = |problem: String| Error::BadDefinition { artifact: artifact.to_owned(), problem };
        let value: Value = serde_json::from_str(json).map_err(|cause| bad(cause.to_string()))?;
        if value["version"] != VERSION {
            return Err(bad(format!("its version is {}, and this release reads version {VERSION}", value["version"])));
        }
        let definition: Self = serde_json::from_value(value).map_err(|cause| bad(cause.to_string()))?;
        let has_ranks = definition.ir_layout().is_valid() && definition.layout().ranks() <= MAX_RANKS;
        match has_ranks && definition.recipe.limits.is_valid() {
            true => Ok(definition),
            false => Err(bad("its limits or ranks are out of range".to_owned())),
        }
    }
}

impl From<Canonical> for Value {
    fn from(Canonical(config): Canonical) -> Self {
        config.canonical().parse().expect("the canonical form is JSON")
    }
}

impl TryFrom<Value> for Canonical {
    type Error = dsc_models::ConfigError;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        Config::from_canonical(&value.to_string()).map(Self)
    }
}

fn format(storage: Storage) -> Format {
    match storage {
        Storage::F32 => Format::F32,
        Storage::F16 => Format::F16,
        Storage::Bf16 => Format::Bf16,
    }
}

fn storage(format: Format) -> Storage {
    match format {
        Format::F32 => Storage::F32,
        Format::F16 => Storage::F16,
        Format::Bf16 => Storage::Bf16,
        Format::I32 | Format::I64 | Format::Scaled(_) => unreachable!("activations and caches hold real numbers"),
    }
}
