//! Where a segment lies in its sequence, and which of its tokens each space takes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::batch::Segment;
use super::ledger::Ledger;
use crate::executable::Space;

/// All that tables say of a segment but its tokens, looked up once for a step.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(crate) group: usize,
    /// The position of its first token.
    pub(super) start: usize,
    pub(super) len: usize,
    pub(crate) wanted: usize,
    /// See [`Space::Reach`].
    pub(super) horizon: usize,
    pub(super) slot: usize,
    pub(super) first_page: usize,
}

impl Extent {
    /// The segment must have been checked, and not yet committed.
    pub(super) fn new(&Segment { sequence, tokens, wanted }: &Segment<'_>, ledger: &Ledger) -> Self {
        let (start, len) = (ledger.length(sequence), tokens.len());
        let horizon = ledger.history(sequence).horizon(start + len, wanted);
        Self {
            group: sequence.group(),
            start,
            len,
            wanted,
            horizon,
            slot: ledger.slot(sequence),
            first_page: ledger.first_page(sequence),
        }
    }

    /// Which of its tokens have a row in `space`.
    pub(super) fn tokens_in(&self, space: Space) -> Range<usize> {
        let len = self.len;
        match space {
            Space::Tokens | Space::Pooled(None) => 0..len,
            Space::Wanted => len - self.wanted..len,
            Space::Long(threshold) if len >= threshold => 0..len,
            Space::Short(threshold) if len < threshold => 0..len,
            Space::Long(_) | Space::Short(_) => 0..0,
            Space::Reach(reach) | Space::Pooled(Some(reach)) => {
                (self.horizon - self.start).saturating_sub(reach).min(len)..len
            }
        }
    }
}
