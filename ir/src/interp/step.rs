//! The tokens of a step, and the rows that they give each row space.

use crate::{Rows, Space};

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
    /// How many of the last tokens are wanted. At most all of them.
    pub wanted: usize,
}

/// One row of a row space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub sequence: usize,
    pub position: usize,
    pub token: u32,
}

impl Step {
    /// How many rows there are in this step.
    pub fn count(&self, rows: Rows) -> usize {
        self.rows(rows.space).len() * rows.fan_out()
    }

    /// The rows of `space`, in order.
    pub fn rows(&self, space: Space) -> Vec<Row> {
        let mut rows = Vec::new();
        for Segment { sequence, start, tokens, wanted } in &self.segments {
            let skipped = match space.own() {
                Space::Wanted => tokens.len() - wanted,
                // The interpreter is never told that a later step wants less than everything.
                Space::Reach(reach) => (tokens.len() - wanted).saturating_sub(reach),
                Space::Long(least) if tokens.len() < least => tokens.len(),
                Space::Short(limit) if tokens.len() >= limit => tokens.len(),
                Space::Tokens | Space::Long(_) | Space::Short(_) | Space::Pooled(_) => 0,
            };
            let all = (*start..).zip(tokens).map(|(position, &token)| Row { sequence: *sequence, position, token });
            rows.extend(all.skip(skipped));
        }
        rows
    }
}
