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
    fn check(&self, ledgers: &[Ledger], max_context: usize, vocabulary: usize) -> Result<()> {
        let ledger = ledgers.get(self.sequence.group()).filter(|ledger| ledger.is_open(self.sequence));
        let ledger = ledger.ok_or(Error::StaleSequence)?;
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
    /// Of the group that has most.
    pub(super) rows: usize,
    pub(super) wanted: usize,
}

impl<'a> Batch<'a> {
    pub(super) fn new(
        segments: &'a [Segment<'a>],
        ledgers: &[Ledger],
        limits: Limits,
        vocabulary: usize,
    ) -> Result<Self> {
        if segments.is_empty() {
            return Err(Error::NoTokens);
        }
        if segments.len() > limits.max_batch * ledgers.len() {
            return Err(Error::TooManySequences { sequences: segments.len(), limit: limits.max_batch * ledgers.len() });
        }
        for (index, segment) in segments.iter().enumerate() {
            segment.check(ledgers, limits.max_context, vocabulary)?;
            if segments[..index].iter().any(|earlier| earlier.sequence == segment.sequence) {
                return Err(Error::RepeatedSequence);
            }
        }
        let most = |count: fn(&Segment) -> usize| {
            let of_group = |group| segments.iter().filter(|it| it.sequence.group() == group).map(count).sum::<usize>();
            (0..ledgers.len()).map(of_group).max().unwrap_or(0)
        };
        let (rows, wanted) = (most(|segment| segment.tokens.len()), most(|segment| segment.wanted));
        if rows > limits.max_rows {
            return Err(Error::TooManyRows { rows, limit: limits.max_rows });
        }
        if wanted > limits.max_wanted {
            return Err(Error::TooManyWanted { wanted, limit: limits.max_wanted });
        }
        ledgers.iter().try_for_each(|ledger| ledger.check_pages(segments))?;
        Ok(Self { segments, rows, wanted: segments.iter().map(|segment| segment.wanted).sum() })
    }
}
