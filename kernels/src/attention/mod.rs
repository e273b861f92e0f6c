//! Causal attention as an online softmax over tiles of positions.
//!
//! For each query the state keeps the largest score so far, and the sums of weights and of weighted values relative to
//! it. A tile is two matmuls around a softmax, in [`floats`] or in [`int16`]. Queries are stored transposed, in
//! *panels*, so that they run across the lanes of both the scores and the softmax.

pub(crate) mod floats;
pub(crate) mod int16;
mod join;
mod softmax;
mod tile;

use dsc_abi::cpu::{AttendBegin, AttendNextPart};

pub(crate) use self::join::end;
use crate::matrix::{F32, Matrix};
use crate::outer;
use crate::simd::{MAX_LANES, Vector};

/// The bytes that [`dsc_abi::cpu::attend_state_bytes`] sets aside for the [`State`] itself.
const HEADER_BYTES: usize = 256;

const _: () = assert!(size_of::<State>() <= HEADER_BYTES);

/// The header of an online softmax's state. Its arrays follow it, with [room](Self::room) for whole vectors of queries.
#[derive(Clone, Copy)]
struct State {
    rows: usize,
    heads: usize,
    key_width: usize,
    value_width: usize,
    position: usize,
    /// The factor by which each query's earlier sums shrink because the current tile has a larger score. It is one row.
    corrections: Matrix<F32>,
    /// The queries, already multiplied by the scale of the scores. They lie in panels, or else each has a row.
    queries: Matrix<F32>,
    /// The number of finished split-KV parts. Each has its own copy of the next three arrays, before the current
    /// part's.
    parts_before: usize,
    /// Each query's largest score, in one row. It starts finite, so that subtracting it from a masked score is not NaN.
    largest: Matrix<F32>,
    /// Each query's sum of softmax weights, in one row.
    weight_sums: Matrix<F32>,
    /// The sums of weighted values, with a row for each query.
    value_sums: Matrix<F32>,
    /// The address of the last tile's keys, and the predicted address of the next tile's, which has been prefetched.
    last_keys: Option<usize>,
    expected_keys: Option<usize>,
}

pub(crate) unsafe extern "C" fn next_part(arguments: *const u8) {
    // SAFETY: the caller passes an `AttendNextPart`, whose state has been begun and has room for another part.
    unsafe {
        let state = &mut *arguments.cast::<AttendNextPart>().read_unaligned().state.cast::<State>();
        *state = State { last_keys: None, ..state.at_part(state.parts_before + 1) };
        state.clear();
    }
}

/// The query of `begin` that has this number.
#[inline(always)]
fn query_of(begin: &AttendBegin, query: usize) -> Matrix<F32> {
    let offset = query / begin.heads * begin.row_stride + query % begin.heads * begin.head_stride;
    Matrix::new(begin.queries.wrapping_add(offset), 0)
}

impl State {
    /// Writes a state that lacks only its queries. Each query gets `spare` more lanes than its numbers take, at most
    /// one.
    unsafe fn begin(begin: &AttendBegin, spare: usize) -> Self {
        let &AttendBegin { rows, heads, key_width, value_width, position, .. } = begin;
        let [room, key_stride, value_stride] =
            [rows * heads, key_width, value_width].map(|size| size.next_multiple_of(MAX_LANES));
        let array =
            |offset: usize, stride| Matrix::new(begin.state.wrapping_add(HEADER_BYTES + 4 * room * offset), stride);
        let state = Self {
            rows,
            heads,
            key_width,
            value_width,
            position,
            corrections: array(0, 0),
            queries: array(1, key_stride + spare),
            parts_before: 0,
            largest: array(key_stride + 2, 0),
            weight_sums: array(key_stride + 3, 0),
            value_sums: array(key_stride + 4, value_stride),
            last_keys: None,
            expected_keys: None,
        };
        // SAFETY: the arrays fit `attend_state_bytes`, for which the caller vouches.
        unsafe {
            begin.state.cast::<Self>().write(state);
            state.clear();
        }
        state
    }

    /// Resets the current part's sums.
    unsafe fn clear(&self) {
        // SAFETY: the caller vouches that the state has room for this part.
        unsafe {
            for query in 0..self.room() {
                self.largest.set(0, query, f32::MIN);
                self.weight_sums.set(0, query, 0.0);
            }
            // A register tile has up to eight queries.
            self.value_sums
                .address(0, 0)
                .write_bytes(0, self.count().next_multiple_of(8) * self.value_sums.row_bytes());
        }
    }

    /// A view of this state in which the sums are those of `part`.
    #[inline(always)]
    fn at_part(&self, part: usize) -> Self {
        let part_bytes = self.room() * (2 * size_of::<f32>() + self.value_sums.row_bytes());
        let bytes = part.wrapping_sub(self.parts_before).wrapping_mul(part_bytes);
        Self {
            parts_before: part,
            largest: self.largest.shifted(bytes),
            weight_sums: self.weight_sums.shifted(bytes),
            value_sums: self.value_sums.shifted(bytes),
            ..*self
        }
    }

    fn count(&self) -> usize {
        self.rows * self.heads
    }

    fn room(&self) -> usize {
        self.count().next_multiple_of(MAX_LANES)
    }

    /// The panel that starts at query `first`, and its width: a multiple of the lanes.
    fn panel<V: Vector>(&self, first: usize) -> (Matrix<F32>, usize) {
        let width = outer::tile_columns::<V>().min((self.count() - first).next_multiple_of(V::LANES));
        (Matrix::new(self.queries.address(first, 0), width), width)
    }

    /// The first query of each panel in which some query sees this position.
    fn panels_from<V: Vector>(&self, position: usize) -> impl Iterator<Item = usize> + use<V> {
        let (first, width) = (self.first_to_see(position), outer::tile_columns::<V>());
        (first - first % width..self.count()).step_by(width)
    }
}
