//! The entry point of the integer matmul, and its loop for one row, which multiplies each part as soon as it is
//! unpacked.

use dsc_abi::cpu::DotEncoded;

use super::inputs::{Group, INPUT_BYTES};
use super::layout::{Form, Layout, Strip};
use super::panels::{self, Weights};
use crate::matrix::{F32, Matrix};
use crate::prefetch::{LINE, insistent_lead, prefetch_insistently};
use crate::simd::WordVector;

pub(super) unsafe extern "C" fn dot<V: WordVector, L: Layout>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        let weights = Weights::of::<V, L>(dot.codes, dot.row_len).starting_at(dot.first_row);
        match dot.rows {
            // Without SIMD, unpacking is the whole cost, and a loop of its own would only be more code to compile.
            1 if const { V::IS_SIMD } => one_row::<V, L>(&dot, weights),
            _ => panels::multiply::<V, L::Form>(&dot, weights),
        }
    }
}

unsafe fn one_row<V: WordVector, L: Layout>(dot: &DotEncoded, weights: Weights) {
    let (input, output, blocks) = (dot.input, Matrix::<F32>::new(dot.output, 0), weights.parts / L::PARTS);
    // The rows of a strip are read all at once, so the prefetches have to be a whole strip ahead.
    let (lead, strips) =
        (V::LANES * weights.row_bytes + insistent_lead(dot.prefetch), weights.strips::<V>(dot.columns));
    // SAFETY: the caller vouches for the operands, and each strip is within them.
    unsafe {
        V::enable(
            #[inline(always)]
            move || {
                for (column, strip) in strips {
                    let mut total = V::splat(0.0);
                    for block in 0..blocks {
                        let ahead = strip.start.wrapping_add(lead + block * V::LANES * L::BYTES);
                        let lines = (V::LANES * L::BYTES).div_ceil(LINE);
                        L::unpack(
                            strip.block::<V, L>(block),
                            #[inline(always)]
                            |nth, part| {
                                for line in nth * lines / L::PARTS..(nth + 1) * lines / L::PARTS {
                                    prefetch_insistently(ahead.wrapping_add(line * LINE));
                                }
                                for group in 0..L::Form::GROUPS {
                                    let inputs = input.add((block * L::PARTS + nth) * INPUT_BYTES);
                                    let inputs = Group::<V>::load::<L::Form>(inputs, group);
                                    let mut products = inputs.begin::<L::Form>();
                                    for word in 0..L::Form::GROUP_WORDS {
                                        let codes = part.words[group * L::Form::GROUP_WORDS + word];
                                        products = products.add_codes(codes, inputs.word(word), L::Form::CODES);
                                    }
                                    total =
                                        inputs.end::<L::Form>(total, products, part.scales[group], part.offsets[group]);
                                }
                                total = total.settled();
                            },
                        );
                    }
                    write(strip, total, output.at(0, column));
                }
            },
        );
    }
}

/// Writes the results of a strip: all its lanes, or one if they are the same row.
#[inline(always)]
pub(super) unsafe fn write<V: WordVector>(strip: Strip, results: V, target: Matrix<F32>) {
    // SAFETY: the caller vouches for a place for each row of the strip.
    unsafe {
        if strip.row_bytes == 0 { target.set(0, 0, results.to_array()[0]) } else { results.store(target.address(0, 0)) }
    }
}
