//! The vector operations that the primitives are written in. A new instruction set is one more [`Vector`].

/// Defines always-inlined methods whose bodies may use the instructions of the type that they belong to.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($($keyword:ident)+ $(<const $constant:ident: usize>)? ($($parameter:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        $($keyword)+ $(<const $constant: usize>)? ($($parameter)*) $(-> $result)? {
            // SAFETY: a vector exists only on a CPU with its instructions, and callers vouch for their pointers.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod bytes;
mod int16;
mod int8;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod quad;
#[cfg(target_arch = "x86_64")]
mod vnni;
mod words;

pub(crate) use int8::{BLOCK_WORDS, INPUT_BYTES, INPUT_SCALE, INPUT_START, Int8Vector, WORD_BYTES};
pub(crate) use int16::{Int16Vector, ROUNDER};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
pub(crate) use quad::{MAX_QUADS, QUAD, QUAD_BYTES, QuadVector};
pub(crate) use words::{Codes, WordVector};
#[cfg(target_arch = "x86_64")]
pub(crate) use {
    avx2::{Avx2, AvxVnni},
    avx512::{Avx512, Avx512Bf16, Avx512F, Avx512Vnni, extension},
    quad::PairVector,
};

/// A vector of one lane, with which the elements that do not fill a vector go through the same code.
pub(crate) type Scalar = Portable<1>;

/// The number of lanes in the widest [`Vector`].
pub(crate) const MAX_LANES: usize = 16;

/// A register of f32 lanes.
///
/// Every function that makes a vector is unsafe and requires a CPU with its instructions. So having a vector proves
/// that its other methods may run. The same requirement holds for every unsafe function that is generic over this
/// trait. Pointers need no alignment.
pub(crate) trait Vector: Copy {
    const LANES: usize;
    /// The number of vector registers that the CPU has, which decides the shapes of register tiles.
    const REGISTERS: usize;
    /// Whether it is made of SIMD instructions. Plain Rust gets fewer special loops, as it is slow to compile.
    const IS_SIMD: bool = true;
    /// A vector of one lane that rounds as this one's lanes do.
    type Single: Vector;

    /// Runs `body` in a function of its own, compiled with this instruction set. Vector code is fast only when it is
    /// inlined into such a function, so `body` and all that it calls are marked `#[inline(always)]`.
    unsafe fn enable(body: impl FnOnce());

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(source: *const u8) -> Self;
    unsafe fn load_f16(source: *const u8) -> Self;
    unsafe fn load_bf16(source: *const u8) -> Self;
    unsafe fn store(self, target: *mut u8);

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// `self · factor + addend`, fused where the CPU can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger of each two lanes, or `self`'s if either is NaN.
    fn max(self, other: Self) -> Self;
    /// The smaller of each two lanes, or `self`'s if either is NaN.
    fn min(self, other: Self) -> Self;
    /// `if self < limit { below } else { otherwise }`.
    fn if_less(self, limit: Self, below: Self, otherwise: Self) -> Self;
    /// `self · 2^exponent`, for whole exponents between -250 and 250.
    fn scale(self, exponent: Self) -> Self;

    /// Transposes the first [`Self::LANES`] vectors, keeping the bits of each lane.
    fn transpose(square: &mut [Self; MAX_LANES]);

    /// The lanes, and zeros after them.
    #[inline(always)]
    fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector has more lanes.
        unsafe { self.store(lanes.as_mut_ptr().cast()) };
        lanes
    }

    /// Applies `function` to each lane. The optimiser makes vector code of a simple one.
    #[inline(always)]
    fn map(self, function: impl Fn(f32) -> f32) -> Self {
        let mut lanes = self.to_array();
        for lane in &mut lanes[..Self::LANES] {
            *lane = function(*lane);
        }
        // SAFETY: `self` shows that the CPU has the instructions, and no vector has more lanes.
        unsafe { Self::load(lanes.as_ptr().cast()) }
    }

    /// Reads each lane as two bf16 numbers, and widens the first and the second ones.
    fn split_pairs(self) -> [Self; 2];

    /// Reads each lane of both factors as two bf16 numbers, and adds both products to `addend`.
    #[inline(always)]
    fn mul_add_pairs(self, factor: Self, addend: Self) -> Self {
        mul_add_split_pairs(self, factor, addend)
    }
}

/// [`Vector::mul_add_pairs`] without an instruction for it.
#[inline(always)]
fn mul_add_split_pairs<V: Vector>(left: V, right: V, addend: V) -> V {
    let ([a, b], [c, d]) = (left.split_pairs(), right.split_pairs());
    b.mul_add(d, a.mul_add(c, addend))
}

/// A vector that reads 8-bit and 4-bit floats from memory.
pub(crate) trait CodeVector: QuadVector {
    /// Reads one byte for each lane.
    unsafe fn load_e4m3(source: *const u8) -> Self;
    /// Reads one nibble for each lane.
    unsafe fn load_e2m1(source: *const u8) -> Self;
    /// Reads one byte for each lane, into its exponent bits.
    unsafe fn load_exponents(source: *const u8) -> Self;
}
