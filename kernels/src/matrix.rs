//! Unaligned, strided views of memory, and the copies that change their format or layout.

use std::marker::PhantomData;

use super::simd::{MAX_LANES, QuadVector, Scalar, Vector};

/// The format in memory of the element that fills one lane.
pub(crate) trait Format: Copy {
    const BYTES: usize;
    /// Whether two neighbours can move as one lane, to be widened by [`Vector::split_pairs`].
    const SPLITS: bool = false;
    /// Whether a lane holds two numbers.
    const IS_PAIR: bool = false;
    /// The format of a lane once it is loaded.
    type Lane: Format;

    unsafe fn load<V: Vector>(source: *const u8) -> V;

    /// Widens the elements that fill each quad of `stored`. The second vector counts only if they fill two.
    #[inline(always)]
    fn widen_quads<V: QuadVector>(stored: V) -> [V; 2] {
        [stored; 2]
    }

    #[inline(always)]
    fn mul_add<V: Vector>(left: V, right: V, addend: V) -> V {
        left.mul_add(right, addend)
    }
}

macro_rules! define_format {
    ($(#[$doc:meta])* $name:ident: $bytes:literal bytes, $load:ident into $lane:ty { $($item:item)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(crate) enum $name {}

        impl Format for $name {
            const BYTES: usize = $bytes;
            type Lane = $lane;

            #[inline(always)]
            unsafe fn load<V: Vector>(source: *const u8) -> V {
                // SAFETY: the caller vouches for the pointer.
                unsafe { V::$load(source) }
            }

            $($item)*
        }
    };
}

define_format!(F32: 4 bytes, load into F32 {});
define_format!(F16: 2 bytes, load_f16 into F32 {
    #[inline(always)]
    fn widen_quads<V: QuadVector>(stored: V) -> [V; 2] {
        stored.widen_f16()
    }
});
define_format!(Bf16: 2 bytes, load_bf16 into F32 {
    const SPLITS: bool = true;

    #[inline(always)]
    fn widen_quads<V: QuadVector>(stored: V) -> [V; 2] {
        stored.widen_bf16()
    }
});
define_format!(
    /// Two neighbouring bf16 numbers, which stay as they are until they are multiplied.
    Pair: 4 bytes, load into Pair {
        const IS_PAIR: bool = true;

        #[inline(always)]
        fn mul_add<V: Vector>(left: V, right: V, addend: V) -> V {
            left.mul_add_pairs(right, addend)
        }
    }
);

/// A strided view of rows of consecutive elements. It has no size, so whoever reads or writes vouches for the bounds.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<F> {
    start: *mut u8,
    row_bytes: usize,
    format: PhantomData<F>,
}

impl<F: Format> Matrix<F> {
    #[inline(always)]
    pub(crate) fn new<T>(start: *const T, stride: usize) -> Self {
        Self::with_row_bytes(start, stride * F::BYTES)
    }

    #[inline(always)]
    pub(crate) fn with_row_bytes<T>(start: *const T, row_bytes: usize) -> Self {
        Self { start: start.cast_mut().cast(), row_bytes, format: PhantomData }
    }

    /// Views these rows in another format.
    #[inline(always)]
    pub(crate) fn cast<G>(self) -> Matrix<G> {
        Matrix { start: self.start, row_bytes: self.row_bytes, format: PhantomData }
    }

    /// Moves this view by so many `bytes`, keeping its stride.
    #[inline(always)]
    pub(crate) fn shifted(self, bytes: usize) -> Self {
        Self { start: self.start.wrapping_add(bytes), ..self }
    }

    /// The part that starts at this element.
    #[inline(always)]
    pub(crate) fn at(self, row: usize, column: usize) -> Self {
        Self { start: self.address(row, column), ..self }
    }

    #[inline(always)]
    pub(crate) fn address(self, row: usize, column: usize) -> *mut u8 {
        self.start.wrapping_add(row * self.row_bytes + column * F::BYTES)
    }

    /// The first rows, with their addresses hidden from the optimiser. If it saw how they are related, it would compute
    /// one from another in every iteration of a loop.
    #[inline(always)]
    pub(crate) fn separate_rows<const ROWS: usize>(self) -> [Self; ROWS] {
        let starts: [_; ROWS] = std::hint::black_box(std::array::from_fn(|row| self.address(row, 0)));
        std::array::from_fn(|row| Self { start: starts[row], ..self })
    }

    #[inline(always)]
    pub(crate) fn row_bytes(self) -> usize {
        self.row_bytes
    }

    #[inline(always)]
    pub(crate) unsafe fn load<V: Vector>(self, row: usize, column: usize) -> V {
        // SAFETY: the caller vouches for the bounds.
        unsafe { F::load(self.address(row, column)) }
    }

    /// Copies `rows` by `columns` elements to `target`, as lanes.
    pub(crate) unsafe fn widen<V: Vector>(self, target: Matrix<F::Lane>, rows: usize, columns: usize) {
        let whole = columns - columns % V::LANES;
        // SAFETY: the caller vouches for both matrices, and the loops stay within their sizes.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for row in 0..rows {
                        for column in (0..whole).step_by(V::LANES) {
                            self.load::<V>(row, column).store(target.address(row, column));
                        }
                        for column in whole..columns {
                            self.load::<Scalar>(row, column).store(target.address(row, column));
                        }
                    }
                },
            );
        }
    }

    /// Like [`Self::widen`], but rows become columns. Rows of `target` need room for whole vectors.
    pub(crate) unsafe fn transpose<V: Vector>(
        self,
        target: Matrix<F::Lane>,
        rows: usize,
        columns: usize,
        mut before_each_square: impl FnMut(),
    ) {
        // Moving two numbers in each lane halves the shuffles.
        let square_width = if F::SPLITS { 2 * V::LANES } else { V::LANES };
        let whole_columns = columns - columns % square_width;
        // SAFETY: the caller vouches for both matrices, and the loops stay within their sizes.
        unsafe {
            V::enable(
                #[inline(always)]
                move || {
                    for row in (0..rows).step_by(V::LANES) {
                        for column in (0..whole_columns).step_by(square_width) {
                            before_each_square();
                            self.at(row, column).transpose_square::<V>(rows - row, target.at(column, row));
                        }
                    }
                },
            );
            for row in 0..rows {
                for column in whole_columns..columns {
                    self.load::<Scalar>(row, column).store(target.address(column, row));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose_square<V: Vector>(self, rows: usize, target: Matrix<F::Lane>) {
        // SAFETY: the caller vouches for one square of the target, and for as much of it as these rows have.
        unsafe {
            let mut square = [V::splat(0.0); MAX_LANES];
            for (row, vector) in square[..V::LANES].iter_mut().enumerate() {
                let row = row.min(rows - 1);
                *vector = if F::SPLITS { self.cast::<Pair>().load(row, 0) } else { self.load(row, 0) };
            }
            V::transpose(&mut square);
            for (row, vector) in square[..V::LANES].iter().enumerate() {
                if F::SPLITS {
                    let [first, second] = vector.split_pairs();
                    first.store(target.address(2 * row, 0));
                    second.store(target.address(2 * row + 1, 0));
                } else {
                    vector.store(target.address(row, 0));
                }
            }
        }
    }
}

impl Matrix<F32> {
    #[inline(always)]
    pub(crate) unsafe fn get(self, row: usize, column: usize) -> f32 {
        // SAFETY: the caller vouches for the bounds.
        unsafe { self.address(row, column).cast::<f32>().read_unaligned() }
    }

    #[inline(always)]
    pub(crate) unsafe fn set(self, row: usize, column: usize, value: f32) {
        // SAFETY: the caller vouches for the bounds.
        unsafe { self.address(row, column).cast::<f32>().write_unaligned(value) }
    }
}
