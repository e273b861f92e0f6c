//! One request's progress, and the positions in its prompt from which a later request can resume.

use dsc_abi::PAGE_POSITIONS;

use super::Client;
use crate::error::{Error, Result};
use crate::session::{Segment, SequenceId, Session, Snapshot};

/// Where snapshots of the rings are taken, in pages before the end of a prompt's last full page. They serve the same
/// prompt or its next turn, and the same text with another question, short or long. Each costs a step of its own, and
/// rows that could otherwise be skipped.
const SNAPSHOT_DISTANCES: [usize; 3] = [0, 2, 8];

/// A long prompt also gets a snapshot every so many tokens, so that an interrupted prefill need not start again.
const WAYPOINT_TOKENS: usize = 256 * PAGE_POSITIONS;

pub(super) struct Request<C> {
    pub(super) client: C,
    /// The prompt, and then the reply so far.
    pub(super) tokens: Vec<u32>,
    pub(super) arrival: u64,
    pub(super) has_started: bool,
}

pub(super) struct Running<C> {
    pub(super) request: Request<C>,
    pub(super) sequence: SequenceId,
    /// How many of the request's tokens are in the KV cache.
    pub(super) length: usize,
    pub(super) has_ended: bool,
    /// How many tokens the request had when it last started running.
    prompt_length: usize,
    /// The positions still ahead at which to take a snapshot, the nearest last.
    marks: Vec<usize>,
}

impl<C: Client> Running<C> {
    /// Opens a sequence for `request`, resuming from the prefix cache. There must be a free slot. If this fails all the
    /// same, the client is told.
    pub(super) fn start(mut request: Request<C>, session: &mut Session, group: usize) -> Option<Self> {
        let (sequence, hit) =
            session.resume(group, &request.tokens).map_err(|error| request.client.fail(error)).ok()?;
        if !std::mem::replace(&mut request.has_started, true) {
            request.client.start(hit.reused);
        }
        let prompt_length = request.tokens.len();
        let mut marks = Vec::new();
        if session.has_rings() && session.options().pools().snapshots > 0 {
            let full_pages = (prompt_length - 1) / PAGE_POSITIONS;
            marks.extend(SNAPSHOT_DISTANCES.map(|distance| full_pages.saturating_sub(distance) * PAGE_POSITIONS));
            // Two prompts diverge here, so a third probably will.
            marks.push(hit.known);
            marks.extend((0..prompt_length).step_by(WAYPOINT_TOKENS));
            marks.retain(|&mark| mark > hit.reused);
            marks.sort_unstable_by(|one, other| other.cmp(one));
            marks.dedup();
        }
        Some(Self { request, sequence, length: hit.reused, has_ended: false, prompt_length, marks })
    }

    pub(super) fn unread(&self) -> usize {
        self.request.tokens.len() - self.length
    }

    /// The most tokens that its next step may take.
    pub(super) fn next_segment(&self) -> usize {
        self.marks.last().map_or(self.unread(), |mark| mark - self.length)
    }

    /// How many more pages the request needs for the tokens that are not yet in the KV cache.
    pub(super) fn missing_pages(&self) -> usize {
        self.request.tokens.len().div_ceil(PAGE_POSITIONS) - self.length.div_ceil(PAGE_POSITIONS)
    }

    /// Whether this request's prefill will soon let the prompt `other` reuse more than the `reused` tokens that it can
    /// now.
    pub(super) fn leads(&self, other: &[u32], reused: usize) -> bool {
        let next = self.marks.last().copied().unwrap_or((self.length + 1).next_multiple_of(PAGE_POSITIONS));
        reused < next && next < self.prompt_length.min(other.len()) && self.request.tokens[..next] == other[..next]
    }

    /// Tells the session which position is needed next, so that prefill can skip rows that cannot affect it. A snapshot
    /// needs the same rows as an output at its position would.
    pub(super) fn hint_first_output(&self, session: &mut Session) {
        session.hint_first_output(self.sequence, self.marks.last().copied().unwrap_or(self.request.tokens.len() - 1));
    }

    pub(super) fn segment(&self, rows: usize) -> Segment<'_> {
        let tokens = &self.request.tokens[self.length..][..rows];
        Segment { sequence: self.sequence, tokens, outputs: usize::from(rows == self.unread()) }
    }

    pub(super) fn choose(&mut self, logits: &[f32]) {
        match self.request.client.choose(logits) {
            Some(token) => self.request.tokens.push(token),
            None => self.has_ended = true,
        }
    }

    /// Gives the prefix cache what the latest step has added.
    pub(super) fn remember(&mut self, session: &mut Session) -> Result<()> {
        let snapshot = match self.marks.pop_if(|mark| *mark == self.length) {
            Some(_) => Some(Snapshot::Lasting),
            None => (self.length >= self.prompt_length).then_some(Snapshot::Passing),
        };
        session.remember(self.sequence, &self.request.tokens, snapshot)
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.request.client.fail(error);
        self.has_ended = true;
    }
}
