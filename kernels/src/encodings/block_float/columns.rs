//! The columns of a fused product, one after another, with their scales widened to f32.

use dsc_abi::encoding::Scale;

use super::weights::{Scales, Weights};
use crate::matrix::{F32, Matrix};
use crate::prefetch::prefetch_near;
use crate::simd::{CodeVector, MAX_LANES};

/// Columns that are taken at once.
pub(super) const GROUP: usize = 4;

/// Bytes of scales to ask for ahead. There are far fewer of them than of codes.
const SCALE_DISTANCE: usize = 1 << 10;

/// The weights of one column.
#[derive(Clone, Copy)]
pub(super) struct Column {
    pub codes: *const u8,
    /// As f32. [`CodeVector::load_chosen`] may start at any of them.
    pub scales: *const u8,
}

/// A place among the columns. The weights' first column must be the first of a block.
pub(super) struct Columns {
    weights: Weights,
    next: Column,
    /// Columns after `next`.
    left: usize,
    /// Columns, from `next` on, that `next.scales` is right for.
    shared: usize,
    /// The next row of scales to widen, and how many columns share it.
    stored: Scales,
    stored_shared: usize,
    /// Scales in a column.
    count: usize,
    /// A row for each column of a group. They are used in turn.
    ring: Matrix<F32>,
    turn: usize,
}

impl Columns {
    /// The memory that [`Self::new`] needs.
    pub(super) fn room_bytes(weights: &Weights, depth: usize) -> usize {
        GROUP * size_of::<f32>() * Self::ring_stride(depth.div_ceil(weights.block_columns))
    }

    fn ring_stride(count: usize) -> usize {
        (count + 7).next_multiple_of(MAX_LANES)
    }

    #[inline(always)]
    pub(super) fn new(weights: Weights, columns: usize, depth: usize, room: *mut u8) -> Self {
        let count = depth.div_ceil(weights.block_columns);
        let skipped = weights.first_column / weights.block_columns * weights.scale.bytes();
        Self {
            weights,
            next: Column { codes: weights.address(0, 0), scales: room },
            left: columns - 1,
            shared: 0,
            stored: weights.scales(0).shifted(skipped),
            stored_shared: weights.block_rows - weights.first_row % weights.block_rows,
            count,
            ring: Matrix::new(room, Self::ring_stride(count)),
            turn: 0,
        }
    }

    /// The next columns, with the last repeated if they run out. Their scales last until the next call.
    #[inline(always)]
    pub(super) unsafe fn next_group<V: CodeVector>(&mut self) -> [Column; GROUP] {
        let mut group = [self.next; GROUP];
        for column in &mut group {
            if self.shared == 0 {
                let target = self.ring.at(self.turn % GROUP, 0);
                // SAFETY: these are the scales of one of the columns, and the ring has room for them.
                unsafe { widen::<V>(self.stored, self.weights.scale, self.count, target) };
                (self.next.scales, self.turn) = (target.address(0, 0), self.turn + 1);
                (self.shared, self.stored_shared) = (self.stored_shared, self.weights.block_rows);
                self.stored = self.stored.shifted(self.weights.scale_row_bytes);
            }
            *column = self.next;
            if self.left > 0 {
                self.next.codes = self.next.codes.wrapping_add(self.weights.row_bytes);
                (self.left, self.shared) = (self.left - 1, self.shared - 1);
            }
        }
        group
    }
}

/// Copies `count` scales to `target`, as f32.
#[inline(always)]
unsafe fn widen<V: CodeVector>(scales: Scales, kind: Scale, count: usize, target: Matrix<F32>) {
    // SAFETY: the caller vouches for both.
    unsafe {
        match kind {
            _ if count < V::LANES => (0..count).for_each(|index| target.set(0, index, scales.get(index))),
            Scale::E8M0 => widen_vectors::<V>(scales.start, Scale::E8M0, count, target),
            _ => widen_vectors::<V>(scales.start, kind, count, target),
        }
    }
}

/// There must be enough to fill a vector.
#[inline(always)]
unsafe fn widen_vectors<V: CodeVector>(scales: *const u8, kind: Scale, count: usize, target: Matrix<F32>) {
    let (mut index, last) = (0, count - V::LANES);
    loop {
        // SAFETY: the caller vouches for both, and the last vector ends where they do.
        unsafe {
            let source = scales.add(index * kind.bytes());
            prefetch_near(source.wrapping_add(SCALE_DISTANCE));
            let vector = match kind {
                Scale::E8M0 => {
                    // The byte for NaN gives infinity, which this turns into NaN.
                    let powers = V::load_exponents(source);
                    powers.mul_add(V::splat(0.0), powers)
                }
                Scale::E4M3 => V::load_e4m3(source),
                Scale::F32 => V::load(source),
            };
            vector.store(target.address(0, index));
        }
        if index == last {
            return;
        }
        index = last.min(index + V::LANES);
    }
}
