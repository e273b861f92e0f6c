//! Runs the compiler's stages in order, from a program to an executable or to the text of one stage.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use dsc_abi::Limits;
use dsc_abi::executable::Executable;
use dsc_codegen::cpu;
use dsc_codegen::cuda::{self, Nvrtc, Slowdown};
use dsc_ir::{Encoding, Format, Products, Program};
use dsc_kernels::Isa;
use dsc_models::manifest::{Activations, CacheFormat, WeightFormat};
use dsc_models::{Architecture, Formats, Settings, StoredAs};
use dsc_passes::{DebugInfo, Form, InputRounding, Passes, Planned, Tuning};
use serde::{Deserialize, Serialize};

pub use crate::error::CompileError;
use crate::{Chips, Target};

/// All that the compiler needs beside a program. These are the parts of a model's recipe that do not shape the program
/// itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompileOptions<'t> {
    pub target: Target,
    pub limits: Limits,
    pub passes: Passes<&'t Tuning>,
}

impl<'t> CompileOptions<'t> {
    /// Replaces the tuning results that compiling uses.
    pub fn tuned(self, tuning: &'t Tuning) -> Self {
        Self { passes: self.passes.tuned(tuning), ..self }
    }
}

/// A stage that can be printed. The text of each variant is its help on the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Stage {
    /// Tensor IR, as the model defines it
    Ir,
    /// The kernels that fusion chose
    Fused,
    /// Launches and memory
    Plan,
    /// Kernel IR
    Kernel,
    /// Cranelift IR
    Clif,
    /// CUDA C++
    Cuda,
    /// PTX, for each chip
    Ptx,
}

/// The formats in which a model is rounded below f32. Artifacts store the fields under these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Numerics {
    /// The format that inputs of float matmuls are rounded to. See [`InputRounding::float`].
    pub activations: Format,
    /// Whether inputs of matmuls with quantised weights are rounded to int8. See [`InputRounding::int8`].
    #[serde(rename = "byte_inputs")]
    pub int8_inputs: bool,
    /// The format of attention's products. See [`InputRounding::attention`]. It is not stored when it is f32, which
    /// artifacts from before this key used.
    #[serde(default, skip_serializing_if = "is_unrounded")]
    pub attention: Products,
    /// The format of the KV caches. See [`Formats::cache`].
    pub cache: Format,
    /// The encoding that weights are quantised to, if any. See [`Formats::weights`].
    pub weights: Option<Encoding>,
}

impl Numerics {
    /// The numerics that round nothing below f32.
    pub const EXACT: Self = Self {
        activations: Format::F32,
        int8_inputs: false,
        attention: Products::F32,
        cache: Format::F32,
        weights: None,
    };
}

fn is_unrounded(products: &Products) -> bool {
    *products == Products::F32
}

/// Resolves the settings, `auto` included, to formats for `target`. A CPU uses `isa`. Rounding activations to 16 bits
/// pays only where kernels multiply and add pairs of them in one instruction.
pub fn numerics(target: Target, settings: &Settings, isa: Isa) -> Numerics {
    let activations = settings.activations.unwrap_or_default();
    Numerics {
        weights: match settings.weights.unwrap_or_default() {
            WeightFormat::Native => None,
            named => Some(Encoding::named(&named.to_string()).expect("weights are quantised to an encoding")),
        },
        int8_inputs: activations == Activations::Auto && target == Target::Cpu,
        attention: match (activations, target) {
            (Activations::Auto, Target::Cpu) if isa.has_quick_int16() => Products::Int16,
            (Activations::Auto, Target::Cuda(_)) => Products::F16,
            _ => Products::F32,
        },
        activations: match activations {
            Activations::Auto if target != Target::Cpu || isa.has_bf16() => Format::Bf16,
            Activations::Auto | Activations::F32 => Format::F32,
            other => unreachable!("{other} activations have no format"),
        },
        cache: match settings.cache.unwrap_or_default() {
            CacheFormat::Auto => Format::F16,
            CacheFormat::F32 => Format::F32,
            other => unreachable!("a {other} cache has no format"),
        },
    }
}

/// Builds the tensor IR for one step of a model, with these numerics. `found` gives the stored type of each tensor that
/// is not as the configuration suggests.
pub fn program(architecture: &Architecture, numerics: Numerics, found: &dyn Fn(&str) -> Option<StoredAs>) -> Program {
    let Numerics { activations: float, int8_inputs: int8, attention, cache, weights } = numerics;
    let rounding = InputRounding { float, int8, splits_head: weights == Some(Encoding::Q8), attention };
    dsc_passes::round_activations(&dsc_models::build(architecture, Formats { cache, weights }, found), rounding)
}

/// Compiles `program`. The same input always gives the same executable.
pub fn compile(program: &Program, options: CompileOptions) -> Result<Executable, CompileError> {
    generate(program, &plan(program, options)?, options)
}

/// Generates code for a planned program: the second half of [`compile`].
pub fn generate(program: &Program, planned: &Planned, options: CompileOptions) -> Result<Executable, CompileError> {
    Ok(generate_with_slowdowns(program, planned, options)?.0)
}

/// Like [`generate`], but also gives the signs of slow code that NVIDIA's assembler reported.
pub fn generate_with_slowdowns(
    program: &Program,
    planned: &Planned,
    options: CompileOptions,
) -> Result<(Executable, Vec<Slowdown>), CompileError> {
    match options.target {
        Target::Cpu => Ok((outline(program, planned, options)?, Vec::new())),
        Target::Cuda(chips) => Ok(cuda::link(nvrtc()?, program, planned, options.limits, &chips.numbers())?),
    }
}

/// The NVRTC that compiles for CUDA. Of several, it is one whose code this machine's driver can load.
pub fn nvrtc() -> Result<&'static Nvrtc, CompileError> {
    Ok(Nvrtc::find(dsc_runtime::cuda::driver_version().ok())?)
}

/// Generates the executable without its cubins. Only those need NVRTC and take long to make, so this is the quick way
/// to read plans and sizes.
pub fn outline(program: &Program, planned: &Planned, options: CompileOptions) -> Result<Executable, CompileError> {
    Ok(match options.target {
        Target::Cpu => dsc_codegen::link(program, planned, options.limits)?,
        Target::Cuda(chips) => cuda::generate(program, planned, options.limits, &chips.numbers())?.executable,
    })
}

/// The IR that `executable` was compiled from.
pub fn debug_info(executable: &Executable) -> Result<DebugInfo, CompileError> {
    Ok(DebugInfo::of(executable)?)
}

/// The text of one stage.
pub fn emit(program: &Program, options: CompileOptions, stage: Stage) -> Result<String, CompileError> {
    let each_kernel = |text: &mut dyn FnMut(dsc_codegen::kernel::Kernel) -> String| {
        let mut all = String::new();
        for (id, fused) in plan(program, options)?.kernels.iter().enumerate() {
            writeln!(all, "; k{id}\n{}", text(dsc_codegen::lower(fused, options.limits.max_rows)?))
                .expect("a string takes any text");
        }
        Ok(all)
    };
    let generate = |chips: Chips| {
        Ok::<_, CompileError>(cuda::generate(program, &plan(program, options)?, options.limits, &chips.numbers())?)
    };
    match (stage, options.target) {
        (Stage::Ir, _) => Ok(program.to_string()),
        (Stage::Fused, _) => Ok(plan(program, options)?.fused_text().to_string()),
        (Stage::Plan, _) => Ok(plan(program, options)?.plan_text().to_string()),
        (Stage::Kernel, _) => each_kernel(&mut |kernel| kernel.to_string()),
        (Stage::Clif, Target::Cpu) => {
            let mut backend = cpu::Backend::new()?;
            each_kernel(&mut |kernel| backend.clif(&kernel))
        }
        (Stage::Cuda, Target::Cuda(chips)) => Ok(generate(chips)?.text()),
        (Stage::Ptx, Target::Cuda(chips)) => Ok(nvrtc()?.ptx(&generate(chips)?.units, &chips.numbers())?),
        (Stage::Clif, target) => Err(CompileError::OtherTarget { target: target.to_string(), needed: "cpu" }),
        (Stage::Cuda | Stage::Ptx, target) => {
            Err(CompileError::OtherTarget { target: target.to_string(), needed: "cuda" })
        }
    }
}

/// Runs the passes, which choose the kernels, launches and buffers that [`compile`] makes code for.
pub fn plan(program: &Program, options: CompileOptions) -> Result<Planned, CompileError> {
    Ok(dsc_passes::plan(program, &costs(options.target), options.limits, options.passes)?)
}

/// Lists the ways to fuse each block that cost nearly as little as the chosen one, in a step of `rows` tokens. See
/// [`dsc_passes::close_forms`].
pub fn close_forms(
    program: &Program,
    options: CompileOptions,
    rows: usize,
) -> Result<BTreeMap<Arc<str>, Vec<Form>>, CompileError> {
    Ok(dsc_passes::close_forms(program, &costs(options.target), options.limits, options.passes, rows)?)
}

/// The figures of a device that the cost model uses.
pub fn costs(target: Target) -> dsc_passes::Target {
    match target {
        Target::Cpu => cpu::target(),
        Target::Cuda(chips) => cuda::target(&chips.numbers()),
    }
}
