//! The compiler's stages in order, from a program to an executable or to the text of one stage.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use dsc_codegen::cpu;
use dsc_codegen::cuda::{self, NoNvrtc, Nvrtc};
use dsc_ir::{Format, Program, Scaled};
use dsc_models::manifest::{Activations, CacheFormat, WeightFormat};
use dsc_models::{Numerics, Settings};
pub use dsc_passes::{Experts, Passes};
use dsc_passes::{Form, Planned, Tuning};
use dsc_runtime::executable::{Executable, Limits};
use dsc_runtime::primitives::Isa;

use crate::Target;

/// What decides the executable, beside the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompileOptions<'t> {
    pub target: Target,
    pub limits: Limits,
    pub passes: Passes<'t>,
}

impl<'t> CompileOptions<'t> {
    /// The same, with other measured choices.
    pub fn tuned(self, tuning: &'t Tuning) -> Self {
        Self { passes: Passes { tuning, ..self.passes }, ..self }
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

/// A program that cannot be compiled.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum CompileError {
    #[error(transparent)]
    #[diagnostic(help("{PLEASE_REPORT}"))]
    Passes(#[from] dsc_passes::Error),
    #[error(transparent)]
    #[diagnostic(help("{PLEASE_REPORT}"))]
    Codegen(dsc_codegen::Error),
    #[error(transparent)]
    #[diagnostic(help(
        "install it with `pip install nvidia-cuda-nvrtc==13.0.88`, or set DSC_NVRTC to libnvrtc.so.13 or its folder; \
         a .dsc file that was compiled elsewhere runs without it"
    ))]
    NoNvrtc(#[from] NoNvrtc),
    #[error("compiling for {target} has no such stage")]
    #[diagnostic(help("compile with --target {needed}"))]
    OtherTarget { target: Target, needed: &'static str },
    #[error("the artifact's launches are not those that this build of dsc plans for its model")]
    #[diagnostic(help("compile the model again with this build"))]
    OtherPlan,
}

const PLEASE_REPORT: &str =
    "no model that dsc accepts should cause this; please report it with the model's configuration";

impl From<dsc_codegen::Error> for CompileError {
    fn from(error: dsc_codegen::Error) -> Self {
        match error {
            dsc_codegen::Error::NoNvrtc(problem) => Self::NoNvrtc(problem),
            other => Self::Codegen(other),
        }
    }
}

/// What `auto` means. Rounding activations to bf16 pays only where kernels multiply pairs of them in one instruction.
pub fn numerics(target: Target, settings: &Settings) -> Numerics {
    let activations = settings.activations.unwrap_or_default();
    Numerics {
        weights: match settings.weights.unwrap_or_default() {
            WeightFormat::Native => None,
            WeightFormat::Q8 => Some(Scaled::Q8),
            WeightFormat::Q4 => Some(Scaled::Q4),
            other => unreachable!("{other} weights have no format"),
        },
        byte_inputs: activations == Activations::Auto && target == Target::Cpu,
        activations: match activations {
            Activations::Auto if target != Target::Cpu || Isa::detect() == Isa::Avx512Bf16 => Format::Bf16,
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

/// Compiles `program`. The same input always gives the same executable.
pub fn compile(program: &Program, options: CompileOptions) -> Result<Executable, CompileError> {
    generate(program, &plan(program, options)?, options)
}

/// The second half of [`compile`].
pub(crate) fn generate(
    program: &Program,
    planned: &Planned,
    options: CompileOptions,
) -> Result<Executable, CompileError> {
    match options.target {
        Target::Cpu => outline(program, planned, options),
        Target::Cuda(chips) => Ok(cuda::link(program, planned, options.limits, &chips.numbers())?),
    }
}

/// The executable without its cubins, which alone need NVRTC and take long to make.
pub(crate) fn outline(
    program: &Program,
    planned: &Planned,
    options: CompileOptions,
) -> Result<Executable, CompileError> {
    Ok(match options.target {
        Target::Cpu => dsc_codegen::link(program, planned, options.limits)?,
        Target::Cuda(_) => cuda::generate(program, planned, options.limits)?.executable,
    })
}

/// The plans that `executable` was made from, which say what its buffers hold.
pub(crate) fn plan_behind(
    executable: &Executable,
    program: &Program,
    options: CompileOptions,
) -> Result<Planned, CompileError> {
    let planned = plan(program, options)?;
    let is_same = outline(program, &planned, options)?.has_launches_of(executable);
    if is_same { Ok(planned) } else { Err(CompileError::OtherPlan) }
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
    let generate = || Ok::<_, CompileError>(cuda::generate(program, &plan(program, options)?, options.limits)?);
    match (stage, options.target) {
        (Stage::Ir, _) => Ok(program.to_string()),
        (Stage::Fused, _) => Ok(plan(program, options)?.fused_text().to_string()),
        (Stage::Plan, _) => Ok(plan(program, options)?.plan_text().to_string()),
        (Stage::Kernel, _) => each_kernel(&mut |kernel| kernel.to_string()),
        (Stage::Clif, Target::Cpu) => {
            let mut backend = cpu::Backend::new()?;
            each_kernel(&mut |kernel| backend.clif(&kernel))
        }
        (Stage::Cuda, Target::Cuda(_)) => Ok(generate()?.text()),
        (Stage::Ptx, Target::Cuda(chips)) => Ok(Nvrtc::find()?.ptx(&generate()?.units, &chips.numbers())?),
        (Stage::Clif, target) => Err(CompileError::OtherTarget { target, needed: "cpu" }),
        (Stage::Cuda | Stage::Ptx, target) => Err(CompileError::OtherTarget { target, needed: "cuda" }),
    }
}

/// The kernels, launches and buffers that [`compile`] makes code for.
pub fn plan(program: &Program, options: CompileOptions) -> Result<Planned, CompileError> {
    let (costs, limits) = setting(options);
    Ok(dsc_passes::plan(program, &costs, limits, options.passes)?)
}

/// See [`dsc_passes::close_forms`].
pub fn close_forms(
    program: &Program,
    options: CompileOptions,
    rows: usize,
) -> Result<BTreeMap<Arc<str>, Vec<Form>>, CompileError> {
    let (costs, limits) = setting(options);
    Ok(dsc_passes::close_forms(program, &costs, limits, options.passes, rows)?)
}

/// What the passes are told of the device and of the limits.
pub(crate) fn setting(options: CompileOptions) -> (dsc_passes::Target, dsc_passes::Limits) {
    let Limits { max_context, max_batch, max_rows, max_wanted } = options.limits;
    let costs = match options.target {
        Target::Cpu => cpu::target(),
        Target::Cuda(_) => cuda::target(),
    };
    (costs, dsc_passes::Limits { max_context, max_batch, max_rows, max_wanted })
}
