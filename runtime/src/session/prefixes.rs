//! The prefix cache: a new sequence starts from what an earlier one computed for the same tokens.
//!
//! It works in whole pages, which sequences share. A model with rings (sliding-window KV caches) also needs a snapshot
//! of them at the end of the last page, so it can go on only from where one was taken. Each group of ranks has a cache
//! of its own.

use std::sync::Arc;

use dsc_abi::executable::Cache;
use dsc_abi::{Entry, NativeDrafter, PAGE_POSITIONS};

use super::Session;
use crate::error::Result;
use crate::kv::{BlockHash, Move, Segment, SequenceId, snapshots};

/// The result of looking up a prompt in the prefix cache. The prompt's last token never counts as cached, as only a
/// step gives logits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hit {
    /// The number of tokens that need not be computed again.
    pub reused: usize,
    /// The number of tokens whose pages are cached. Where this exceeds `reused`, only a snapshot is missing.
    pub known: usize,
    /// How many of the reused tokens' pages are held by open sequences already.
    pub held_pages: usize,
    hash: BlockHash,
}

/// Where a snapshot is taken, and how long it is kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Snapshot {
    /// At the end of a page, which may lie anywhere in the sequence's last step. See [`Session::plan_snapshot`].
    At(usize),
    /// At the end of the last full page. It is kept only until its sequence takes another, so that a long reply does not
    /// crowd out all prompts.
    Transient,
}

impl Session {
    /// Whether the model has sliding windows, so that a sequence can go on only from a snapshot.
    pub fn has_rings(&self) -> bool {
        self.executable.caches.iter().any(|cache| matches!(cache, Cache::Ring { window: 2.., .. }))
    }

    /// Looks up how much of `prompt` the prefix cache of a group has.
    pub fn look_up(&self, group: usize, prompt: &[u32]) -> Hit {
        let (pool, needs_snapshot) = (self.kv_managers[group].pool(), self.has_rings());
        let (mut hit, mut hash, mut held_pages) = (Hit::default(), BlockHash::default(), 0);
        for tokens in self.page_keys(prompt).take(prompt.len().saturating_sub(1) / PAGE_POSITIONS) {
            hash = hash.then(tokens);
            let Some(page) = pool.find(hash) else { break };
            hit.known += PAGE_POSITIONS;
            held_pages += usize::from(pool.is_held(page));
            if !needs_snapshot || self.snapshots[group].find(hash).is_some() {
                hit = Hit { reused: hit.known, held_pages, hash, ..hit };
            }
        }
        hit
    }

    /// Starts a sequence that holds as much of `prompt` as the prefix cache has.
    pub fn resume(&mut self, group: usize, prompt: &[u32]) -> Result<(SequenceId, Hit)> {
        let (hit, sequence) = (self.look_up(group, prompt), self.open_in(group)?);
        let executable = Arc::clone(&self.executable);
        let keys = self.page_keys(prompt);
        self.kv_managers[group].adopt(sequence, hit.reused / PAGE_POSITIONS, keys);
        if let Some(place) = self.snapshots[group].find(hit.hash) {
            self.snapshots[group].record_use(place, hit.hash);
            // The rings hold nothing from before the snapshot's sliding window.
            self.kv_managers[group].history_mut(sequence).record_skip(0, hit.reused);
            let (slots, slot) = (self.options.limits.max_batch, self.kv_managers[group].slot(sequence));
            let moves = snapshots::moves(&executable.caches, slots, slot, place, hit.reused);
            self.copy(group, moves.map(Move::reversed)).inspect_err(|_| self.close(sequence))?;
        }
        Ok((sequence, hit))
    }

    /// Says at which `position` the sequence's next snapshot will be taken, so that a step which passes that position does
    /// not skip the rows that the snapshot needs.
    pub fn plan_snapshot(&mut self, sequence: SequenceId, position: Option<usize>) {
        self.kv_managers[sequence.group()].history_mut(sequence).plan_snapshot(position);
    }

    /// Offers the full pages of a sequence to the prefix cache, up to the `snapshot` if there is one. `tokens` must start
    /// with those that the sequence holds.
    ///
    /// The snapshot is taken only if the page before it is new, and the rings still hold all that the token after it
    /// needs. Published pages can no longer be cut into.
    pub fn publish(&mut self, sequence: SequenceId, tokens: &[u32], snapshot: Option<Snapshot>) -> Result<()> {
        if self.options.shared.is_none() {
            return Ok(());
        }
        let (group, executable) = (sequence.group(), Arc::clone(&self.executable));
        let pages = if let Some(Snapshot::At(position)) = snapshot { position / PAGE_POSITIONS } else { usize::MAX };
        let keys = self.page_keys(tokens).take(pages);
        let Some((length, hash)) = self.kv_managers[group].publish(sequence, keys) else { return Ok(()) };
        let can_go_on = || self.kv_managers[group].history(sequence).check_cut(length, &self.executable.caches).is_ok();
        if snapshot.is_none() || !self.has_rings() || !can_go_on() {
            return Ok(());
        }
        if let Some(place) = self.snapshots[group].find(hash) {
            self.snapshots[group].record_use(place, hash);
            return Ok(());
        }
        let transient = (snapshot == Some(Snapshot::Transient)).then_some(hash);
        if let Some(outdated) = self.kv_managers[group].replace_transient(sequence, transient) {
            self.snapshots[group].forget(outdated);
        }
        let Some(place) = self.snapshots[group].vacate() else { return Ok(()) };
        let (slots, slot) = (self.options.limits.max_batch, self.kv_managers[group].slot(sequence));
        self.copy(group, snapshots::moves(&executable.caches, slots, slot, place, length))?;
        self.snapshots[group].record_use(place, hash);
        Ok(())
    }

    /// The number of pages that no sequence holds.
    pub fn free_pages(&self, group: usize) -> usize {
        self.kv_managers[group].pool().free()
    }

    /// The number of free pages that hold a prefix.
    pub fn cached_pages(&self, group: usize) -> usize {
        self.kv_managers[group].pool().idle()
    }

    /// Whether there are pages for a step of these segments.
    pub fn has_pages_for(&self, group: usize, segments: &[Segment<'_>]) -> bool {
        self.kv_managers[group].check_pages(Entry::Main, segments).is_ok()
    }

    /// The key of each full page of `tokens`: the tokens that its entries depend on, apart from those of earlier pages.
    /// A key may include the token after the page, which a drafter's entry for the last position reads.
    fn page_keys<'t>(&self, tokens: &'t [u32]) -> impl Iterator<Item = &'t [u32]> + use<'t> {
        let lookahead = self.executable.drafter.map_or(0, NativeDrafter::lookahead);
        tokens.windows(PAGE_POSITIONS + lookahead).step_by(PAGE_POSITIONS)
    }

    /// Copies within the KV caches of a group.
    pub(super) fn copy(&mut self, group: usize, mut moves: impl Iterator<Item = Move>) -> Result<()> {
        let Some(peers) = &self.peers else { return self.backend.copy(&mut moves) };
        let moves: Vec<Move> = moves.collect();
        peers.copy(group, &moves)?;
        let copied = if group == 0 { self.backend.copy(&mut moves.into_iter()) } else { Ok(()) };
        self.propagate_failure(copied)
    }
}
