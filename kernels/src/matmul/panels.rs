//! The float matmul for many rows. One part of the depth, for as many columns as a vector has lanes, is decoded into
//! the workspace as a *panel*. Every row is multiplied with it while the next one is prefetched.

use std::ops::Range;

use dsc_abi::cpu::WORKSPACE_BYTES;

use super::{MAX_READ, Matmul, PART_DEPTH, STEP, Scratch, Weights};
use crate::matrix::{F32, Format, Matrix};
use crate::prefetch::{LINE, Prefetcher};
use crate::simd::{MAX_LANES, MAX_QUADS, QUAD, QuadVector};

/// The vectors that one quad of depth takes in a panel. Quad `q` of vector `v` belongs to column `4q + v`, which is
/// the lane that [`QuadVector::sum_quads`] gives it.
const VECTORS: usize = QUAD;

/// The depth between two ticks of the prefetcher. Longer bursts of prefetches stall the multipliers.
const TICK_DEPTH: usize = 32;

/// The most rows of 16-bit inputs that are widened at a time.
const WIDENED_ROWS: usize = 192;

/// Where widened inputs start in the workspace: after the panel.
const WIDENED_OFFSET: usize = F32::BYTES * MAX_LANES * PART_DEPTH;

/// The stride of widened inputs. Rows are padded by a cache line, so that they fall into different cache sets.
const WIDENED_STRIDE: usize = PART_DEPTH + LINE / F32::BYTES;

const _: () = assert!(WIDENED_OFFSET + F32::BYTES * WIDENED_ROWS * WIDENED_STRIDE <= WORKSPACE_BYTES);

const fn tile_rows<V: QuadVector>() -> usize {
    if V::REGISTERS >= 32 { 6 } else { 3 }
}

/// Whether filling a panel takes long enough to prefetch meanwhile. A plain copy is so quick that its prefetches would
/// come in one burst.
const fn prefetches_while_filling<V: QuadVector, W: Weights<V>>() -> bool {
    W::STEP_BYTES < F32::BYTES * STEP
}

impl<I: Format> Matmul<I> {
    /// Computes the matmul a panel at a time. The depth must be a whole number of steps.
    pub(super) unsafe fn by_panels<V: QuadVector, W: Weights<V, Lane = I::Lane>>(self, weights: W) {
        let needs_widening = I::BYTES < F32::BYTES;
        let block_rows = if needs_widening { WIDENED_ROWS } else { self.rows };
        for row in (0..self.rows).step_by(block_rows) {
            let rows = block_rows.min(self.rows - row);
            for part in self.parts() {
                let mut input = self.input.at(row, part.start).cast();
                if needs_widening {
                    input = Matrix::new(self.workspace.wrapping_add(WIDENED_OFFSET), WIDENED_STRIDE);
                    // SAFETY: the workspace has room for this many rows of a part.
                    unsafe { self.input.at(row, part.start).widen::<V>(input, rows, part.len()) };
                }
                for column in (0..self.columns).step_by(V::LANES) {
                    let columns = column..self.columns.min(column + V::LANES);
                    let product = PanelProduct {
                        input,
                        panel: self.workspace,
                        output: self.output.at(row, column),
                        rows,
                        columns: columns.len(),
                        depth: part.len(),
                        accumulates: part.start > 0,
                    };
                    let (next_column, next_depth) = match columns.end < self.columns {
                        true => (columns.end, part.start),
                        false if part.end < self.depth => (0, part.end),
                        false => (self.columns, 0),
                    };
                    let next = weights.memory().at(next_column, 0).shifted(next_depth / STEP * W::STEP_BYTES);
                    let passes = if prefetches_while_filling::<V, W>() { VECTORS } else { 0 };
                    let ticks = (passes + rows.div_ceil(tile_rows::<V>())) * part.len().div_ceil(TICK_DEPTH);
                    let mut ahead =
                        Prefetcher::new(next, V::LANES, part.len() / STEP * W::STEP_BYTES / F32::BYTES, ticks);
                    // SAFETY: the panel lies within the weights, and fits the workspace.
                    unsafe {
                        fill(self.workspace, weights, columns, part.clone(), &mut ahead);
                        product.run::<V>(&mut ahead);
                    }
                }
            }
        }
    }
}

/// Decodes weights into the panel. Its spare columns repeat the last.
#[inline(always)]
unsafe fn fill<V: QuadVector, W: Weights<V>>(
    panel: *mut u8,
    weights: W,
    columns: Range<usize>,
    part: Range<usize>,
    ahead: &mut Prefetcher,
) {
    // SAFETY: the caller vouches for the weights and the panel.
    unsafe {
        V::enable(
            #[inline(always)]
            move || {
                let mut scratch = Scratch::<V>::NEW;
                for vector in 0..VECTORS {
                    let mut sources = [weights.column(columns.start); MAX_QUADS];
                    for (quad, source) in sources[..V::QUADS].iter_mut().enumerate() {
                        *source = weights.column((columns.start + quad * VECTORS + vector).min(columns.end - 1));
                    }
                    let mut target = Matrix::<F32>::new(panel, VECTORS * V::LANES).at(0, vector * V::LANES);
                    let opened = weights.open(&sources, part.clone(), scratch.pointer());
                    for step in 0..part.len() / STEP {
                        if const { prefetches_while_filling::<V, W>() } && step.is_multiple_of(TICK_DEPTH / STEP) {
                            ahead.tick();
                        }
                        unrolled!(for index in 0..(MAX_READ / W::READ) {
                            for quads in &W::read(&opened, step, index)[..W::READ] {
                                quads.store(target.address(0, 0));
                                target = target.at(1, 0);
                            }
                        });
                    }
                }
            },
        );
    }
}

/// The product of some rows with one panel.
#[derive(Clone, Copy)]
struct PanelProduct<L> {
    input: Matrix<L>,
    panel: *const u8,
    output: Matrix<F32>,
    rows: usize,
    columns: usize,
    depth: usize,
    /// Whether to add to the output instead of replacing it.
    accumulates: bool,
}

impl<L: Format> PanelProduct<L> {
    unsafe fn run<V: QuadVector>(&self, ahead: &mut Prefetcher) {
        // A last tile of one row would be bound by the latency of its sums, so it takes rows from the tile before.
        let rest = match self.rows % tile_rows::<V>() {
            1 if self.rows > 1 => 1 + tile_rows::<V>(),
            rest => rest,
        };
        let mut row = self.rows - rest;
        // SAFETY: each range lies within the rows, and is whole tiles.
        unsafe {
            match const { V::REGISTERS >= 32 } {
                true => self.tiles::<V, 6>(0..row, ahead),
                false => self.tiles::<V, 3>(0..row, ahead),
            };
            while row < self.rows {
                row += match self.rows - row {
                    1 => self.tiles::<V, 1>(row..row + 1, ahead),
                    4 | 7 if const { V::REGISTERS >= 32 } => self.tiles::<V, 4>(row..row + 4, ahead),
                    5 if const { V::REGISTERS >= 32 } => self.tiles::<V, 5>(row..row + 5, ahead),
                    3 => self.tiles::<V, 3>(row..row + 3, ahead),
                    _ => self.tiles::<V, 2>(row..row + 2, ahead),
                };
            }
        }
    }

    /// Computes `rows`, which are whole register tiles, and returns how many they are.
    unsafe fn tiles<V: QuadVector, const ROWS: usize>(&self, rows: Range<usize>, ahead: &mut Prefetcher) -> usize {
        let (product, count) = (*self, rows.len());
        // SAFETY: the caller vouches that the rows lie within the product.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for row in rows.step_by(ROWS) {
                        let input = product.input.at(row, 0).separate_rows::<ROWS>();
                        let mut panel = Matrix::<F32>::new(product.panel, VECTORS * V::LANES);
                        let (mut sums, mut d) = ([[V::splat(0.0); VECTORS]; ROWS], 0);
                        while d < product.depth {
                            ahead.tick();
                            let end = product.depth.min(d + TICK_DEPTH);
                            while d < end {
                                add_quads(&mut sums, &input, d, panel);
                                (d, panel) = (d + QUAD, panel.at(1, 0));
                            }
                        }
                        let mut totals = [V::splat(0.0); ROWS];
                        for (total, sums) in totals.iter_mut().zip(sums) {
                            *total = V::sum_quads(sums);
                        }
                        product.write(product.output.at(row, 0), totals);
                    }
                },
            );
        }
        count
    }

    #[inline(always)]
    unsafe fn write<V: QuadVector, const ROWS: usize>(&self, output: Matrix<F32>, totals: [V; ROWS]) {
        // SAFETY: the caller vouches for these rows of the output, and only the product's columns are touched.
        unsafe {
            if self.columns == V::LANES {
                for (row, total) in totals.into_iter().enumerate() {
                    let total = if self.accumulates { total.add(output.load(row, 0)) } else { total };
                    total.store(output.address(row, 0));
                }
                return;
            }
            let mut lanes = [[0.0f32; MAX_LANES]; ROWS];
            for (lanes, total) in lanes.iter_mut().zip(totals) {
                total.store(lanes.as_mut_ptr().cast());
            }
            for (row, lanes) in lanes.iter().enumerate() {
                for (column, &total) in lanes[..self.columns].iter().enumerate() {
                    output.set(row, column, if self.accumulates { total + output.get(row, column) } else { total });
                }
            }
        }
    }
}

/// Adds the products of the quad at depth `d` of each row with the first row of `panel`.
#[inline(always)]
unsafe fn add_quads<V: QuadVector, L: Format, const ROWS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    input: &[Matrix<L>; ROWS],
    d: usize,
    panel: Matrix<F32>,
) {
    // SAFETY: the caller vouches for both.
    unsafe {
        let mut factors = [V::splat(0.0); ROWS];
        let mut weights = [V::splat(0.0); VECTORS];
        // Whichever operand has fewer vectors stays in the registers that the sums leave free.
        if ROWS < VECTORS {
            for (factor, input) in factors.iter_mut().zip(input) {
                *factor = V::splat_quad(input.address(0, d));
            }
            for vector in 0..VECTORS {
                let weights = panel.load(0, vector * V::LANES);
                for (sums, factor) in sums.iter_mut().zip(factors) {
                    sums[vector] = L::mul_add(factor, weights, sums[vector]);
                }
            }
        } else {
            for (vector, weights) in weights.iter_mut().enumerate() {
                *weights = panel.load(0, vector * V::LANES);
            }
            for (sums, input) in sums.iter_mut().zip(input) {
                let factor = V::splat_quad(input.address(0, d));
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = L::mul_add(factor, weights, *sum);
                }
            }
        }
    }
}
