//! The resolved definition of a model, which an artifact carries as JSON.
//!
//! It has two parts. The [`Recipe`] is all that the compiler is told, so it alone keys the compile cache. The
//! [`Provenance`] leads an artifact back to its checkpoint, and shows whether that has changed.

mod conflicts;
mod describe;
mod json;

use std::collections::BTreeMap;

use dsc_checkpoint::{Checkpoint, Dtype};
use dsc_ir::{Format, Program, Scaled};
use dsc_models::manifest::ExpertPlacement;
use dsc_models::{Config, Found, Numerics, Settings, Source};
use dsc_passes::{Experts, Tuning};
use dsc_runtime::abi::{Quantized, Storage};
use dsc_runtime::executable::Layout;
use serde::{Deserialize, Serialize};

pub(crate) use self::json::Canonical;
use crate::compile::{self, CompileOptions, Passes};
use crate::sizes::Sizes;
use crate::tune::store::device_name;
use crate::{Compiled, Notify, Options, Result, Target, cache};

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
            tuning: options.tuning.read(&device_name(target, options), &options.notify).winners,
            formats: BTreeMap::new(),
            config: Canonical(config),
        };
        Ok(Self { version: json::VERSION, provenance, recipe })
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
    pub fn compile(self, notify: &Notify) -> Result<Compiled> {
        let executable = cache::get_or_compile(&self, notify)?;
        Ok(Compiled::new(self, executable))
    }

    /// Compiles all but the cubins. That is quick, so the cache is not used.
    pub(crate) fn outline(self) -> Result<Compiled> {
        let (program, options) = (self.program(), self.compile_options());
        let executable = compile::outline(&program, &compile::plan(&program, options)?, options)?;
        Ok(Compiled::new(self, executable))
    }

    /// Takes each tensor's format from the headers of `checkpoint`.
    pub(crate) fn adopt_formats(&mut self, checkpoint: &Checkpoint) {
        self.recipe.formats.clear();
        let mut formats = BTreeMap::new();
        for global in &self.native_program().globals {
            // A stack's matrices are stored alike, or are refused.
            let Some(named) = global.weights().0.first() else { continue };
            let Some(tensor) = checkpoint.get(&named.name) else { continue };
            let scales = named.scales.as_ref().and_then(|name| checkpoint.get(name));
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
