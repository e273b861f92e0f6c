//! Reads the residual state after each layer out of a running step.

use std::ops::ControlFlow;

use dsc_ir::{Program, Type};
use dsc_passes::{Buffer, Planned};
use dsc_runtime::{Memory, Segment, SequenceId, Session};

use crate::{Compiled, LayerSink, Result, compile};

pub(crate) struct LayerReader<'a> {
    program: Program,
    planned: Planned,
    sink: LayerSink<'a>,
    logits: Vec<f32>,
}

impl<'a> LayerReader<'a> {
    pub(crate) fn new(compiled: &Compiled, sink: LayerSink<'a>) -> Result<Self> {
        let program = compiled.definition().program();
        let planned = compile::plan_behind(compiled.executable(), &program, compiled.definition().compile_options())?;
        Ok(Self { program, planned, sink, logits: Vec::new() })
    }

    /// Takes a step and returns its logits. All are wanted, so every layer has a row for every token.
    pub(crate) fn step(&mut self, session: &mut Session, sequence: SequenceId, tokens: &[u32]) -> Result<&[f32]> {
        let Self { program, planned, sink, logits } = self;
        let index = session.executable().plan_for(tokens.len());
        let plan = &planned.plans[index];
        let mut read = |launch, memory: &Memory| -> Result<()> {
            let fresh = |operand, buffer: &Buffer| {
                let ty = program.type_of(operand).expect("a verified program");
                (*buffer.live.start() == launch)
                    .then(|| numbers(ty, tokens.len(), &memory.arena()[buffer.bytes.clone()]))
            };
            for (layer, (&state, id)) in program.layers.iter().zip(&plan.layers).enumerate() {
                fresh(state, &plan.buffers[id.0]).map_or(Ok(()), |rows| sink(layer, &rows))?;
            }
            if let Some(rows) = fresh(program.output, &plan.buffers[plan.output.0]) {
                *logits = rows;
            }
            Ok(())
        };
        let mut outcome = Ok(());
        session.step_observed(
            index,
            &[Segment { sequence, tokens, wanted: tokens.len() }],
            &mut |launch, memory| {
                outcome = read(launch, memory);
                if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            },
        )?;
        outcome.map(|()| &logits[..])
    }
}

fn numbers(ty: &Type, rows: usize, buffer: &[u8]) -> Vec<f32> {
    let rows = buffer.chunks(ty.bytes()).take(rows);
    rows.flat_map(|row| ty.format.decode(row)).map(|number| number as f32).collect()
}
