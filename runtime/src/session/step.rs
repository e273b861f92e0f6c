//! Takes a step: checks its batch, reserves pages in the KV cache manager, fills the tables, has the device run one
//! plan, and commits. A step that fails or is abandoned leaves every sequence as it was.

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use dsc_abi::{Entry, TokenDim};

use super::Session;
use crate::backend::Portion;
use crate::buffers::Memory;
use crate::error::{Error, Result};
use crate::kv::{Batch, KvCacheManager, Segment};
use crate::ranks::rows_of;
use crate::sampling::{Sample, Sampling, check_finite};

impl Session {
    /// Appends each segment's tokens to its sequence, and returns the output rows of logits in segment order.
    ///
    /// The limits hold for each group of ranks. On a single rank it allocates nothing, unless experts move or a
    /// position is an image's.
    /// After an error, every sequence is as it was.
    pub fn step(&mut self, segments: &[Segment<'_>]) -> Result<&[f32]> {
        self.step_entry(Entry::Main, segments)
    }

    /// Like [`Self::step`], for any entry point. The drafter's steps start at [`Self::draft_position`] and move that on.
    pub fn step_entry(&mut self, entry: Entry, segments: &[Segment<'_>]) -> Result<&[f32]> {
        let batch = self.check(entry, segments)?;
        let plan = self.plan_for(&batch)?;
        self.attempt(plan, &batch, None, |session| {
            // SAFETY: the step has just been begun.
            unsafe { session.run(plan, Portion::Whole)? };
            session.check_logits(plan, &batch).map(ControlFlow::Continue)
        })?;
        Ok(self.logits(plan, &batch))
    }

    /// Like [`Self::step`], but samples each output row on the device that has its logits. `rows` has the settings for
    /// each.
    ///
    /// On a GPU it is one graph launch. While each step feeds back the tokens of the last, for the same sequences and
    /// with the same settings, nothing is sent to the device, and only the samples come from it.
    pub fn step_sampling(&mut self, segments: &[Segment<'_>], rows: &[Sampling]) -> Result<Vec<Sample>> {
        self.step_entry_sampling(Entry::Main, segments, rows)
    }

    /// Like [`Self::step_sampling`], for any entry point.
    pub fn step_entry_sampling(
        &mut self,
        entry: Entry,
        segments: &[Segment<'_>],
        rows: &[Sampling],
    ) -> Result<Vec<Sample>> {
        let batch = self.check(entry, segments)?;
        if self.executable.is_block() {
            return Err(Error::NoEntryPoint { entry, rows: batch.rows });
        }
        Sampling::check_all(rows, batch.outputs, self.executable.vocabulary)?;
        let (plan, mut samples) = (self.plan_for(&batch)?, Vec::new());
        self.attempt(plan, &batch, Some(rows), |session| {
            // SAFETY: the step has just been begun, and its sampling checked.
            samples = unsafe { session.run_sampling(plan, rows)? };
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(samples)
    }

    /// Takes a step by the given plan, and calls `observe` with each launch's number once it and its transfers have
    /// run. `observe` sees the memory of rank 0.
    ///
    /// The device is idle meanwhile. A `Break` abandons the step, which leaves every sequence as it was.
    pub fn step_observed(
        &mut self,
        plan: usize,
        segments: &[Segment<'_>],
        observe: &mut dyn FnMut(usize, &Memory<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let plans = &self.executable.plans;
        let chosen = plans.get(plan).ok_or(Error::UnknownPlan { plan, plans: plans.len() })?;
        let (batch, limit) = (self.check(chosen.entry, segments)?, chosen.max_rows);
        if batch.rows > limit {
            return Err(Error::TooManyRows { rows: batch.rows, limit });
        }
        self.attempt(plan, &batch, None, |session| {
            let mut flow = ControlFlow::Continue(());
            for launch in 0..session.executable.plans[plan].launches.len() {
                // SAFETY: the step has been begun, and its launches run in order.
                unsafe { session.run(plan, Portion::Launch(launch))? };
                if flow.is_continue() {
                    flow = observe(launch, &session.memory(plan, launch)?);
                }
                // With other ranks, the step has to run to its end, as they would otherwise wait for ever.
                if flow.is_break() && session.peers.is_none() {
                    return Ok(flow);
                }
            }
            let checked = session.check_logits(plan, &batch);
            if flow.is_break() { session.check_ranks().map(|()| flow) } else { checked.map(|()| flow) }
        })
    }

    /// The memory that `launch` has just worked on.
    pub(super) fn memory(&mut self, plan: usize, launch: usize) -> Result<Memory<'_>> {
        let (executable, kv_manager) = (&*self.executable, &self.kv_managers[0]);
        let buffers = self.backend.buffers(plan, launch, kv_manager)?;
        Ok(Memory { executable, buffers, kv_manager, step: self.tables.step() })
    }

    fn check<'a>(&self, entry: Entry, segments: &'a [Segment<'a>]) -> Result<Batch<'a>> {
        if entry == Entry::Vision {
            return Err(Error::NoEntryPoint { entry, rows: segments.iter().map(|it| it.tokens.len()).sum() });
        }
        Batch::new(entry, segments, &self.kv_managers, self.options.limits, self.executable.vocabulary)
    }

    fn plan_for(&self, &Batch { entry, rows, .. }: &Batch<'_>) -> Result<usize> {
        self.executable.plan_of(entry, rows).ok_or(Error::NoEntryPoint { entry, rows })
    }

    /// Begins a step that fits `plan`: reserves its pages and fills the tables. Commits it if `run` says to continue.
    fn attempt(
        &mut self,
        plan: usize,
        batch: &Batch<'_>,
        sampling: Option<&[Sampling]>,
        run: impl FnOnce(&mut Self) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.watch_weights()?;
        let is_main = batch.entry == Entry::Main;
        let reserve = if is_main { KvCacheManager::reserve } else { KvCacheManager::reserve_draft };
        let commit = if is_main { KvCacheManager::commit } else { KvCacheManager::commit_draft };
        for &Segment { sequence, tokens, .. } in batch.segments {
            reserve(&mut self.kv_managers[sequence.group()], sequence, tokens.len());
        }
        self.tables.fill(plan, batch.segments, &self.kv_managers);
        let outcome = self.announce_step(plan, sampling).and_then(|()| run(self));
        let is_complete = matches!(outcome, Ok(ControlFlow::Continue(())));
        let shortest_reach = self.tables.layout(plan).shortest_reach.filter(|_| is_complete && is_main);
        for (segment, extent) in batch.segments.iter().zip(&self.tables.step().extents) {
            let kv_manager = &mut self.kv_managers[extent.group];
            if shortest_reach.is_some_and(|reach| extent.tokens_in(TokenDim::Reach(reach)).start > 0) {
                kv_manager.history_mut(segment.sequence).record_skip(extent.start, extent.first_output);
            }
            commit(kv_manager, segment.sequence, if is_complete { segment.tokens.len() } else { 0 });
        }
        outcome.map(drop)
    }

    /// Fails if the weights' files have been written to. A model may have hundreds, so the checks are spaced to take
    /// about a hundredth of the time.
    pub(super) fn watch_weights(&mut self) -> Result<()> {
        let start = Instant::now();
        if start >= self.next_watch {
            self.weights.ensure_unchanged()?;
            self.next_watch = start + (100 * start.elapsed()).min(Duration::from_millis(100));
        }
        Ok(())
    }

    /// Starts the other ranks on the step, and gives the device its new pages and its inputs.
    fn announce_step(&mut self, plan: usize, sampling: Option<&[Sampling]>) -> Result<()> {
        self.peers
            .as_ref()
            .map_or(Ok(()), |peers| peers.start_step(plan, self.tables.step(), &self.kv_managers, sampling))?;
        let sent = self.backend.send_pages(self.kv_managers[0].page_table(), &mut self.kv_managers[0].unsent_pages());
        let sent = sent.and_then(|()| self.backend.supply_step(&self.executable.plans[plan], &self.tables));
        self.propagate_failure(sent)?;
        self.kv_managers.iter_mut().for_each(KvCacheManager::record_sent);
        Ok(())
    }

    /// Has the back end run a `portion` of a plan, and passes a failure on to the other ranks.
    ///
    /// # Safety
    /// The conditions of [`crate::backend::Backend::run`] must hold.
    pub(super) unsafe fn run(&mut self, plan: usize, portion: Portion) -> Result<()> {
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        let outcome = unsafe { self.backend.run(plan, portion, &self.tables) };
        self.propagate_failure(outcome)
    }

    /// Runs a whole plan, and gathers the samples of all groups.
    ///
    /// # Safety
    /// The conditions of [`crate::backend::Backend::run_sampling`] must hold, with `rows` covering the output rows of
    /// all groups.
    unsafe fn run_sampling(&mut self, plan: usize, rows: &[Sampling]) -> Result<Vec<Sample>> {
        let own: Cow<[Sampling]> = match self.tables.count(TokenDim::Outputs) == rows.len() {
            true => rows.into(),
            false => rows_of(0, self.tables.step(), rows).cloned().collect(),
        };
        // SAFETY: the caller meets this function's conditions, which cover those of the calls.
        let outcome = unsafe {
            match own.is_empty() {
                true => self.backend.run(plan, Portion::Whole, &self.tables).map(|()| Ok(Vec::new())),
                false => self.backend.run_sampling(plan, &self.tables, &own),
            }
        };
        let samples = self.propagate_failure(outcome)?;
        Ok(match &self.peers {
            Some(peers) => peers.gather_samples(self.tables.step(), samples)??,
            None => samples?,
        })
    }

    /// Brings the logits of a step that has run to the host, and refuses any that are not finite.
    fn check_logits(&mut self, plan: usize, batch: &Batch<'_>) -> Result<()> {
        let own = self.tables.count(TokenDim::Outputs);
        let fetched = self.backend.fetch_logits(plan, own);
        self.propagate_failure(fetched)?;
        if let Some(peers) = self.peers.as_mut().filter(|_| own < batch.outputs) {
            peers.gather_logits(self.tables.step(), self.backend.logits(plan, own))?;
        }
        Ok(check_finite(self.logits(plan, batch), self.executable.vocabulary)?)
    }

    fn logits(&self, plan: usize, batch: &Batch<'_>) -> &[f32] {
        match &self.peers {
            Some(peers) if self.tables.count(TokenDim::Outputs) < batch.outputs => peers.logits(),
            _ => self.backend.logits(plan, batch.outputs),
        }
    }
}
