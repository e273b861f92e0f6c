//! The items of a step's batch.

use dsc_runtime::Segment;

use super::Running;

/// The tokens that one running request has in a step.
#[derive(Clone)]
pub(crate) struct BatchItem {
    /// The request's index in [`Scheduler::running`](super::Scheduler::running).
    pub(crate) index: usize,
    /// The request's own tokens, and then any guesses.
    pub(crate) tokens: Vec<u32>,
    /// How many of the last tokens need logits.
    pub(crate) outputs: usize,
    /// Whether the item is a decode step, which feeds back one token of the reply, so that guesses can follow it.
    pub(crate) is_round: bool,
    /// The logits that the guesses were drawn from, if the request has asked for them.
    pub(crate) draft_logits: Vec<f32>,
    guesses: usize,
}

impl BatchItem {
    /// Takes up to `rows` of a request's unread tokens, with at most `most_outputs` outputs among them.
    pub(super) fn new(index: usize, running: &Running, rows: usize, most_outputs: usize) -> Self {
        let first_output = running.generation.next_output();
        let end = (running.length + rows).min(first_output + most_outputs);
        let tokens = running.generation.tokens()[running.length..end].to_vec();
        let is_round = running.unread() == 1 && running.length >= running.generation.prompt_length();
        Self {
            index,
            tokens,
            outputs: end.saturating_sub(first_output),
            is_round,
            draft_logits: Vec::new(),
            guesses: 0,
        }
    }

    pub(crate) fn guesses(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.guesses..]
    }

    pub(crate) fn add_guesses(&mut self, guesses: impl Iterator<Item = u32>) {
        for guess in guesses {
            self.tokens.push(guess);
            (self.outputs, self.guesses) = (self.outputs + 1, self.guesses + 1);
        }
    }

    /// Drops so many of the last guesses.
    pub(crate) fn drop_guesses(&mut self, count: usize) {
        self.tokens.truncate(self.tokens.len() - count);
        (self.outputs, self.guesses) = (self.outputs - count, self.guesses - count);
    }

    pub(crate) fn without_guesses(&self) -> Self {
        let mut item = self.clone();
        item.drop_guesses(self.guesses);
        item
    }

    pub(crate) fn segment(&self, running: &[Running]) -> Segment<'_> {
        Segment { sequence: running[self.index].sequence, tokens: &self.tokens, outputs: self.outputs }
    }
}
