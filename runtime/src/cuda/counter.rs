//! Runs single kernel calls of a synthetic step on the CUDA simulator, and reads the simulator's counters.
//!
//! No weight is loaded and no earlier token is computed. What a kernel reads depends on its indices and not on
//! floating-point values, so those are left uninitialised.

use std::ops::Range;
use std::sync::Arc;

use dsc_abi::executable::{Argument, Executable};

use super::context::DeviceRange;
use super::driver::{Reads, Totals};
use super::memory::Allocation;
use super::simulator::Simulator;
use crate::error::{CudaError, Result};
use crate::kv::{KvCacheManager, Segment};
use crate::tables::Tables;

/// The simulator's counts for the thread blocks of one call.
#[derive(Clone, Debug)]
pub struct Counts {
    pub totals: Totals,
    /// The reads through each argument. `None` stands for the matrices of all stacks.
    pub reads: Vec<(Option<Argument>, Reads)>,
}

/// Counts the reads and arithmetic of CUDA kernels on the simulator, in a step of one sequence.
pub struct Counter {
    simulator: Simulator,
    plan: usize,
    kv_manager: KvCacheManager,
    tables: Tables,
}

impl Counter {
    /// Loads `executable`'s code, and none of its weights.
    pub fn new(executable: Arc<Executable>) -> Result<Self> {
        let simulator = Simulator::load(executable, CudaError::CannotCount)?;
        let (executable, limits) = (&simulator.executable, simulator.executable.limits);
        let (kv_manager, tables) = (KvCacheManager::synthetic(limits, 0)?.0, Tables::new(executable, limits, 0)?);
        Ok(Self { simulator, plan: 0, kv_manager, tables })
    }

    /// The name that the simulator reports.
    pub fn device_name(&self) -> &str {
        &self.simulator.device_name
    }

    /// Begins a step of `plan` that computes these positions, with the last as its only output.
    ///
    /// # Panics
    /// If they do not fit the plan or the context.
    pub fn begin(&mut self, plan: usize, positions: Range<usize>) -> Result<()> {
        let Executable { plans, limits, .. } = &*self.simulator.executable;
        assert!(positions.len() <= plans[plan].max_rows && positions.end <= limits.max_context);
        let (kv_manager, sequence) = KvCacheManager::synthetic(*limits, positions.start)?;
        self.tables.fill(
            plan,
            &[Segment { sequence, tokens: &vec![0; positions.len()], outputs: 1 }],
            std::slice::from_ref(&kv_manager),
        );
        (self.plan, self.kv_manager) = (plan, kv_manager);
        Ok(())
    }

    /// Runs the first `blocks` of the `nth` call of one of the device's launches. `indices`
    /// gives the contents of its index buffers.
    pub fn count(&self, launch: usize, nth: usize, blocks: u32, indices: &[(Argument, Vec<u32>)]) -> Result<Counts> {
        let Simulator { executable, stream, modules, .. } = &self.simulator;
        stream.context().bind()?;
        let call = &executable.plans[self.plan].launches[launch][nth];
        let (launch, driver) = (self.simulator.launch(self.plan, launch), stream.context().driver);
        let mut held = Vec::new();
        let provide = |&argument: &Argument| {
            let is_own =
                call.arguments.contains(&argument) || [Argument::Runs(call.dim), Argument::Scratch].contains(&argument);
            match indices.iter().find(|(buffer, _)| *buffer == argument) {
                Some((_, contents)) => Allocation::holding(stream, contents, &mut held),
                None if is_own || matches!(argument, Argument::Number(_)) => self.provide(argument, &mut held),
                None => Ok(DeviceRange::number(0)),
            }
        };
        let arguments = launch.arguments.iter().map(provide).collect::<Result<_>>()?;
        let (first, all) = (launch.blocks[..nth].iter().sum::<u32>(), launch.blocks[nth]);
        driver.sample_blocks(first..first + blocks.min(all), true);
        // SAFETY: the simulator checks each access.
        unsafe { modules.launch(launch, arguments).enqueue(stream)? };
        stream.wait()?;
        let (totals, reads) = driver.launch_counts(launch.arguments.len())?;
        Ok(Counts { totals, reads: launch.arguments.iter().copied().map(Some).chain([None]).zip(reads).collect() })
    }

    fn provide(&self, argument: Argument, held: &mut Vec<Allocation>) -> Result<DeviceRange> {
        let Simulator { executable, stream, .. } = &self.simulator;
        let bytes = match argument {
            Argument::Arena { bytes, .. } => bytes,
            Argument::Weight(weight) => executable.weights[weight].held_bytes(0).max(1),
            Argument::Cache(cache) => executable.limits.pool_bytes(executable.limits.pools(), executable.caches[cache]),
            Argument::Number(number) => return Ok(DeviceRange::number(number)),
            Argument::Scratch => self.simulator.code().scratch_bytes.max(1),
            Argument::Constant(constant) => return Allocation::holding(stream, &executable.constants[constant], held),
            Argument::Pages => return Allocation::holding(stream, self.kv_manager.page_table(), held),
            Argument::Table(..) | Argument::Runs(_) => {
                return Allocation::holding(stream, self.tables.table(self.plan, argument), held);
            }
            Argument::Stack(stack) => {
                let address = |&weight: &usize| Ok(self.provide(Argument::Weight(weight), held)?.declared(stream));
                let addresses: Vec<u64> = executable.stacks[stack].iter().map(address).collect::<Result<_>>()?;
                return Allocation::holding(stream, &addresses, held);
            }
        };
        Allocation::held(stream, bytes, held)
    }
}
