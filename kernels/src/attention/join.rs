//! The end of attention: divides a state's sums by the softmax's denominator, and combines the parts of split-KV.

use std::array;

use dsc_abi::cpu::{AttendEnd, MOST_JOINED_PARTS};

use super::State;
use crate::math::exp;
use crate::matrix::{F32, Matrix};
use crate::simd::{MAX_LANES, Vector};

/// The result of one split-KV part for one query.
#[derive(Clone, Copy)]
struct Part {
    sums: Matrix<F32>,
    /// The factor that turns the sums of weighted values into means.
    factor: f32,
    /// The logarithm of the softmax's denominator.
    log_sum: f32,
}

pub(crate) unsafe extern "C" fn end<V: Vector>(arguments: *const u8) {
    // SAFETY: the caller passes an `AttendEnd` that describes its memory, with a state that has been begun.
    unsafe {
        let end = arguments.cast::<AttendEnd>().read_unaligned();
        let state = end.state.cast::<State>().read();
        V::enable(
            #[inline(always)]
            move || {
                for query in 0..state.count() {
                    let offset = query / state.heads * end.row_stride + query % state.heads * end.head_stride;
                    let output = Matrix::<F32>::new(end.output.add(offset), 0);
                    let log_sum = match state.parts_before {
                        0 => state.write_mean(query, output),
                        1 => state.write_joined::<V, 2>(query, output),
                        2 => state.write_joined::<V, 3>(query, output),
                        _ => state.write_joined::<V, MOST_JOINED_PARTS>(query, output),
                    };
                    if end.with_log_sum != 0 {
                        output.set(0, state.value_width, log_sum);
                    }
                }
            },
        );
    }
}

impl State {
    #[inline(always)]
    unsafe fn current_part(&self, query: usize) -> Part {
        // SAFETY: the caller vouches for the query.
        let (sum, largest) = unsafe { (self.weight_sums.get(0, query), self.largest.get(0, query)) };
        let (factor, log_sum) = if sum == 0.0 { (0.0, f32::MIN) } else { (sum.recip(), largest + sum.ln()) };
        Part { sums: self.value_sums.at(query, 0), factor, log_sum }
    }

    /// Writes the mean of the only part, and returns the logarithm of its denominator.
    #[inline(always)]
    unsafe fn write_mean(&self, query: usize, output: Matrix<F32>) -> f32 {
        // SAFETY: the caller vouches for the query and the output.
        unsafe {
            let part = self.current_part(query);
            for d in 0..self.value_width {
                output.set(0, d, part.sums.get(0, d) * part.factor);
            }
            part.log_sum
        }
    }

    /// Like [`Self::write_mean`], for several parts. Each operation is one of those with which compiled code combines
    /// the results of split-KV attention, in the same order, since a step may take either way.
    #[inline(always)]
    unsafe fn write_joined<V: Vector, const PARTS: usize>(&self, query: usize, output: Matrix<F32>) -> f32 {
        const { assert!(PARTS <= V::LANES) };
        // SAFETY: the caller vouches for the query, the parts and the output.
        unsafe {
            let parts: [_; PARTS] = array::from_fn(|part| self.at_part(part).current_part(query));
            let largest = parts.iter().map(|part| part.log_sum).fold(f32::MIN, f32::max);
            let mut shifted = [0.0; MAX_LANES];
            shifted[..PARTS].copy_from_slice(&parts.map(|part| part.log_sum - largest));
            let sums = exp(V::load(shifted.as_ptr().cast())).to_array();
            let total = sums[..PARTS].iter().fold(0.0, |total, sum| total + sum);
            let shares: [_; PARTS] = array::from_fn(|part| sums[part] / total);
            for d in 0..self.value_width {
                let mut mean = 0.0;
                for (part, share) in parts.iter().zip(shares) {
                    mean += part.sums.get(0, d) * part.factor * share;
                }
                output.set(0, d, mean);
            }
            largest + total.ln()
        }
    }
}
