//! The integer matmul for several rows. Some parts of a few strips are unpacked into the workspace, as a *panel*, and
//! the sums of a few rows stay in registers while they are multiplied with it.

use std::ops::Range;

use dsc_abi::cpu::{DotEncoded, WORKSPACE_BYTES};
use dsc_abi::encoding::INT8_BLOCK;

use super::inputs::{Group, INPUT_BYTES};
use super::layout::{Form, Layout, Strip};
use super::product::write;
use crate::matrix::{F32, Matrix};
use crate::prefetch::Prefetcher;
use crate::simd::{BLOCK_WORDS, MAX_LANES, WordVector};

/// The number of parts of each strip in a panel. They are whole blocks of every encoding, and four strips fit the
/// first-level cache.
pub(super) const PANEL_PARTS: usize = 8;

const MOST_STRIPS: usize = 4;

/// The bytes that the parts of one strip take in a panel.
pub(super) const STRIP_BYTES: usize = PANEL_PARTS * (BLOCK_WORDS + 4) * MAX_LANES * size_of::<f32>();

/// The offset in the workspace of a pass's sums, which follow the panel.
const SUMS_OFFSET: usize = MOST_STRIPS * STRIP_BYTES;
const PASS_ROWS: usize = 512;

const _: () = assert!(SUMS_OFFSET + size_of::<f32>() * MAX_LANES * MOST_STRIPS * PASS_ROWS <= WORKSPACE_BYTES);

/// A matrix, viewed from some row on. It hides the encoding, so code that takes it is compiled once for all encodings.
#[derive(Clone, Copy)]
pub(super) struct Weights {
    start: *const u8,
    pub row_bytes: usize,
    /// The number of parts in a row.
    pub parts: usize,
    /// A function that unpacks some parts of a strip, which are whole blocks, to [`Form::VECTORS`] vectors each.
    pub unpack: unsafe fn(Strip, Range<usize>, *mut u8),
}

impl Weights {
    pub(super) fn of<V: WordVector, L: Layout>(start: *const u8, row_len: usize) -> Self {
        let blocks = row_len.div_ceil(L::PARTS * INT8_BLOCK);
        Self { start, row_bytes: blocks * L::BYTES, parts: blocks * L::PARTS, unpack: unpack::<V, L> }
    }

    pub(super) fn starting_at(self, row: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.row_bytes), ..self }
    }

    /// The strips that cover the first `rows`, each with its first row. The last may overlap the one before it. If
    /// there are fewer rows than lanes, each row fills a strip of its own.
    #[inline(always)]
    pub(super) fn strips<V: WordVector>(self, rows: usize) -> impl Iterator<Item = (usize, Strip)> + Clone {
        let (height, row_bytes) = if rows < V::LANES { (1, 0) } else { (V::LANES, self.row_bytes) };
        let firsts = (0..rows.div_ceil(height)).map(move |nth| (nth * height).min(rows - height));
        firsts.map(move |first| (first, Strip { start: self.starting_at(first).start, row_bytes }))
    }
}

unsafe fn unpack<V: WordVector, L: Layout>(strip: Strip, parts: Range<usize>, target: *mut u8) {
    let target = Matrix::<F32>::new(target, L::Form::VECTORS * V::LANES);
    // SAFETY: the caller vouches for the parts, and for the room.
    unsafe {
        V::enable(
            #[inline(always)]
            move || {
                for block in 0..parts.len() / L::PARTS {
                    L::unpack(
                        strip.block::<V, L>(parts.start / L::PARTS + block),
                        #[inline(always)]
                        |nth, part| {
                            let target = target.at(block * L::PARTS + nth, 0);
                            unrolled!(for word in 0..(BLOCK_WORDS) {
                                part.words[word].store(target.address(0, word * V::LANES));
                            });
                            for group in 0..L::Form::GROUPS {
                                part.scales[group].store(target.address(0, (BLOCK_WORDS + group) * V::LANES));
                                if L::Form::HAS_OFFSETS {
                                    let place = BLOCK_WORDS + L::Form::GROUPS + group;
                                    part.offsets[group].store(target.address(0, place * V::LANES));
                                }
                            }
                        },
                    );
                }
            },
        );
    }
}

pub(super) unsafe fn multiply<V: WordVector, F: Form>(dot: &DotEncoded, weights: Weights) {
    // SAFETY: the caller vouches for the operands.
    unsafe {
        // With 32 registers, a sum takes two: one for the current group, and one for those before it. With 16, the
        // latter wait in memory.
        if const { V::REGISTERS >= 32 } {
            passes::<V, F, 4, 3>(dot, weights)
        } else {
            passes::<V, F, 2, 4>(dot, weights)
        }
    }
}

unsafe fn passes<V: WordVector, F: Form, const STRIPS: usize, const ROWS: usize>(dot: &DotEncoded, weights: Weights) {
    let (mut all, passes) = (weights.strips::<V>(dot.columns), dot.rows.div_ceil(PASS_ROWS));
    while let Some(first) = all.next() {
        // If too few strips are left, the first one is repeated.
        let strips: [_; STRIPS] = std::array::from_fn(|nth| if nth == 0 { first } else { all.next().unwrap_or(first) });
        for pass in 0..passes {
            let rows = pass * dot.rows / passes..(pass + 1) * dot.rows / passes;
            let next = Matrix::<F32>::new(weights.starting_at(first.0 + STRIPS * V::LANES).start, 0);
            let ticks = rows.len().div_ceil(ROWS) * weights.parts + STRIPS * weights.parts.div_ceil(PANEL_PARTS);
            let mut ahead = Prefetcher::new(next, 1, STRIPS * V::LANES * weights.row_bytes / size_of::<f32>(), ticks);
            for first_part in (0..weights.parts).step_by(PANEL_PARTS) {
                let parts = first_part..weights.parts.min(first_part + PANEL_PARTS);
                // SAFETY: the caller vouches for the operands, and a panel and the sums of a pass fit the workspace.
                unsafe {
                    for (nth, &(_, strip)) in strips.iter().enumerate() {
                        ahead.tick();
                        (weights.unpack)(
                            strip,
                            parts.clone(),
                            dot.workspace.add(nth * Panel::<STRIPS>::strip_bytes::<V, F>()),
                        );
                    }
                    let panel = Panel { dot, strips: &strips, is_last: parts.end == weights.parts, parts };
                    // A last tile of one row would be bound by the latency of its sums, so it takes some rows from the
                    // tile before.
                    let rest = rows.len() % ROWS;
                    let split = rows.end - if rest == 1 && ROWS % 2 == 1 { 1 + ROWS } else { rest };
                    let odd = rows.end - (rows.end - split) % 2;
                    panel.tiles::<V, F, ROWS>(rows.start..split, &mut ahead);
                    panel.tiles::<V, F, 2>(split..odd, &mut ahead);
                    if const { ROWS.is_multiple_of(2) } {
                        panel.tiles::<V, F, 1>(odd..rows.end, &mut ahead);
                    }
                }
            }
        }
    }
}

/// The panel that is in the workspace.
struct Panel<'a, const STRIPS: usize> {
    dot: &'a DotEncoded,
    /// Each strip, with its first column of the product.
    strips: &'a [(usize, Strip); STRIPS],
    parts: Range<usize>,
    is_last: bool,
}

impl<const STRIPS: usize> Panel<'_, STRIPS> {
    const fn strip_bytes<V: WordVector, F: Form>() -> usize {
        PANEL_PARTS * F::VECTORS * V::LANES * size_of::<f32>()
    }

    /// Multiplies the panel with `rows`, which are whole register tiles.
    #[inline(always)]
    unsafe fn tiles<V: WordVector, F: Form, const ROWS: usize>(&self, rows: Range<usize>, ahead: &mut Prefetcher) {
        let (&Self { dot, strips, is_last, .. }, parts) = (self, self.parts.clone());
        let kept = Matrix::<F32>::new(dot.workspace.wrapping_add(SUMS_OFFSET), STRIPS * V::LANES);
        let (input, output) = (
            Matrix::<F32>::with_row_bytes(dot.input, dot.input_stride),
            Matrix::<F32>::new(dot.output, dot.output_stride),
        );
        let panel = Matrix::<F32>::with_row_bytes(dot.workspace, Self::strip_bytes::<V, F>());
        if rows.is_empty() {
            return;
        }
        // SAFETY: the caller vouches for the rows, the panel and the sums that earlier panels have kept.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    let panel = Matrix::<F32>::with_row_bytes(panel.address(0, 0), Self::strip_bytes::<V, F>());
                    for first_row in rows.step_by(ROWS) {
                        let kept =
                            |row: usize, strip: usize| kept.address((first_row + row) % PASS_ROWS, strip * V::LANES);
                        let mut sums = [[V::splat(0.0); STRIPS]; ROWS];
                        if parts.start > 0 {
                            unrolled!(for row in 0..(ROWS) {
                                unrolled!(for strip in 0..(STRIPS) {
                                    sums[row][strip] = V::load(kept(row, strip));
                                });
                            });
                        }
                        for (index, part) in parts.clone().enumerate() {
                            ahead.tick();
                            let (input, panel) = (
                                input.at(first_row, 0).shifted(part * INPUT_BYTES),
                                panel.at(0, index * F::VECTORS * V::LANES),
                            );
                            unrolled!(for group in 0..(F::GROUPS) {
                                add_group::<V, F, STRIPS, ROWS>(&mut sums, input, panel, group);
                            });
                        }
                        unrolled!(for row in 0..(ROWS) {
                            unrolled!(for strip in 0..(STRIPS) {
                                match is_last {
                                    true => write(
                                        strips[strip].1,
                                        sums[row][strip],
                                        output.at(first_row + row, strips[strip].0),
                                    ),
                                    false => sums[row][strip].store(kept(row, strip)),
                                }
                            });
                        });
                    }
                },
            );
        }
    }
}

/// Adds the products of one group of a part. `input` has a row for each row of the sums, and `panel` one for each
/// strip.
#[inline(always)]
unsafe fn add_group<V: WordVector, F: Form, const STRIPS: usize, const ROWS: usize>(
    sums: &mut [[V; STRIPS]; ROWS],
    input: Matrix<F32>,
    panel: Matrix<F32>,
    group: usize,
) {
    // SAFETY: the caller vouches for both.
    unsafe {
        let mut inputs = [Group::<V>::load::<F>(input.address(0, 0), group); ROWS];
        let mut products = *sums;
        for (row, (inputs, products)) in inputs.iter_mut().zip(&mut products).enumerate() {
            *inputs = Group::load::<F>(input.address(row, 0), group);
            *products = [inputs.begin::<F>(); STRIPS];
        }
        for word in 0..F::GROUP_WORDS {
            for (inputs, products) in inputs.iter().zip(&mut products) {
                let inputs = inputs.word(word);
                for (strip, product) in products.iter_mut().enumerate() {
                    let codes = panel.load(strip, (group * F::GROUP_WORDS + word) * V::LANES);
                    *product = product.add_codes(codes, inputs, F::CODES);
                }
            }
        }
        for ((inputs, products), sums) in inputs.iter().zip(products).zip(sums) {
            for strip in 0..STRIPS {
                let scale = panel.load(strip, (BLOCK_WORDS + group) * V::LANES);
                let offset = if F::HAS_OFFSETS {
                    panel.load(strip, (BLOCK_WORDS + F::GROUPS + group) * V::LANES)
                } else {
                    scale
                };
                sums[strip] = inputs.end::<F>(sums[strip], products[strip], scale, offset);
            }
        }
    }
}
