//! An emulation of AMX in plain Rust, for tests. It computes what Intel's manual says, and panics where the CPU would
//! fault.

use super::{SIDE, Shape, Tiles};
use crate::matrix::{F32, Matrix};

type Lane = [u8; 4];

pub(crate) struct Emulated {
    shapes: [Shape; 8],
    tiles: [[[Lane; SIDE]; SIDE]; 8],
}

impl Emulated {
    /// Replaces each sum with the result of `add`, which is given the sum and the pairs of lanes that are multiplied
    /// into it.
    fn multiply(&mut self, [sums, left, right]: [usize; 3], add: impl Fn(Lane, &[(Lane, Lane)]) -> Lane) {
        assert!(sums != left && sums != right && left != right);
        let (Shape { rows, lanes }, depth) = (self.shapes[sums], self.shapes[left].lanes);
        assert_eq!(
            [self.shapes[left], self.shapes[right]],
            [Shape { rows, lanes: depth }, Shape { rows: depth, lanes }]
        );
        for (row, column) in (0..rows).flat_map(|row| (0..lanes).map(move |column| (row, column))) {
            let factors: [_; SIDE] = std::array::from_fn(|d| (self.tiles[left][row][d], self.tiles[right][d][column]));
            self.tiles[sums][row][column] = add(self.tiles[sums][row][column], &factors[..depth]);
        }
    }
}

fn flushed(number: f32) -> f32 {
    if number.is_subnormal() { 0f32.copysign(number) } else { number }
}

impl Tiles for Emulated {
    unsafe fn configure(shapes: [Shape; 8]) -> Self {
        assert!(shapes.iter().all(|shape| [shape.rows, shape.lanes].iter().all(|len| (1..=SIDE).contains(len))));
        Self { shapes, tiles: Default::default() }
    }

    fn zero<const TILE: usize>(&mut self) {
        self.tiles[TILE] = Default::default();
    }

    unsafe fn load<const TILE: usize>(&mut self, source: Matrix<F32>) {
        let Shape { rows, lanes } = self.shapes[TILE];
        for (row, numbers) in self.tiles[TILE][..rows].iter_mut().enumerate() {
            // SAFETY: the caller vouches that the source covers the tile's shape.
            unsafe { numbers.as_mut_ptr().copy_from(source.address(row, 0).cast(), lanes) };
        }
    }

    unsafe fn store<const TILE: usize>(&mut self, target: Matrix<F32>) {
        let Shape { rows, lanes } = self.shapes[TILE];
        for (row, numbers) in self.tiles[TILE][..rows].iter().enumerate() {
            // SAFETY: the caller vouches that the target covers the tile's shape.
            unsafe { numbers.as_ptr().copy_to(target.address(row, 0).cast(), lanes) };
        }
    }

    unsafe fn add_pairs<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        self.multiply([SUMS, LEFT, RIGHT], |sum, factors| {
            // The first and the second halves of the lanes are summed apart.
            let [first, second] = [0, 2].map(|at| {
                let number = |lane: Lane| flushed(f32::from_le_bytes([0, 0, lane[at], lane[at + 1]]));
                factors.iter().fold(0.0, |sum, &(left, right)| flushed(number(left) * number(right) + sum))
            });
            flushed(flushed(f32::from_le_bytes(sum)) + flushed(first + second)).to_le_bytes()
        });
    }

    unsafe fn add_bytes<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        self.multiply([SUMS, LEFT, RIGHT], |sum, factors| {
            let bytes = factors.iter().flat_map(|&(left, right)| left.into_iter().zip(right));
            let products = bytes.map(|(left, right)| i32::from(left.cast_signed()) * i32::from(right.cast_signed()));
            products.fold(i32::from_le_bytes(sum), i32::wrapping_add).to_le_bytes()
        });
    }
}
