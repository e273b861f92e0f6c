//! The handle of a sequence, and the segment of tokens that a step adds to it.

/// An open sequence of one [`crate::Session`]. No two that a process opens are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId {
    pub(super) group: usize,
    pub(super) slot: usize,
    pub(super) serial: u64,
}

impl SequenceId {
    /// The group of ranks (data-parallel replica) that holds the sequence.
    pub fn group(self) -> usize {
        self.group
    }
}

/// One sequence's part in a step.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    /// The sequence to extend. At most one segment of a step may name it.
    pub sequence: SequenceId,
    /// The tokens to append to the sequence. There is at least one.
    pub tokens: &'a [u32],
    /// How many of the last tokens are outputs, for which logits are computed.
    pub outputs: usize,
}
