//! Matmuls with unencoded weights that are stored as `[depth, columns]`.
//!
//! Each result is one chain of sums along the depth, so blocks of any shape give the same bits.

use dsc_abi::cpu::{Dot, WORKSPACE_BYTES};

use crate::matrix::{Bf16, F32, Format, Matrix, Pair};
use crate::outer::{OuterProduct, Start};
use crate::prefetch::Prefetcher;
use crate::simd::{MAX_LANES, Vector};

/// The fewest rows for which multiplying a block takes longer than reading it.
const MANY_ROWS: usize = 16;

/// The shape of a block of weights, which is multiplied while the next is prefetched. Either shape fits the first-level
/// cache once it is widened. A flat block is read in the order of memory, and a deep one keeps its sums in registers
/// longer.
const FLAT_BLOCK: [usize; 2] = [8, 512];
const DEEP_BLOCK: [usize; 2] = [128, 64];

const _: () = assert!(F32::BYTES * DEEP_BLOCK[0] * DEEP_BLOCK[1] <= WORKSPACE_BYTES);

/// [`Dot`] of f32 inputs.
pub(crate) unsafe extern "C" fn dot<V: Vector, W: Format<Lane = F32>>(arguments: *const u8) {
    // SAFETY: the caller passes a `Dot` that describes its memory, and a widened block fits the workspace.
    unsafe {
        let dot = arguments.cast::<Dot>().read_unaligned();
        let input = Matrix::new(dot.input, dot.input_stride);
        for block in blocks::<W>(&dot) {
            if W::BYTES < F32::BYTES && dot.rows >= MANY_ROWS {
                let widened = Matrix::<F32>::new(dot.workspace, block.columns);
                block.weights.widen::<V>(widened, block.depth, block.columns);
                block.run::<V, _>(block.product(input.at(0, block.first), widened));
            } else {
                block.run::<V, _>(block.product(input.at(0, block.first), block.weights));
            }
        }
    }
}

/// [`Dot`] of bf16 with bf16, whose depth is even.
pub(crate) unsafe extern "C" fn dot_pairs<V: Vector>(arguments: *const u8) {
    // SAFETY: the caller passes a `Dot` that describes its memory, and a block of pairs fits the workspace.
    unsafe {
        let dot = arguments.cast::<Dot>().read_unaligned();
        let whole = dot.columns - dot.columns % V::LANES;
        in_pairs::<V>(&Dot { columns: whole, ..dot });
        // Single lanes would lack the vectors' instruction and round differently, so the last columns are padded.
        for row in (0..dot.rows).filter(|_| whole < dot.columns) {
            let (mut lanes, columns) = ([0.0f32; MAX_LANES], dot.columns - whole);
            let (input, weights) =
                (dot.input.add(row * dot.input_stride * Bf16::BYTES), dot.weights.add(whole * Bf16::BYTES));
            in_pairs::<V>(&Dot { input, weights, output: lanes.as_mut_ptr(), rows: 1, columns, ..dot });
            let output = dot.output.add(row * dot.output_stride + whole);
            output.cast::<u8>().copy_from(lanes.as_ptr().cast(), columns * F32::BYTES);
        }
    }
}

/// Multiplies in pairs of bf16. The output needs room for whole vectors of columns.
unsafe fn in_pairs<V: Vector>(dot: &Dot) {
    let input = Matrix::<Bf16>::new(dot.input, dot.input_stride);
    for block in blocks::<Bf16>(dot) {
        let (depth, columns) = (block.depth / 2, block.columns.next_multiple_of(V::LANES));
        let pairs = Matrix::<Pair>::new(dot.workspace, columns);
        // SAFETY: the caller vouches for the operands, and a padded block fits the workspace.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for pair in 0..depth {
                        for column in 0..block.columns {
                            let [first, second] = [2 * pair, 2 * pair + 1].map(|row| {
                                u32::from(block.weights.address(row, column).cast::<u16>().read_unaligned())
                            });
                            pairs.address(pair, column).cast::<u32>().write(first | second << 16);
                        }
                    }
                },
            );
            let product = block.product(input.at(0, block.first).cast(), pairs);
            block.run::<V, _>(OuterProduct { depth, columns, ..product });
        }
    }
}

/// A block of the weights, and the results that it adds to.
#[derive(Clone, Copy)]
struct Block<W> {
    weights: Matrix<W>,
    output: Matrix<F32>,
    rows: usize,
    /// The depth at which the block starts.
    first: usize,
    depth: usize,
    columns: usize,
}

fn blocks<W: Format>(dot: &Dot) -> impl Iterator<Item = Block<W>> {
    let [depth, columns] = if dot.rows < MANY_ROWS { FLAT_BLOCK } else { DEEP_BLOCK };
    let (weights, output) = (Matrix::new(dot.weights, dot.weight_stride), Matrix::new(dot.output, dot.output_stride));
    (0..dot.columns).step_by(columns).flat_map(move |column| {
        (0..dot.depth).step_by(depth).map(move |first| Block {
            weights: weights.at(first, column),
            output: output.at(0, column),
            rows: dot.rows,
            first,
            depth: depth.min(dot.depth - first),
            columns: columns.min(dot.columns - column),
        })
    })
}

impl<W: Format> Block<W> {
    /// The product with this block, which `right` holds.
    fn product<R: Format>(&self, left: Matrix<R::Lane>, right: Matrix<R>) -> OuterProduct<R> {
        let Self { output, rows, depth, columns, .. } = *self;
        let start = if self.first == 0 { Start::Zero } else { Start::Output };
        OuterProduct { left, left_step: 1, right, output, rows, columns, depth, start }
    }

    /// Runs this block's product, and prefetches the block below it.
    unsafe fn run<V: Vector, R: Format>(&self, product: OuterProduct<R>) {
        let mut ahead = Prefetcher::new(self.weights.at(self.depth, 0), self.depth, self.columns, product.ticks::<V>());
        // SAFETY: the caller vouches for the product.
        unsafe { product.run::<V>(&mut ahead) };
    }
}
