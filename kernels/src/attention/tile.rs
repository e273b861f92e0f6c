//! One tile of positions: which queries see it, and where the next one probably lies.

use dsc_abi::cpu::AttendTile;

use super::State;
use crate::matrix::{Format, Matrix};
use crate::prefetch::{self, Prefetcher};

/// Keys and values at consecutive positions.
#[derive(Clone, Copy)]
pub(super) struct Tile<S> {
    pub keys: Matrix<S>,
    pub values: Matrix<S>,
    pub count: usize,
    pub position: usize,
    /// The predicted distance in bytes from this tile to the next, which wraps. It is zero if there is no prediction.
    pub jump: usize,
}

impl<S: Format> Tile<S> {
    /// The predicted places of the next tile's keys and values.
    pub(super) fn next(&self) -> [Matrix<S>; 2] {
        [self.keys, self.values].map(|matrix| matrix.shifted(self.jump))
    }

    pub(super) fn has_own_values(&self) -> bool {
        self.keys.address(0, 0) != self.values.address(0, 0)
    }
}

impl State {
    /// Returns the tile that `arguments` describe, cut to the positions that some query sees, or `None` if no query
    /// sees any.
    pub(super) fn take<S: Format>(&mut self, arguments: &AttendTile) -> Option<Tile<S>> {
        let keys = Matrix::new(arguments.keys, arguments.key_stride);
        let values = Matrix::new(arguments.values, arguments.value_stride);
        let mut tile = Tile { keys, values, count: arguments.count, position: arguments.position, jump: 0 };
        tile.count = self.seen(self.count() - 1, &tile);
        (tile.count > 0).then(|| {
            self.guess_next(&mut tile);
            tile
        })
    }

    /// How many of the tile's positions a query sees.
    pub(super) fn seen<S>(&self, query: usize, tile: &Tile<S>) -> usize {
        (self.position + query / self.heads + 1).saturating_sub(tile.position).min(tile.count)
    }

    /// The first query that sees a position.
    pub(super) fn first_to_see(&self, position: usize) -> usize {
        position.saturating_sub(self.position) * self.heads
    }

    /// Predicts where the next tile lies. The hardware cannot prefetch across KV cache pages, but they tend to be
    /// evenly spaced. If this tile is not where it was predicted to be, its start is prefetched in one burst.
    fn guess_next<S: Format>(&mut self, tile: &mut Tile<S>) {
        let keys = tile.keys.address(0, 0).addr();
        if self.expected_keys != Some(keys) {
            for (matrix, width) in [(tile.keys, self.key_width), (tile.values, self.value_width)] {
                let rows = tile.count.min(prefetch::DISTANCE.div_ceil(width * S::BYTES));
                Prefetcher::new(matrix, rows, width, 1).tick();
            }
        }
        let more_are_seen = tile.position + tile.count < self.position + self.rows;
        tile.jump = self.last_keys.filter(|_| more_are_seen).map_or(0, |last| keys.wrapping_sub(last));
        (self.last_keys, self.expected_keys) = (Some(keys), Some(keys.wrapping_add(tile.jump)));
    }
}
