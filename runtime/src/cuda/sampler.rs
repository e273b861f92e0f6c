//! Repeats one call of a step on the simulator, for a few thread blocks only, to check a model that is too large for it.
//!
//! The step itself runs elsewhere, by the same plans, and so gives every call its true inputs. The device holds the
//! arguments of one call at a time, each in an allocation of its own.

use std::collections::HashMap;
use std::sync::Arc;

use super::context::{Context, Span, Stream};
use super::driver::Driver;
use super::error::CudaError;
use super::launches::{self, Modules};
use super::memory::Allocation;
use crate::error::{Error, Result};
use crate::executable::{Argument, Code, CudaCode, Executable};
use crate::session::{Buffers, Memory, Segment, Session, Tables};
use crate::weights::Weights;

/// CUDA code on the simulator, beside a session that has other code for the same launches.
pub struct Sampler {
    executable: Arc<Executable>,
    weights: Arc<Weights>,
    device_name: String,
    tables: Tables,
    before: Buffers,
    after: Buffers,
    stream: Stream,
    modules: Modules,
}

/// A call that the session has just run.
#[derive(Clone, Copy, Debug)]
pub struct Site<'a> {
    pub segments: &'a [Segment<'a>],
    pub plan: usize,
    pub launch: usize,
    /// Its place in the launch.
    pub call: usize,
    /// The buffers and caches that it writes.
    pub results: &'a [Argument],
}

/// A call's results, and nothing else, on either side of a sample of its blocks.
pub struct Sampled<'a> {
    /// The session's results with every bit inverted, which is far from anything that a block should write.
    pub before: Memory<'a>,
    pub after: Memory<'a>,
}

impl Sampler {
    /// Loads `executable`, which must have the plans of the one that `session` runs.
    pub fn new(executable: Arc<Executable>, session: &Session) -> Result<Self> {
        executable.validate().map_err(|problem| Error::Inconsistent { problem })?;
        let driver = Driver::load()?;
        let device = driver.device(0)?;
        let (Code::Cuda(code), true) = (&executable.code, driver.can_sample()) else {
            return Err(CudaError::CannotSample.into());
        };
        if !executable.has_launches_of(session.executable()) {
            return Err(Error::Inconsistent { problem: "its launches are not those of the session".to_owned() });
        }
        let (context, limits) = (Context::new(driver, &device)?, session.options().limits);
        Ok(Self {
            modules: Modules::load(&context, code, launches::best_chip(&code.chips, &device)?)?,
            stream: Stream::new(&context)?,
            tables: Tables::new(&executable, limits, 0)?,
            before: Buffers::new(&executable, session.options())?,
            after: Buffers::new(&executable, session.options())?,
            weights: Arc::clone(session.weights()),
            device_name: device.name,
            executable,
        })
    }

    pub fn device_name(&self) -> &str {
        &self.device_name
    }

    /// Runs the first, the last and a middle one of the call's blocks that have work. `memory` is what an observer of
    /// the session is shown after the call's launch.
    ///
    /// # Panics
    /// If the site is not one of the device in the observed step, or its results are not buffers and caches of that call.
    pub fn repeat<'a>(&'a mut self, site: Site<'_>, memory: &Memory<'a>) -> Result<Sampled<'a>> {
        self.stream.context().bind()?;
        self.tables.fill(site.plan, site.segments, std::slice::from_ref(memory.ledger));
        for &result in site.results {
            let inverted = memory.buffers.of(result).iter().map(|byte| !byte);
            self.before.of_mut(result).iter_mut().zip(inverted).for_each(|(byte, inverted)| *byte = inverted);
        }

        let launch =
            &code(&self.executable).launches[site.plan][self.executable.plans[site.plan].device_launch(site.launch)];
        let call = &self.executable.plans[site.plan].launches[site.launch][site.call];
        let mut allocations = Vec::new();
        let mut spans = HashMap::new();
        let numbers = launch.arguments.iter().filter(|argument| matches!(argument, Argument::Number(_)));
        for &argument in call.arguments.iter().chain(numbers).chain(&[Argument::Runs(call.space), Argument::Scratch]) {
            if !spans.contains_key(&argument) && launch.arguments.contains(&argument) {
                spans.insert(argument, self.provide(argument, site, memory, &mut allocations)?);
            }
        }
        // What only other calls of the launch use stays null.
        let arguments = launch.arguments.iter().map(|argument| spans.get(argument).copied().unwrap_or(Span::number(0)));
        let first: u32 = launch.blocks[..site.call].iter().sum();
        self.stream.context().driver.sample_blocks(first..first + launch.blocks[site.call], false);
        // SAFETY: the simulator checks each access, and a copy to ordinary memory is over when its call returns.
        unsafe {
            self.modules.launch(launch, arguments.collect()).enqueue(&self.stream)?;
            self.stream.wait()?;
            for result in site.results {
                self.stream.download(spans[result], self.after.of_mut(*result))?;
            }
        }
        let view = |buffers| Memory { buffers, ..*memory };
        Ok(Sampled { before: view(&self.before), after: view(&self.after) })
    }

    /// Puts what `argument` points to on the device, in memory that is added to `held`.
    fn provide(&self, argument: Argument, site: Site, memory: &Memory, held: &mut Vec<Allocation>) -> Result<Span> {
        let stream = &self.stream;
        match argument {
            _ if site.results.contains(&argument) => Allocation::holding(stream, self.before.of(argument), held),
            Argument::Arena { .. } | Argument::Cache(_) => {
                Allocation::holding(stream, memory.buffers.of(argument), held)
            }
            Argument::Weight(weight) => Allocation::holding(stream, self.weights.bytes(weight), held),
            Argument::Constant(constant) => Allocation::holding(stream, &self.executable.constants[constant], held),
            Argument::Pages => Allocation::holding(stream, memory.ledger.page_table(), held),
            Argument::Stack(stack) => {
                let address = |&weight: &usize| {
                    Ok(Allocation::holding(stream, self.weights.bytes(weight), held)?.declared(stream))
                };
                let addresses: Vec<u64> = self.executable.stacks[stack].iter().map(address).collect::<Result<_>>()?;
                Allocation::holding(stream, &addresses, held)
            }
            Argument::Table(..) | Argument::Runs(_) => {
                Allocation::holding(stream, self.tables.table(site.plan, argument), held)
            }
            Argument::Number(number) => Ok(Span::number(number)),
            Argument::Scratch => Allocation::held(stream, code(&self.executable).scratch_bytes.max(1), held),
        }
    }
}

fn code(executable: &Executable) -> &CudaCode {
    let Code::Cuda(code) = &executable.code else { unreachable!("a sampler is made for CUDA code") };
    code
}
