//! Runs DSpark, a drafter that guesses a whole block of tokens in one step. [`NativeDrafter::Dspark`] describes its
//! protocol.

use dsc_abi::{Entry, MAX_GUESSES, NativeDrafter};
use dsc_runtime::{Result, Sampling, Segment, SequenceId, Session};

use super::steps::{DraftInput, guess, packed, unfinished};
use crate::drafter::{Draft, DraftRequest, Drafter};

pub(super) struct Dspark {
    /// The number of slots in a block.
    pub(super) block: usize,
    /// The token id that fills every slot but the first.
    pub(super) noise: u32,
}

impl Drafter for Dspark {
    /// The slots of a block see each other, so a shorter block would give other guesses.
    fn most(&self, session: &Session, sequence: SequenceId) -> usize {
        let limits = session.options().limits;
        let room = limits.max_outputs.min(limits.max_context - session.length(sequence));
        if self.block <= room { self.block.min(MAX_GUESSES) } else { 0 }
    }

    fn propose(&mut self, session: &mut Session, requests: &[DraftRequest<'_>], drafts: &mut [Draft]) -> Result<()> {
        let rewind = |session: &mut Session| requests.iter().for_each(|request| session.end_draft(request.sequence));
        rewind(session);
        let ran = self.run_blocks(session, requests);
        rewind(session);
        let outcome = ran.and_then(|()| read_slots(session, requests, drafts));
        rewind(session);
        outcome
    }
}

impl Dspark {
    fn run_blocks(&self, session: &mut Session, requests: &[DraftRequest<'_>]) -> Result<()> {
        let block = |request: &DraftRequest<'_>| {
            [&request.tokens[request.tokens.len() - 1..], &vec![self.noise; self.block - 1]].concat()
        };
        let blocks: Vec<Vec<u32>> = requests.iter().map(block).collect();
        let segments = requests.iter().zip(&blocks);
        let segments = Vec::from_iter(segments.map(|(request, tokens)| Segment {
            sequence: request.sequence,
            tokens,
            outputs: self.block,
        }));
        for step in packed(&segments, session.options().limits) {
            // These samples lack the Markov term and are not used. Asking for them keeps the logits on their device.
            let rows = vec![Sampling::default(); step.len() * self.block];
            session.step_entry_sampling(Entry::Draft, &segments[step], &rows)?;
        }
        Ok(())
    }
}

/// Turns the slots of each block into guesses, each of which depends on the one before.
fn read_slots(session: &mut Session, requests: &[DraftRequest<'_>], drafts: &mut [Draft]) -> Result<()> {
    loop {
        let (further, mut parts) = (unfinished(requests, drafts), Vec::new());
        for (index, tokens) in &further {
            let DraftRequest { sequence, ref sampling, .. } = requests[*index];
            parts.push(DraftInput {
                index: *index,
                segment: Segment { sequence, tokens, outputs: 1 },
                sampling: sampling.clone(),
            });
        }
        if parts.is_empty() {
            break;
        }
        guess(session, Entry::DraftHead, &parts, requests, drafts)?;
    }
    for (request, draft) in requests.iter().zip(drafts) {
        let first = session.length(request.sequence);
        let logits = session.read_entries(request.sequence, NativeDrafter::CONFIDENCE, first..first + request.count)?;
        // A NaN becomes no confidence at all.
        draft.confidences = logits.into_iter().map(|logit| (1.0 + f64::from(-logit).exp()).recip().max(0.0)).collect();
    }
    Ok(())
}
