//! The CPU back end.
//!
//! Cranelift compiles each kernel's loops and element-wise code. Its vectors stop at 128 bits, so the inner loops of
//! dots, attention and transcendental functions are primitives of the runtime, called through a table. The code
//! therefore has no relocations, needs only the baseline of its architecture, and still uses the widest vectors of the
//! CPU that runs it.

mod calls;
mod numbers;
mod tiles;
mod translate;

use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use dsc_abi::PAGE_POSITIONS;
use dsc_abi::cpu::{MOST_JOINED_PARTS, Primitive, Storage};
use dsc_abi::executable::{CpuCode, CpuKernel};
use dsc_ir::Format;
use dsc_passes::{ProductCosts, Target};

use crate::Error;
use crate::kernel::Kernel;

/// The features beyond the architecture's baseline that the code may use, as Cranelift and as Rust name them.
const FEATURES: &[(&str, &str)] = if cfg!(target_arch = "x86_64") {
    &[("has_sse3", "sse3"), ("has_ssse3", "ssse3"), ("has_sse41", "sse4.1"), ("has_sse42", "sse4.2")]
} else {
    &[]
};

/// The cost model's view of a desktop CPU. The figures are nominal and the same everywhere, so that plans do not depend
/// on where they are made.
pub fn target() -> Target {
    Target {
        workers: 8,
        launch_seconds: 2e-6,
        bytes_per_second: 60e9,
        multiply_adds_per_second: 400e9,
        product_costs: ProductCosts {
            f32: 1.0,
            bf16: 0.55,
            int8: 0.35,
            attention_f32: 1.2,
            attention_narrow: 0.8,
            decoding: 3.0,
        },
        maps_per_second: 100e9,
        keeps_prologue: true,
        gpu: None,
        row_kernel_rows: 8,
        attention_parts: 8,
        invariant_attention_parts: MOST_JOINED_PARTS,
        page_positions: PAGE_POSITIONS,
        block_rows: 256,
        tile_columns: [32, 64],
        attention_bytes: 640 << 10,
        prefetch: 2 << 10,
        host: None,
    }
}

/// Compiles `kernels` for the architecture that this program runs on. Those that are not `called` keep their index, but
/// get no code.
pub(crate) fn compile(kernels: &[Kernel], called: impl Fn(usize) -> bool) -> Result<CpuCode, Error> {
    let mut backend = Backend::new()?;
    let compile = |(number, kernel)| if called(number) { backend.compile(kernel) } else { Ok(CpuKernel::default()) };
    let kernels = kernels.iter().enumerate().map(compile).collect::<Result<_, _>>()?;
    Ok(CpuCode {
        architecture: std::env::consts::ARCH.to_owned(),
        features: FEATURES.iter().map(|&(_, name)| name.to_owned()).collect(),
        imports: backend.imports,
        kernels,
    })
}

/// Compiles the kernels of one executable, which share a table of imports.
pub struct Backend {
    isa: OwnedTargetIsa,
    imports: Vec<Primitive>,
}

impl Backend {
    /// A back end for the architecture that this program runs on.
    pub fn new() -> Result<Self, Error> {
        fn failed(error: impl ToString) -> Error {
            Error::Architecture(error.to_string())
        }
        let mut flags = settings::builder();
        flags.set("opt_level", "speed").map_err(failed)?;
        let mut builder = isa::lookup(target_lexicon::HOST).map_err(failed)?;
        FEATURES.iter().try_for_each(|(flag, _)| builder.enable(flag)).map_err(failed)?;
        let isa = builder.finish(settings::Flags::new(flags)).map_err(failed)?;
        Ok(Self { isa, imports: Vec::new() })
    }

    /// The kernel in Cranelift's IR, before optimisation.
    pub fn clif(&mut self, kernel: &Kernel) -> String {
        let (function, _) = translate::translate(&kernel.routine, &*self.isa, &mut self.imports);
        format!("; {}\n{}", kernel.name, function.display())
    }

    fn compile(&mut self, kernel: &Kernel) -> Result<CpuKernel, Error> {
        let failed = |reason| Error::Cranelift { kernel: kernel.name.clone(), reason };
        let (function, scratch_bytes) = translate::translate(&kernel.routine, &*self.isa, &mut self.imports);
        let mut context = cranelift_codegen::Context::for_function(function);
        let compiled = context.compile(&*self.isa, &mut ControlPlane::default());
        let compiled = compiled.map_err(|error| failed(format!("{:?}", error.inner)))?;
        if !compiled.buffer.relocs().is_empty() {
            return Err(failed("the code needs a relocation".to_owned()));
        }
        Ok(CpuKernel { code: compiled.code_buffer().to_vec(), scratch_bytes })
    }
}

/// The runtime's name for a real format.
fn storage(format: Format) -> Storage {
    match format {
        Format::F32 => Storage::F32,
        Format::F16 => Storage::F16,
        Format::Bf16 => Storage::Bf16,
        Format::I32 | Format::I64 | Format::Encoded(_) => unreachable!("plain dots and attention read real numbers"),
    }
}
