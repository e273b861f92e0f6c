//! A matmul of few rows with FP8 weights whose scales are powers of two, which decodes them straight to pairs of bf16.
//!
//! Such a scale adds to a number's exponent, unless the number is zero or NaN. The table of codes marks all the other
//! numbers in their last bit, which no E4M3 number uses, and the addition takes the mark off again. The results are
//! those of [`Paired`], in half the instructions.

use std::arch::x86_64::*;
use std::mem::{MaybeUninit, transmute};
use std::ops::{Range, RangeInclusive};

use dsc_abi::cpu::DotEncoded;
use dsc_abi::encoding::{Code, Scale};

use super::quads::Aligned;
use super::stored::Stored;
use super::vbmi::dot_pairs;
use super::{E4M3, E8M0};
use crate::decoded;
use crate::matmul::{MAX_READ, Paired, Part, STEP, Weights};
use crate::matrix::{F32, Matrix, Pair};
use crate::minifloat::E4M3_VALUES;
use crate::simd::{Avx512, MAX_QUADS, Vector, extension};

type V = Avx512<{ extension::BF16_VBMI }>;

/// The E8M0 scales that leave every E4M3 number, from 2⁻⁹ to 448, a normal bf16.
const SAFE_SCALES: RangeInclusive<u8> = 10..=246;

/// The most rows that take this path. More rows share the cost of decoding, and so use panels.
const MOST_ROWS: usize = 8;

/// The fewest columns in a [`Band`] that repay working out their addends.
const LEAST_BAND: usize = 32;

const MARK: i16 = 1;
const MANTISSA_BITS: u32 = 7;

/// The low and the high bytes of the marked bf16 number of each code that has no sign.
const TABLES: [[__m512i; 2]; 2] = {
    let (mut tables, mut code) = ([[0; 128]; 2], 0);
    while code < 128 {
        let [_, _, low, high] = E4M3_VALUES[code].to_le_bytes();
        [tables[0][code], tables[1][code]] = [if E4M3_VALUES[code] > 0.0 { low | MARK as u8 } else { low }, high];
        code += 1;
    }
    // SAFETY: any bytes make a vector.
    unsafe { transmute::<[[u8; 128]; 2], [[__m512i; 2]; 2]>(tables) }
};

/// The most steps of a row, whose addends are kept on the stack.
const MOST_STEPS: usize = 1024;

/// A run of columns that share their scales.
#[derive(Clone, Copy)]
struct Band {
    weights: Paired<Aligned<E4M3>>,
    /// The scale of each [`STEP`] codes, as the integer to add to the bits of both bf16 numbers of a pair.
    addends: *const [i16; 2],
}

impl Weights<V> for Band {
    type Lane = Pair;
    type Column = *const u8;
    const READ: usize = 4;
    const STEP_BYTES: usize = 2 * STEP;
    const IN_ORDER: bool = true;

    #[inline(always)]
    fn memory(self) -> Matrix<F32> {
        Weights::<V>::memory(self.weights)
    }

    #[inline(always)]
    fn column(self, index: usize) -> *const u8 {
        self.memory().address(index, 0)
    }

    #[inline(always)]
    unsafe fn open(self, columns: &[*const u8; MAX_QUADS], depths: Range<usize>, _: *mut u8) -> Part {
        let first = 2 * depths.start;
        Part {
            sources: columns.map(|codes| codes.wrapping_add(first)),
            scratch: self.addends.wrapping_add(first / STEP).cast(),
        }
    }

    #[inline(always)]
    unsafe fn read(part: &Part, step: usize, index: usize) -> [V; MAX_READ] {
        // SAFETY: the caller vouches for the CPU and the step.
        unsafe {
            let [first, last] = part.load_two::<V>((2 * step + index) * STEP);
            let addends = _mm512_set1_epi32(part.scratch.cast::<i32>().add(2 * step + index).read_unaligned());
            let mut pairs = [V::splat(0.0); MAX_READ];
            [pairs[0], pairs[1]] = decode(first.bits(), addends);
            [pairs[2], pairs[3]] = decode(last.bits(), addends);
            pairs
        }
    }

    unsafe fn copy(self, column: usize, depths: Range<usize>, target: Matrix<Pair>) {
        // SAFETY: the caller vouches for both.
        unsafe { Weights::<V>::copy(self.weights, column, depths, target) }
    }
}

/// Decodes and scales the first eight and the last eight `codes` of each quad.
#[inline(always)]
unsafe fn decode(codes: __m512i, addends: __m512i) -> [V; 2] {
    let [[a, b], [c, d]] = TABLES;
    // SAFETY: the caller vouches for the CPU.
    unsafe {
        let signs = _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN));
        let low = _mm512_permutex2var_epi8(a, codes, b);
        let high = _mm512_xor_si512(_mm512_permutex2var_epi8(c, codes, d), signs);
        let mut pairs = [V::of_bits(_mm512_unpacklo_epi8(low, high)), V::of_bits(_mm512_unpackhi_epi8(low, high))];
        for pairs in &mut pairs {
            let is_marked = _mm512_test_epi16_mask(pairs.bits(), _mm512_set1_epi16(MARK));
            *pairs = V::of_bits(_mm512_mask_add_epi16(pairs.bits(), is_marked, pairs.bits(), addends));
        }
        pairs
    }
}

/// [`DotEncoded`] of bf16 inputs with E4M3 codes and E8M0 scales.
pub(super) unsafe extern "C" fn dot(arguments: *const u8) {
    // SAFETY: the caller passes a `DotEncoded` that describes its memory, and the bands divide its columns.
    unsafe {
        let whole = arguments.cast::<DotEncoded>().read_unaligned();
        let has_bands = whole.block_rows >= LEAST_BAND && whole.depth <= MOST_STEPS * STEP;
        if whole.rows > MOST_ROWS || !has_bands || !whole.depth.is_multiple_of(2 * STEP) {
            return dot_pairs::<{ extension::BF16_VBMI }, E4M3, E8M0>(arguments);
        }
        let (mut first_row, end) = (whole.first_row, whole.first_row + whole.columns);
        while first_row < end {
            let columns = end.min((first_row + 1).next_multiple_of(whole.block_rows)) - first_row;
            let band =
                DotEncoded { first_row, columns, output: whole.output.add(first_row - whole.first_row), ..whole };
            if multiply_band(&band).is_none() {
                dot_pairs::<{ extension::BF16_VBMI }, E4M3, E8M0>((&raw const band).cast());
            }
            first_row += columns;
        }
    }
}

/// Multiplies one [`Band`]. Returns `None`, having done nothing, if a step has two scales or an exponent could
/// overflow.
unsafe fn multiply_band(dot: &DotEncoded) -> Option<()> {
    let stored = Stored::new(dot, Code::E4M3, Scale::E8M0);
    let (weights, matmul) = (Paired(Aligned::new(stored)?), decoded::matmul(dot).in_pairs()?);
    let mut addends = [MaybeUninit::uninit(); MOST_STEPS];
    let (scales, block_shift) = (stored.scales(0).start, dot.block_columns.ilog2());
    for (step, addend) in addends[..dot.depth / STEP].iter_mut().enumerate() {
        // SAFETY: the caller vouches for the scales of these codes.
        let scale = unsafe { scales.add((dot.first_column + step * STEP) >> block_shift).read() };
        SAFE_SCALES.contains(&scale).then_some(())?;
        addend.write([((i16::from(scale) - 127) << MANTISSA_BITS) - MARK; 2]);
    }
    // SAFETY: the caller vouches for the operands, whose depth is whole steps with an addend each.
    unsafe { matmul.by_streams::<V, _>(Band { weights, addends: addends.as_ptr().cast() }) };
    Some(())
}
