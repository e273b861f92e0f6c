//! What a step is given, and whether it can be run.

use super::ledger::{Ledger, SequenceId};
use crate::error::{Error, Result};
use crate::executable::Limits;

/// One sequence's part in a step.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    /// At most one segment of a step may name it.
    pub sequence: SequenceId,
    /// What follows the tokens that the sequence already holds. There is at least one.
    pub tokens: &'a [u32],
    /// How many of the last tokens want logits.
    pub wanted: usize,
}

impl Segment<'_> {
    fn check(&self, ledger: &Ledger, max_context: usize, vocabulary: usize) -> Result<()> {
        if !ledger.is_open(self.sequence) {
            return Err(Error::StaleSequence);
        }
        let (length, added) = (ledger.length(self.sequence), self.tokens.len());
        if added == 0 {
            return Err(Error::NoTokens);
        }
        if let Some(&token) = self.tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        if length + added > max_context {
            return Err(Error::ContextFull { length, added, limit: max_context });
        }
        if self.wanted > added {
            return Err(Error::TooManyWanted { wanted: self.wanted, limit: added });
        }
        let history = ledger.history(self.sequence);
        history.check_horizon(history.horizon(length + added, self.wanted))
    }
}

/// Segments that are known to fit a session.
pub(super) struct Batch<'a> {
    pub(super) segments: &'a [Segment<'a>],
    pub(super) rows: usize,
    pub(super) wanted: usize,
}

impl<'a> Batch<'a> {
    pub(super) fn new(segments: &'a [Segment<'a>], ledger: &Ledger, limits: Limits, vocabulary: usize) -> Result<Self> {
        if segments.is_empty() {
            return Err(Error::NoTokens);
        }
        if segments.len() > limits.max_batch {
            return Err(Error::TooManySequences { sequences: segments.len(), limit: limits.max_batch });
        }
        for (index, segment) in segments.iter().enumerate() {
            segment.check(ledger, limits.max_context, vocabulary)?;
            if segments[..index].iter().any(|earlier| earlier.sequence == segment.sequence) {
                return Err(Error::RepeatedSequence);
            }
        }
        let rows = segments.iter().map(|segment| segment.tokens.len()).sum();
        if rows > limits.max_rows {
            return Err(Error::TooManyRows { rows, limit: limits.max_rows });
        }
        let wanted = segments.iter().map(|segment| segment.wanted).sum();
        if wanted > limits.max_wanted {
            return Err(Error::TooManyWanted { wanted, limit: limits.max_wanted });
        }
        ledger.check_pages(segments)?;
        Ok(Self { segments, rows, wanted })
    }
}
