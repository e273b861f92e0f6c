//! Runs a multi-token prediction (MTP) layer: see [`NativeDrafter::Mtp`].
//!
//! The layer needs a cache entry for every position, made from the main model's state there. Those states wait in a
//! ring, so the entries are made as late as can be: for a draft, before the ring wraps, or before their page is
//! published. A reply that gets no guesses therefore pays for one short step per page.

use dsc_abi::{Entry, MAX_GUESSES, NativeDrafter, PAGE_POSITIONS};
use dsc_runtime::{Result, Sampling, Segment, SequenceId, Session};

use super::steps::{DraftInput, guess, unfinished};
use crate::drafter::{Draft, DraftRequest, Drafter};

pub(super) struct Mtp;

impl Drafter for Mtp {
    /// The first guess comes from the layer's entry for the sequence's last position, so there is no draft if that
    /// entry has been made already.
    fn most(&self, session: &Session, sequence: SequenceId) -> usize {
        if session.draft_position(sequence) < session.length(sequence) { MAX_GUESSES } else { 0 }
    }

    fn propose(&mut self, session: &mut Session, requests: &[DraftRequest<'_>], drafts: &mut [Draft]) -> Result<()> {
        let outcome = draft(session, requests, drafts);
        // Rows that were made from the layer's own states are provisional, even those whose guesses will be accepted.
        requests.iter().for_each(|request| session.end_draft(request.sequence));
        outcome
    }

    fn before_step(&mut self, session: &mut Session, sequence: SequenceId, tokens: &[u32], rows: usize) -> Result<()> {
        let length = session.length(sequence);
        let would_wrap = length + rows - session.draft_position(sequence) > session.options().limits.max_rows;
        if would_wrap { catch_up(session, sequence, tokens, length) } else { Ok(()) }
    }

    fn before_publishing(
        &mut self,
        session: &mut Session,
        sequence: SequenceId,
        tokens: &[u32],
        may_draft: bool,
    ) -> Result<bool> {
        let length = session.length(sequence);
        let end = if may_draft { length / PAGE_POSITIONS * PAGE_POSITIONS } else { length };
        // The next draft needs the last row, so a page that ends with that row waits for a step.
        if session.options().shared.is_none() || may_draft && end == length {
            return Ok(false);
        }
        catch_up(session, sequence, tokens, end).map(|()| true)
    }
}

fn draft(session: &mut Session, requests: &[DraftRequest<'_>], drafts: &mut [Draft]) -> Result<()> {
    // The layer runs one position before the row that will verify its guess, so it cannot share that row's noise.
    let mut firsts = Vec::new();
    for (index, &DraftRequest { sequence, tokens, .. }) in requests.iter().enumerate() {
        let segment = Segment { sequence, tokens: &tokens[session.draft_position(sequence) + 1..], outputs: 1 };
        firsts.push(DraftInput { index, segment, sampling: Sampling::default() });
    }
    guess(session, Entry::Draft, &firsts, requests, drafts)?;
    loop {
        let further = unfinished(requests, drafts);
        if further.is_empty() {
            return Ok(());
        }
        let mut parts = Vec::new();
        for (index, tokens) in &further {
            let (sequence, sampling) = (requests[*index].sequence, Sampling::default());
            let position = session.draft_position(sequence);
            session.copy_entry(
                sequence,
                (NativeDrafter::NEXT_STATE, position - 1),
                (NativeDrafter::STATE, position),
            )?;
            parts.push(DraftInput { index: *index, segment: Segment { sequence, tokens, outputs: 1 }, sampling });
        }
        guess(session, Entry::Draft, &parts, requests, drafts)?;
    }
}

/// Makes the cache entries of the positions before `end`. Each takes the token after its position.
fn catch_up(session: &mut Session, sequence: SequenceId, tokens: &[u32], end: usize) -> Result<()> {
    let start = session.draft_position(sequence);
    if start >= end {
        return Ok(());
    }
    session.step_entry(Entry::Draft, &[Segment { sequence, tokens: &tokens[start + 1..=end], outputs: 0 }]).map(drop)
}
