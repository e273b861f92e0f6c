//! Continuous batching: each step gives every running reply a token, and spends its remaining rows on prefill.
//!
//! Requests start in order of arrival, once there is a free slot and there are KV cache pages for their prompt; a later
//! one that fits may overtake. When replies then outgrow the pool, the youngest is preempted: it goes back to the
//! queue, leaving its pages in the prefix cache. The pool holds a whole context, so the oldest always goes on. Each
//! data-parallel group of ranks has slots, a pool and rows of its own, and all share the queue.

mod batch;
mod encoder;
mod running;

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use dsc_abi::PAGE_POSITIONS;
use dsc_runtime::Session;

pub(crate) use self::batch::BatchItem;
use self::encoder::Encoder;
use self::running::Running;
use crate::error::Result;
use crate::event::{Event, RequestId};
use crate::generation::Generation;

/// While replies are running, a step is limited to a prefill chunk divided by this, so that they keep flowing.
const CHUNK_DIVISOR: usize = 4;
/// The lowest limit on the tokens of a step that mixes decode and prefill. Smaller steps would make prefill too slow.
const LEAST_SHARED_ROWS: usize = 32;

/// Decides which requests run, and how many rows of a step each gets.
pub(crate) struct Scheduler {
    pub(crate) session: Session,
    /// The requests that wait to start. Like `running`, they are in order of arrival.
    waiting: VecDeque<Waiting>,
    pub(crate) running: Vec<Running>,
    encoder: Encoder,
    /// Whether the vision tower has had a part of the current step.
    has_encoded: bool,
    arrivals: u64,
    /// The last request that each group was given.
    last_given: Vec<Option<RequestId>>,
    preemptions: u64,
}

struct Waiting {
    id: RequestId,
    generation: Generation,
    /// Whether the request has run before, and was preempted.
    has_started: bool,
}

/// An engine's current load and its running totals, summed over the data-parallel groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub pages: usize,
    /// The pages that no request holds.
    pub free_pages: usize,
    /// The free pages that hold a prefix.
    pub cached_pages: usize,
    pub steps: u64,
    /// How often a request has gone back to the queue for want of pages.
    pub preemptions: u64,
    /// The guesses that steps have verified.
    pub proposed_guesses: u64,
    /// The guesses that have been accepted.
    pub accepted_guesses: u64,
    /// The images that the vision tower has run on.
    pub encoded_images: u64,
}

/// Whether a group can start a waiting request. The variants are ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Admission {
    /// Another request is computing a common prefix, and waiting for that is quicker than computing it again.
    AfterPrefix,
    Now {
        is_mostly_cached: Reverse<bool>,
        running: usize,
        /// When the group last got a request. Equal groups take turns, so that the prefix caches of all are used.
        last_given: Option<RequestId>,
    },
    /// The request lacks pages that later arrivals hold. No more may overtake it, or it might never find room.
    Blocking,
    /// The request has to wait for earlier ones anyway, so later ones may overtake it.
    Passable,
}

impl Scheduler {
    pub(crate) fn new(session: Session) -> Self {
        let (waiting, running, last_given) = (VecDeque::new(), Vec::new(), vec![None; session.executable().layout.dp]);
        Self {
            session,
            waiting,
            running,
            encoder: Encoder::default(),
            has_encoded: false,
            arrivals: 0,
            last_given,
            preemptions: 0,
        }
    }

    pub(crate) fn submit(&mut self, generation: Generation) -> RequestId {
        self.arrivals += 1;
        let id = RequestId(self.arrivals);
        self.waiting.push_back(Waiting { id, generation, has_started: false });
        id
    }

    pub(crate) fn remove(&mut self, id: RequestId) {
        self.waiting.retain(|waiting| waiting.id != id);
        self.running.iter_mut().filter(|running| running.id == id).for_each(|running| running.generation.end());
        self.retire();
    }

    /// Frees the slots and pages of the requests that have ended.
    pub(crate) fn retire(&mut self) {
        for ended in self.running.extract_if(.., |running| running.generation.has_ended()) {
            self.session.close(ended.sequence);
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// The scheduler's part of the load. The engine adds the counts of steps and guesses.
    pub(crate) fn load(&self) -> Load {
        Load {
            waiting: self.waiting.len(),
            running: self.running.len(),
            pages: self.groups().len() * self.session.options().pools().pages,
            free_pages: self.groups().map(|group| self.session.free_pages(group)).sum(),
            cached_pages: self.groups().map(|group| self.session.cached_pages(group)).sum(),
            preemptions: self.preemptions,
            encoded_images: self.encoder.finished,
            ..Load::default()
        }
    }

    /// Starts the requests that fit, and reports each that starts for the first time or fails to.
    pub(crate) fn admit(&mut self, mut report: impl FnMut(RequestId, Result<Event>)) {
        let mut index = 0;
        while let Some(waiting) = self.waiting.get(index) {
            let has_slot = |&group: &usize| self.running_in(group).count() < self.session.options().limits.max_batch;
            match self.groups().filter(has_slot).map(|group| (self.admission(waiting, group), group)).min() {
                None | Some((Admission::Blocking, _)) => break,
                Some((Admission::AfterPrefix | Admission::Passable, _)) => index += 1,
                Some((Admission::Now { .. }, group)) => {
                    let Waiting { id, generation, has_started } =
                        self.waiting.remove(index).expect("it was just looked at");
                    self.last_given[group] = Some(id);
                    match self.session.resume(group, generation.reusable()) {
                        Err(error) => report(id, Err(error.into())),
                        Ok((sequence, hit)) => {
                            if !has_started {
                                report(id, Ok(Event::Started { cached_tokens: hit.reused, seed: generation.seed() }));
                            }
                            let place = self.running.partition_point(|other| other.id < id);
                            self.running.insert(place, Running::new(id, generation, &self.session, sequence, hit));
                        }
                    }
                }
            }
        }
    }

    /// Runs the vision tower if a prompt waits for an image, for about as long as half of a step's prefill takes. A
    /// request whose image fails is ended and reported.
    pub(crate) fn encode_images(&mut self, mut report: impl FnMut(RequestId, Result<Event>)) {
        let rows = self.step_rows(self.running.iter().filter(|running| running.unread() == 1).count()).div_ceil(2);
        self.has_encoded =
            self.encoder.advance(&mut self.session, &mut self.running, rows).unwrap_or_else(|(index, error)| {
                report(self.running[index].id, Err(error.into()));
                self.remove(self.running[index].id);
                true
            });
    }

    /// Builds the batch of the next step. It preempts the youngest requests until the KV cache has pages for that
    /// batch.
    pub(crate) fn schedule(&mut self) -> Vec<BatchItem> {
        // An observer is shown whole buffers, so its prompt has its steps to itself. Its pages were free when it
        // started.
        if let Some(index) = self.running.iter().position(|running| running.generation.is_observed()) {
            let (running, limits) = (&self.running[index], self.session.options().limits);
            let rows = running.next_segment().min(limits.max_rows);
            return Vec::from_iter((rows > 0).then(|| BatchItem::new(index, running, rows, limits.max_outputs)));
        }
        for group in self.groups() {
            // The pool holds a whole context, so one request alone never lacks pages.
            while self.running_in(group).count() > 1 && !self.has_pages_for(group, &self.share_rows(group)) {
                self.preempt(group);
            }
        }
        self.groups().flat_map(|group| self.share_rows(group)).collect()
    }

    /// How many guesses the `nth` item of `batch` can bring. They take only the rows, outputs and pages that nothing
    /// needs.
    pub(crate) fn room_for_guesses(&self, batch: &[BatchItem], nth: usize) -> usize {
        let (running, limits) = (&self.running[batch[nth].index], self.session.options().limits);
        if !batch[nth].is_round {
            return 0;
        }
        let group = running.sequence.group();
        let own = || batch.iter().filter(|item| self.running[item.index].sequence.group() == group);
        let new_pages = |item: &BatchItem| {
            let length = self.running[item.index].length;
            (length + item.tokens.len()).div_ceil(PAGE_POSITIONS) - length.div_ceil(PAGE_POSITIONS)
        };
        let spare_pages = self.session.free_pages(group).saturating_sub(own().map(new_pages).sum());
        let end = running.length + 1;
        (end.next_multiple_of(PAGE_POSITIONS) - end + spare_pages * PAGE_POSITIONS)
            .min(limits.max_rows - own().map(|item| item.tokens.len()).sum::<usize>())
            .min(limits.max_outputs - own().map(|item| item.outputs).sum::<usize>())
            .min(limits.max_context - end)
    }

    /// The rows of logits that `batch` leaves over, in all groups together.
    pub(crate) fn spare_outputs(&self, batch: &[BatchItem]) -> usize {
        let all = self.groups().len() * self.session.options().limits.max_outputs;
        all - batch.iter().map(|item| item.outputs).sum::<usize>()
    }

    fn groups(&self) -> Range<usize> {
        0..self.session.executable().layout.dp
    }

    fn running_in(&self, group: usize) -> impl Iterator<Item = &Running> {
        self.running.iter().filter(move |running| running.sequence.group() == group)
    }

    fn has_pages_for(&self, group: usize, batch: &[BatchItem]) -> bool {
        self.session.has_pages_for(group, &batch.iter().map(|item| item.segment(&self.running)).collect::<Vec<_>>())
    }

    fn admission(&self, Waiting { id, generation, .. }: &Waiting, group: usize) -> Admission {
        let (tokens, reusable) = (generation.tokens(), generation.reusable());
        let (hit, has_cache) = (self.session.look_up(group, reusable), self.session.options().shared.is_some());
        if has_cache && self.running_in(group).any(|running| running.leads(reusable, hit.reused)) {
            return Admission::AfterPrefix;
        }
        let promised: usize = self.running_in(group).map(Running::missing_pages).sum();
        let needed = promised + tokens.len().div_ceil(PAGE_POSITIONS) - hit.held_pages;
        let later = self.running_in(group).filter(|other| other.id > *id);
        match needed.saturating_sub(self.session.free_pages(group)) {
            // A short prefix that all requests have must not draw them all to one group.
            0 => Admission::Now {
                is_mostly_cached: Reverse(2 * hit.reused >= tokens.len()),
                running: self.running_in(group).count(),
                last_given: self.last_given[group],
            },
            lacking if lacking <= later.map(|other| other.generation.tokens().len().div_ceil(PAGE_POSITIONS)).sum() => {
                Admission::Blocking
            }
            _ => Admission::Passable,
        }
    }

    fn preempt(&mut self, group: usize) {
        let youngest = self.running.iter().rposition(|running| running.sequence.group() == group);
        let Running { id, generation, sequence, .. } = self.running.remove(youngest.expect("several are running"));
        self.session.close(sequence);
        let place = self.waiting.partition_point(|other| other.id < id);
        self.waiting.insert(place, Waiting { id, generation, has_started: true });
        self.preemptions += 1;
    }

    /// The most rows of a step in which so many `replies` are running.
    fn step_rows(&self, replies: usize) -> usize {
        let most = self.session.options().limits.max_rows;
        match replies {
            0 => most,
            _ => (most / CHUNK_DIVISOR).max(LEAST_SHARED_ROWS).max(2 * replies).min(most),
        }
    }

    /// Divides a step's rows among a group's running requests. Each reply gets one. The oldest prompt gets half of the
    /// spare rows, so that it ends. The shortest get the rest, so that they do not wait for a huge one.
    fn share_rows(&self, group: usize) -> Vec<BatchItem> {
        let mut batch = Vec::new();
        let mut prompts = Vec::new();
        for (index, running) in self.running.iter().enumerate().filter(|(_, running)| running.sequence.group() == group)
        {
            if running.unread() == 1 && running.next_segment() == 1 {
                batch.push((index, 1))
            } else {
                prompts.push((index, 0))
            }
        }
        let rows = self.step_rows(batch.len());
        batch.truncate(rows);
        let mut spare = (rows - batch.len()).div_ceil(1 + usize::from(self.has_encoded));
        if let Some((oldest, rows)) = prompts.first_mut() {
            *rows = self.running[*oldest].next_segment().min(spare.div_ceil(2));
            spare -= *rows;
        }
        prompts.sort_by_key(|&(index, _)| self.running[index].unread());
        for (index, rows) in &mut prompts {
            let more = spare.min(self.running[*index].next_segment() - *rows);
            (*rows, spare) = (*rows + more, spare - more);
        }
        let mut spare_outputs = self.session.options().limits.max_outputs;
        let item = |(index, rows)| {
            let item = BatchItem::new(index, &self.running[index], rows, spare_outputs);
            spare_outputs -= item.outputs;
            item
        };
        batch.into_iter().chain(prompts).map(item).filter(|item| !item.tokens.is_empty()).collect()
    }
}
