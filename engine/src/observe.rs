//! Runs the steps whose logits, and perhaps whose residual stream, are shown to an observer.

use std::ops::ControlFlow;
use std::sync::Arc;

use dsc_abi::executable::BufferId;
use dsc_runtime::{Memory, Result, Sample, Sampler, Sampling, Segment, Session};

/// Receives what a model computes at every position of an [observed](crate::Generation::observed) prompt, in order of
/// position. A `Break` cancels the request.
pub trait Observer {
    /// Whether [`Self::layer`] is to be called, which slows a step.
    fn reads_layers(&self) -> bool;

    /// Receives whole rows of the residual state after a layer.
    fn layer(&mut self, layer: usize, rows: &[f32]) -> ControlFlow<()>;

    /// Receives whole rows of logits.
    fn logits(&mut self, rows: &[f32]) -> ControlFlow<()>;
}

/// Takes a step of one `segment`, all of whose tokens are outputs. Gives no samples if the observer breaks off.
///
/// The logits come to the host anyway, so they are sampled there, which gives the tokens that any back end would.
pub(crate) fn step(
    session: &mut Session,
    segment: Segment<'_>,
    rows: &[Sampling],
    observer: &mut dyn Observer,
) -> Result<Option<Vec<Sample>>> {
    let (start, vocabulary) = (session.length(segment.sequence), session.executable().vocabulary);
    let copied;
    let logits = match observer.reads_layers() {
        true => {
            copied = step_by_layers(session, segment, observer)?;
            copied.as_deref()
        }
        false => Some(session.step(&[segment])?),
    };
    let Some(logits) = logits.filter(|logits| observer.logits(logits).is_continue()) else { return Ok(None) };
    let (mut sampler, rows) = (Sampler::default(), logits.chunks(vocabulary).zip(rows).zip(start..));
    rows.map(|((logits, row), position)| Ok(sampler.sample(logits, row, position)?)).collect::<Result<_>>().map(Some)
}

/// Returns the logits, unless the observer breaks off. Every token is an output, so every layer has a row for each.
fn step_by_layers(
    session: &mut Session,
    segment: Segment<'_>,
    observer: &mut dyn Observer,
) -> Result<Option<Vec<f32>>> {
    let executable = Arc::clone(session.executable());
    let index = executable.plan_for(segment.tokens.len());
    let (plan, mut logits, mut flow) = (&executable.plans[index], None, ControlFlow::Continue(()));
    session.step_observed(index, &[segment], &mut |launch, memory: &Memory| {
        let just_written = |id: BufferId| -> Option<Vec<f32>> {
            let buffer = Some(&plan.buffers[id.0]).filter(|buffer| *buffer.live.start() == launch)?;
            Some(buffer.read(memory.arena(), segment.tokens.len())?.into_iter().map(|number| number as f32).collect())
        };
        logits = logits.take().or_else(|| just_written(plan.output?));
        let mut layers = plan.layers.iter().enumerate().filter_map(|(layer, &id)| Some((layer, just_written(id)?)));
        flow = layers.try_for_each(|(layer, rows)| observer.layer(layer, &rows));
        flow
    })?;
    Ok(logits.filter(|_| flow.is_continue()))
}
