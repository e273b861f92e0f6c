//! Loads modules, and holds a launch to the limits of its function and its chip.

use std::sync::Arc;

use super::{Context, Handle};
use crate::config::{DEFAULT_SHARED_BYTES, MAX_BLOCK, MAX_GRID, MAX_THREADS};
use crate::cubin;
use crate::decode::decode;
use crate::error::{Result, Status};
use crate::machine::Launch;
use crate::memory::Extent;
use crate::program::Program;
use crate::ptx::{self, Space};

/// The first driver that loads what NVRTC 13 compiles, which is PTX of version 9.
const PTX_9_DRIVER: i32 = 13000;

pub(super) struct Module {
    functions: Vec<(String, Handle)>,
    globals: Vec<u64>,
}

pub(crate) struct Function {
    pub program: Arc<Program>,
    pub max_dynamic_shared_bytes: usize,
}

impl Function {
    pub(crate) fn max_threads(&self) -> u32 {
        self.program.max_threads.unwrap_or(MAX_THREADS)
    }

    pub(crate) fn check(&self, launch: &Launch) -> Result<()> {
        let Launch { grid, block, dynamic_shared_bytes: shared, extents, params, .. } = launch;
        let within =
            |size: &[u32; 3], limit: [u32; 3]| size.iter().zip(limit).all(|(size, limit)| (1..=limit).contains(size));
        let cause = if !within(grid, MAX_GRID) {
            format!("a grid of {grid:?} is empty or beyond {MAX_GRID:?}")
        } else if !within(block, MAX_BLOCK) {
            format!("a block of {block:?} is empty or beyond {MAX_BLOCK:?}")
        } else if block.iter().product::<u32>() > self.max_threads() {
            format!("a block of {block:?} has more than the {} threads that the function allows", self.max_threads())
        } else if *shared > self.max_dynamic_shared_bytes {
            let limit = self.max_dynamic_shared_bytes;
            format!("{shared} bytes of dynamic shared memory are over the function's limit of {limit}; opt in to more")
        } else if !extents.is_empty() && extents.len() != params.len() {
            format!("{} extents were declared for {} parameters", extents.len(), params.len())
        } else if let Some(index) =
            extents.iter().zip(params).position(|(&bytes, param)| bytes != 0 && param.len() != 8)
        {
            format!("an extent was declared for parameter {index}, which is not a pointer")
        } else {
            return Ok(());
        };
        Err(Status::InvalidValue.because(format!("{}: {cause}", self.program.name)))
    }
}

impl Context {
    pub(crate) fn load_module(&mut self, text: &str) -> Result<Handle> {
        let (module, sm) = (ptx::parse(text)?, self.config.chip.sm);
        if self.config.driver_version < PTX_9_DRIVER && text.contains(".version 9.") {
            return Err(Status::InvalidImage.because("the cubin is from a later major version of CUDA than the driver"));
        }
        if !cubin::runs_on(module.target, sm) {
            return Err(
                Status::NoBinaryForGpu.because(format!("the cubin is for {} and the device is sm_{sm}", module.target))
            );
        }
        let (mut variables, mut globals) = (Vec::new(), Vec::new());
        for variable in &module.variables {
            let mut address = 0;
            if variable.space == Space::Global {
                let mut contents = variable.initial.clone();
                contents.resize(variable.bytes.unwrap_or(0), 0);
                let extent = self.memory.allocate(contents.len() as u64)?;
                // SAFETY: the extent was just allocated with the length of `contents`.
                unsafe { extent.copy_from(Extent::pageable(contents.as_ptr(), contents.len())) };
                address = extent.start;
                globals.push(address);
            }
            variables.push((variable, address));
        }
        let text = text.into();
        let programs =
            module.entries.iter().map(|entry| decode(entry, &variables, &text)).collect::<Result<Vec<_>>>()?;
        let functions = programs.into_iter().map(|program| {
            let max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES.saturating_sub(program.static_shared_bytes);
            (program.name.clone(), self.functions.add(Function { program: program.into(), max_dynamic_shared_bytes }))
        });
        Ok(self.modules.add(Module { functions: functions.collect(), globals }))
    }

    pub(crate) fn unload_module(&mut self, module: Handle) -> Result<()> {
        self.finish_all()?;
        let Module { functions, globals } = self.modules.remove(module)?;
        functions.into_iter().try_for_each(|(_, function)| self.functions.remove(function).map(drop))?;
        globals.into_iter().try_for_each(|address| self.memory.free(address))
    }

    pub(crate) fn function_named(&mut self, module: Handle, name: &str) -> Result<Handle> {
        let found = self.modules.get(module)?.functions.iter().find(|(known, _)| known == name);
        found
            .map(|&(_, function)| function)
            .ok_or_else(|| Status::NotFound.because(format!("the module has no {name}")))
    }

    pub(crate) fn opt_in_to_shared(&mut self, function: Handle, bytes: usize) -> Result<()> {
        let (function, chip) = (self.functions.get(function)?, self.config.chip);
        let Program { name, static_shared_bytes, .. } = &*function.program;
        if bytes.saturating_add(*static_shared_bytes) > chip.max_shared_bytes {
            return Err(Status::InvalidValue.because(format!(
                "{name}: {bytes} dynamic and {static_shared_bytes} static bytes of shared memory are over sm_{}'s {}",
                chip.sm, chip.max_shared_bytes
            )));
        }
        function.max_dynamic_shared_bytes = bytes;
        Ok(())
    }
}
