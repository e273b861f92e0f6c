//! What a sequence's past steps have overwritten or skipped, and so from which positions it can go on.

use crate::error::{Error, Result};
use crate::executable::Cache;

/// A step allocates nothing, so beyond this many the oldest two gaps count as one.
const MAX_GAPS: usize = 64;

pub(super) struct History {
    /// No logits before this position will be wanted.
    announced: usize,
    /// The end of the furthest step that was begun. Its writes to rings outlast a failure or a cut.
    written: usize,
    /// In order, and disjoint.
    gaps: Vec<Gap>,
}

/// Rows were skipped that a token would need at any position strictly between these two.
#[derive(Clone, Copy)]
struct Gap {
    start: usize,
    horizon: usize,
}

impl History {
    pub(super) fn new() -> Self {
        Self { announced: 0, written: 0, gaps: Vec::with_capacity(MAX_GAPS) }
    }

    pub(super) fn announce(&mut self, position: usize) {
        self.announced = self.announced.max(position);
    }

    /// That of a segment which ends before position `end`, and wants logits for its last `wanted` tokens.
    pub(super) fn horizon(&self, end: usize, wanted: usize) -> usize {
        if wanted > 0 { end - wanted } else { end.max(self.announced) }
    }

    /// Refuses a next step that needs skipped rows. Only an announcement leaves a gap open past the sequence's end.
    pub(super) fn check_horizon(&self, horizon: usize) -> Result<()> {
        match self.gaps.last() {
            Some(gap) if horizon < gap.horizon => {
                Err(Error::BrokenPromise { position: horizon, announced: gap.horizon })
            }
            _ => Ok(()),
        }
    }

    /// Refuses a length after which no token could be computed.
    pub(super) fn check_cut(&self, length: usize, caches: &[Cache]) -> Result<()> {
        let is_overwritten = |cache: &Cache| {
            let &Cache::Ring { positions, window, .. } = cache else { return false };
            let oldest_needed = length.saturating_sub(window - 1);
            oldest_needed < length && oldest_needed + positions < self.written
        };
        if caches.iter().any(is_overwritten) {
            return Err(Error::WindowOverwritten { length });
        }
        if self.gaps.iter().any(|gap| gap.start < length && length < gap.horizon) {
            return Err(Error::RowsSkipped { length });
        }
        Ok(())
    }

    pub(super) fn record_writes(&mut self, end: usize) {
        self.written = self.written.max(end);
    }

    /// Notes that the latest step, which began at position `start`, skipped rows on its way to `horizon`.
    pub(super) fn record_skip(&mut self, start: usize, horizon: usize) {
        if let Some(open) = self.gaps.last_mut().filter(|gap| start < gap.horizon) {
            open.horizon = horizon;
            return;
        }
        if self.gaps.len() == MAX_GAPS {
            let oldest = self.gaps.remove(0);
            self.gaps[0].start = oldest.start;
        }
        self.gaps.push(Gap { start, horizon });
    }

    /// `length` must pass [`Self::check_cut`].
    pub(super) fn cut_back(&mut self, length: usize) {
        self.announced = 0;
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
