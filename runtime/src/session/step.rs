//! Takes a step: checks its batch, reserves pages in the ledger, fills the tables, has the device run one plan, and
//! commits. A step that fails or is abandoned leaves every sequence as it was.

use std::ops::ControlFlow;

use super::batch::Batch;
use super::buffers::check_finite;
use super::{Buffers, Choice, Device, Ledger, Memory, Portion, Segment, Session};
use crate::error::{Error, Result};
use crate::executable::Space;

impl Session {
    /// Appends each segment's tokens to its sequence, and returns the wanted rows of logits in segment order.
    ///
    /// The limits hold for each group of ranks. On a single rank it allocates nothing, unless experts are streamed.
    /// After an error, every sequence is as it was.
    pub fn step(&mut self, segments: &[Segment<'_>]) -> Result<&[f32]> {
        let batch = self.check(segments)?;
        let plan = self.executable.plan_for(batch.rows);
        self.attempt(plan, &batch, |session| {
            // SAFETY: the step has just been begun.
            unsafe { session.run(plan, Portion::Whole)? };
            session.check_logits(plan, &batch).map(ControlFlow::Continue)
        })?;
        Ok(self.logits(plan, &batch))
    }

    /// Like [`Self::step`], but returns a token for each wanted row, and leaves the logits on the device.
    ///
    /// It is one graph launch. While each step feeds back the tokens of the last, for the same sequences and with the
    /// same `choice`, nothing is sent to the device and only the tokens come from it.
    pub fn step_choosing(&mut self, segments: &[Segment<'_>], choice: &Choice) -> Result<&[u32]> {
        let vocabulary = self.executable.vocabulary;
        let (batch, choice) = (self.check(segments)?, choice.encode(vocabulary)?);
        if !self.chooses_tokens() {
            return Err(Error::CannotChoose);
        }
        let plan = self.executable.plan_for(batch.rows);
        self.attempt(plan, &batch, |session| {
            // SAFETY: the step has just been begun.
            unsafe { session.run(plan, Portion::Choice(&choice))? };
            if let Some(token) = session.chosen(&batch).iter().copied().find(|&id| id as usize >= vocabulary) {
                session.check_logits(plan, &batch)?;
                return Err(Error::Inconsistent { problem: format!("token id {token} was chosen from finite logits") });
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(self.chosen(&batch))
    }

    /// Takes a step by the given plan, and calls `observe` with each launch's number once it and its transfers have
    /// run. It sees the first rank.
    ///
    /// The device is idle meanwhile. A `Break` abandons the step, which leaves every sequence as it was.
    pub fn step_observed(
        &mut self,
        plan: usize,
        segments: &[Segment<'_>],
        observe: &mut dyn FnMut(usize, &Memory<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let batch = self.check(segments)?;
        let plans = &self.executable.plans;
        let limit = plans.get(plan).ok_or(Error::UnknownPlan { plan, plans: plans.len() })?.max_rows;
        if batch.rows > limit {
            return Err(Error::TooManyRows { rows: batch.rows, limit });
        }
        self.attempt(plan, &batch, |session| {
            let (mut copy, mut flow) = (None, ControlFlow::Continue(()));
            for launch in 0..session.executable.plans[plan].launches.len() {
                // SAFETY: the step has been begun, and its launches run in order.
                unsafe { session.run(plan, Portion::Launch(launch))? };
                if flow.is_continue() {
                    flow = observe(launch, &session.memory(plan, launch, &mut copy)?);
                }
                // Other ranks would wait for the rest of the step.
                if flow.is_break() && session.peers.is_none() {
                    return Ok(flow);
                }
            }
            let checked = session.check_logits(plan, &batch);
            if flow.is_break() { session.check_ranks().map(|()| flow) } else { checked.map(|()| flow) }
        })
    }

    fn chosen(&self, batch: &Batch<'_>) -> &[u32] {
        self.device.gpu.as_ref().map_or(&[], |gpu| &gpu.chosen()[..batch.wanted])
    }

    /// What `launch` has just worked on. That of a GPU is brought to `copy`.
    fn memory<'a>(&'a mut self, plan: usize, launch: usize, copy: &'a mut Option<Buffers>) -> Result<Memory<'a>> {
        let Self { executable, options, ledgers, device: Device { cpu, gpu, .. }, .. } = self;
        let buffers = match (cpu, gpu) {
            (_, Some(gpu)) if !executable.plans[plan].is_on_host(launch) => {
                let copy = match copy {
                    Some(copy) => copy,
                    none => none.insert(Buffers::new(executable, options)?),
                };
                gpu.fetch_memory(executable, &ledgers[0], copy)?;
                copy
            }
            (cpu, _) => &cpu.as_ref().expect("validation found code for every launch").buffers,
        };
        Ok(Memory { executable, buffers, ledger: &ledgers[0] })
    }

    fn check<'a>(&self, segments: &'a [Segment<'a>]) -> Result<Batch<'a>> {
        Batch::new(segments, &self.ledgers, self.options.limits, self.executable.vocabulary)
    }

    /// Begins a step that fits `plan`: reserves its pages and fills the tables. Commits it if `run` says to continue.
    fn attempt(
        &mut self,
        plan: usize,
        batch: &Batch<'_>,
        run: impl FnOnce(&mut Self) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        for &Segment { sequence, tokens, .. } in batch.segments {
            self.ledgers[sequence.group()].reserve(sequence, tokens.len());
        }
        self.tables.fill(plan, batch.segments, &self.ledgers);
        let outcome = self.announce_step(plan).and_then(|()| run(self));
        let is_complete = matches!(outcome, Ok(ControlFlow::Continue(())));
        let shortest_reach = self.tables.layout(plan).shortest_reach.filter(|_| is_complete);
        for (segment, extent) in batch.segments.iter().zip(&self.tables.step().extents) {
            let ledger = &mut self.ledgers[extent.group];
            if shortest_reach.is_some_and(|reach| extent.tokens_in(Space::Reach(reach)).start > 0) {
                ledger.history_mut(segment.sequence).record_skip(extent.start, extent.horizon);
            }
            ledger.commit(segment.sequence, if is_complete { segment.tokens.len() } else { 0 });
        }
        outcome.map(drop)
    }

    /// Starts the other ranks on the step, and tells a GPU of its new pages.
    fn announce_step(&mut self, plan: usize) -> Result<()> {
        self.peers.as_ref().map_or(Ok(()), |peers| peers.start_step(plan, self.tables.step(), &self.ledgers))?;
        let sent = self.device.send_pages(&self.ledgers[0], self.ledgers[0].unsent_pages());
        self.shared_fate(sent)?;
        self.ledgers.iter_mut().for_each(Ledger::record_sent);
        Ok(())
    }

    /// # Safety
    /// See [`Device::run`].
    unsafe fn run(&mut self, plan: usize, portion: Portion<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.device.run(plan, portion, &self.tables) };
        self.shared_fate(outcome)
    }

    /// Brings the logits of a step that has run to the host, and refuses any that are not finite.
    fn check_logits(&mut self, plan: usize, batch: &Batch<'_>) -> Result<()> {
        let own = self.tables.count(Space::Wanted);
        let fetched = self.device.fetch_logits(plan, own);
        self.shared_fate(fetched)?;
        if let Some(peers) = self.peers.as_mut().filter(|_| own < batch.wanted) {
            peers.gather_logits(self.tables.step(), self.device.logits(plan, own))?;
        }
        check_finite(self.logits(plan, batch), self.executable.vocabulary)
    }

    fn logits(&self, plan: usize, batch: &Batch<'_>) -> &[f32] {
        match &self.peers {
            Some(peers) if self.tables.count(Space::Wanted) < batch.wanted => peers.logits(),
            _ => self.device.logits(plan, batch.wanted),
        }
    }
}
