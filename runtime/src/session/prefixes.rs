//! The prefix cache: a new sequence starts from what an earlier one computed for the same tokens.
//!
//! It works in whole pages, which sequences share. A model with rings also needs a snapshot of them at the end of the
//! last page, so it can go on only from where one was taken. Each group of ranks has a cache of its own.

use std::sync::Arc;

use super::pages::Name;
use super::{Move, Segment, SequenceId, Session, snapshots};
use crate::abi::PAGE_POSITIONS;
use crate::error::Result;
use crate::executable::Cache;

/// What the cache has of a prompt. Its last token never counts, as only a step gives logits.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hit {
    /// The tokens that need not be computed again.
    pub(crate) reused: usize,
    /// The tokens that have pages. Where this is more, a snapshot is all that is missing.
    pub(crate) known: usize,
    /// The pages of the reused tokens that open sequences hold already.
    pub(crate) held_pages: usize,
    name: Name,
}

/// For how long a snapshot is wanted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Snapshot {
    Lasting,
    /// Only until its sequence takes another, so that a long reply does not crowd out all prompts.
    Passing,
}

impl Session {
    pub(crate) fn has_rings(&self) -> bool {
        self.executable.caches.iter().any(|cache| matches!(cache, Cache::Ring { window: 2.., .. }))
    }

    pub(crate) fn look_up(&self, group: usize, prompt: &[u32]) -> Hit {
        let (pool, needs_snapshot) = (self.ledgers[group].pool(), self.has_rings());
        let (mut hit, mut name, mut held_pages) = (Hit::default(), Name::default(), 0);
        for tokens in prompt[..prompt.len().saturating_sub(1)].chunks_exact(PAGE_POSITIONS) {
            name = name.then(tokens);
            let Some(page) = pool.find(name) else { break };
            hit.known += PAGE_POSITIONS;
            held_pages += usize::from(pool.is_held(page));
            if !needs_snapshot || self.snapshots[group].find(name).is_some() {
                hit = Hit { reused: hit.known, held_pages, name, ..hit };
            }
        }
        hit
    }

    /// Starts a sequence that holds as much of `prompt` as the cache has.
    pub(crate) fn resume(&mut self, group: usize, prompt: &[u32]) -> Result<(SequenceId, Hit)> {
        let (hit, sequence) = (self.look_up(group, prompt), self.open_in(group)?);
        let executable = Arc::clone(&self.executable);
        self.ledgers[group].adopt(sequence, &prompt[..hit.reused]);
        if let Some(place) = self.snapshots[group].find(hit.name) {
            self.snapshots[group].record_use(place, hit.name);
            // The rings hold nothing from before this window.
            self.ledgers[group].history_mut(sequence).record_skip(0, hit.reused);
            let (slots, slot) = (self.options.limits.max_batch, self.ledgers[group].slot(sequence));
            let moves = snapshots::moves(&executable.caches, slots, slot, place, hit.reused);
            self.copy(group, moves.map(Move::reversed)).inspect_err(|_| self.close(sequence))?;
        }
        Ok((sequence, hit))
    }

    /// Offers the full pages of a sequence to later ones. `tokens` must start with those that it holds.
    ///
    /// A `snapshot` is taken only at the end of a page, and only if no rows were skipped that the next token needs.
    pub(crate) fn remember(&mut self, sequence: SequenceId, tokens: &[u32], snapshot: Option<Snapshot>) -> Result<()> {
        if self.options.shared.is_none() {
            return Ok(());
        }
        let (group, executable) = (sequence.group(), Arc::clone(&self.executable));
        let (name, length) = (self.ledgers[group].publish(sequence, tokens), self.length(sequence));
        let can_go_on = || self.ledgers[group].history(sequence).check_cut(length, &self.executable.caches).is_ok();
        if snapshot.is_none()
            || length == 0
            || !length.is_multiple_of(PAGE_POSITIONS)
            || !self.has_rings()
            || !can_go_on()
        {
            return Ok(());
        }
        if let Some(place) = self.snapshots[group].find(name) {
            self.snapshots[group].record_use(place, name);
            return Ok(());
        }
        let passing = (snapshot == Some(Snapshot::Passing)).then_some(name);
        if let Some(outdated) = self.ledgers[group].replace_passing(sequence, passing) {
            self.snapshots[group].forget(outdated);
        }
        let Some(place) = self.snapshots[group].vacate() else { return Ok(()) };
        let (slots, slot) = (self.options.limits.max_batch, self.ledgers[group].slot(sequence));
        self.copy(group, snapshots::moves(&executable.caches, slots, slot, place, length))?;
        self.snapshots[group].record_use(place, name);
        Ok(())
    }

    /// The pages that no sequence holds.
    pub(crate) fn free_pages(&self, group: usize) -> usize {
        self.ledgers[group].pool().free()
    }

    /// The free pages that hold a prefix.
    pub(crate) fn cached_pages(&self, group: usize) -> usize {
        self.ledgers[group].pool().idle()
    }

    /// Whether there are pages for a step of these segments.
    pub(crate) fn has_pages_for(&self, group: usize, segments: &[Segment<'_>]) -> bool {
        self.ledgers[group].check_pages(segments).is_ok()
    }

    /// Copies within the caches of a group.
    fn copy(&mut self, group: usize, moves: impl Iterator<Item = Move>) -> Result<()> {
        let Some(peers) = &self.peers else { return self.device.copy(moves) };
        let moves: Vec<Move> = moves.collect();
        peers.copy(group, &moves)?;
        let copied = if group == 0 { self.device.copy(moves.into_iter()) } else { Ok(()) };
        self.shared_fate(copied)
    }
}
