//! Reads the residual stream after each layer out of a running step.

use std::ops::ControlFlow;
use std::sync::Arc;

use dsc_abi::executable::BufferId;
use dsc_runtime::{Memory, Segment, SequenceId, Session};

use crate::{LayerSink, Result};

pub(crate) struct LayerReader<'a> {
    sink: LayerSink<'a>,
    logits: Vec<f32>,
}

impl<'a> LayerReader<'a> {
    pub(crate) fn new(sink: LayerSink<'a>) -> Self {
        Self { sink, logits: Vec::new() }
    }

    /// Takes a step and returns its logits. Every token is an output, so every layer has a row for every token.
    pub(crate) fn step(&mut self, session: &mut Session, sequence: SequenceId, tokens: &[u32]) -> Result<&[f32]> {
        let (Self { sink, logits }, executable) = (self, Arc::clone(session.executable()));
        let index = executable.plan_for(tokens.len());
        let plan = &executable.plans[index];
        let mut read = |launch, memory: &Memory| -> Result<()> {
            let just_written = |id: BufferId| -> Option<Vec<f32>> {
                let buffer = Some(&plan.buffers[id.0]).filter(|buffer| *buffer.live.start() == launch)?;
                Some(buffer.read(memory.arena(), tokens.len())?.into_iter().map(|number| number as f32).collect())
            };
            for (layer, &id) in plan.layers.iter().enumerate() {
                just_written(id).map_or(Ok(()), |rows| sink(layer, &rows))?;
            }
            if let Some(rows) = just_written(plan.output) {
                *logits = rows;
            }
            Ok(())
        };
        let (segment, mut outcome) = (Segment { sequence, tokens, outputs: tokens.len() }, Ok(()));
        session.step_observed(index, &[segment], &mut |launch, memory| {
            outcome = read(launch, memory);
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        outcome.map(|()| &logits[..])
    }
}
