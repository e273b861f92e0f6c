//! Matmuls on the tile registers of Intel's AMX.
//!
//! The loops see only the trait [`Tiles`], so on a CPU without AMX the tests can run them on an emulation in plain
//! Rust.

#[cfg(test)]
pub(crate) mod emulated;
mod hardware;
pub(crate) mod pairs;

pub(crate) use self::hardware::Amx;
use crate::matrix::{F32, Matrix};

/// The most rows of a tile, and the most lanes in each.
pub(crate) const SIDE: usize = 16;

/// The size of one tile register. A lane is four bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub rows: usize,
    pub lanes: usize,
}

impl Shape {
    pub(crate) const FULL: Self = Self { rows: SIDE, lanes: SIDE };
}

/// This thread's eight tile registers, which are named by number. At most one such value exists on a thread.
///
/// A product is `SUMS[r, c] += Σ LEFT[r, d] · RIGHT[d, c]`, where two lanes multiply as vectors of what they hold. The
/// three registers must differ, and their shapes must fit each other.
pub(crate) trait Tiles {
    /// Sets the registers' shapes, and clears them.
    unsafe fn configure(shapes: [Shape; 8]) -> Self;

    fn zero<const TILE: usize>(&mut self);
    unsafe fn load<const TILE: usize>(&mut self, source: Matrix<F32>);
    unsafe fn store<const TILE: usize>(&mut self, target: Matrix<F32>);

    /// Multiplies pairs of bf16, and sums in f32. Subnormal numbers count as zero.
    unsafe fn add_pairs<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self);
    /// Multiplies signed bytes, and sums in i32.
    unsafe fn add_bytes<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self);
}
