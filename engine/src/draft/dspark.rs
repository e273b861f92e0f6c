//! Runs DSpark, a drafter that guesses a whole block of tokens in one step. [`NativeDrafter::Dspark`] describes its
//! protocol.

use dsc_abi::{Entry, MAX_GUESSES, NativeDrafter};
use dsc_runtime::{Result, Sampling, Segment, SequenceId, Session};

use super::steps::{DraftInput, guess, packed, unfinished};
use crate::drafter::{Ask, Draft, Drafter};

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

    fn propose(&mut self, session: &mut Session, asks: &[Ask<'_>], drafts: &mut [Draft]) -> Result<()> {
        let rewind = |session: &mut Session| asks.iter().for_each(|ask| session.end_draft(ask.sequence));
        rewind(session);
        let ran = self.run_blocks(session, asks);
        rewind(session);
        let outcome = ran.and_then(|()| read_slots(session, asks, drafts));
        rewind(session);
        outcome
    }
}

impl Dspark {
    fn run_blocks(&self, session: &mut Session, asks: &[Ask<'_>]) -> Result<()> {
        let block = |ask: &Ask<'_>| [&ask.tokens[ask.tokens.len() - 1..], &vec![self.noise; self.block - 1]].concat();
        let blocks: Vec<Vec<u32>> = asks.iter().map(block).collect();
        let segments = asks.iter().zip(&blocks);
        let segments = Vec::from_iter(segments.map(|(ask, tokens)| Segment {
            sequence: ask.sequence,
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
fn read_slots(session: &mut Session, asks: &[Ask<'_>], drafts: &mut [Draft]) -> Result<()> {
    loop {
        let (further, mut parts) = (unfinished(asks, drafts), Vec::new());
        for (index, tokens) in &further {
            let Ask { sequence, ref sampling, .. } = asks[*index];
            parts.push(DraftInput {
                index: *index,
                segment: Segment { sequence, tokens, outputs: 1 },
                sampling: sampling.clone(),
            });
        }
        if parts.is_empty() {
            break;
        }
        guess(session, Entry::DraftHead, &parts, asks, drafts)?;
    }
    for (ask, draft) in asks.iter().zip(drafts) {
        let first = session.length(ask.sequence);
        let logits = session.read_entries(ask.sequence, NativeDrafter::CONFIDENCE, first..first + ask.count)?;
        // A NaN becomes no confidence at all.
        draft.confidences = logits.into_iter().map(|logit| (1.0 + f64::from(-logit).exp()).recip().max(0.0)).collect();
    }
    Ok(())
}
