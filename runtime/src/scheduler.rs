//! Continuous batching: each step gives every running reply a token, and spends its remaining rows on prefill.
//!
//! Requests start in order of arrival, once there is a free slot and there are KV cache pages for their prompt; a later
//! one that fits may overtake. When replies then outgrow the pool, the youngest is preempted: it goes back to the
//! queue, leaving its pages in the prefix cache. The pool holds a whole context, so the oldest always goes on. Each
//! group of ranks has slots, a pool and rows of its own, and all share the queue.

mod request;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use dsc_abi::PAGE_POSITIONS;

use self::request::{Request, Running};
use crate::error::Error;
use crate::session::{Segment, Session};

/// While replies are running, a step is limited to a prefill chunk divided by this, so that they keep flowing.
const CHUNK_DIVISOR: usize = 4;
/// The lowest limit on a step that mixes decode and prefill. Smaller steps would make prefill too slow.
const LEAST_SHARED_ROWS: usize = 32;

/// The receiver of a reply, which also samples its tokens. It is dropped when the reply ends, for whatever reason.
pub trait Client {
    /// Called when work begins, with the number of the prompt's tokens that the prefix cache had.
    fn start(&mut self, cached_tokens: usize);

    /// Samples the next token from `logits`. Returns `None` if the reply is to end with that token.
    fn choose(&mut self, logits: &[f32]) -> Option<u32>;

    /// Called when the reply cannot go on.
    fn fail(&mut self, error: Error);

    /// Whether the reply is no longer wanted.
    fn is_gone(&self) -> bool;
}

/// Runs many requests on one session.
pub struct Scheduler<C> {
    session: Session,
    /// The requests that wait to start. Like `running`, they are in order of arrival.
    waiting: VecDeque<Request<C>>,
    running: Vec<Running<C>>,
    arrivals: u64,
    /// For each group, the arrival number of the last request that it was given.
    last_given: Vec<u64>,
    steps: u64,
    preemptions: u64,
}

/// What a scheduler is doing, and has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

/// A running request's part in a step: its index, and how many rows it gets.
type Turn = (usize, usize);

/// Whether a group can start a waiting request. The variants are ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Admission {
    /// Another request is computing a common prefix, and waiting for that is quicker than computing it again.
    AfterPrefix,
    Now {
        is_mostly_cached: Reverse<bool>,
        running: usize,
        /// When the group last got a request. Equal groups take turns, so that the prefix caches of all are used.
        last_given: u64,
    },
    /// The request lacks pages that later arrivals hold. No more may overtake it, or it might never find room.
    Blocking,
    /// The request has to wait for earlier ones anyway, so later ones may overtake it.
    Passable,
}

impl<C: Client> Scheduler<C> {
    /// Makes a scheduler for `session`, which must have no open sequence. There is a prefix cache if the session has
    /// [`crate::Options::shared`] pools.
    pub fn new(session: Session) -> Self {
        let (waiting, running, last_given) = (VecDeque::new(), Vec::new(), vec![0; session.executable().layout.dp]);
        Self { session, waiting, running, arrivals: 0, last_given, steps: 0, preemptions: 0 }
    }

    /// Queues a request for a reply to `prompt`.
    pub fn submit(&mut self, prompt: Vec<u32>, mut client: C) {
        match (prompt.len(), self.session.options().limits.max_context) {
            (0, _) => client.fail(Error::NoTokens),
            (added, limit) if added > limit => client.fail(Error::ContextFull { length: 0, added, limit }),
            _ => {
                self.arrivals += 1;
                self.waiting.push_back(Request { client, tokens: prompt, arrival: self.arrivals, has_started: false });
            }
        }
    }

    /// The session that the scheduler runs on.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Whether no request is waiting or running.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// The scheduler's statistics, summed over the groups of ranks.
    pub fn load(&self) -> Load {
        Load {
            waiting: self.waiting.len(),
            running: self.running.len(),
            pages: self.groups().len() * self.session.options().pools().pages,
            free_pages: self.groups().map(|group| self.session.free_pages(group)).sum(),
            cached_pages: self.groups().map(|group| self.session.cached_pages(group)).sum(),
            steps: self.steps,
            preemptions: self.preemptions,
        }
    }

    /// Drops the requests whose clients have gone, starts those that fit, and takes one step.
    pub fn advance(&mut self) {
        self.waiting.retain(|request| !request.client.is_gone());
        self.running.iter_mut().for_each(|running| running.has_ended = running.request.client.is_gone());
        self.retire();
        self.admit();
        for group in self.groups() {
            // One request alone can lack pages only by outgrowing the context, which its step will report.
            while self.running_in(group).count() > 1
                && !self.session.has_pages_for(group, &segments(&self.running, &self.share_rows(group)))
            {
                self.preempt(group);
            }
        }
        let turns: Vec<Turn> = self.groups().flat_map(|group| self.share_rows(group)).collect();
        if !turns.is_empty() {
            self.step(&turns);
        }
        self.retire();
    }

    fn retire(&mut self) {
        for ended in self.running.extract_if(.., |running| running.has_ended) {
            self.session.close(ended.sequence);
        }
    }

    fn groups(&self) -> Range<usize> {
        0..self.session.executable().layout.dp
    }

    fn running_in(&self, group: usize) -> impl Iterator<Item = &Running<C>> {
        self.running.iter().filter(move |running| running.sequence.group() == group)
    }

    fn admit(&mut self) {
        let mut index = 0;
        while let Some(request) = self.waiting.get(index) {
            let has_slot = |&group: &usize| self.running_in(group).count() < self.session.options().limits.max_batch;
            match self.groups().filter(has_slot).map(|group| (self.admission(request, group), group)).min() {
                None | Some((Admission::Blocking, _)) => break,
                Some((Admission::AfterPrefix | Admission::Passable, _)) => index += 1,
                Some((Admission::Now { .. }, group)) => {
                    let request = self.waiting.remove(index).expect("it was just looked at");
                    self.last_given[group] = request.arrival;
                    if let Some(started) = Running::start(request, &mut self.session, group) {
                        let place =
                            self.running.partition_point(|other| other.request.arrival < started.request.arrival);
                        self.running.insert(place, started);
                    }
                }
            }
        }
    }

    fn admission(&self, Request { tokens, arrival, .. }: &Request<C>, group: usize) -> Admission {
        let (hit, has_cache) = (self.session.look_up(group, tokens), self.session.options().shared.is_some());
        if has_cache && self.running_in(group).any(|running| running.leads(tokens, hit.reused)) {
            return Admission::AfterPrefix;
        }
        let promised: usize = self.running_in(group).map(Running::missing_pages).sum();
        let needed = promised + tokens.len().div_ceil(PAGE_POSITIONS) - hit.held_pages;
        let later = self.running_in(group).map(|running| &running.request).filter(|other| other.arrival > *arrival);
        match needed.saturating_sub(self.session.free_pages(group)) {
            // A short prefix that all requests have must not draw them all to one group.
            0 => Admission::Now {
                is_mostly_cached: Reverse(2 * hit.reused >= tokens.len()),
                running: self.running_in(group).count(),
                last_given: self.last_given[group],
            },
            lacking if lacking <= later.map(|other| other.tokens.len().div_ceil(PAGE_POSITIONS)).sum() => {
                Admission::Blocking
            }
            _ => Admission::Passable,
        }
    }

    fn preempt(&mut self, group: usize) {
        let youngest = self.running.iter().rposition(|running| running.sequence.group() == group);
        let Running { request, sequence, .. } = self.running.remove(youngest.expect("several are running"));
        self.session.close(sequence);
        self.waiting.insert(self.waiting.partition_point(|other| other.arrival < request.arrival), request);
        self.preemptions += 1;
    }

    /// Divides a step's rows among a group's running requests. Each reply gets one. The oldest prompt gets half of the
    /// spare rows, so that it ends. The shortest get the rest, so that they do not wait for a huge one.
    fn share_rows(&self, group: usize) -> Vec<Turn> {
        let mut turns: Vec<Turn> = Vec::new();
        let mut prompts = Vec::new();
        for (index, running) in self.running.iter().enumerate().filter(|(_, running)| running.sequence.group() == group)
        {
            if running.unread() == 1 { turns.push((index, 1)) } else { prompts.push((index, 0)) }
        }
        let most = self.session.options().limits.max_rows;
        let rows = match turns.len() {
            0 => most,
            replies => (most / CHUNK_DIVISOR).max(LEAST_SHARED_ROWS).max(2 * replies).min(most),
        };
        turns.truncate(rows);
        let mut spare = rows - turns.len();
        if let Some((oldest, rows)) = prompts.first_mut() {
            *rows = self.running[*oldest].next_segment().min(spare.div_ceil(2));
            spare -= *rows;
        }
        prompts.sort_by_key(|&(index, _)| self.running[index].unread());
        for (index, rows) in &mut prompts {
            let more = spare.min(self.running[*index].next_segment() - *rows);
            (*rows, spare) = (*rows + more, spare - more);
        }
        turns.extend(prompts.into_iter().filter(|&(_, rows)| rows > 0));
        // Each turn may need an output row.
        turns.truncate(self.session.options().limits.max_outputs);
        turns
    }

    fn step(&mut self, turns: &[Turn]) {
        self.steps += 1;
        let vocabulary = self.session.executable().vocabulary;
        turns.iter().for_each(|&(index, _)| self.running[index].hint_first_output(&mut self.session));
        let mut logits = match (self.session.step(&segments(&self.running, turns)), turns) {
            (Ok(logits), _) => logits.chunks(vocabulary),
            (Err(error), &[(index, _)]) => return self.running[index].fail(error),
            // A failed step changes nothing, so each request can try alone, and only those at fault fail again.
            (Err(_), _) => return turns.chunks(1).for_each(|turn| self.step(turn)),
        };
        for &(index, rows) in turns {
            let running = &mut self.running[index];
            running.length += rows;
            if running.unread() == 0 {
                running.choose(logits.next().expect("its segment has an output"));
            }
        }
        for &(index, _) in turns {
            let running = &mut self.running[index];
            if let Err(error) = running.remember(&mut self.session)
                && !mem::replace(&mut running.has_ended, true)
            {
                running.fail(error);
            }
        }
    }
}

fn segments<'a, C: Client>(running: &'a [Running<C>], turns: &[Turn]) -> Vec<Segment<'a>> {
    turns.iter().map(|&(index, rows)| running[index].segment(rows)).collect()
}
