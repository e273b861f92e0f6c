//! Runs a range of layers twice: compiled, and in the interpreter in f64, each on its own results.
//!
//! The interpreter follows the plan launch by launch. Whatever the range reads but does not compute, it takes from the
//! compiled model's memory, so the layers before the range cost it nothing and add no error.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};

use dsc_abi::executable::BufferId;
use dsc_driver::compile;
use dsc_ir::interp::{Cached, Data, Evaluation, Precision, Segment, Step};
use dsc_ir::{Function, GlobalId};
use dsc_passes::{DebugInfo, Invocation, Location, Plan, Transfer};
use dsc_runtime::{Memory, Session};

use super::growth::{Growth, Stage, Tally};
use super::judge::Verdict;
use super::observe::Observer;
use super::steps::{self, Feeder};
use super::{CheckError, compare};

/// The layers and the prompt that [`accumulated`] runs.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The layers to compare. If the range ends with the last layer, the logits are compared too.
    pub layers: Range<usize>,
    /// The length of the random prompt, which is at least one.
    pub tokens: usize,
    /// The most tokens in a step. A model that was compiled for fewer rows of logits takes only that many.
    pub chunk: usize,
}

/// Refuses a range that is empty, or goes past the last of `count` layers.
pub fn ensure_layers(layers: &Range<usize>, count: usize) -> Result<(), CheckError> {
    if layers.is_empty() || layers.end > count {
        return Err(CheckError::NoSuchLayers { layers: layers.clone(), count });
    }
    Ok(())
}

/// Measures how the error of the residual state grows, and judges every use of a kernel in the range as
/// [`check`](super::check) does. `progress` is told of each stage that a step has passed, and of the step's tokens.
///
/// `session` has no open sequence.
pub fn accumulated(
    trial: &Trial,
    session: &mut Session,
    progress: &mut dyn FnMut(Stage, Range<usize>),
) -> Result<Growth, CheckError> {
    let DebugInfo { program, planned } = &compile::debug_info(session.executable())?;
    let (Range { start: first, end }, count) = (trial.layers.clone(), program.layers.len());
    ensure_layers(&trial.layers, count)?;
    let (executable, weights) = (session.executable().clone(), session.weights().clone());
    let chunk = trial.chunk.min(trial.tokens).min(session.options().limits.max_outputs);
    // One plan takes every step, so that the same caches are the interpreter's own throughout.
    let index = executable.plan_for(chunk);
    let plan = &planned.plans[index];

    let states: Vec<BufferId> = plan.layers.iter().copied().chain(plan.output).collect();
    let (stages, range) = (first_needs(plan, &states), first..end + usize::from(end == count));
    let name = |stage| if stage < count { Stage::Layer(stage) } else { Stage::Logits };
    let mut tallies: Vec<Tally> = range.clone().map(|stage| Tally::new(name(stage))).collect();
    let (mut reference, mut rounds, mut not_finite) = (Reference::default(), false, None);

    let mut feeder = Feeder::new(session);
    feeder.open()?;
    for start in (0..trial.tokens).step_by(chunk) {
        let outputs = chunk.min(trial.tokens - start);
        let step = Step { segments: vec![Segment { sequence: 0, start, tokens: feeder.draw(outputs), outputs }] };
        let observer = Observer::new(program, plan, &executable, &weights, &step, &feeder.sequences);
        let outcome =
            feeder.session.step_observed(index, &steps::segments(&step, &feeder.sequences), &mut |launch, memory| {
                let calls = plan.launches[launch].iter().zip(&executable.plans[index].launches[launch]);
                for ((invocation, call), &stage) in
                    calls.zip(&stages[launch]).filter(|(_, stage)| range.contains(stage))
                {
                    let (kernel, tally) = (&planned.kernels[invocation.kernel.0], &mut tallies[stage - first]);
                    match observer.judge(&executable.kernels[call.kernel], kernel, invocation, memory) {
                        Verdict::Compared(report) => tally.add_kernel(report),
                        Verdict::NotFinite => not_finite = not_finite.or(Some(call.kernel)),
                        Verdict::NoResults => {}
                    }
                    rounds |= kernel.body.insts().any(|(_, inst)| compare::rounding(inst).is_some());
                    reference.follow(&kernel.body, invocation, &observer, memory, &step);

                    let state = states[stage];
                    if let Some(result) =
                        invocation.outputs.iter().position(|&output| output == Location::Buffer(state))
                    {
                        let ty = &kernel.body[kernel.body.results[result]].ty;
                        let actual = observer.read(ty, Location::Buffer(state), memory);
                        tally.add_rows(&actual.numbers(), &reference.buffers[&state].numbers(), ty.elements());
                        progress(name(stage), start..start + outputs);
                    }
                }
                for (_, transfer) in plan.transfers.iter().filter(|(after, _)| *after == launch) {
                    reference.follow_transfer(transfer);
                }
                reference.buffers.retain(|id, _| *plan.buffers[id.0].live.end() > launch);
                ControlFlow::Continue(())
            });
        // A wrong kernel is the likely cause of either failure, and naming it says more.
        let failure = not_finite.map(|kernel| CheckError::NotFinite(executable.kernels[kernel].clone()));
        if let Some(failure) = failure.or(outcome.err().map(CheckError::from)) {
            return Err(tallies.iter().find_map(Tally::wrong_kernel).cloned().map_or(failure, CheckError::Differs));
        }
    }
    Ok(Growth::new(tallies, chunk, rounds))
}

/// The stage of each invocation of each launch: the index of the first of `states` that depends on it.
fn first_needs(plan: &Plan, states: &[BufferId]) -> Vec<Vec<usize>> {
    let mut of_buffers = vec![usize::MAX; plan.buffers.len()];
    let mut of_globals: HashMap<GlobalId, usize> = HashMap::new();
    let mut lower = |location, to: usize| {
        let need = match location {
            Location::Buffer(BufferId(id)) => &mut of_buffers[id],
            Location::Global(id) => of_globals.entry(id).or_insert(usize::MAX),
        };
        *need = to.min(*need);
        *need
    };
    for (stage, &state) in states.iter().enumerate() {
        lower(Location::Buffer(state), stage);
    }
    let mut needs = vec![Vec::new(); plan.launches.len()];
    for (number, (launch, needs)) in plan.launches.iter().zip(&mut needs).enumerate().rev() {
        for (_, transfer) in plan.transfers.iter().filter(|(after, _)| *after == number) {
            if let Transfer::Divide { routing, for_host, .. } = transfer {
                let need = lower(Location::Buffer(*for_host), usize::MAX);
                lower(Location::Buffer(routing.choices.buffer), need);
            }
        }
        for Invocation { inputs, outputs, .. } in launch {
            let need = outputs.iter().fold(usize::MAX, |need, &output| need.min(lower(output, usize::MAX)));
            for &input in inputs {
                lower(input, need);
            }
            needs.push(need);
        }
    }
    needs
}

/// The buffers and KV caches that the interpreter has computed in f64.
#[derive(Default)]
struct Reference {
    buffers: HashMap<BufferId, Data<'static>>,
    caches: HashMap<GlobalId, Cached>,
}

impl Reference {
    /// Follows a transfer that divides the experts. The reference uses its own top-k ids, and gives all of them to the
    /// host.
    fn follow_transfer(&mut self, transfer: &Transfer) {
        if let Transfer::Divide { routing, for_device, for_host, absent, .. } = transfer
            && let Some(choices) = self.buffers.get(&routing.choices.buffer).cloned()
        {
            self.buffers.insert(*for_device, Data::Dense(vec![*absent as f64; choices.numbers().len()].into()));
            self.buffers.insert(*for_host, choices);
        }
    }

    fn follow(&mut self, body: &Function, invocation: &Invocation, observer: &Observer, memory: &Memory, step: &Step) {
        for &output in &invocation.outputs {
            if let Location::Global(cache) = output {
                self.caches.entry(cache).or_default();
            }
        }
        let argument = |(ty, &location)| {
            let own = match location {
                Location::Buffer(id) => self.buffers.get(&id).cloned(),
                Location::Global(id) => self.caches.get(&id).cloned().map(Data::Cache),
            };
            own.unwrap_or_else(|| observer.read(ty, location, memory))
        };
        let arguments: Vec<Data> =
            body.types(body.params()).into_iter().zip(&invocation.inputs).map(argument).collect();
        let results = Evaluation::new(body, step, Precision::F64).finish(&arguments);
        for (&output, result) in invocation.outputs.iter().zip(results) {
            let Location::Buffer(id) = output else { continue };
            let owned = if let Data::Groups(sorted) = result {
                Data::Groups(sorted)
            } else {
                Data::Dense(result.numbers().into())
            };
            self.buffers.insert(id, owned);
        }
    }
}
