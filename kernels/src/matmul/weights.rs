//! The trait through which a float matmul reads its weights, and its implementations for unencoded and staged weights.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::PART_DEPTH;
use crate::matrix::{F32, Format, Matrix};
use crate::simd::{MAX_QUADS, QUAD, QUAD_BYTES, QuadVector};

/// The lanes of depth that the loops take at a time.
pub(crate) const STEP: usize = 32;

/// The most vectors that one [`Weights::read`] gives.
pub(crate) const MAX_READ: usize = STEP / QUAD;

/// Scratch memory for [`Weights::open`].
pub(crate) struct Scratch<V>(MaybeUninit<[V; PART_DEPTH / QUAD]>);

impl<V> Scratch<V> {
    pub(crate) const NEW: Self = Self(MaybeUninit::uninit());

    #[inline(always)]
    pub(crate) fn pointer(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().cast()
    }
}

/// A part of the depth of one column for each quad of a vector, ready to be read.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub sources: [*const u8; MAX_QUADS],
    pub scratch: *const u8,
}

impl Part {
    /// Loads a quad from `offset` bytes into each source.
    #[inline(always)]
    pub(crate) unsafe fn load<V: QuadVector>(&self, offset: usize) -> V {
        let [a, b, c, d] = self.sources;
        // SAFETY: the caller vouches for the offset.
        unsafe {
            V::load_quads([
                a.wrapping_add(offset),
                b.wrapping_add(offset),
                c.wrapping_add(offset),
                d.wrapping_add(offset),
            ])
        }
    }

    /// Loads two adjacent quads from `offset` bytes into each source.
    #[inline(always)]
    pub(crate) unsafe fn load_two<V: QuadVector>(&self, offset: usize) -> [V; 2] {
        // SAFETY: the caller vouches for the offset.
        unsafe { V::load_two_quads(self.sources.map(|source| source.wrapping_add(offset))) }
    }
}

/// A matrix of weights that is stored as `[columns, depth]`, in any encoding.
pub(crate) trait Weights<V: QuadVector>: Copy {
    /// The format of a lane once it is read.
    type Lane: Format;
    /// The state that is worked out once for each column, such as its addresses.
    type Column: Copy;
    /// The number of vectors that [`Self::read`] gives. It divides [`MAX_READ`].
    const READ: usize;
    /// The bytes that a step of one column takes in memory.
    const STEP_BYTES: usize;
    /// Whether reading is quick enough to deserve loops of its own for few rows.
    const STREAMS: bool = true;
    /// Whether to read the weights in the order of memory, for a CPU that gets the most bandwidth from a single stream,
    /// as AMD's with AVX-512 do.
    const IN_ORDER: bool = false;

    /// A view of the weights with a row for each column, which serves only for prefetching.
    fn memory(self) -> Matrix<F32>;

    fn column(self, index: usize) -> Self::Column;

    /// Prepares to read a part, which is whole steps. `scratch` is a [`Scratch`] that lasts as long as the result.
    unsafe fn open(self, columns: &[Self::Column; MAX_QUADS], depths: Range<usize>, scratch: *mut u8) -> Part;

    /// Reads the `index`th run of [`Self::READ`] quads in the `step`th step of a part.
    unsafe fn read(part: &Part, step: usize, index: usize) -> [V; MAX_READ];

    /// Writes some depths of one column to the first row of `target`.
    unsafe fn copy(self, column: usize, depths: Range<usize>, target: Matrix<Self::Lane>);
}

impl<V: QuadVector, F: Format> Weights<V> for Matrix<F> {
    type Lane = F::Lane;
    type Column = Self;
    const READ: usize = 2;
    const STEP_BYTES: usize = STEP * F::BYTES;
    // The CPUs that multiply pairs in vectors by default are AMD's.
    const IN_ORDER: bool = F::IS_PAIR && V::QUADS == MAX_QUADS;

    #[inline(always)]
    fn memory(self) -> Matrix<F32> {
        self.cast()
    }

    #[inline(always)]
    fn column(self, index: usize) -> Self {
        self.at(index, 0)
    }

    #[inline(always)]
    unsafe fn open(self, columns: &[Self; MAX_QUADS], depths: Range<usize>, scratch: *mut u8) -> Part {
        Part { sources: columns.map(|column| column.address(0, depths.start).cast_const()), scratch }
    }

    #[inline(always)]
    unsafe fn read(part: &Part, step: usize, index: usize) -> [V; MAX_READ] {
        // SAFETY: the caller vouches for the step.
        let [first, second] = unsafe {
            match F::BYTES == F32::BYTES {
                true => part.load_two(step * STEP * F::BYTES + index * 2 * QUAD_BYTES),
                false => F::widen_quads(part.load(step * STEP * F::BYTES + index * QUAD_BYTES)),
            }
        };
        let mut quads = [first; MAX_READ];
        quads[1] = second;
        quads
    }

    #[inline(always)]
    unsafe fn copy(self, column: usize, depths: Range<usize>, target: Matrix<F::Lane>) {
        // SAFETY: the caller vouches for both.
        unsafe { self.at(column, depths.start).widen::<V>(target, 1, depths.len()) }
    }
}

/// Weights of any kind, which a function writes to memory as [`Weights::copy`] does.
#[derive(Clone, Copy)]
pub(crate) struct Staged<'a>(pub(crate) &'a dyn Fn(usize, Range<usize>, Matrix<F32>));

impl<V: QuadVector> Weights<V> for Staged<'_> {
    type Lane = F32;
    type Column = usize;
    const READ: usize = <Matrix<F32> as Weights<V>>::READ;
    // Decoding is slow enough for the hardware to keep ahead of it.
    const STEP_BYTES: usize = 0;
    const STREAMS: bool = false;

    fn memory(self) -> Matrix<F32> {
        Matrix::new(std::ptr::from_ref(self.0).cast::<u8>(), 0)
    }

    #[inline(always)]
    fn column(self, index: usize) -> usize {
        index
    }

    unsafe fn open(self, columns: &[usize; MAX_QUADS], depths: Range<usize>, scratch: *mut u8) -> Part {
        let stage = Matrix::<F32>::new(scratch, PART_DEPTH);
        for (quad, &column) in columns[..V::QUADS].iter().enumerate() {
            self.0(column, depths.clone(), stage.at(quad, 0));
        }
        Part { sources: std::array::from_fn(|quad| stage.address(quad, 0).cast_const()), scratch }
    }

    #[inline(always)]
    unsafe fn read(part: &Part, step: usize, index: usize) -> [V; MAX_READ] {
        // SAFETY: the caller vouches for the step, which has been written as f32.
        unsafe { Matrix::<F32>::read(part, step, index) }
    }

    unsafe fn copy(self, column: usize, depths: Range<usize>, target: Matrix<F32>) {
        self.0(column, depths, target);
    }
}
