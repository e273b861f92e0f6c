//! Vectors of four lanes, with NEON and its products of bytes.

use std::arch::aarch64::*;
use std::arch::asm;

use super::bytes::{self, ByteVector};
use super::{CodeVector, Int8Vector, MAX_LANES, MAX_QUADS, QUAD, QuadVector, Vector};
use crate::minifloat::E2M1_VALUES;

#[derive(Clone, Copy)]
pub(crate) struct Neon(pub(super) float32x4_t);

impl Neon {
    intrinsics! {
        fn bits(self) -> uint32x4_t { vreinterpretq_u32_f32(self.0) }
        fn bytes(self) -> uint8x16_t { vreinterpretq_u8_f32(self.0) }
        unsafe fn of_bits(bits: uint32x4_t) -> Self { Self(vreinterpretq_f32_u32(bits)) }
        unsafe fn of_bytes(bytes: uint8x16_t) -> Self { Self(vreinterpretq_f32_u8(bytes)) }

        unsafe fn widen_bytes(source: *const u8) -> uint32x4_t {
            let bytes = vreinterpret_u8_u32(vdup_n_u32(source.cast::<u32>().read_unaligned()));
            vmovl_u16(vget_low_u16(vmovl_u8(bytes)))
        }

        // This is assembly, because the intrinsic is not stable.
        unsafe fn of_halves(halves: uint16x4_t) -> Self {
            let wide;
            asm!("fcvtl {0:v}.4s, {1:v}.4h", out(vreg) wide, in(vreg) halves, options(pure, nomem, nostack));
            Self(wide)
        }

        // This decodes the low byte of each lane, to a number that is 256 times too small. Only NaN's carry reaches the
        // top bit of the exponent.
        unsafe fn of_e4m3(codes: uint32x4_t) -> Self {
            let codes = vmovn_u32(codes);
            let (size, sign) = (vand_u16(codes, vdup_n_u16(0x7f)), vand_u16(codes, vdup_n_u16(0x80)));
            let size = vorr_u16(size, vand_u16(vadd_u16(size, vdup_n_u16(1)), vdup_n_u16(0x80)));
            Self::of_halves(vorr_u16(vshl_n_u16::<7>(size), vshl_n_u16::<8>(sign)))
        }

        // This decodes the low nibble of each lane.
        unsafe fn of_e2m1(codes: uint32x4_t) -> Self {
            let first = vmulq_n_u32(vandq_u32(codes, vdupq_n_u32(0xf)), 0x0404_0404);
            let places = vreinterpretq_u8_u32(vaddq_u32(first, vdupq_n_u32(0x0302_0100)));
            Self::of_bytes(vqtbl4q_u8(vld1q_u8_x4(E2M1_VALUES.as_ptr().cast()), places))
        }
    }
}

impl Vector for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    type Single = super::Scalar;

    #[inline(never)]
    #[target_feature(enable = "neon,dotprod")]
    unsafe fn enable(body: impl FnOnce()) {
        body();
    }

    intrinsics! {
        unsafe fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        unsafe fn load(source: *const u8) -> Self { Self::of_bytes(vld1q_u8(source)) }
        unsafe fn load_f16(source: *const u8) -> Self { Self::of_halves(vreinterpret_u16_u8(vld1_u8(source))) }
        unsafe fn load_bf16(source: *const u8) -> Self {
            Self::of_bits(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(source))))
        }
        unsafe fn store(self, target: *mut u8) { vst1q_u8(target, self.bytes()) }

        fn add(self, other: Self) -> Self { Self(vaddq_f32(self.0, other.0)) }
        fn sub(self, other: Self) -> Self { Self(vsubq_f32(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(vmulq_f32(self.0, other.0)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn max(self, other: Self) -> Self { Self(vbslq_f32(vcltq_f32(self.0, other.0), other.0, self.0)) }
        fn min(self, other: Self) -> Self { Self(vbslq_f32(vcltq_f32(other.0, self.0), other.0, self.0)) }

        fn if_less(self, limit: Self, below: Self, otherwise: Self) -> Self {
            Self(vbslq_f32(vcltq_f32(self.0, limit.0), below.0, otherwise.0))
        }

        fn scale(self, exponent: Self) -> Self {
            // The power is applied as two factors, because it may not itself be a normal number.
            let biased = vaddq_s32(vcvtq_s32_f32(exponent.0), vdupq_n_s32(2 * 127));
            let half = vshrq_n_s32::<1>(biased);
            let [first, second] = [vshlq_n_s32::<23>(half), vshlq_n_s32::<23>(vsubq_s32(biased, half))];
            self.mul(Self(vreinterpretq_f32_s32(first))).mul(Self(vreinterpretq_f32_s32(second)))
        }

        fn transpose(square: &mut [Self; MAX_LANES]) {
            let [a, b, c, d, ..] = *square;
            let (low, high) = ([vzip1q_f32(a.0, c.0), vzip1q_f32(b.0, d.0)], [vzip2q_f32(a.0, c.0), vzip2q_f32(b.0, d.0)]);
            square[0].0 = vzip1q_f32(low[0], low[1]);
            square[1].0 = vzip2q_f32(low[0], low[1]);
            square[2].0 = vzip1q_f32(high[0], high[1]);
            square[3].0 = vzip2q_f32(high[0], high[1]);
        }

        fn split_pairs(self) -> [Self; 2] {
            [Self::of_bits(vshlq_n_u32::<16>(self.bits())), Self::of_bits(vandq_u32(self.bits(), vdupq_n_u32(!0xffff)))]
        }
    }
}

impl QuadVector for Neon {
    intrinsics! {
        unsafe fn splat_quad(source: *const u8) -> Self { Self::load(source) }
        unsafe fn load_quads(sources: [*const u8; MAX_QUADS]) -> Self { Self::load(sources[0]) }
        unsafe fn fill_quads(numbers: [f32; MAX_QUADS]) -> Self { Self::splat(numbers[0]) }

        fn widen_bf16(self) -> [Self; 2] {
            let halves = vreinterpretq_u16_f32(self.0);
            [Self::of_bits(vshll_n_u16::<16>(vget_low_u16(halves))), Self::of_bits(vshll_high_n_u16::<16>(halves))]
        }

        fn widen_f16(self) -> [Self; 2] {
            let halves = vreinterpretq_u16_f32(self.0);
            [Self::of_halves(vget_low_u16(halves)), Self::of_halves(vget_high_u16(halves))]
        }

        fn bytes_to_exponents(self) -> [Self; 4] {
            [23, 15, 7, -1].map(|shift| Self::of_bits(vshlq_u32(self.bits(), vdupq_n_s32(shift))).and(Self::splat(f32::INFINITY)))
        }

        fn sum_quads(vectors: [Self; QUAD]) -> Self {
            let [a, b, c, d] = vectors;
            let fold = |vector: Self| vadd_f32(vget_low_f32(vector.0), vget_high_f32(vector.0));
            Self(vpaddq_f32(vcombine_f32(fold(a), fold(b)), vcombine_f32(fold(c), fold(d))))
        }
    }

    #[inline(always)]
    fn e4m3_to_bf16(self) -> [Self; 2] {
        bytes::e4m3_to_bf16(self)
    }

    #[inline(always)]
    fn e2m1_to_bf16(self) -> [Self; 4] {
        bytes::e2m1_to_bf16(self)
    }
}

impl ByteVector for Neon {
    intrinsics! {
        unsafe fn of_table(bytes: [u8; 16]) -> Self { Self::load(bytes.as_ptr()) }

        fn and(self, other: Self) -> Self { Self::of_bytes(vandq_u8(self.bytes(), other.bytes())) }
        fn xor(self, other: Self) -> Self { Self::of_bytes(veorq_u8(self.bytes(), other.bytes())) }
        fn wrapping_add(self, other: Self) -> Self { Self::of_bytes(vaddq_u8(self.bytes(), other.bytes())) }
        fn select(self, table: Self) -> Self { Self::of_bytes(vqtbl1q_u8(table.bytes(), self.bytes())) }
        fn select_or_zero(self, table: Self) -> Self { Self::of_bytes(vqtbl1q_u8(table.bytes(), self.bytes())) }

        fn shift_nibbles(self) -> [Self; 2] {
            [Self::of_bytes(vshlq_n_u8::<4>(self.bytes())), Self::of_bytes(vshrq_n_u8::<4>(self.bytes()))]
        }

        fn interleave(self, other: Self) -> [Self; 2] {
            [Self::of_bytes(vzip1q_u8(self.bytes(), other.bytes())), Self::of_bytes(vzip2q_u8(self.bytes(), other.bytes()))]
        }
    }
}

impl CodeVector for Neon {
    intrinsics! {
        unsafe fn load_e4m3(source: *const u8) -> Self {
            Self::of_e4m3(Self::widen_bytes(source)).mul(Self::splat(256.0))
        }

        unsafe fn load_e2m1(source: *const u8) -> Self {
            let word = vdupq_n_u32(source.cast::<u16>().read_unaligned().into());
            Self::of_e2m1(vshlq_u32(word, vld1q_s32([0, -4, -8, -12].as_ptr())))
        }

        unsafe fn load_exponents(source: *const u8) -> Self { Self::of_bits(vshlq_n_u32::<23>(Self::widen_bytes(source))) }
    }
}

impl Int8Vector for Neon {
    intrinsics! {
        unsafe fn load_interleaving(first: *const u8, row_bytes: usize) -> [Self; 4] {
            let mut square = [Self::splat(0.0); MAX_LANES];
            for (row, vector) in square[..4].iter_mut().enumerate() {
                *vector = Self::load(first.add(row * row_bytes));
            }
            Self::transpose(&mut square);
            [square[0], square[1], square[2], square[3]]
        }

        unsafe fn level_table(levels: [i8; 16]) -> Self { Self::load(levels.as_ptr().cast()) }

        fn look_up(self, table: Self) -> [Self; 2] {
            let (low, high) = (vandq_u8(self.bytes(), vdupq_n_u8(0xf)), vshrq_n_u8::<4>(self.bytes()));
            [Self::of_bytes(vqtbl1q_u8(table.bytes(), low)), Self::of_bytes(vqtbl1q_u8(table.bytes(), high))]
        }

        fn add_bytes(self, weights: Self, inputs: Self) -> Self { Self(add_products(self.0, weights.0, inputs.0)) }
        fn total_of_bytes(self) -> Self { Self(vcvtq_f32_s32(vreinterpretq_s32_f32(self.0))) }
    }
}

/// Adds each lane's four products of bytes to its sum. This is assembly, because the intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn add_products(mut sums: float32x4_t, weights: float32x4_t, inputs: float32x4_t) -> float32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) weights, in(vreg) inputs, options(pure, nomem, nostack)
        );
    }
    sums
}
