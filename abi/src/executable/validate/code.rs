//! Checks that there is code for every launch, once the plans are known to be valid.

use super::{Check, MAX_BYTES, MAX_COUNT, at_most, count, index};
use crate::cpu::{EncodedDot, Primitive};
use crate::executable::{Argument, CpuCode, CudaCode, CudaLaunch, Executable};

/// The limit on a GPU's vocabulary. Sampling can sum this many probabilities in fixed point.
const MAX_CUDA_VOCABULARY: usize = 1 << 23;

impl Executable {
    pub(super) fn validate_cpu(&self, code: &CpuCode) -> Check {
        equal("the number of compiled kernels", code.kernels.len(), self.kernels.len())?;
        for kernel in &code.kernels {
            at_most("the scratch size of a kernel", kernel.scratch_bytes, MAX_BYTES)?;
        }
        for &primitive in &code.imports {
            if let Primitive::DotEncoded(encoding, EncodedDot::Int8) | Primitive::RoundToInt8(encoding) = primitive
                && !encoding.declaration().has_integer_codes()
            {
                return Err(format!("int8 activations are to meet {encoding} weights"));
            }
        }
        let calls = self.plans.iter().flat_map(|plan| self.cpu_calls(plan));
        calls.clone().try_for_each(|call| count("the size of a kernel", code.kernels[call.kernel].code.len()))?;
        let for_cuda =
            |argument: &&Argument| matches!(argument, Argument::Runs(_) | Argument::Scratch | Argument::Number(_));
        match calls.flat_map(|call| &call.arguments).find(for_cuda) {
            Some(argument) => Err(format!("a CPU kernel is given {argument:?}")),
            None => Ok(()),
        }
    }

    pub(super) fn validate_cuda(&self, code: &CudaCode) -> Check {
        let modules = &code.chips.first().ok_or("there is code for no chip")?.modules;
        if !code.chips.is_sorted_by(|a, b| a.sm < b.sm) {
            return Err("the chips are out of order".into());
        }
        for chip in &code.chips {
            equal("the number of a chip's modules", chip.modules.len(), modules.len())?;
            // The driver would read anything but ELF as PTX text, up to a terminating zero that might be missing.
            if !chip.modules.iter().all(|cubin| cubin.starts_with(b"\x7fELF")) {
                return Err(format!("a module for sm_{} is not a cubin", chip.sm));
            }
        }
        at_most("the vocabulary", self.vocabulary, MAX_CUDA_VOCABULARY)?;
        index("module", code.support_module, modules)?;
        at_most("the size of the scratch", code.scratch_bytes, MAX_BYTES)?;
        for function in &code.functions {
            index("module", function.module, modules)?;
            count("the number of threads in a block", function.threads as usize)?;
            at_most("a function's shared memory", function.shared_bytes as usize, MAX_COUNT)?;
            if function.name.contains('\0') {
                return Err(format!("the function name {:?} holds a zero", function.name));
            }
        }
        match &code.host {
            Some(host) => self.validate_cpu(host)?,
            None => {
                equal("the number of host launches", self.plans.iter().flat_map(|plan| &plan.host_launches).count(), 0)?
            }
        }
        equal("the number of CUDA launch lists", code.launches.len(), self.plans.len())?;
        for (number, (launches, plan)) in code.launches.iter().zip(&self.plans).enumerate() {
            equal("the number of CUDA launches", launches.len(), plan.launches.len() - plan.host_launches.len())
                .and_then(|()| launches.iter().try_for_each(|launch| self.validate_launch(launch, code)))
                .map_err(|problem| format!("in plan {number}, {problem}"))?;
        }
        Ok(())
    }

    fn validate_launch(&self, launch: &CudaLaunch, code: &CudaCode) -> Check {
        index("function", launch.function, &code.functions)?;
        count("the number of blocks in a grid", launch.blocks.iter().map(|&blocks| blocks as usize).sum())?;
        launch.arguments.iter().try_for_each(|&argument| self.validate_argument(argument))
    }
}

fn equal(name: &str, value: usize, expected: usize) -> Check {
    if value == expected { Ok(()) } else { Err(format!("{name} is {value}, and should be {expected}")) }
}
