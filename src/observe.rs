//! Callbacks that see what a model computes for a prompt.

use std::ops::ControlFlow;

use dsc_engine::Observer;

use crate::{Error, Result};

/// Receives whole rows of logits, in order of position.
pub type LogitsSink<'a> = &'a mut dyn FnMut(&[f32]) -> Result<()>;

/// Receives the number of a layer and whole rows of the residual state after it, in order of position.
pub type LayerSink<'a> = &'a mut dyn FnMut(usize, &[f32]) -> Result<()>;

/// Callbacks that receive what a model computes at every position of a prompt.
#[derive(Default)]
pub struct Sinks<'a> {
    /// Receives the logits. Each row has [`Engine::vocabulary`](crate::Engine::vocabulary) numbers.
    pub logits: Option<LogitsSink<'a>>,
    /// Receives the residual state after each layer. Each row is one token's state, flattened.
    pub layers: Option<LayerSink<'a>>,
}

/// The observer that calls a user's [`Sinks`]. If a sink fails, it stops the request and keeps the error.
pub(crate) struct Feeder<'a> {
    pub(crate) sinks: Sinks<'a>,
    pub(crate) error: Option<Error>,
}

impl Feeder<'_> {
    fn note(&mut self, outcome: Option<Result<()>>) -> ControlFlow<()> {
        self.error = outcome.and_then(Result::err);
        if self.error.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl Observer for Feeder<'_> {
    fn reads_layers(&self) -> bool {
        self.sinks.layers.is_some()
    }

    fn layer(&mut self, layer: usize, rows: &[f32]) -> ControlFlow<()> {
        let outcome = self.sinks.layers.as_mut().map(|sink| sink(layer, rows));
        self.note(outcome)
    }

    fn logits(&mut self, rows: &[f32]) -> ControlFlow<()> {
        let outcome = self.sinks.logits.as_mut().map(|sink| sink(rows));
        self.note(outcome)
    }
}
