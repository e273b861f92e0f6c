//! The encoding of `--weights q8`.

use half::bf16;

use super::{Declaration, Geometry, INT8_BLOCK, Plane, Quantizer, extreme};
use crate::Dtype;

/// Weights of 8.5 bits: a block is a bf16 scale and 32 whole numbers from -127 to 127.
#[derive(Clone, Copy, Debug)]
pub struct Q8;

const LARGEST: f32 = 127.0;

impl Declaration for Q8 {
    fn name(&self) -> String {
        "q8".to_owned()
    }

    fn geometry(&self) -> Geometry {
        Geometry {
            block_rows: 1,
            block_columns: INT8_BLOCK,
            is_padded: true,
            codes: Plane { dtypes: &[Dtype::I8], block_bytes: INT8_BLOCK },
            scales: Some(Plane { dtypes: &[Dtype::Bf16], block_bytes: size_of::<bf16>() }),
        }
    }

    fn decode(&self, codes: &[u8], scales: &[u8], numbers: &mut [f64]) {
        let scale = bf16::from_le_bytes([scales[0], scales[1]]).to_f64();
        numbers.iter_mut().zip(codes).for_each(|(number, code)| *number = f64::from(code.cast_signed()) * scale);
    }

    fn has_integer_codes(&self) -> bool {
        true
    }

    fn make_typical(&self, codes: &mut [u8], _: f32) {
        codes.iter_mut().for_each(|code| *code = if code.cast_signed() == i8::MIN { 0 } else { *code });
    }

    fn typical_mean_square(&self) -> f64 {
        127.0 * 128.0 / 3.0
    }

    fn quantizer(&self) -> Option<Quantizer> {
        Some(quantize)
    }
}

fn quantize(numbers: &[f32], codes: &mut [u8], scales: &mut [u8]) {
    /// Adding this constant leaves the nearest integer in the low bits of an f32.
    const ROUNDER: f32 = (3 << 22) as f32;
    // The scale is rounded up, so that nothing is clipped.
    let scale = bf16::from_bits((extreme(numbers).abs() / LARGEST).to_bits().div_ceil(1 << 16) as u16);
    let inverse = if scale == bf16::ZERO { 0.0 } else { scale.to_f32().recip() };
    codes.iter_mut().zip(numbers).for_each(|(code, number)| *code = (number * inverse + ROUNDER).to_bits() as u8);
    scales.copy_from_slice(&scale.to_le_bytes());
}
