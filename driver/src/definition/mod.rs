//! The resolved definition of a model, which an artifact carries as JSON.
//!
//! It has two parts. The [`Recipe`] is all that the compiler is told, so it alone keys the compile cache. The
//! [`Provenance`] leads an artifact back to its checkpoint, and shows whether that has changed.

mod conflicts;
mod describe;
mod json;
mod revise;
mod written;

use std::collections::BTreeMap;

use dsc_abi::{NativeDrafter, ParallelConfig, Split};
use dsc_checkpoint::Dtype;
use dsc_engine::ImageFormat;
use dsc_images::Sizing;
use dsc_ir::{Format, Products, Program};
use dsc_models::drafter::Drafter;
use dsc_models::manifest::ExpertPlacement;
use dsc_models::tensors::TensorLayout;
use dsc_models::tower::Tower;
use dsc_models::{Architecture, Config, Source, StoredAs};
use dsc_passes::{Experts, Passes, Switch, Switches, Tuning};
use serde::{Deserialize, Serialize};

pub(crate) use self::json::Canonical;
use crate::compile::{self, CompileOptions, Numerics};
use crate::sizes::{DEFAULT_MAX_CONTEXT, Sizes};
use crate::{Error, Options, Result, Target, parallel_config, tuning};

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
    /// Where the checkpoint is. A folder's path is absolute.
    pub(crate) source: Option<Source>,
    /// The configuration that the checkpoint's `config.json` must state. Where the recipe differs from this, a
    /// `model.toml` overrode it. Absent if the file is not valid without those overrides.
    pub(crate) config: Option<Canonical>,
}

/// All that the compiler is told. The keys of `numerics` and `passes` lie among the others in its JSON.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Recipe {
    /// The model's configuration. A recipe has this, a written `program`, or both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    config: Option<Canonical>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    program: Option<Program>,
    target: Target,
    #[serde(flatten)]
    numerics: Numerics,
    pub(crate) limits: Sizes,
    layout: ParallelConfig,
    #[serde(flatten)]
    passes: Passes<Tuning>,
    /// The tensors that are not stored as the configuration suggests.
    formats: BTreeMap<String, StoredAs>,
    /// How the checkpoint arranges its tensors. The usual arrangement is not stored, as artifacts from before this key
    /// all have it.
    #[serde(default, skip_serializing_if = "TensorLayout::is_usual")]
    pub(crate) tensors: TensorLayout,
    /// The checkpoint's drafter, if it is compiled too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) drafter: Option<Drafter>,
    /// The checkpoint's vision tower, if it is compiled too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tower: Option<Tower>,
}

/// Decides where `options` put the routed experts. For a CPU target they count as being on the device.
fn place_experts(target: Target, options: &Options) -> Experts {
    let has_layers = options.settings.split.is_some_and(|split| split.counts().next() != Some(0));
    match (target, options.settings.experts.unwrap_or_default()) {
        (Target::Cuda(_), ExpertPlacement::Host) => on_host(options),
        (Target::Cuda(_), ExpertPlacement::Auto) if has_layers => on_host(options),
        _ => Experts::Device,
    }
}

/// The placement of experts on a GPU's host. Their inputs are rounded to int8 only if the host's ISA then gives the
/// same bits as the GPU.
fn on_host(options: &Options) -> Experts {
    Experts::Host {
        int8_inputs: options.numerics(Target::Cpu).int8_inputs && options.chosen_isa().fuses_multiply_adds(),
    }
}

/// The optimisations that `DSC_CUDA_WITHOUT` turns off. A CPU has none of them.
fn switched_off(target: Target) -> Result<Switches> {
    match (target, std::env::var_os("DSC_CUDA_WITHOUT")) {
        (Target::Cuda(_), Some(names)) => {
            names.to_string_lossy().parse().map_err(|cause| Error::UnknownSwitch { cause })
        }
        _ => Ok(Switches::NONE),
    }
}

/// The context length that a model was trained with. With no configuration, it is whatever the options ask for.
fn trained_context(config: Option<&Config>, options: &Options) -> usize {
    let asked = options.settings.max_context.map_or(DEFAULT_MAX_CONTEXT, |stated| stated.get());
    config.map_or(asked, |config| config.architecture().max_positions)
}

impl Definition {
    /// Resolves `options` to a recipe. The drafter, the vision tower and the tensors' formats are filled in later, from
    /// the checkpoint.
    pub(crate) fn new(
        config: Option<Config>,
        provenance: Provenance,
        target: Target,
        options: &Options,
    ) -> Result<Self> {
        let recipe = Recipe {
            target,
            numerics: options.numerics(target),
            limits: Sizes::choose(options, target, trained_context(config.as_ref(), options))?,
            layout: parallel_config(&options.settings)?,
            passes: Passes {
                experts: place_experts(target, options),
                split: options.settings.split.filter(|_| target != Target::Cpu),
                fuse: !options.no_fuse,
                skip: !options.no_skip,
                invariant: options.settings.invariant.unwrap_or(true),
                without: switched_off(target)?,
                tuning: tuning::read(&options.tuning, &tuning::device_name(target, options), &options.notify).winners,
            },
            formats: BTreeMap::new(),
            tensors: TensorLayout::default(),
            drafter: None,
            tower: None,
            config: config.map(Canonical),
            program: None,
        };
        Ok(Self { version: json::VERSION, provenance, recipe })
    }

    /// The model's configuration, overrides included. A written program may have none.
    pub fn config(&self) -> Option<&Config> {
        self.recipe.config.as_ref().map(|Canonical(config)| config)
    }

    /// The architecture of a model that is known to have a configuration.
    pub(crate) fn family(&self) -> &Architecture {
        self.config().expect("only a written program has no configuration").architecture()
    }

    /// How many layers the model has.
    pub fn layer_count(&self) -> usize {
        self.written().map_or_else(|| self.family().layers, |program| program.layers.len())
    }

    /// The model's architecture, which knows how the checkpoint arranges and names its tensors.
    pub(crate) fn architecture(&self) -> Architecture {
        self.family().with_layout(self.recipe.tensors)
    }

    /// The device that the code is for.
    pub fn target(&self) -> Target {
        self.recipe.target
    }

    /// The parallel configuration that the model runs in.
    pub fn layout(&self) -> ParallelConfig {
        self.recipe.layout
    }

    /// Where the model's routed experts are kept.
    pub fn experts(&self) -> ExpertPlacement {
        if let Experts::Host { .. } = self.recipe.passes.experts {
            ExpertPlacement::Host
        } else {
            ExpertPlacement::Device
        }
    }

    /// How many layers the host and each GPU run, unless one device runs them all.
    pub fn split(&self) -> Option<Split> {
        self.recipe.passes.split
    }

    /// How many devices the layers are split over.
    pub fn devices(&self) -> usize {
        self.split().map_or(1, Split::devices)
    }

    pub(crate) fn with_split(&self, split: Split) -> Self {
        let mut changed = self.clone();
        changed.recipe.passes.split =
            Some(split).filter(|split| split.devices() > 1 || split.counts().next() != Some(0));
        changed
    }

    pub(crate) fn with_experts_on_host(&self, options: &Options) -> Self {
        let mut changed = self.clone();
        changed.recipe.passes.experts = on_host(options);
        changed
    }

    /// A copy of this definition whose steps on a CPU pause after each router, to read the chosen experts from disk.
    pub fn with_experts_on_disk(&self) -> Self {
        let mut changed = self.clone();
        changed.recipe.passes.experts = Experts::Disk;
        changed
    }

    pub(crate) fn with_target(mut self, target: Target) -> Self {
        self.recipe.target = target;
        self
    }

    /// A copy of this definition with the weight format of `options`, or `None` for a GGUF file or a written program,
    /// which are run as they are.
    pub fn quantized(&self, options: &Options) -> Option<Self> {
        let mut changed = self.clone();
        changed.recipe.numerics.weights = options.numerics(self.target()).weights;
        (self.recipe.tensors.gguf.is_none() && self.written().is_none()).then_some(changed)
    }

    /// Refuses a split that the model or its ranks do not allow.
    pub(crate) fn check_split(&self) -> Result<()> {
        let Some(split) = self.split() else { return Ok(()) };
        let (uses, refuse) =
            (dsc_passes::layer_uses(&self.whole_program()), |problem| Err(Error::BadSplit { split, problem }));
        let (layers, found) = (uses.len() - 1, split.counts().sum::<usize>());
        let parts_a_cache =
            |&layer: &usize| split.side_of(layer - 1) != split.side_of(layer) && !uses[layer].may_start_side;
        if self.layout().ranks() > 1 {
            return refuse(format!("the model is for {}, and only a single rank splits its layers", self.layout()));
        }
        if found != layers {
            return refuse(format!("it adds up to {found} layers, and the model has {layers}"));
        }
        let Some(layer) = (1..=layers).find(parts_a_cache) else { return Ok(()) };
        let allowed: Vec<String> =
            (1..=layers).filter(|&it| uses[it].may_start_side).map(|it| it.to_string()).collect();
        refuse(format!(
            "layers on both sides of the first {layer} share a KV cache; it may cut after [{}]",
            allowed.join(", ")
        ))
    }

    /// The kind of the checkpoint's drafter, if that is compiled too.
    pub fn drafter(&self) -> Option<NativeDrafter> {
        match self.written() {
            Some(program) => program.drafter.as_ref().map(|drafter| drafter.kind),
            None => self.recipe.drafter.as_ref().map(Drafter::kind),
        }
    }

    /// A copy of this definition that leaves out the checkpoint's drafter.
    pub fn without_drafter(&self) -> Self {
        let mut alone = self.clone();
        alone.recipe.drafter = None;
        alone
    }

    /// The sizes of the checkpoint's vision tower, if that is compiled too.
    pub fn tower(&self) -> Option<Tower> {
        self.recipe.tower
    }

    /// The token and the sizes by which the model takes images, if it has a vision tower.
    pub fn image_format(&self) -> Option<ImageFormat> {
        let Tower { token, patch, cell, max_tokens, min_pixels, max_aspect, .. } = self.tower()?;
        Some(ImageFormat { token: token as u32, sizing: Sizing { patch, cell, max_tokens, min_pixels, max_aspect } })
    }

    /// A copy of this definition that leaves out the checkpoint's vision tower.
    pub fn without_tower(&self) -> Self {
        let mut blind = self.clone();
        blind.recipe.tower = None;
        blind
    }

    /// Returns this definition with the parallel configuration and the placement of experts that `options` ask for.
    pub fn arranged(mut self, options: &Options) -> Result<Self> {
        self.recipe.layout = self.written().map_or_else(|| parallel_config(&options.settings), |it| Ok(it.layout))?;
        // The inputs of a bare block lie on one device, and nothing would carry them to the host.
        if !self.is_block() {
            self.recipe.passes.experts = place_experts(self.target(), options);
        }
        Ok(self)
    }

    /// The formats of activations and KV caches, with `auto` resolved.
    pub fn numerics(&self) -> Numerics {
        let Recipe { numerics, ref passes, .. } = self.recipe;
        // Products in f16 would round the entries of an f32 cache. The recipe does not record this, because a later
        // revision may change the cache alone.
        let is_too_coarse = numerics.cache == Format::F32 || passes.without.has(Switch::OneTerm);
        if numerics.attention == Products::F16 && is_too_coarse {
            Numerics { attention: Products::F32, ..numerics }
        } else {
            numerics
        }
    }

    /// The tensor IR that each rank runs, which is sharded if there are several.
    pub fn program(&self) -> Program {
        let shard = || dsc_passes::shard(&self.whole_program(), self.layout(), self.recipe.passes.invariant);
        self.written().cloned().unwrap_or_else(shard)
    }

    /// The tensor IR before sharding. A written program is returned as it stands.
    pub(crate) fn whole_program(&self) -> Program {
        self.written().cloned().unwrap_or_else(|| self.program_with(self.numerics()))
    }

    /// The tensor IR before sharding, with its weights in the formats that the checkpoint stores.
    pub(crate) fn native_program(&self) -> Program {
        self.program_with(Numerics { weights: None, ..self.numerics() })
    }

    fn program_with(&self, numerics: Numerics) -> Program {
        let architecture =
            self.architecture().with_drafter(self.recipe.drafter.clone()).expect("the drafter was checked");
        let architecture = architecture.with_tower(self.tower()).expect("the tower was checked");
        compile::program(&architecture, numerics, &|name| self.recipe.formats.get(name).copied())
    }

    /// Returns this definition with float inputs for the host's experts, if this machine's ISA would not give a GPU's
    /// bits with int8.
    pub(crate) fn suited_to_host(mut self, options: &Options) -> Self {
        if let Experts::Host { int8_inputs } = &mut self.recipe.passes.experts {
            *int8_inputs &= options.chosen_isa().fuses_multiply_adds();
        }
        self
    }

    /// Returns this definition with the checkpoint's own weights and no rounding.
    pub(crate) fn exact(mut self) -> Self {
        if let Experts::Host { int8_inputs } = &mut self.recipe.passes.experts {
            *int8_inputs = false;
        }
        self.recipe.numerics = Numerics::EXACT;
        self
    }

    /// What the compiler needs besides the program.
    pub fn compile_options(&self) -> CompileOptions<'_> {
        let Recipe { target, limits, ref passes, .. } = self.recipe;
        CompileOptions { target, limits: limits.limits(), passes: passes.tuned(&passes.tuning) }
    }

    /// Takes each tensor's format from the type that its checkpoint declares.
    pub(crate) fn adopt_formats<'a>(&mut self, dtype_of: impl Fn(&str) -> Option<&'a Dtype>) {
        self.recipe.formats.clear();
        let mut formats = BTreeMap::new();
        for global in &self.native_program().globals {
            // The first matrix speaks for a stack. A checkpoint whose experts differ in type is refused elsewhere.
            let Some(named) = global.weights().0.first() else { continue };
            let Some(dtype) = dtype_of(&named.name) else { continue };
            let found = match (dtype, named.scales.as_deref().and_then(&dtype_of)) {
                (&Dtype::Block(encoding), _) => StoredAs::Blocks(encoding),
                (Dtype::Bf16, _) => StoredAs::Bf16,
                (Dtype::F16, _) => StoredAs::F16,
                (Dtype::F32, _) => StoredAs::F32,
                (Dtype::I32, _) => StoredAs::I32,
                (_, Some(Dtype::F32)) => StoredAs::F32Scales,
                (_, Some(Dtype::F8E8M0)) => StoredAs::E8m0Scales,
                // The tensor is as the configuration says, or is refused when the weights are bound.
                _ => continue,
            };
            if found.in_place_of(global.ty.format) != global.ty.format {
                formats.insert(named.name.clone(), found);
            }
        }
        self.recipe.formats = formats;
    }
}
