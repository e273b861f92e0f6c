//! The float matmul for few rows, which is bound by reading the weights. They go from memory straight into registers.
//!
//! A register tile takes one column from each of several streams, and a stream is a run of adjacent columns. On most
//! CPUs, a core gets more bandwidth from several long ascending streams than from one. For weights that are read [in
//! order](Weights::IN_ORDER), a tile has adjacent columns instead, and the next tile is prefetched as one stream.

use std::ops::Range;
use std::ptr::null;

use super::{MAX_READ, Matmul, Part, STEP, Scratch, Weights};
use crate::matrix::{F32, Format, Matrix};
use crate::prefetch::{LINE, insistent_lead, prefetch_insistently, prefetch_near};
use crate::simd::{MAX_LANES, MAX_QUADS, QUAD, QuadVector};

/// The most rows for which streams are faster than panels. A tile with only one sum for each row wins only if the
/// weights need little decoding.
pub(super) const fn most_rows<V: QuadVector, W: Weights<V>>() -> usize {
    match V::QUADS {
        _ if !V::IS_SIMD => 1,
        1 => 4,
        2 if W::STEP_BYTES < 2 * STEP => 5,
        _ => 8,
    }
}

impl<L: Format> Matmul<L> {
    /// Computes the matmul by streams. The depth must be a whole number of steps, and the rows at most [`most_rows`].
    pub(crate) unsafe fn by_streams<V: QuadVector, W: Weights<V, Lane = L>>(self, weights: W) {
        // SAFETY: the caller vouches for the operands, and each arm has their rows.
        unsafe {
            match self.rows {
                // With fewer columns in a tile, less of the next tile has to stay in cache. Weights that need no
                // decoding do not need a second sum either.
                1 if const { W::IN_ORDER && W::STEP_BYTES == 4 * STEP } => self.tiles::<V, W, 1, 1>(weights),
                2 if const { W::IN_ORDER && W::STEP_BYTES == 4 * STEP } => self.tiles::<V, W, 2, 1>(weights),
                3 if const { W::IN_ORDER && W::STEP_BYTES == 4 * STEP } => self.tiles::<V, W, 3, 1>(weights),
                4 if const { W::IN_ORDER && W::STEP_BYTES == 4 * STEP } => self.tiles::<V, W, 4, 1>(weights),
                5 if const { W::IN_ORDER && W::STEP_BYTES == 4 * STEP } => self.tiles::<V, W, 5, 1>(weights),
                // Narrow vectors need more sums to keep the multipliers and the memory busy.
                1 if const { V::QUADS < MAX_QUADS } => self.tiles::<V, W, 1, 4>(weights),
                1 if const { V::QUADS == MAX_QUADS } => self.tiles::<V, W, 1, 2>(weights),
                2 if const { V::QUADS < MAX_QUADS && V::IS_SIMD } => self.tiles::<V, W, 2, 4>(weights),
                2 if const { V::QUADS == MAX_QUADS } => self.tiles::<V, W, 2, 2>(weights),
                3 if const { V::IS_SIMD } => self.tiles::<V, W, 3, 2>(weights),
                4 if const { V::IS_SIMD } => self.tiles::<V, W, 4, 2>(weights),
                5 if const { V::QUADS > 1 } => self.tiles::<V, W, 5, 2>(weights),
                6 if const { V::QUADS == MAX_QUADS } => self.tiles::<V, W, 6, 2>(weights),
                7 if const { V::QUADS == MAX_QUADS } => self.tiles::<V, W, 7, 2>(weights),
                8 if const { V::QUADS == MAX_QUADS } => self.tiles::<V, W, 8, 2>(weights),
                // Sixteen registers have no room for two sums of each of these rows.
                6 if const { V::QUADS == 2 && most_rows::<V, W>() > 5 } => self.tiles::<V, W, 6, 1>(weights),
                7 if const { V::QUADS == 2 && most_rows::<V, W>() > 5 } => self.tiles::<V, W, 7, 1>(weights),
                8 if const { V::QUADS == 2 && most_rows::<V, W>() > 5 } => self.tiles::<V, W, 8, 1>(weights),
                rows => unreachable!("{rows} rows are too many to stream"),
            }
        }
    }

    #[inline(always)]
    unsafe fn tiles<V: QuadVector, W: Weights<V, Lane = L>, const ROWS: usize, const VECTORS: usize>(self, weights: W) {
        // SAFETY: the caller vouches for the operands. Columns past the last are read as the last and not written.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let streams = VECTORS * V::QUADS;
                    let length = self.columns.div_ceil(streams);
                    let column_bytes = self.depth / STEP * W::STEP_BYTES;
                    let mut ahead = Ahead::new(weights.memory(), streams, length, column_bytes);
                    // Within a part, prefetches run straight on. So they follow a stream's jumps only if they are a
                    // whole number of parts ahead.
                    let part_bytes = self.parts().next().map_or(0, |part| part.len()) / STEP * W::STEP_BYTES;
                    ahead.skip((self.prefetch / 2).min(length * column_bytes).next_multiple_of(part_bytes));
                    let lead = insistent_lead(self.prefetch);
                    let mut scratch = [Scratch::<V>::NEW; VECTORS];
                    let (input, parts) = (self.input.separate_rows::<ROWS>(), self.parts());
                    for first in 0..length {
                        let column = |vector: usize, quad: usize| match W::IN_ORDER {
                            true => first * streams + quad * VECTORS + vector,
                            false => first + (quad * VECTORS + vector) * length,
                        };
                        let mut columns = [[weights.column(0); MAX_QUADS]; VECTORS];
                        for (vector, columns) in columns.iter_mut().enumerate() {
                            for (quad, found) in columns[..V::QUADS].iter_mut().enumerate() {
                                *found = weights.column(column(vector, quad).min(self.columns - 1));
                            }
                        }
                        // The totals start at -0, because adding that changes no number.
                        let mut totals = [[-0.0f32; MAX_LANES]; ROWS];
                        for depths in parts.clone() {
                            let mut opened = [Part { sources: [null(); MAX_QUADS], scratch: null() }; VECTORS];
                            unrolled!(for vector in 0..(VECTORS) {
                                opened[vector] =
                                    weights.open(&columns[vector], depths.clone(), scratch[vector].pointer());
                            });
                            let prefetches = if W::IN_ORDER {
                                let next = weights.memory().at((first + 1) * streams, 0).shifted(lead);
                                next.shifted(streams * depths.start / STEP * W::STEP_BYTES).address(0, 0).cast_const()
                            } else {
                                let prefetches = ahead.address();
                                ahead.skip(depths.len() / STEP * W::STEP_BYTES);
                                prefetches
                            };
                            let sums = multiply::<V, W, ROWS, VECTORS>(&input, &opened, depths, prefetches);
                            for (totals, sums) in totals.iter_mut().zip(sums) {
                                let sums =
                                    V::sum_quads([sums[0], sums[1 % VECTORS], sums[2 % VECTORS], sums[3 % VECTORS]]);
                                sums.add(V::load(totals.as_ptr().cast())).store(totals.as_mut_ptr().cast());
                            }
                        }
                        for (vector, quad) in (0..streams).map(|stream| (stream % VECTORS, stream / VECTORS)) {
                            if column(vector, quad) < self.columns {
                                for (row, totals) in totals.iter().enumerate() {
                                    self.output.set(row, column(vector, quad), totals[quad * QUAD + vector]);
                                }
                            }
                        }
                    }
                },
            );
        }
    }
}

/// Computes the chains of sums of one part of one register tile. `prefetches` is the address from which the first
/// stream is prefetched.
#[inline(always)]
unsafe fn multiply<V: QuadVector, W: Weights<V>, const ROWS: usize, const VECTORS: usize>(
    input: &[Matrix<W::Lane>; ROWS],
    weights: &[Part; VECTORS],
    depths: Range<usize>,
    prefetches: *const u8,
) -> [[V; VECTORS]; ROWS] {
    // SAFETY: the caller vouches for these depths of each row and column.
    unsafe {
        let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
        let distance = prefetches.addr().wrapping_sub(weights[0].sources[0].addr());
        for step in 0..depths.len() / STEP {
            let (offset, first) = (step * W::STEP_BYTES, depths.start + step * STEP);
            if W::IN_ORDER {
                for line in 0..VECTORS * V::QUADS * W::STEP_BYTES / LINE {
                    prefetch_insistently(prefetches.wrapping_add(VECTORS * V::QUADS * offset + line * LINE));
                }
            } else if offset.is_multiple_of(LINE) {
                for source in weights.iter().flat_map(|part| &part.sources[..V::QUADS]) {
                    for line in 0..W::STEP_BYTES.div_ceil(LINE) {
                        prefetch_near(source.wrapping_add(distance.wrapping_add(offset + line * LINE)));
                    }
                }
            }
            unrolled!(for index in 0..(MAX_READ / W::READ) {
                let mut read = [[V::splat(0.0); MAX_READ]; VECTORS];
                unrolled!(for vector in 0..(VECTORS) {
                    read[vector] = W::read(&weights[vector], step, index);
                });
                unrolled!(for quad in 0..(W::READ) {
                    for (sums, input) in sums.iter_mut().zip(input) {
                        let factor = V::splat_quad(input.address(0, first + (index * W::READ + quad) * QUAD));
                        for (sum, read) in sums.iter_mut().zip(&read) {
                            *sum = W::Lane::mul_add(factor, read[quad], *sum);
                        }
                    }
                });
            });
        }
        sums
    }
}

/// The place in the first stream that is prefetched next. At its end, a stream goes on in the columns of the next call.
struct Ahead {
    column: Matrix<F32>,
    offset: usize,
    column_bytes: usize,
    /// The number of columns until the stream ends.
    left: usize,
    streams: usize,
    length: usize,
}

impl Ahead {
    #[inline(always)]
    fn new(memory: Matrix<F32>, streams: usize, length: usize, column_bytes: usize) -> Self {
        Self { column: memory, offset: 0, column_bytes, left: length, streams, length }
    }

    #[inline(always)]
    fn skip(&mut self, bytes: usize) {
        self.offset += bytes;
        while self.offset >= self.column_bytes {
            (self.column, self.offset, self.left) =
                (self.column.at(1, 0), self.offset - self.column_bytes, self.left - 1);
            if self.left == 0 {
                (self.column, self.left) = (self.column.at((self.streams - 1) * self.length, 0), self.length);
            }
        }
    }

    #[inline(always)]
    fn address(&self) -> *const u8 {
        self.column.address(0, 0).wrapping_add(self.offset)
    }
}
