//! A draft model: a smaller model with the same vocabulary, in a session of its own.

use std::collections::BTreeMap;

use dsc_abi::{Entry, MAX_GUESSES};
use dsc_runtime::{Result, Segment, SequenceId, Session, Snapshot};

use super::steps::{Part, guess, unfinished};
use super::{Ask, Draft, Drafter};
use crate::event::RequestId;

/// Guesses by decoding with another model. That reads a request's tokens only once guesses are wanted for it.
pub struct DraftModel {
    session: Session,
    shadows: BTreeMap<RequestId, Shadow>,
}

/// The draft model's sequence for a request.
struct Shadow {
    sequence: SequenceId,
    /// How many of the request's own tokens the sequence was given.
    known: usize,
    /// The guesses that followed those.
    guesses: Vec<u32>,
}

impl DraftModel {
    /// Takes over `session`, which must have no open sequence.
    pub fn new(session: Session) -> Self {
        Self { session, shadows: BTreeMap::new() }
    }

    /// Makes the shadow of a request hold its tokens, but for as many of the last as one step takes.
    fn catch_up(&mut self, &Ask { request, tokens, cache_keys, .. }: &Ask<'_>) -> Result<SequenceId> {
        let Self { session, shadows } = self;
        let Shadow { sequence, known, guesses } = match shadows.remove(&request) {
            Some(shadow) => shadow,
            None => {
                let (sequence, hit) = session.resume(0, cache_keys)?;
                Shadow { sequence, known: hit.reused, guesses: Vec::new() }
            }
        };
        shadows.insert(request, Shadow { sequence, known: tokens.len(), guesses: Vec::new() });
        let right = guesses.iter().zip(&tokens[known..]).take_while(|(guess, token)| guess == token).count();
        // Only a step gives logits, so the last token is read again even if it was guessed. A model whose sliding
        // windows have moved on too far has to read all tokens again.
        session.truncate(sequence, (known + right).min(tokens.len() - 1)).or_else(|_| session.truncate(sequence, 0))?;
        session.publish(sequence, cache_keys, Some(Snapshot::Passing))?;
        session.hint_first_output(sequence, tokens.len() - 1);
        let chunk = session.options().limits.max_rows;
        while let Some((tokens, [_, ..])) = tokens[session.length(sequence)..].split_at_checked(chunk) {
            session.step(&[Segment { sequence, tokens, outputs: 0 }])?;
        }
        Ok(sequence)
    }

    fn draft(&mut self, asks: &[Ask<'_>], drafts: &mut [Draft]) -> Result<()> {
        let mut firsts = Vec::new();
        for (index, ask) in asks.iter().enumerate() {
            // A model with fewer sequences than there are requests serves those that came first.
            if self.shadows.contains_key(&ask.request) || self.shadows.len() < self.session.options().limits.max_batch {
                let sequence = self.catch_up(ask)?;
                let segment = Segment { sequence, tokens: &ask.tokens[self.session.length(sequence)..], outputs: 1 };
                firsts.push(Part { index, segment, sampling: ask.sampling.clone() });
            }
        }
        guess(&mut self.session, Entry::Main, &firsts, asks, drafts)?;
        loop {
            let (further, mut parts) = (unfinished(asks, drafts), Vec::new());
            for (index, tokens) in &further {
                let Some(&Shadow { sequence, .. }) = self.shadows.get(&asks[*index].request) else { continue };
                let segment = Segment { sequence, tokens, outputs: 1 };
                parts.push(Part { index: *index, segment, sampling: asks[*index].sampling.clone() });
            }
            if parts.is_empty() {
                return Ok(());
            }
            guess(&mut self.session, Entry::Main, &parts, asks, drafts)?;
        }
    }
}

impl Drafter for DraftModel {
    fn most(&self, session: &Session, sequence: SequenceId) -> usize {
        self.session.options().limits.max_context.saturating_sub(session.length(sequence)).min(MAX_GUESSES)
    }

    fn backlog(&self, request: RequestId, cache_keys: &[u32]) -> usize {
        let held = match self.shadows.get(&request) {
            Some(shadow) => self.session.length(shadow.sequence),
            None => self.session.look_up(0, cache_keys).reused,
        };
        // Every draft starts by reading the last token.
        cache_keys.len().saturating_sub(held + 1)
    }

    fn propose(&mut self, _: &mut Session, asks: &[Ask<'_>], drafts: &mut [Draft]) -> Result<()> {
        let outcome = self.draft(asks, drafts);
        for (ask, draft) in asks.iter().zip(drafts).filter(|(_, draft)| !draft.guesses.is_empty()) {
            self.shadows.entry(ask.request).and_modify(|shadow| shadow.guesses.clone_from(&draft.guesses));
        }
        outcome
    }

    fn retain(&mut self, is_running: &dyn Fn(RequestId) -> bool) {
        for (_, ended) in self.shadows.extract_if(.., |&request, _| !is_running(request)) {
            self.session.close(ended.sequence);
        }
    }
}
