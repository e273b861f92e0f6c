//! Repeats one call of a step on the simulator, for a few thread blocks only, to check a model that is too large to
//! simulate whole.
//!
//! The step itself runs on the CPU, by the same plans, and so gives every call its true inputs. The device holds the
//! arguments of one call at a time, each in an allocation of its own.

use std::collections::HashMap;
use std::sync::Arc;

use dsc_abi::executable::{Argument, Executable};

use super::context::DeviceRange;
use super::memory::Allocation;
use super::simulator::Simulator;
use crate::buffers::{Buffers, Memory};
use crate::error::{CudaError, Error, Result};
use crate::options::SessionOptions;
use crate::tables::Tables;
use crate::weights::Weights;

/// Reruns a few thread blocks of CUDA kernels on the simulator, beside a session that runs the same launches with other
/// code.
pub struct SpotChecker {
    simulator: Simulator,
    weights: Arc<Weights>,
    tables: Tables,
    before: Buffers,
    after: Buffers,
}

/// A call that the session has just run.
#[derive(Clone, Copy, Debug)]
pub struct CallSite<'a> {
    pub plan: usize,
    pub launch: usize,
    /// The call's index within its launch.
    pub call: usize,
    /// The buffers and KV caches that the call writes.
    pub results: &'a [Argument],
}

/// A call's result buffers before and after a sample of its thread blocks has run. No other memory is valid.
pub struct Sampled<'a> {
    /// The session's results with every bit inverted, which is far from anything that a block should write.
    pub before: Memory<'a>,
    pub after: Memory<'a>,
}

impl SpotChecker {
    /// Loads `executable` on the simulator. It must have the same plans as `stand_in`, the code that a session runs
    /// with `weights` and `options`.
    pub(crate) fn new(
        executable: Arc<Executable>,
        stand_in: &Executable,
        weights: &Arc<Weights>,
        options: &SessionOptions,
    ) -> Result<Self> {
        let simulator = Simulator::load(executable, CudaError::CannotSample)?;
        let executable = &simulator.executable;
        if !executable.has_launches_of(stand_in) {
            return Err(Error::Inconsistent { problem: "its launches are not those of the session".to_owned() });
        }
        Ok(Self {
            weights: Arc::clone(weights),
            tables: Tables::new(executable, options.limits, 0)?,
            before: Buffers::new(executable, options)?,
            after: Buffers::new(executable, options)?,
            simulator,
        })
    }

    /// The name that the simulator reports.
    pub fn device_name(&self) -> &str {
        &self.simulator.device_name
    }

    /// Runs the first, the last and a middle one of the call's blocks that have work. `memory` is what an observer of
    /// the session is shown after the call's launch.
    ///
    /// # Panics
    /// If the site is not a call of the device in the observed step, or its results are not that call's.
    pub fn repeat<'a>(&'a mut self, site: CallSite<'_>, memory: &Memory<'a>) -> Result<Sampled<'a>> {
        let Simulator { executable, stream, modules, .. } = &self.simulator;
        stream.context().bind()?;
        self.tables.adopt(site.plan, memory.step.clone());
        for &result in site.results {
            let inverted = memory.buffers.of(result).iter().map(|byte| !byte);
            self.before.of_mut(result).iter_mut().zip(inverted).for_each(|(byte, inverted)| *byte = inverted);
        }

        let launch = self.simulator.launch(site.plan, site.launch);
        let call = &executable.plans[site.plan].launches[site.launch][site.call];
        let mut allocations = Vec::new();
        let mut ranges = HashMap::new();
        let numbers = launch.arguments.iter().filter(|argument| matches!(argument, Argument::Number(_)));
        for &argument in call.arguments.iter().chain(numbers).chain(&[Argument::Runs(call.dim), Argument::Scratch]) {
            if !ranges.contains_key(&argument) && launch.arguments.contains(&argument) {
                ranges.insert(argument, self.provide(argument, site, memory, &mut allocations)?);
            }
        }
        // Arguments that only other calls of the launch use stay null.
        let arguments =
            launch.arguments.iter().map(|argument| ranges.get(argument).copied().unwrap_or(DeviceRange::number(0)));
        let first: u32 = launch.blocks[..site.call].iter().sum();
        stream.context().driver.sample_blocks(first..first + launch.blocks[site.call], false);
        // SAFETY: the simulator checks each access, and a copy to ordinary memory is over when its call returns.
        unsafe {
            modules.launch(launch, arguments.collect()).enqueue(stream)?;
            stream.wait()?;
            for result in site.results {
                stream.download(ranges[result], self.after.of_mut(*result))?;
            }
        }
        let view = |buffers| Memory { buffers, ..*memory };
        Ok(Sampled { before: view(&self.before), after: view(&self.after) })
    }

    /// Puts what `argument` points to on the device, in memory that is added to `held`.
    fn provide(
        &self,
        argument: Argument,
        site: CallSite,
        memory: &Memory,
        held: &mut Vec<Allocation>,
    ) -> Result<DeviceRange> {
        let Simulator { executable, stream, .. } = &self.simulator;
        match argument {
            _ if site.results.contains(&argument) => Allocation::holding(stream, self.before.of(argument), held),
            Argument::Arena { .. } | Argument::Cache(_) => {
                Allocation::holding(stream, memory.buffers.of(argument), held)
            }
            Argument::Weight(weight) => Allocation::holding(stream, self.weights.bytes(weight), held),
            Argument::Constant(constant) => Allocation::holding(stream, &executable.constants[constant], held),
            Argument::Pages => Allocation::holding(stream, memory.kv_manager.page_table(), held),
            Argument::Stack(stack) => {
                let address = |&weight: &usize| {
                    Ok(Allocation::holding(stream, self.weights.bytes(weight), held)?.declared(stream))
                };
                let addresses: Vec<u64> = executable.stacks[stack].iter().map(address).collect::<Result<_>>()?;
                Allocation::holding(stream, &addresses, held)
            }
            Argument::Table(..) | Argument::Runs(_) => {
                Allocation::holding(stream, self.tables.table(site.plan, argument), held)
            }
            Argument::Number(number) => Ok(DeviceRange::number(number)),
            Argument::Scratch => Allocation::held(stream, self.simulator.code().scratch_bytes.max(1), held),
        }
    }
}
