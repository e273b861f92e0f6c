//! Element-wise transcendental functions, such as `exp`, which generated code calls.

use std::f32::consts::LOG2_E;

use dsc_abi::cpu::Apply;

use super::matrix::{F32, Matrix};
use super::simd::{MAX_LANES, ROUNDER, Vector};

/// `e^x`, to about one unit in the last place.
#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    // SAFETY: `x` shows that the CPU has the instructions.
    let (low, high) = unsafe { (V::splat(-104.0), V::splat(89.0)) };
    // The results at these limits already round to zero and to infinity.
    exp_in_range(x.max(low).min(high))
}

/// `e^x` for `x ≤ 0`, but zero where that is too small to matter beside one. Products with subnormal numbers are slow.
#[inline(always)]
pub(crate) fn softmax_weight<V: Vector>(x: V) -> V {
    // SAFETY: `x` shows that the CPU has the instructions.
    let (limit, zero) = unsafe { (V::splat(-64.0), V::splat(0.0)) };
    x.if_less(limit, zero, exp_in_range(x.max(limit)))
}

/// `e^x = 2^n · e^r`, where `n` is whole and `|r| ≤ ln(2) / 2`.
#[inline(always)]
fn exp_in_range<V: Vector>(x: V) -> V {
    /// The leading bits of ln(2), few enough that their product with `n` is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    /// The Taylor series, from the highest power. The first term left out is a tenth of a unit in the last place.
    const SERIES: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    // SAFETY: `x` shows that the CPU has the instructions.
    unsafe {
        let n = x.mul_add(V::splat(LOG2_E), V::splat(ROUNDER)).sub(V::splat(ROUNDER));
        let r = n.mul_add(V::splat(-LN_2_LOW), n.mul_add(V::splat(-LN_2_HIGH), x));
        let mut sum = V::splat(SERIES[0]);
        for &coefficient in &SERIES[1..] {
            sum = sum.mul_add(r, V::splat(coefficient));
        }
        sum.scale(n)
    }
}

pub(crate) unsafe extern "C" fn apply_exp<V: Vector>(arguments: *const u8) {
    // SAFETY: the caller passes an `Apply` that describes its memory, and the last, partial vector goes through a copy.
    unsafe {
        let Apply { input, output, len } = arguments.cast::<Apply>().read_unaligned();
        let (input, output) = (Matrix::<F32>::new(input, 0), Matrix::<F32>::new(output, 0));
        let whole = len - len % V::LANES;
        V::enable(
            #[inline(always)]
            move || {
                for i in (0..whole).step_by(V::LANES) {
                    exp(input.load::<V>(0, i)).store(output.address(0, i));
                }
                if whole < len {
                    let mut lanes = [0.0f32; MAX_LANES];
                    let (lanes, bytes) = (lanes.as_mut_ptr().cast::<u8>(), 4 * (len - whole));
                    lanes.copy_from(input.address(0, whole), bytes);
                    exp(V::load(lanes)).store(lanes);
                    lanes.copy_to(output.address(0, whole), bytes);
                }
            },
        );
    }
}

macro_rules! apply_each {
    ($($name:ident: $function:path),*) => {$(
        pub(crate) unsafe extern "C" fn $name(arguments: *const u8) {
            // SAFETY: the caller passes an `Apply` that describes its memory.
            unsafe {
                let Apply { input, output, len } = arguments.cast::<Apply>().read_unaligned();
                for i in 0..len {
                    output.add(i).write_unaligned($function(input.add(i).read_unaligned()));
                }
            }
        }
    )*};
}

apply_each!(apply_log: f32::ln, apply_sin: f32::sin, apply_cos: f32::cos, apply_tanh: f32::tanh);
