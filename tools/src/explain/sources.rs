//! The text of each kernel at each stage of the compiler.

use std::collections::BTreeMap;
use std::iter::zip;

use dsc_abi::executable::{Code, Executable};
use dsc_codegen::{cpu, cuda};
use dsc_driver::Target;
use dsc_driver::compile::{self, CompileError, CompileOptions};
use dsc_ir::Program;
use dsc_passes::Planned;

use super::{Call, PlanView};

/// The most kernels that one CUDA entry point can have.
const MOST_SLOTS: usize = 32;

/// The generated text of a model's kernels.
pub(super) struct Sources {
    /// The lowered forms of each kernel, by its number in the executable.
    lowered: BTreeMap<usize, Lowered>,
    /// The CUDA source of all kernels, if the target is a GPU.
    cuda: Option<String>,
}

struct Lowered {
    kernel_ir: String,
    clif: Option<String>,
}

impl Sources {
    /// Generates the text of every kernel. Also returns the executable, which has no cubins.
    pub(super) fn generate(
        program: &Program,
        planned: &Planned,
        options: CompileOptions,
    ) -> Result<(Executable, Self), CompileError> {
        let (executable, cuda, mut backend) = if let Target::Cuda(chips) = options.target {
            let generated = cuda::generate(program, planned, options.limits, &chips.numbers())?;
            let text = generated.text();
            (generated.executable, Some(text), None)
        } else {
            (compile::outline(program, planned, options)?, None, Some(cpu::Backend::new()?))
        };
        let mut first_uses = BTreeMap::new();
        for (linked, plan) in zip(&executable.plans, &planned.plans) {
            for (call, invocation) in zip(linked.launches.iter().flatten(), plan.launches.iter().flatten()) {
                first_uses.entry(call.kernel).or_insert(&planned.kernels[invocation.kernel.0]);
            }
        }
        let mut lowered = BTreeMap::new();
        for (compiled, fused) in first_uses {
            let kernel = dsc_codegen::lower(fused, options.limits.max_rows)?;
            let clif = backend.as_mut().map(|backend| backend.clif(&kernel));
            lowered.insert(compiled, Lowered { kernel_ir: kernel.to_string(), clif });
        }
        Ok((executable, Self { lowered, cuda }))
    }

    /// Each stage's name, and its text for the kernel of `call`.
    pub(super) fn of(&self, step: PlanView, call: Call) -> Vec<(&'static str, String)> {
        let Lowered { kernel_ir, clif } = &self.lowered[&call.compiled];
        let mut stages = vec![("fused IR", call.fused.to_string()), ("kernel IR", kernel_ir.clone())];
        stages.extend(clif.clone().map(|text| ("Cranelift IR", text)));
        let plan = &step.executable.plans[step.number];
        if let (Some(text), Code::Cuda(code), false) = (&self.cuda, &step.executable.code, plan.is_on_host(call.launch))
        {
            let entry = code.launches[step.number][plan.device_launch(call.launch)].function;
            let marks = (0..MOST_SLOTS).map(|slot| format!("DEVICE void k{entry}_part{slot}_{}(", call.fused.name));
            stages.extend([
                ("CUDA C++", marks.map(|mark| definitions(text, &mark)).collect()),
                ("CUDA entry point", definitions(text, &format!(" {}(\n", code.functions[entry].name))),
                ("CUDA prelude", cuda::PRELUDE.to_owned()),
            ]);
        }
        stages
    }
}

/// The functions in `text` that have `mark` in their heading. Each ends at the next brace that is not indented.
fn definitions(text: &str, mark: &str) -> String {
    const END: &str = "\n}\n";
    let definition = |(at, _)| {
        let start = text[..at].rfind('\n').map_or(0, |line_end| line_end + 1);
        &text[start..text[at..].find(END).map_or(text.len(), |end| at + end + END.len())]
    };
    text.match_indices(mark).map(definition).collect::<Vec<_>>().join("\n")
}
