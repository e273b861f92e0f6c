//! Cuts the rows of a kernel call into blocks, each of which lies within one sequence's rows or one expert's.

use std::ops::Range;

/// The division of one call's rows into blocks, which are numbered in order of their rows. Each thread works it out for
/// itself.
pub(super) struct Cutter {
    /// The runs that are not empty.
    runs: Vec<Run>,
}

/// Consecutive rows that may share a block, such as those of one sequence or of one expert.
struct Run {
    /// The run's index among all runs, empty ones included.
    number: usize,
    rows: Range<usize>,
    blocks: Range<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Block {
    pub(super) run: usize,
    pub(super) rows: Range<usize>,
}

impl Cutter {
    pub(super) fn new(max_runs: usize) -> Self {
        Self { runs: Vec::with_capacity(max_runs) }
    }

    /// Cuts the run between each two neighbours in `bounds` into as few blocks as possible, and returns their number.
    pub(super) fn cut(&mut self, bounds: impl IntoIterator<Item = usize>, rows_per_block: usize) -> usize {
        self.runs.clear();
        let mut bounds = bounds.into_iter();
        let (mut start, mut blocks) = (bounds.next().unwrap_or(0), 0);
        for (number, end) in bounds.enumerate() {
            if end > start {
                let first_block = blocks;
                blocks += (end - start).div_ceil(rows_per_block);
                self.runs.push(Run { number, rows: start..end, blocks: first_block..blocks });
                start = end;
            }
        }
        blocks
    }

    /// The run and rows of the block with this number. The blocks of one run differ in size by at most a row.
    pub(super) fn block(&self, block: usize) -> Block {
        let Run { number, rows, blocks } = &self.runs[self.runs.partition_point(|run| run.blocks.end <= block)];
        let first_row = |block| rows.start + (block - blocks.start) * rows.len() / blocks.len();
        Block { run: *number, rows: first_row(block)..first_row(block + 1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(bounds: &[usize], rows_per_block: usize) -> Vec<(usize, Range<usize>)> {
        let mut cutter = Cutter::new(bounds.len());
        let blocks = cutter.cut(bounds.iter().copied(), rows_per_block);
        (0..blocks).map(|block| cutter.block(block)).map(|Block { run, rows }| (run, rows)).collect()
    }

    #[test]
    fn blocks_stay_inside_runs_and_skip_empty_ones() {
        assert_eq!(cut(&[0, 0, 5, 5, 6, 6], 4), [(1, 0..2), (1, 2..5), (3, 5..6)]);
        assert_eq!(cut(&[0, 0], 4), []);
    }

    #[test]
    fn blocks_are_few_even_and_cover_the_run() {
        for rows in 1..70usize {
            for rows_per_block in 1..20 {
                let blocks = cut(&[3, 3 + rows], rows_per_block);
                assert_eq!(blocks.len(), rows.div_ceil(rows_per_block));
                assert!(blocks.iter().flat_map(|(_, rows)| rows.clone()).eq(3..3 + rows));
                let sizes = rows / blocks.len()..=rows.div_ceil(blocks.len());
                assert!(blocks.iter().all(|(_, rows)| sizes.contains(&rows.len())));
            }
        }
    }
}
