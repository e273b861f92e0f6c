//! One request's progress, and the positions in its prompt from which a later request can resume.

use std::sync::Arc;

use dsc_abi::PAGE_POSITIONS;
use dsc_runtime::{Embeddings, Hit, Result, SequenceId, Session, Snapshot, Span};

use crate::drafter::Drafter;
use crate::event::RequestId;
use crate::generation::Generation;
use crate::images::PromptImage;

/// The places at which a sequence's sliding-window KV caches (rings) are copied to a snapshot, in pages before the end
/// of its prompt's last full page. The first serves the same prompt or its next turn. The others serve the same text
/// followed by another question, short or long. Each snapshot costs tokens that prefill could otherwise skip.
const SNAPSHOT_DISTANCES: [usize; 3] = [0, 2, 8];

/// A long prompt also gets a snapshot every so many tokens, so that an interrupted prefill need not start again.
const SNAPSHOT_INTERVAL: usize = 256 * PAGE_POSITIONS;

/// A request that has a slot and a sequence in the KV cache.
pub(crate) struct Running {
    pub(crate) id: RequestId,
    pub(crate) generation: Generation,
    pub(crate) sequence: SequenceId,
    /// How many of the request's tokens are in the KV cache.
    pub(crate) length: usize,
    /// How many tokens the request had when it last started running.
    prompt_length: usize,
    /// The positions still ahead at which to take a snapshot, the nearest last.
    snapshot_positions: Vec<usize>,
    /// The images that have their embeddings, and that prefill has not passed.
    spans: Vec<Span>,
    /// The index of the first image that still needs its embeddings.
    next_image: usize,
}

impl Running {
    /// Starts a request whose `sequence` has been resumed from the prefix cache with this `hit`.
    pub(super) fn new(
        id: RequestId,
        generation: Generation,
        session: &Session,
        sequence: SequenceId,
        hit: Hit,
    ) -> Self {
        let prompt_length = generation.tokens().len();
        let mut snapshot_positions = Vec::new();
        if session.has_rings() && session.options().pools().snapshots > 0 {
            let full_pages = (prompt_length - 1) / PAGE_POSITIONS;
            snapshot_positions
                .extend(SNAPSHOT_DISTANCES.map(|distance| full_pages.saturating_sub(distance) * PAGE_POSITIONS));
            // Two prompts diverge here, so a third probably will.
            snapshot_positions.push(hit.known);
            snapshot_positions.extend((0..prompt_length).step_by(SNAPSHOT_INTERVAL));
            snapshot_positions.retain(|&position| position > hit.reused);
            snapshot_positions.sort_unstable_by(|one, other| other.cmp(one));
            snapshot_positions.dedup();
        }
        let next_image = generation.images().partition_point(|image| image.end() <= hit.reused);
        Self {
            id,
            generation,
            sequence,
            length: hit.reused,
            prompt_length,
            snapshot_positions,
            spans: Vec::new(),
            next_image,
        }
    }

    /// How many of the request's tokens are not yet in the KV cache.
    pub(super) fn unread(&self) -> usize {
        self.generation.tokens().len() - self.length
    }

    /// The most tokens that the request's next step may take. They end before an image that has no embeddings yet.
    pub(super) fn next_segment(&self) -> usize {
        let image = self.generation.images().get(self.next_image);
        let open = image.map_or(usize::MAX, |image| image.start.saturating_sub(self.length));
        self.unread().min(open)
    }

    /// The first image that has no embeddings yet, with its key, if it starts within a `chunk`.
    pub(super) fn wanted_image(&self, chunk: usize) -> Option<(blake3::Hash, &PromptImage)> {
        let image = self.generation.images().get(self.next_image).filter(|image| image.start < self.length + chunk)?;
        Some((self.generation.image_key(image), image))
    }

    /// Gives the [wanted image](Self::wanted_image) its `embeddings`.
    pub(super) fn place_image(&mut self, session: &mut Session, embeddings: Arc<Embeddings>) -> Result<()> {
        self.spans.push(Span { start: self.generation.images()[self.next_image].start, embeddings });
        self.next_image += 1;
        session.place_images(self.sequence, self.spans.clone())
    }

    /// How many more pages the request needs for the tokens that are not yet in the KV cache.
    pub(super) fn missing_pages(&self) -> usize {
        self.generation.tokens().len().div_ceil(PAGE_POSITIONS) - self.length.div_ceil(PAGE_POSITIONS)
    }

    /// Whether this request's prefill will soon let the prompt with the cache keys `other` reuse more than the `reused`
    /// tokens that it can now.
    pub(super) fn leads(&self, other: &[u32], reused: usize) -> bool {
        let next =
            self.snapshot_positions.last().copied().unwrap_or((self.length + 1).next_multiple_of(PAGE_POSITIONS));
        reused < next
            && next < self.prompt_length.min(other.len())
            && self.generation.cache_keys()[..next] == other[..next]
    }

    /// Tells the session which positions are needed next, so that prefill can skip rows that cannot affect them.
    pub(crate) fn hint_first_output(&self, session: &mut Session) {
        session.hint_first_output(self.sequence, self.generation.next_output());
        let mut ahead = self.snapshot_positions.iter().copied().rev().filter(|&position| position > self.length);
        session.plan_snapshot(self.sequence, ahead.next());
    }

    /// Cuts rejected guesses off the first `computed` positions, and only then publishes the full pages to the prefix
    /// cache.
    pub(crate) fn keep(
        &mut self,
        session: &mut Session,
        computed: usize,
        drafter: Option<&mut (dyn Drafter + 'static)>,
    ) -> Result<()> {
        // The last token has not been fed back yet, and any position from there on holds a wrong guess.
        self.length = computed.min(self.generation.tokens().len() - 1);
        if self.length < computed {
            session.truncate(self.sequence, self.length)?;
        }
        if self.spans.first().is_some_and(|span| span.end() <= self.length) {
            self.spans.retain(|span| span.end() > self.length);
            session.place_images(self.sequence, self.spans.clone())?;
        }
        let may_draft = self.length >= self.prompt_length && !self.generation.has_ended();
        if let Some(drafter) = drafter
            && !drafter.before_publishing(session, self.sequence, self.generation.tokens(), may_draft)?
        {
            return Ok(());
        }
        // A ring holds a chunk beyond its window, so it still has the window at each position of the last step.
        while let Some(position) = self.snapshot_positions.pop_if(|position| *position <= self.length) {
            session.publish(self.sequence, self.generation.cache_keys(), Some(Snapshot::At(position)))?;
        }
        let snapshot = (self.length >= self.prompt_length).then_some(Snapshot::Transient);
        session.publish(self.sequence, self.generation.cache_keys(), snapshot)
    }
}
