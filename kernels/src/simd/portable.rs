//! Vectors as plain arrays, which the compiler maps to whatever the target has.

use std::array;

use super::{CodeVector, Int8Vector, MAX_LANES, MAX_QUADS, QUAD, QuadVector, Vector};
use crate::minifloat::{E2M1_VALUES, E4M3_VALUES};

/// A vector that is an array. With `FUSES`, a multiply-add is rounded once, whatever that costs.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const LANES: usize, const FUSES: bool = false>(pub(super) [f32; LANES]);

impl<const LANES: usize, const FUSES: bool> Portable<LANES, FUSES> {
    #[inline(always)]
    pub(super) fn lanes(lane: impl FnMut(usize) -> f32) -> Self {
        Self(array::from_fn(lane))
    }
}

impl<const LANES: usize, const FUSES: bool> Vector for Portable<LANES, FUSES> {
    const LANES: usize = LANES;
    const REGISTERS: usize = 16;
    const IS_SIMD: bool = false;
    type Single = Portable<1, FUSES>;

    #[inline(never)]
    unsafe fn enable(body: impl FnOnce()) {
        body();
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(source: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        Self(unsafe { source.cast::<[f32; LANES]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_f16(source: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let halves = unsafe { source.cast::<[half::f16; LANES]>().read_unaligned() };
        Self::lanes(|i| halves[i].to_f32_const())
    }

    #[inline(always)]
    unsafe fn load_bf16(source: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let halves = unsafe { source.cast::<[u16; LANES]>().read_unaligned() };
        Self::lanes(|i| f32::from_bits(u32::from(halves[i]) << 16))
    }

    #[inline(always)]
    unsafe fn store(self, target: *mut u8) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { target.cast::<[f32; LANES]>().write_unaligned(self.0) }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self::lanes(|i| self.0[i] + other.0[i])
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self::lanes(|i| self.0[i] - other.0[i])
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self::lanes(|i| self.0[i] * other.0[i])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // Without the instruction, fusing is a library call.
        if FUSES || cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            Self::lanes(|i| self.0[i].mul_add(factor.0[i], addend.0[i]))
        } else {
            self.mul(factor).add(addend)
        }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.if_less(other, other, self)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        other.if_less(self, other, self)
    }

    #[inline(always)]
    fn if_less(self, limit: Self, below: Self, otherwise: Self) -> Self {
        Self::lanes(|i| if self.0[i] < limit.0[i] { below.0[i] } else { otherwise.0[i] })
    }

    #[inline(always)]
    fn scale(self, exponent: Self) -> Self {
        let power = |exponent: i32| f32::from_bits(((exponent + 127) << 23).cast_unsigned());
        Self::lanes(|i| {
            // The power is applied as two factors, because it may not itself be a normal number.
            let whole = exponent.0[i] as i32;
            self.0[i] * power(whole >> 1) * power(whole - (whole >> 1))
        })
    }

    #[inline(always)]
    fn transpose(square: &mut [Self; MAX_LANES]) {
        let rows = *square;
        for (column, vector) in square[..LANES].iter_mut().enumerate() {
            *vector = Self::lanes(|row| rows[row].0[column]);
        }
    }

    #[inline(always)]
    fn split_pairs(self) -> [Self; 2] {
        let low = Self::lanes(|i| f32::from_bits(self.0[i].to_bits() << 16));
        let high = Self::lanes(|i| f32::from_bits(self.0[i].to_bits() & 0xffff_0000));
        if cfg!(target_endian = "little") { [low, high] } else { [high, low] }
    }
}

impl QuadVector for Portable<4> {
    #[inline(always)]
    unsafe fn splat_quad(source: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        unsafe { Self::load(source) }
    }

    #[inline(always)]
    unsafe fn load_quads(sources: [*const u8; MAX_QUADS]) -> Self {
        // SAFETY: the caller vouches for the pointer.
        unsafe { Self::load(sources[0]) }
    }

    #[inline(always)]
    unsafe fn fill_quads(numbers: [f32; MAX_QUADS]) -> Self {
        Self([numbers[0]; QUAD])
    }

    #[inline(always)]
    fn widen_bf16(self) -> [Self; 2] {
        // SAFETY: each load reads half of the vector.
        [0, 2].map(|lane| unsafe { Self::load_bf16(self.0[lane..].as_ptr().cast()) })
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        // SAFETY: each load reads half of the vector.
        [0, 2].map(|lane| unsafe { Self::load_f16(self.0[lane..].as_ptr().cast()) })
    }

    #[inline(always)]
    fn e4m3_to_bf16(self) -> [Self; 2] {
        Self::of_bf16(|index| E4M3_VALUES[usize::from(self.bytes(index / 4)[index % 4])])
    }

    #[inline(always)]
    fn e2m1_to_bf16(self) -> [Self; 4] {
        Self::of_bf16(|index| E2M1_VALUES[usize::from(self.bytes(index / 8)[index / 2 % 4] >> (index % 2 * 4) & 0xf)])
    }

    #[inline(always)]
    fn bytes_to_exponents(self) -> [Self; 4] {
        array::from_fn(|byte| Self::lanes(|lane| f32::from_bits(u32::from(self.bytes(lane)[byte]) << 23)))
    }

    #[inline(always)]
    fn sum_quads(vectors: [Self; QUAD]) -> Self {
        Self(vectors.map(|Self([a, b, c, d])| (a + c) + (b + d)))
    }
}

impl CodeVector for Portable<4> {
    #[inline(always)]
    unsafe fn load_e4m3(source: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let codes = unsafe { source.cast::<[u8; 4]>().read() };
        Self::lanes(|i| E4M3_VALUES[usize::from(codes[i])])
    }

    #[inline(always)]
    unsafe fn load_e2m1(source: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let codes = u16::from_le_bytes(unsafe { source.cast::<[u8; 2]>().read() });
        Self::lanes(|i| E2M1_VALUES[usize::from(codes >> (4 * i) & 0xf)])
    }

    #[inline(always)]
    unsafe fn load_exponents(source: *const u8) -> Self {
        // SAFETY: the caller vouches for the pointer.
        let bytes = unsafe { source.cast::<[u8; 4]>().read() };
        Self::lanes(|i| f32::from_bits(u32::from(bytes[i]) << 23))
    }
}

impl Portable<4> {
    #[inline(always)]
    fn bytes(self, lane: usize) -> [u8; 4] {
        self.0[lane].to_ne_bytes()
    }

    /// Vectors of eight numbers each, which must be exact in bf16.
    #[inline(always)]
    fn of_bf16<const VECTORS: usize>(number: impl Fn(usize) -> f32) -> [Self; VECTORS] {
        array::from_fn(|vector| {
            let halves: [u16; 8] = array::from_fn(|half| (number(8 * vector + half).to_bits() >> 16) as u16);
            // SAFETY: the array has the size of a vector.
            unsafe { Self::load(halves.as_ptr().cast()) }
        })
    }
}

/// Integer sums are held as f32, in which those of a block are exact.
impl Int8Vector for Portable<4> {
    #[inline(always)]
    unsafe fn load_interleaving(first: *const u8, row_bytes: usize) -> [Self; 4] {
        array::from_fn(|word| {
            // SAFETY: the caller vouches for four words of each row.
            Self::lanes(|row| unsafe { first.add(row * row_bytes).cast::<f32>().add(word).read_unaligned() })
        })
    }

    #[inline(always)]
    unsafe fn level_table(levels: [i8; 16]) -> Self {
        Self::lanes(|i| f32::from_ne_bytes(array::from_fn(|byte| levels[4 * i + byte].cast_unsigned())))
    }

    #[inline(always)]
    fn look_up(self, table: Self) -> [Self; 2] {
        let level = |code: u8| table.bytes(usize::from(code >> 2 & 3))[usize::from(code & 3)];
        [0, 4].map(|shift| Self::lanes(|i| f32::from_ne_bytes(self.bytes(i).map(|pair| level(pair >> shift)))))
    }

    #[inline(always)]
    fn add_bytes(self, weights: Self, inputs: Self) -> Self {
        let product = |(a, b): (u8, u8)| i32::from(a.cast_signed()) * i32::from(b.cast_signed());
        Self::lanes(|i| self.0[i] + weights.bytes(i).into_iter().zip(inputs.bytes(i)).map(product).sum::<i32>() as f32)
    }

    #[inline(always)]
    fn total_of_bytes(self) -> Self {
        self
    }
}
