//! Loads a chip's cubins, and turns every index in a launch into an address.

use dsc_abi::cuda::{FIRST_DEPENDENT_CHIP, Version};
use std::ffi::{CString, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES};
use dsc_abi::executable::{Argument, Chip, CudaCode, CudaFunction, CudaLaunch, Executable};
use dsc_abi::{Limits, TokenDim};

use super::context::{Context, DeviceRange, Owned, Stream};
use super::driver::{Device, call};
use super::placement::{MemoryPlan, Place};
use crate::error::Result;
use crate::error::cuda::{CudaError, OLDEST_CHIP};
use crate::tables::{Tables, runs_len};

/// The name of the support module's sampling kernel, and the thread block size that it is written for.
const SAMPLE: (&str, u32) = ("dsc_sample", 1024);

/// The first driver whose graphs have the edges that programmatic dependent launches need.
const FIRST_DEPENDENT_DRIVER: Version = Version { major: 12, minor: 3 };

/// Picks the newest of `chips` whose cubins run on `device`.
pub(super) fn best_chip<'a>(chips: &'a [Chip], device: &Device) -> Result<&'a Chip, CudaError> {
    let (sm, name) = (device.sm, || device.name.clone());
    chips.iter().rfind(|chip| dsc_abi::cuda::runs_on(chip.sm, sm)).ok_or_else(|| {
        if sm < OLDEST_CHIP {
            return CudaError::OldChip { device: name(), sm };
        }
        let compiled: Vec<String> = chips.iter().map(|chip| format!("sm_{}", chip.sm)).collect();
        CudaError::WrongChip { compiled: compiled.join(", "), device: name(), sm }
    })
}

/// The code of an executable, on the device.
pub(super) struct Modules {
    functions: Vec<Function>,
    sample: Function,
    // The functions belong to these modules, which must stay loaded.
    _modules: Vec<Owned<sys::CUmodule>>,
}

#[derive(Clone, Copy)]
struct Function {
    raw: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
    /// Whether the function uses programmatic dependent launch: it may start before the previous launch has finished,
    /// and waits for that itself.
    is_dependent: bool,
}

// SAFETY: the driver's handles belong to a context, not to a thread.
unsafe impl Send for Function {}
// SAFETY: the reason for `Send` holds for several threads at once too.
unsafe impl Sync for Function {}

impl Modules {
    pub(super) fn load(context: &Arc<Context>, code: &CudaCode, chip: &Chip) -> Result<Self> {
        let load = |cubin: &Vec<u8>| {
            let mut raw = ptr::null_mut();
            // SAFETY: an executable is trusted to hold whole cubins, and `raw` then holds a new module.
            unsafe {
                call!(cuModuleLoadData(&mut raw, cubin.as_ptr().cast()))?;
                Ok(Owned::new(context, raw, sys::cuModuleUnload))
            }
        };
        let modules: Vec<_> = chip.modules.iter().map(load).collect::<Result<_>>()?;
        let find = |function: &CudaFunction| Function::find(&modules[function.module], function);
        let may_overlap = chip.sm >= FIRST_DEPENDENT_CHIP && context.driver.version >= FIRST_DEPENDENT_DRIVER;
        let generated = |function: &CudaFunction| {
            Ok(Function { is_dependent: function.is_dependent && may_overlap, ..find(function)? })
        };
        let ((name, threads), module) = (SAMPLE, code.support_module);
        Ok(Self {
            functions: code.functions.iter().map(generated).collect::<Result<_>>()?,
            sample: find(&CudaFunction { name: name.into(), module, threads, shared_bytes: 0, is_dependent: false })?,
            _modules: modules,
        })
    }

    pub(super) fn launch(&self, launch: &CudaLaunch, arguments: Vec<DeviceRange>) -> BoundLaunch {
        BoundLaunch { function: self.functions[launch.function], blocks: launch.blocks.iter().sum(), arguments }
    }
}

impl Function {
    fn find(module: &Owned<sys::CUmodule>, function: &CudaFunction) -> Result<Self> {
        let &CudaFunction { threads, shared_bytes, .. } = function;
        let name = CString::new(function.name.as_str()).expect("validation found no zero in the name");
        let mut raw = ptr::null_mut();
        // SAFETY: the module is loaded, and the pointers are to locals.
        unsafe {
            call!(cuModuleGetFunction(&mut raw, module.raw, name.as_ptr()))?;
            call!(cuFuncSetAttribute(raw, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as c_int))?;
        }
        Ok(Self { raw, threads, shared_bytes, is_dependent: false })
    }
}

/// A launch whose arguments are device addresses. It can run for as long as its modules and memory live.
pub(super) struct BoundLaunch {
    function: Function,
    blocks: u32,
    arguments: Vec<DeviceRange>,
}

impl BoundLaunch {
    /// Enqueues this launch.
    ///
    /// # Safety
    /// When it runs, its modules and memory must be alive, the tables must describe a checked batch that fits its plan,
    /// and the plan's earlier launches must have run.
    pub(super) unsafe fn enqueue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        unsafe { Self::enqueue_all(std::slice::from_ref(self), stream) }
    }

    /// Enqueues consecutive launches. Each but the first may start while the one before it still runs.
    ///
    /// # Safety
    /// The conditions of [`Self::enqueue`] must hold for each.
    pub(super) unsafe fn enqueue_all(launches: &[Self], stream: &Stream) -> Result<()> {
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        launches.iter().enumerate().try_for_each(|(nth, launch)| unsafe { launch.start(stream, nth > 0) })
    }

    /// Enqueues this launch, which may overlap the one before it if it `follows_launch`.
    ///
    /// # Safety
    /// The conditions of [`Self::enqueue`] must hold.
    unsafe fn start(&self, stream: &Stream, follows_launch: bool) -> Result<()> {
        let (mut values, extents): (Vec<u64>, Vec<u64>) =
            self.arguments.iter().map(|argument| (argument.address, argument.bytes)).unzip();
        let mut parameters: Vec<*mut c_void> = values.iter_mut().map(|value| ptr::from_mut(value).cast()).collect();
        let Function { raw, threads, shared_bytes, is_dependent } = self.function;
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes,
            hStream: stream.raw(),
            attrs: &raw mut overlap,
            numAttrs: (is_dependent && follows_launch).into(),
        };
        stream.context().driver.declare_extents(&extents);
        // SAFETY: the function takes these 64-bit parameters. The driver copies them and `config` before it returns.
        unsafe { call!(cuLaunchKernelEx(&config, raw, parameters.as_mut_ptr(), ptr::null_mut())) }
    }
}

/// Resolves the arguments of launches to device addresses.
pub(super) struct Binder<'a> {
    pub(super) executable: &'a Executable,
    pub(super) limits: Limits,
    pub(super) modules: &'a Modules,
    pub(super) tables: &'a Tables,
    pub(super) placement: &'a MemoryPlan,
    pub(super) weights: DeviceRange,
    pub(super) fixed: DeviceRange,
    pub(super) working: DeviceRange,
}

impl Binder<'_> {
    pub(super) fn launch(&self, plan: usize, launch: &CudaLaunch) -> BoundLaunch {
        self.modules.launch(launch, launch.arguments.iter().map(|&argument| self.argument(plan, argument)).collect())
    }

    /// The launch that samples tokens from a plan's logits, and advances its tables.
    pub(super) fn sampling(&self, plan: usize) -> BoundLaunch {
        let (places, layout) = (&self.placement.working, self.tables.layout(plan));
        let arguments = vec![
            self.logits(plan),
            self.argument(plan, Argument::Runs(TokenDim::Outputs)),
            self.working(&places.sampling.settings),
            self.working(&places.sampling.alterations),
            self.working(&places.sampling.tokens),
            self.working(&places.sampling.scores),
            self.working(&places.tables),
            DeviceRange::number(self.executable.vocabulary),
            DeviceRange::number(layout.stride),
            DeviceRange::number(layout.token_tables()),
            DeviceRange::number(layout.position_tables()),
        ];
        BoundLaunch { function: self.modules.sample, blocks: self.most_outputs(plan) as u32, arguments }
    }

    pub(super) fn logits(&self, plan: usize) -> DeviceRange {
        let bytes = self.most_outputs(plan)
            * self.executable.output_width(self.executable.plans[plan].entry)
            * size_of::<f32>();
        self.argument(plan, Argument::Arena { offset: self.executable.plans[plan].logits_offset(), bytes })
    }

    pub(super) fn most_outputs(&self, plan: usize) -> usize {
        self.most_rows(plan).min(self.limits_of(plan).max_outputs)
    }

    pub(super) fn working(&self, place: &Place) -> DeviceRange {
        self.working.part(place.start, place.len())
    }

    pub(super) fn fixed(&self, place: &Place) -> DeviceRange {
        self.fixed.part(place.start, place.len())
    }

    fn most_rows(&self, plan: usize) -> usize {
        self.executable.plans[plan].max_rows.min(self.limits_of(plan).max_rows)
    }

    fn limits_of(&self, plan: usize) -> Limits {
        self.executable.limits_of(self.executable.plans[plan].entry, self.limits)
    }

    fn argument(&self, plan: usize, argument: Argument) -> DeviceRange {
        let MemoryPlan { weights, fixed, working, .. } = self.placement;
        let table = |entries: usize| {
            self.working(&working.tables).part(self.tables.layout(plan).offset(argument), entries * size_of::<i32>())
        };
        match argument {
            Argument::Arena { offset, bytes } => self.working(&working.arena).part(offset, bytes),
            Argument::Weight(weight) => self.weights.part(weights[weight].start, weights[weight].len()),
            Argument::Stack(stack) => self.fixed(&fixed.stacks[stack]),
            Argument::Constant(constant) => self.fixed(&fixed.constants[constant]),
            Argument::Cache(cache) => self.working(&working.pools[cache]),
            Argument::Pages => self.fixed(&fixed.pages),
            Argument::Table(TokenDim::Outputs, _) => table(self.most_outputs(plan)),
            Argument::Table(..) => table(self.most_rows(plan)),
            Argument::Runs(_) => table(runs_len(self.most_rows(plan).min(self.limits.max_batch))),
            Argument::Number(number) => DeviceRange::number(number),
            Argument::Scratch => self.working(&working.scratch),
        }
    }
}

#[cfg(test)]
mod tests {
    use miette::Diagnostic;

    use super::*;

    #[test]
    fn the_nearest_chip_of_the_same_family_is_chosen() {
        let chips = [80, 86, 100, 121].map(|sm| Chip { sm, modules: Vec::new() });
        let choose = |sm| {
            best_chip(&chips, &Device { handle: 0, name: "the GPU".into(), sm, total_bytes: 0 }).map(|chip| chip.sm)
        };
        assert_eq!([80, 86, 89, 103].map(|sm| choose(sm).unwrap()), [80, 86, 86, 100]);
        assert!(matches!(choose(75), Err(CudaError::OldChip { .. })));
        assert!(matches!(choose(120), Err(CudaError::WrongChip { .. })));
        let error = choose(90).unwrap_err();
        assert_eq!(error.to_string(), "the model was compiled for sm_80, sm_86, sm_100, sm_121, and the GPU is sm_90");
        assert_eq!(
            error.help().unwrap().to_string(),
            "compile again on this machine with `target = cuda`, or use `target = cpu`"
        );
    }
}
