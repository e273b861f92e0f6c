//! Vectors as plain arrays, which the compiler maps to whatever the target has.

use std::array;

use super::{CodeVector, Int8Vector, MAX_LANES, Vector};
use crate::minifloat::{E2M1_VALUES, E4M3_VALUES};

/// With `FUSES`, a multiply-add is rounded once, whatever that costs.
#[derive(Clone, Copy)]
pub(crate) struct Portable<const LANES: usize, const FUSES: bool = false>([f32; LANES]);

impl<const LANES: usize, const FUSES: bool> Portable<LANES, FUSES> {
    #[inline(always)]
    fn lanes(lane: impl FnMut(usize) -> f32) -> Self {
        Self(array::from_fn(lane))
    }
}

impl<const LANES: usize, const FUSES: bool> Vector for Portable<LANES, FUSES> {
    const LANES: usize = LANES;
    const REGISTERS: usize = 16;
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
            // Two factors, because the whole power may not be a normal number.
            let whole = exponent.0[i] as i32;
            self.0[i] * power(whole >> 1) * power(whole - (whole >> 1))
        })
    }

    #[inline(always)]
    fn sums(vectors: [Self; 4]) -> [f32; 4] {
        vectors.map(|vector| vector.0.iter().sum())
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

impl CodeVector for Portable<4> {
    const E4M3_FACTOR: f32 = 1.0;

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

    #[inline(always)]
    unsafe fn load_chosen(source: *const u8, indices: Self) -> Self {
        // SAFETY: the caller vouches for eight numbers.
        Self::lanes(|i| unsafe { source.cast::<f32>().add(indices.0[i].to_bits() as usize % 8).read_unaligned() })
    }

    #[inline(always)]
    fn split_e4m3(self) -> [Self; 4] {
        array::from_fn(|place| Self::lanes(|i| E4M3_VALUES[usize::from(self.0[i].to_ne_bytes()[place])]))
    }

    #[inline(always)]
    fn pick_e2m1(self, place: usize) -> Self {
        Self::lanes(|i| E2M1_VALUES[(u32::from_le(self.0[i].to_bits()) >> (4 * place) & 0xf) as usize])
    }

    #[inline(always)]
    fn unzip(self, next: Self) -> [Self; 2] {
        let ([a, b, c, d], [e, f, g, h]) = (self.0, next.0);
        [Self([a, c, e, g]), Self([b, d, f, h])]
    }
}

impl Portable<4> {
    #[inline(always)]
    fn bytes(self, lane: usize) -> [u8; 4] {
        self.0[lane].to_ne_bytes()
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
