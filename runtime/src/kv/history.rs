//! Tracks what a sequence's past steps have overwritten or skipped, which decides the positions that it can be cut back
//! to.
//!
//! A ring overwrites entries that have left its sliding window, and prefill skips rows that cannot affect any output. A
//! sequence cannot go on from a position whose next token would need either.

use std::ops::Range;

use dsc_abi::executable::Cache;

use crate::error::{Error, Result};

/// The most gaps that a history records. A step must not allocate, so beyond this the oldest two are merged.
const MAX_GAPS: usize = 64;

/// The record of one sequence's overwritten and skipped positions.
pub(crate) struct History {
    /// The position that the caller has hinted at: no logits before it will be asked for.
    hinted: usize,
    /// The next position at which a snapshot will be taken.
    snapshot: Option<usize>,
    /// The end of the furthest step that was begun. Its writes to rings outlast a failure or a truncation.
    written: usize,
    /// The gaps that skipped rows have left, in order of position. They do not overlap.
    gaps: Vec<Gap>,
}

/// A range of positions from which a sequence cannot go on: a token strictly between `start` and `first_output` would
/// need rows that were skipped.
#[derive(Clone, Copy)]
struct Gap {
    start: usize,
    first_output: usize,
}

impl History {
    pub(crate) fn new() -> Self {
        Self { hinted: 0, snapshot: None, written: 0, gaps: Vec::with_capacity(MAX_GAPS) }
    }

    pub(crate) fn hint_first_output(&mut self, position: usize) {
        self.hinted = self.hinted.max(position);
    }

    pub(crate) fn plan_snapshot(&mut self, position: Option<usize>) {
        self.snapshot = position;
    }

    /// The position of the first output for a segment at these `positions`, whose last `outputs` tokens are outputs. With
    /// none, it is the segment's end or the hinted position, whichever is later. A snapshot needs the same rows as an
    /// output at its position, and so counts as one.
    pub(crate) fn first_output(&self, positions: Range<usize>, outputs: usize) -> usize {
        let first = if outputs > 0 { positions.end - outputs } else { positions.end.max(self.hinted) };
        self.snapshot.filter(|&snapshot| snapshot > positions.start).map_or(first, |snapshot| snapshot.min(first))
    }

    /// Refuses a step whose first output would need rows that were skipped. That can happen only after a hint, which
    /// leaves a gap that reaches past the sequence's end.
    pub(crate) fn check_first_output(&self, first_output: usize) -> Result<()> {
        match self.gaps.last() {
            Some(gap) if first_output < gap.first_output => {
                Err(Error::BrokenPromise { position: first_output, hinted: gap.first_output })
            }
            _ => Ok(()),
        }
    }

    /// Refuses to truncate to a `length` after which no token could be computed.
    pub(crate) fn check_cut(&self, length: usize, caches: &[Cache]) -> Result<()> {
        let is_overwritten = |cache: &Cache| {
            let &Cache::Ring { positions, window, .. } = cache else { return false };
            let oldest_needed = length.saturating_sub(window - 1);
            oldest_needed < length && oldest_needed + positions < self.written
        };
        if caches.iter().any(is_overwritten) {
            return Err(Error::WindowOverwritten { length });
        }
        if self.gaps.iter().any(|gap| gap.start < length && length < gap.first_output) {
            return Err(Error::RowsSkipped { length });
        }
        Ok(())
    }

    pub(crate) fn record_writes(&mut self, end: usize) {
        self.written = self.written.max(end);
    }

    /// Notes that the latest step, which began at position `start`, skipped rows on its way to `first_output`.
    pub(crate) fn record_skip(&mut self, start: usize, first_output: usize) {
        if let Some(open) = self.gaps.last_mut().filter(|gap| start < gap.first_output) {
            open.first_output = first_output;
            return;
        }
        if self.gaps.len() == MAX_GAPS {
            let oldest = self.gaps.remove(0);
            self.gaps[0].start = oldest.start;
        }
        self.gaps.push(Gap { start, first_output });
    }

    /// Records a truncation to `length`, which must pass [`Self::check_cut`].
    pub(crate) fn cut_back(&mut self, length: usize) {
        (self.hinted, self.snapshot) = (0, None);
        self.gaps.retain(|gap| gap.start < length);
        if length == 0 {
            self.written = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_gaps_merge_and_none_is_forgotten() {
        let mut history = History::new();
        (0..MAX_GAPS + 2).for_each(|gap| history.record_skip(10 * gap, 10 * gap + 5));
        assert_eq!(history.gaps.len(), MAX_GAPS);
        for length in 0..10 * (MAX_GAPS + 2) {
            let is_refused = (1..25).contains(&length) || (1..5).contains(&(length % 10));
            assert_eq!(history.check_cut(length, &[]).is_err(), is_refused, "{length}");
        }
    }
}
