//! Loops that do nothing but multiply, or nothing but read, which measure a CPU's roofline.

use std::hint::black_box;

use crate::Isa;
use crate::isa::with_vector;
use crate::prefetch::{LINE, prefetch_near};
use crate::simd::{self, Int8Vector, MAX_LANES, Vector, WORD_BYTES};
#[cfg(target_arch = "x86_64")]
use crate::{
    amx::{Amx, SIDE, Shape, Tiles},
    matrix::Matrix,
};

/// The number of independent sums: enough to hide the latency of two multipliers, and few enough for sixteen registers.
const SUMS: usize = 12;
const ITERATIONS: usize = 1 << 16;

/// How many bytes ahead all streams together are prefetched.
const READ_AHEAD: usize = 8 << 10;

/// The bytes of a cache line.
pub type Line = [u8; LINE];

/// A loop over one of this CPU's instructions for multiplying and adding, with every operand in a register.
#[derive(Clone, Copy)]
pub struct Multiplier(unsafe fn() -> usize);

impl Multiplier {
    /// The loops for the widest f32 instruction, and for that for pairs of bf16 if there is one. Either may be the
    /// faster.
    pub fn of_floats() -> Vec<Self> {
        let widest = Isa::widest();
        let pairs = match widest {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => Some(Self(pairs::<simd::Avx512Bf16>)),
            #[cfg(target_arch = "x86_64")]
            Isa::Amx => Some(Self(tiles::<Amx, false>)),
            _ => None,
        };
        [with_vector!(widest, V => Self(singles::<V>))].into_iter().chain(pairs).collect()
    }

    /// The loop for the best instruction for bytes in any [`Isa`] that this CPU has.
    pub fn of_integers() -> Self {
        Self(match Isa::widest() {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni | Isa::Avx512Bf16 => bytes::<simd::Avx512Vnni>,
            #[cfg(target_arch = "x86_64")]
            Isa::Amx => tiles::<Amx, true>,
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => bytes::<simd::AvxVnni>,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 | Isa::Avx512 => bytes::<simd::Avx2>,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => bytes::<simd::Neon>,
            _ => bytes::<simd::Portable<4>>,
        })
    }

    /// Runs for a fraction of a millisecond, and returns how many multiply-adds it did.
    pub fn run(self) -> usize {
        // SAFETY: the loop was chosen for this CPU.
        unsafe { self.0() }
    }
}

unsafe fn singles<V: Vector>() -> usize {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        repeat::<V>(
            #[inline(always)]
            |sum, operand| operand.mul_add(operand, sum),
        )
    }
}

#[cfg(target_arch = "x86_64")]
unsafe fn pairs<V: Vector>() -> usize {
    // SAFETY: the caller vouches for the CPU.
    2 * unsafe {
        repeat::<V>(
            #[inline(always)]
            |sum, operand| operand.mul_add_pairs(operand, sum),
        )
    }
}

unsafe fn bytes<V: Int8Vector>() -> usize {
    // The sum is a factor too, since the optimiser would take a product that never changes out of the loop.
    // SAFETY: the caller vouches for the CPU.
    WORD_BYTES
        * unsafe {
            repeat::<V>(
                #[inline(always)]
                |sum, operand| sum.add_levels(sum, operand),
            )
        }
}

/// Multiplies whole tiles of bytes, or else of pairs.
#[cfg(target_arch = "x86_64")]
unsafe fn tiles<T: Tiles, const OF_BYTES: bool>() -> usize {
    #[inline(always)]
    unsafe fn add<T: Tiles, const OF_BYTES: bool, const SUMS: usize>(tiles: &mut T) {
        // SAFETY: all shapes are equal.
        unsafe { if OF_BYTES { tiles.add_bytes::<SUMS, 4, 5>() } else { tiles.add_pairs::<SUMS, 4, 5>() } }
    }
    const TILE_ITERATIONS: usize = ITERATIONS / 8;
    // Zeros would take less power, and so perhaps less time.
    let operand = [0x3c3d_3e3f_u32; SIDE];
    // SAFETY: the caller vouches for the CPU, and every row of a tile is read from the same array.
    unsafe {
        let mut tiles = T::configure([Shape::FULL; 8]);
        tiles.load::<4>(Matrix::new(operand.as_ptr(), 0));
        tiles.load::<5>(Matrix::new(operand.as_ptr(), 0));
        for _ in 0..TILE_ITERATIONS {
            add::<T, OF_BYTES, 0>(&mut tiles);
            add::<T, OF_BYTES, 1>(&mut tiles);
            add::<T, OF_BYTES, 2>(&mut tiles);
            add::<T, OF_BYTES, 3>(&mut tiles);
        }
    }
    TILE_ITERATIONS * 4 * SIDE.pow(3) * if OF_BYTES { 4 } else { 2 }
}

/// Applies `step` to every sum many times, and returns the total number of lanes that it has worked on.
#[inline(always)]
unsafe fn repeat<V: Vector>(step: impl Fn(V, V) -> V) -> usize {
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        V::enable(
            #[inline(always)]
            move || {
                let (mut sums, operand) = black_box(([V::splat(1.0); SUMS], V::splat(0.5)));
                for _ in 0..ITERATIONS {
                    for sum in &mut sums {
                        *sum = step(*sum, operand);
                    }
                }
                black_box(sums);
            },
        );
    }
    ITERATIONS * SUMS * V::LANES
}

/// Reads `memory` as so many `streams` side by side, and returns the sum of it as f32. Whatever is left over from
/// giving each stream the same number of lines is not read.
///
/// # Panics
/// If there are no streams.
pub fn read(memory: &[Line], streams: usize) -> f32 {
    let (length, mut lanes) = (memory.len() / streams, [0.0f32; MAX_LANES]);
    let ahead = READ_AHEAD / streams;
    // SAFETY: the CPU has this instruction set, and each load lies within one line of `memory`.
    with_vector!(Isa::widest(), V => unsafe {
        V::enable(
            #[inline(always)]
            || {
                let mut sums = [V::splat(0.0); MAX_LANES / V::LANES];
                for step in 0..length {
                    for stream in 0..streams {
                        let line = memory[stream * length + step].as_ptr();
                        prefetch_near(line.wrapping_add(ahead));
                        for (index, sum) in sums.iter_mut().enumerate() {
                            *sum = sum.add(V::load(line.add(index * size_of::<V>())));
                        }
                    }
                }
                for (sum, lanes) in sums.into_iter().zip(lanes.chunks_mut(V::LANES)) {
                    sum.store(lanes.as_mut_ptr().cast());
                }
            },
        );
    });
    lanes.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_read_each_line_once() {
        let numbers = (0..24 * MAX_LANES).map(|number| number as f32);
        let memory: Vec<u8> = numbers.clone().flat_map(f32::to_ne_bytes).collect();
        for streams in [1, 4, 8] {
            assert_eq!(read(memory.as_chunks().0, streams), numbers.clone().sum::<f32>());
        }
    }
}
