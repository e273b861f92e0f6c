//! Checks that the segments of a step fit their sequences and the session's limits.

use dsc_abi::{Entry, Limits};

use super::manager::KvCacheManager;
use super::sequence::Segment;
use crate::error::{Error, Result};

impl Segment<'_> {
    fn check(&self, entry: Entry, kv_managers: &[KvCacheManager], max_context: usize, vocabulary: usize) -> Result<()> {
        let kv_manager = kv_managers.get(self.sequence.group()).filter(|kv_manager| kv_manager.is_open(self.sequence));
        let kv_manager = kv_manager.ok_or(Error::StaleSequence)?;
        let (length, added) = (kv_manager.start(self.sequence, entry), self.tokens.len());
        if added == 0 {
            return Err(Error::NoTokens);
        }
        if let Some(&token) = self.tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        if length + added > max_context {
            return Err(Error::ContextFull { length, added, limit: max_context });
        }
        if self.outputs > added {
            return Err(Error::TooManyOutputs { outputs: self.outputs, limit: added });
        }
        // Rows that were skipped can only spoil a drafter's guesses, which are verified anyway.
        if entry != Entry::Main {
            return Ok(());
        }
        let history = kv_manager.history(self.sequence);
        history.check_first_output(history.first_output(length..length + added, self.outputs))
    }
}

/// The segments of one step, once they are known to fit the session.
pub(crate) struct Batch<'a> {
    pub(crate) entry: Entry,
    pub(crate) segments: &'a [Segment<'a>],
    /// The number of rows in the group that has the most.
    pub(crate) rows: usize,
    pub(crate) outputs: usize,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(
        entry: Entry,
        segments: &'a [Segment<'a>],
        kv_managers: &[KvCacheManager],
        limits: Limits,
        vocabulary: usize,
    ) -> Result<Self> {
        if segments.is_empty() {
            return Err(Error::NoTokens);
        }
        if segments.len() > limits.max_batch * kv_managers.len() {
            return Err(Error::TooManySequences {
                sequences: segments.len(),
                limit: limits.max_batch * kv_managers.len(),
            });
        }
        for (index, segment) in segments.iter().enumerate() {
            segment.check(entry, kv_managers, limits.max_context, vocabulary)?;
            if segments[..index].iter().any(|earlier| earlier.sequence == segment.sequence) {
                return Err(Error::RepeatedSequence);
            }
        }
        let most = |count: fn(&Segment) -> usize| {
            let of_group = |group| segments.iter().filter(|it| it.sequence.group() == group).map(count).sum::<usize>();
            (0..kv_managers.len()).map(of_group).max().unwrap_or(0)
        };
        let (rows, outputs) = (most(|segment| segment.tokens.len()), most(|segment| segment.outputs));
        if rows > limits.max_rows {
            return Err(Error::TooManyRows { rows, limit: limits.max_rows });
        }
        if outputs > limits.max_outputs {
            return Err(Error::TooManyOutputs { outputs, limit: limits.max_outputs });
        }
        kv_managers.iter().try_for_each(|kv_manager| kv_manager.check_pages(entry, segments))?;
        Ok(Self { entry, segments, rows, outputs: segments.iter().map(|segment| segment.outputs).sum() })
    }
}
