//! The compiler's stages in order, from a program to an executable or to the text of one stage.

use std::fmt::Write;

use dsc_codegen::cpu;
use dsc_ir::{Format, Program};
use dsc_models::Numerics;
use dsc_models::manifest::{Activations, CacheFormat};
use dsc_passes::Planned;
use dsc_runtime::executable::{Executable, Limits};
use dsc_runtime::primitives::Isa;

/// What decides the executable, beside the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompileOptions {
    pub limits: Limits,
    /// Off, every operation is a launch of its own.
    pub fuse: bool,
}

/// A stage that can be printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The tensor IR, as the model gives it.
    Ir,
    /// The fused kernels of each plan.
    Fused,
    /// Launch lists and buffers.
    Plan,
    /// The tile-level kernel IR.
    Kernel,
    /// Cranelift's IR.
    Clif,
}

/// A program that cannot be compiled.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
#[diagnostic(help("no model that dsc accepts should cause this; please report it with the model's configuration"))]
pub enum CompileError {
    #[error(transparent)]
    Passes(#[from] dsc_passes::Error),
    #[error(transparent)]
    Codegen(#[from] dsc_codegen::Error),
}

/// What `auto` means on this CPU. Rounding activations to bf16 pays only where an instruction multiplies pairs of them.
pub fn numerics(activations: Activations, cache: CacheFormat) -> Numerics {
    Numerics {
        activations: match activations {
            Activations::Auto if Isa::detect() == Isa::Avx512Bf16 => Format::Bf16,
            Activations::Auto | Activations::F32 => Format::F32,
        },
        cache: match cache {
            CacheFormat::Auto => Format::F16,
            CacheFormat::F32 => Format::F32,
        },
    }
}

/// Compiles `program` for the CPU. The same input always gives the same executable.
pub fn compile(program: &Program, options: CompileOptions) -> Result<Executable, CompileError> {
    Ok(dsc_codegen::link(program, &plan(program, options)?, options.limits)?)
}

/// The text of one stage.
pub fn emit(program: &Program, options: CompileOptions, stage: Stage) -> Result<String, CompileError> {
    let each_kernel = |text: &mut dyn FnMut(dsc_codegen::kernel::Kernel) -> String| {
        let mut all = String::new();
        for (id, fused) in plan(program, options)?.kernels.iter().enumerate() {
            writeln!(all, "; k{id}\n{}", text(dsc_codegen::lower(fused)?)).expect("a string takes any text");
        }
        Ok(all)
    };
    match stage {
        Stage::Ir => Ok(program.to_string()),
        Stage::Fused => Ok(plan(program, options)?.fused_text().to_string()),
        Stage::Plan => Ok(plan(program, options)?.plan_text().to_string()),
        Stage::Kernel => each_kernel(&mut |kernel| kernel.to_string()),
        Stage::Clif => {
            let mut backend = cpu::Backend::new()?;
            each_kernel(&mut |kernel| backend.clif(&kernel))
        }
    }
}

/// The kernels, launches and buffers that [`compile`] makes code for.
pub fn plan(program: &Program, options: CompileOptions) -> Result<Planned, CompileError> {
    let Limits { max_context, max_batch, max_rows, max_wanted } = options.limits;
    let limits = dsc_passes::Limits { max_context, max_batch, max_rows, max_wanted };
    Ok(dsc_passes::plan(program, &cpu::target(), limits, options.fuse)?)
}
