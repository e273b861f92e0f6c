//! Float matmuls and lookups of rows. Unpacked parts are widened to f32, with a row of the matrix in each lane.

use std::ops::Range;

use dsc_abi::cpu::{DecodeRow, DotEncoded, WORKSPACE_BYTES};
use dsc_abi::encoding::INT8_BLOCK;

use super::layout::{Form, Layout, Strip};
use super::panels::{PANEL_PARTS, STRIP_BYTES, Weights};
use crate::matrix::{F32, Format, Matrix};
use crate::outer::{OuterProduct, Start};
use crate::prefetch::Prefetcher;
use crate::simd::{BLOCK_WORDS, Codes, MAX_LANES, WORD_BYTES, WordVector};

/// The most numbers of a row that are widened at a time.
const SPAN: usize = PANEL_PARTS * INT8_BLOCK;

/// The most rows of the matrix that are widened side by side, and the most rows of a bf16 input.
const HEIGHT: usize = 64;

const AREA_BYTES: usize = SPAN * HEIGHT * size_of::<f32>();

const _: () = assert!(2 * AREA_BYTES <= WORKSPACE_BYTES);

/// A matrix, with the constants that widening its parts needs.
#[derive(Clone, Copy)]
struct Decoder {
    weights: Weights,
    groups: usize,
    has_offsets: bool,
    /// The bits to flip in a word to make its codes unsigned. They are then `bias` too high.
    flipped: u32,
    bias: f32,
    order: [u8; 16],
}

impl Decoder {
    fn of<V: WordVector, L: Layout>(codes: *const u8, row_len: usize, first_row: usize) -> Self {
        let is_signed = L::Form::CODES == Codes::Signed;
        Self {
            weights: Weights::of::<V, L>(codes, row_len).starting_at(first_row),
            groups: L::Form::GROUPS,
            has_offsets: L::Form::HAS_OFFSETS,
            flipped: if is_signed && V::SIGNED_BIAS == 0 { 0x8080_8080 } else { 0 },
            bias: if is_signed { 128.0 } else { L::BIAS.into() },
            order: L::ORDER,
        }
    }

    /// Widens the span of `strip` that has `columns`, with a row of `target` for each number of the span.
    unsafe fn widen<V: WordVector>(self, strip: Strip, columns: &Range<usize>, target: Matrix<F32>) {
        #[repr(align(64))]
        struct Room(std::mem::MaybeUninit<[u8; STRIP_BYTES]>);
        let (mut room, first) = (Room(std::mem::MaybeUninit::uninit()), columns.start / SPAN * PANEL_PARTS);
        let Self { weights, groups, has_offsets, flipped, bias, order } = self;
        let vectors = BLOCK_WORDS + groups * (1 + usize::from(has_offsets));
        let parts = Matrix::<F32>::new(room.0.as_mut_ptr(), vectors * V::LANES);
        // SAFETY: the caller vouches for the strip and the target, and the parts are written before they are read.
        unsafe {
            (weights.unpack)(strip, first..weights.parts.min(first + PANEL_PARTS), parts.address(0, 0));
            let wanted = columns.start / INT8_BLOCK - first..columns.end.div_ceil(INT8_BLOCK) - first;
            V::enable(
                #[inline(always)]
                move || {
                    for part in wanted {
                        for word in 0..BLOCK_WORDS {
                            let place = BLOCK_WORDS + word * groups / BLOCK_WORDS;
                            let scale = parts.load::<V>(part, place * V::LANES);
                            let offset = if has_offsets {
                                parts.load(part, (place + groups) * V::LANES)
                            } else {
                                V::splat(-0.0)
                            };
                            let codes = parts.load::<V>(part, word * V::LANES).xor(scale.filled(flipped));
                            unrolled!(for byte in 0..(WORD_BYTES) {
                                let index = word / 4 * 16 + usize::from(order[word % 4 * WORD_BYTES + byte]);
                                let number = codes.byte(byte).sub(V::splat(bias)).mul_add(scale, offset);
                                number.store(target.address(part * INT8_BLOCK + index, 0));
                            });
                        }
                    }
                },
            );
        }
    }

    /// Widens `columns` of the first `rows`, which lie in one span. The result has a row for each column.
    unsafe fn transposed<V: WordVector>(self, rows: usize, columns: &Range<usize>, area: *mut u8) -> Matrix<F32> {
        let target = Matrix::<F32>::new(area, rows.max(V::LANES) + if rows < V::LANES { V::LANES } else { 0 });
        // A strip of one row is overwritten by the next from its second lane on.
        for (row, strip) in self.weights.strips::<V>(rows) {
            // SAFETY: the caller vouches for the rows and the area.
            unsafe { self.widen::<V>(strip, columns, target.at(0, row)) };
        }
        target.at(columns.start % SPAN, 0)
    }

    fn starting_at(self, row: usize) -> Self {
        Self { weights: self.weights.starting_at(row), ..self }
    }
}

/// Cuts `len` columns from `first` on into ranges that each lie within one span.
fn spans(first: usize, len: usize) -> impl Iterator<Item = Range<usize>> {
    (first / SPAN..(first + len).div_ceil(SPAN))
        .map(move |nth| first.max(nth * SPAN)..(first + len).min((nth + 1) * SPAN))
}

fn no_prefetches() -> Prefetcher {
    Prefetcher::new(Matrix::<F32>::new(std::ptr::null::<u8>(), 0), 0, 0, 1)
}

/// Computes `product`, or with [`Start::Output`] adds it to the output. It is summed a part at a time, as one long
/// chain would lose precision.
unsafe fn accumulate<V: WordVector>(product: OuterProduct<F32>) {
    let ones = [1.0f32; HEIGHT];
    for row in (0..product.rows).step_by(HEIGHT) {
        for first in (0..product.depth).step_by(INT8_BLOCK) {
            let is_first = first == 0 && matches!(product.start, Start::Zero);
            let part = OuterProduct {
                left: product.left.at(row, first),
                right: product.right.at(first, 0),
                output: product.output.at(row, 0),
                rows: HEIGHT.min(product.rows - row),
                depth: INT8_BLOCK.min(product.depth - first),
                start: if is_first { Start::Zero } else { Start::ScaledOutput(Matrix::new(ones.as_ptr(), 0)) },
                ..product
            };
            // SAFETY: the caller vouches for the product, and there is a one for each row of the part.
            unsafe { part.run::<V>(&mut no_prefetches()) };
        }
    }
}

pub(super) unsafe extern "C" fn decode_row<V: WordVector, L: Layout>(arguments: *const u8) {
    unsafe fn decode<V: WordVector>(decoder: Decoder, len: usize, output: Matrix<F32>) {
        let mut area = [0.0f32; SPAN * 2 * MAX_LANES];
        for columns in spans(0, len) {
            // SAFETY: the caller vouches for the row and the output, and the area has room for one row's span.
            unsafe {
                let numbers = decoder.transposed::<V>(1, &columns, area.as_mut_ptr().cast());
                columns.enumerate().for_each(|(nth, column)| output.set(0, column, numbers.get(nth, 0)));
            }
        }
    }
    // SAFETY: the caller passes a `DecodeRow` that describes its memory.
    unsafe {
        let DecodeRow { codes, row_len, row, numbers, .. } = arguments.cast::<DecodeRow>().read_unaligned();
        decode::<V>(Decoder::of::<V, L>(codes, row_len, row), row_len, Matrix::new(numbers, 0));
    }
}

pub(super) unsafe extern "C" fn dot<V: WordVector, L: Layout, I: Format<Lane = F32>>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        multiply::<V, I>(&dot, Decoder::of::<V, L>(dot.codes, dot.row_len, dot.first_row));
    }
}

unsafe fn multiply<V: WordVector, I: Format<Lane = F32>>(dot: &DotEncoded, decoder: Decoder) {
    let (input, output) = (Matrix::<I>::new(dot.input, dot.input_stride), Matrix::new(dot.output, dot.output_stride));
    let widened = Matrix::<F32>::new(dot.workspace.wrapping_add(AREA_BYTES), SPAN);
    for column in (0..dot.columns).step_by(HEIGHT) {
        let columns = HEIGHT.min(dot.columns - column);
        for span in spans(dot.first_column, dot.depth) {
            let (first, depth) = (span.start - dot.first_column, span.len());
            let start = if first == 0 { Start::Zero } else { Start::Output };
            // SAFETY: the caller vouches for the operands, and both areas fit the workspace.
            unsafe {
                let right = decoder.starting_at(column).transposed::<V>(columns, &span, dot.workspace);
                for row in (0..dot.rows).step_by(HEIGHT) {
                    let (rows, output) = (HEIGHT.min(dot.rows - row), output.at(row, column));
                    input.at(row, first).widen::<V>(widened, rows, depth);
                    let product =
                        OuterProduct { left: widened, left_step: 1, right, output, rows, columns, depth, start };
                    accumulate::<V>(product);
                }
            }
        }
    }
}

pub(super) unsafe extern "C" fn dot_transposed<V: WordVector, L: Layout>(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory.
    unsafe {
        let dot = arguments.cast::<DotEncoded>().read_unaligned();
        multiply_transposed::<V>(&dot, Decoder::of::<V, L>(dot.codes, dot.row_len, dot.first_row));
    }
}

unsafe fn multiply_transposed<V: WordVector>(dot: &DotEncoded, decoder: Decoder) {
    let (input, output) = (Matrix::new(dot.input, dot.input_stride), Matrix::new(dot.output, dot.output_stride));
    let right = Matrix::<F32>::new(dot.workspace.wrapping_add(AREA_BYTES), SPAN);
    // One strip at a time, in both its forms, fits the first-level cache.
    for first in (0..dot.depth).step_by(V::LANES) {
        let (depth, start) = (V::LANES.min(dot.depth - first), if first == 0 { Start::Zero } else { Start::Output });
        for span in spans(dot.first_column, dot.columns) {
            let (left, output) = (input.at(0, first), output.at(0, span.start - dot.first_column));
            // SAFETY: the caller vouches for the operands, and both areas fit the workspace.
            unsafe {
                let numbers = decoder.starting_at(first).transposed::<V>(depth, &span, dot.workspace);
                numbers.transpose::<V>(right, span.len(), depth, || ());
                let product = OuterProduct {
                    left,
                    left_step: 1,
                    right,
                    output,
                    rows: dot.rows,
                    columns: span.len(),
                    depth,
                    start,
                };
                accumulate::<V>(product);
            }
        }
    }
}
