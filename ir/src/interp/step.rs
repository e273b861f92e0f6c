//! The tokens of a step, and the rows that they give each token dimension.

use std::ops::Range;

use crate::{Rows, TokenDim};

/// The tokens of one step.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub segments: Vec<Segment>,
}

/// The tokens that one sequence brings to a step.
#[derive(Clone, Debug)]
pub struct Segment {
    pub sequence: usize,
    /// The position of the first token.
    pub start: usize,
    pub tokens: Vec<u32>,
    /// The number of tokens at the end whose logits are computed, which is at most the length of `tokens`.
    pub outputs: usize,
}

/// One row of a token dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub sequence: usize,
    pub position: usize,
    pub token: u32,
}

impl Step {
    /// The number of `rows` in this step.
    pub fn count(&self, rows: Rows) -> usize {
        self.rows(rows.dim).len() * rows.fan_out()
    }

    /// The position of the last token that `sequence`, which is in this step, brings to it.
    pub(super) fn last_position(&self, sequence: usize) -> usize {
        let segment = self.segments.iter().find(|segment| segment.sequence == sequence).expect("it has a row");
        segment.start + segment.tokens.len() - 1
    }

    /// The rows of [`TokenDim::Tokens`] that `sequence`, which is in this step, brings to it.
    pub(super) fn tokens_of(&self, sequence: usize) -> Range<usize> {
        let nth = self.segments.iter().position(|segment| segment.sequence == sequence).expect("it has a row");
        let first = self.segments[..nth].iter().map(|segment| segment.tokens.len()).sum();
        first..first + self.segments[nth].tokens.len()
    }

    /// The rows of `dim`, in order.
    pub fn rows(&self, dim: TokenDim) -> Vec<Row> {
        let mut rows = Vec::new();
        for Segment { sequence, start, tokens, outputs } in &self.segments {
            let skipped = match dim.own() {
                TokenDim::Outputs => tokens.len() - outputs,
                // The interpreter is never told that a prompt goes on, so reach counts from this step alone.
                TokenDim::Reach(reach) => (tokens.len() - outputs).saturating_sub(reach),
                TokenDim::Long(least) if tokens.len() < least => tokens.len(),
                TokenDim::Short(limit) if tokens.len() >= limit => tokens.len(),
                TokenDim::Tokens | TokenDim::Long(_) | TokenDim::Short(_) | TokenDim::Pooled(_) => 0,
            };
            let all = (*start..).zip(tokens).map(|(position, &token)| Row { sequence: *sequence, position, token });
            rows.extend(all.skip(skipped));
        }
        rows
    }
}
