//! A draft model: a smaller model with the same vocabulary, in a session of its own.

use std::collections::BTreeMap;

use dsc_abi::{Entry, MAX_GUESSES};
use dsc_runtime::{Result, Segment, SequenceId, Session, Snapshot};

use super::steps::{DraftInput, guess, unfinished};
use crate::drafter::{Draft, DraftRequest, Drafter};
use crate::event::RequestId;

/// A drafter that decodes with another model. It reads a request's tokens only once guesses are wanted for it.
pub struct DraftModel {
    session: Session,
    sequences: BTreeMap<RequestId, DraftSequence>,
}

/// The draft model's sequence for a request.
struct DraftSequence {
    sequence: SequenceId,
    /// How many of the request's own tokens the sequence was given.
    known: usize,
    /// The guesses that the sequence was given after the known tokens.
    guesses: Vec<u32>,
}

impl DraftModel {
    /// Takes over `session`, which must have no open sequence.
    pub fn new(session: Session) -> Self {
        Self { session, sequences: BTreeMap::new() }
    }

    /// Feeds a request's tokens to its draft sequence, but leaves the last chunk for the step that gives the first
    /// guess.
    fn catch_up(
        &mut self,
        &DraftRequest { id: request, tokens, cache_keys, .. }: &DraftRequest<'_>,
    ) -> Result<SequenceId> {
        let Self { session, sequences } = self;
        let DraftSequence { sequence, known, guesses } = match sequences.remove(&request) {
            Some(own) => own,
            None => {
                let (sequence, hit) = session.resume(0, cache_keys)?;
                DraftSequence { sequence, known: hit.reused, guesses: Vec::new() }
            }
        };
        sequences.insert(request, DraftSequence { sequence, known: tokens.len(), guesses: Vec::new() });
        let right = guesses.iter().zip(&tokens[known..]).take_while(|(guess, token)| guess == token).count();
        // Only a step gives logits, so the last token is read again even if it was guessed. A model whose sliding
        // windows have moved on too far has to read all tokens again.
        session.truncate(sequence, (known + right).min(tokens.len() - 1)).or_else(|_| session.truncate(sequence, 0))?;
        session.publish(sequence, cache_keys, Some(Snapshot::Transient))?;
        session.hint_first_output(sequence, tokens.len() - 1);
        let chunk = session.options().limits.max_rows;
        while let Some((tokens, [_, ..])) = tokens[session.length(sequence)..].split_at_checked(chunk) {
            session.step(&[Segment { sequence, tokens, outputs: 0 }])?;
        }
        Ok(sequence)
    }

    fn draft(&mut self, requests: &[DraftRequest<'_>], drafts: &mut [Draft]) -> Result<()> {
        let mut firsts = Vec::new();
        for (index, request) in requests.iter().enumerate() {
            // A model with fewer sequences than there are requests serves those that came first.
            if self.sequences.contains_key(&request.id)
                || self.sequences.len() < self.session.options().limits.max_batch
            {
                let sequence = self.catch_up(request)?;
                let segment =
                    Segment { sequence, tokens: &request.tokens[self.session.length(sequence)..], outputs: 1 };
                firsts.push(DraftInput { index, segment, sampling: request.sampling.clone() });
            }
        }
        guess(&mut self.session, Entry::Main, &firsts, requests, drafts)?;
        loop {
            let (further, mut parts) = (unfinished(requests, drafts), Vec::new());
            for (index, tokens) in &further {
                let Some(&DraftSequence { sequence, .. }) = self.sequences.get(&requests[*index].id) else { continue };
                let segment = Segment { sequence, tokens, outputs: 1 };
                parts.push(DraftInput { index: *index, segment, sampling: requests[*index].sampling.clone() });
            }
            if parts.is_empty() {
                return Ok(());
            }
            guess(&mut self.session, Entry::Main, &parts, requests, drafts)?;
        }
    }
}

impl Drafter for DraftModel {
    fn most(&self, session: &Session, sequence: SequenceId) -> usize {
        self.session.options().limits.max_context.saturating_sub(session.length(sequence)).min(MAX_GUESSES)
    }

    fn backlog(&self, request: RequestId, cache_keys: &[u32]) -> usize {
        let held = match self.sequences.get(&request) {
            Some(own) => self.session.length(own.sequence),
            None => self.session.look_up(0, cache_keys).reused,
        };
        // Every draft starts by reading the last token.
        cache_keys.len().saturating_sub(held + 1)
    }

    fn propose(&mut self, _: &mut Session, requests: &[DraftRequest<'_>], drafts: &mut [Draft]) -> Result<()> {
        let outcome = self.draft(requests, drafts);
        for (request, draft) in requests.iter().zip(drafts).filter(|(_, draft)| !draft.guesses.is_empty()) {
            self.sequences.entry(request.id).and_modify(|own| own.guesses.clone_from(&draft.guesses));
        }
        outcome
    }

    fn retain(&mut self, is_running: &dyn Fn(RequestId) -> bool) {
        for (_, ended) in self.sequences.extract_if(.., |&request, _| !is_running(request)) {
            self.session.close(ended.sequence);
        }
    }
}
