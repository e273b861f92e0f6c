//! Describes where a segment lies in its sequence, and which of its tokens each token dimension takes.

use std::ops::Range;

use dsc_abi::{Entry, LocalDim, TokenDim};
use serde::{Deserialize, Serialize};

use crate::kv::{KvCacheManager, Segment};

/// Everything that a step's tables say of a segment except its tokens. It is looked up once for each step.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(crate) group: usize,
    /// The position of the segment's first token.
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) outputs: usize,
    /// The position of the sequence's next output or snapshot. See [`TokenDim::Reach`].
    pub(crate) first_output: usize,
    pub(crate) slot: usize,
    pub(crate) first_page: usize,
}

impl Extent {
    /// Describes a segment that has been checked, and not yet committed.
    pub(crate) fn new(
        entry: Entry,
        &Segment { sequence, tokens, outputs }: &Segment<'_>,
        kv_manager: &KvCacheManager,
    ) -> Self {
        let (start, len) = (kv_manager.start(sequence, entry), tokens.len());
        let first_output = kv_manager.history(sequence).first_output(start..start + len, outputs);
        Self {
            group: sequence.group(),
            start,
            len,
            outputs,
            first_output,
            slot: kv_manager.slot(sequence),
            first_page: kv_manager.first_page(sequence),
        }
    }

    /// The range of the segment's tokens that have a row in `dim`.
    pub(crate) fn tokens_in(&self, dim: TokenDim) -> Range<usize> {
        let len = self.len;
        let within = |reach| (self.first_output - self.start).saturating_sub(reach).min(len)..len;
        match dim {
            TokenDim::Tokens | TokenDim::Pooled(LocalDim::Tokens) => 0..len,
            TokenDim::Outputs | TokenDim::Pooled(LocalDim::Outputs) => len - self.outputs..len,
            TokenDim::Long(threshold) if len >= threshold => 0..len,
            TokenDim::Short(threshold) if len < threshold => 0..len,
            TokenDim::Long(_) | TokenDim::Short(_) => 0..0,
            TokenDim::Reach(reach) | TokenDim::Pooled(LocalDim::Reach(reach)) => within(reach),
        }
    }
}
