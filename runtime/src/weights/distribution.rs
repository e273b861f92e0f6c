//! The distributions that the elements of random weights are drawn from.

use dsc_abi::cpu::Storage;
use dsc_abi::encoding::Code;
use dsc_abi::executable::{Role, Weight};
use dsc_abi::{Dtype, Encoding};
use half::{bf16, f16};

/// The distribution of a tensor's elements. They are independent, so any range of draws that starts at a whole element
/// is as good as another.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Distribution {
    Uniform {
        storage: Storage,
        centre: f32,
        radius: f32,
    },
    /// Random codes of an encoded weight. The number is the scale of each block, for encodings that keep it among the
    /// codes.
    Codes(Encoding, f32),
    /// One-byte scales: `lowest`, plus one at even odds, plus one more with a chance of `chance` in 2^15.
    Exponents {
        lowest: u8,
        chance: u16,
    },
    /// 0 or 1 as i32, which are valid indices into almost anything.
    Bits,
    /// 0 or 1 as i64.
    WideBits,
}

impl Distribution {
    /// The distribution for `weight`, which is an entry of a valid table.
    pub(super) fn of(weight: &Weight) -> Self {
        let square_for = |encoding: Encoding| wanted_square(weight) / encoding.declaration().typical_mean_square();
        let scale_square = match (weight.format.encoding(), weight.role) {
            (Some(encoding), Role::Scales(_)) => Some(square_for(encoding)),
            (Some(encoding), Role::Plain | Role::Table | Role::Supplied) => {
                let scale = if encoding.geometry().scales.is_some() { 1.0 } else { square_for(encoding).sqrt() };
                return Self::Codes(encoding, scale as f32);
            }
            (None, _) => None,
        };
        let uniform = |storage| {
            // A uniform distribution's variance is a third of its radius squared.
            let (centre, radius) = match (scale_square, &weight.shape[..]) {
                (Some(square), _) => {
                    let centre = (square * 12.0 / 13.0).sqrt() as f32;
                    (centre, centre / 2.0)
                }
                (None, &[_, .., columns]) => (0.0, (3.0 / columns.max(1) as f32).sqrt()),
                (None, _) => (1.0, 0.1),
            };
            Self::Uniform { storage, centre, radius }
        };
        match weight.dtypes()[0] {
            Dtype::F32 => uniform(Storage::F32),
            Dtype::F16 => uniform(Storage::F16),
            Dtype::Bf16 => uniform(Storage::Bf16),
            Dtype::F8E4M3 => Self::e4m3_scales(scale_square.unwrap_or(1.0)),
            Dtype::F8E8M0 => Self::exponents(scale_square.unwrap_or(1.0)),
            Dtype::I32 => Self::Bits,
            Dtype::I64 => Self::WideBits,
            Dtype::I8 | Dtype::U8 | Dtype::Block(_) | Dtype::Other(_) => unreachable!("only codes are stored as bytes"),
        }
    }

    /// Power-of-two scales with this mean square. Adding one to the exponent at even odds multiplies the mean square by
    /// 2.5, and doing so with a chance of `p` multiplies it by `1 + 3p`.
    fn exponents(mean_square: f64) -> Self {
        let exponent = (mean_square / 2.5).log(4.0).floor();
        let chance = (mean_square / 2.5 / 4f64.powf(exponent) - 1.0) / 3.0;
        Self::Exponents { lowest: (exponent + 127.0) as u8, chance: (chance * 32768.0) as u16 }
    }

    /// E4M3 scales: the two codes on either side of the root of `mean_square`, or the smallest two above zero.
    fn e4m3_scales(mean_square: f64) -> Self {
        let lowest = (1..0x7e).rfind(|&code| Code::E4M3.decode(code).powi(2) <= mean_square).unwrap_or(1);
        Self::Exponents { lowest, chance: 0 }
    }

    /// Fills whole elements with draws that depend only on what `key` has been fed.
    pub(super) fn fill(self, bytes: &mut [u8], key: &blake3::Hasher) {
        let noise = key.finalize_xof();
        match self {
            Self::Uniform { storage, centre, radius } => {
                let value = |bits: u16| centre + radius * ((f32::from(bits.cast_signed()) + 0.5) / 32768.0);
                match storage {
                    Storage::F32 => fill_elements(bytes, noise, |bits| value(bits).to_le_bytes()),
                    Storage::F16 => fill_elements(bytes, noise, |bits| f16::from_f32(value(bits)).to_le_bytes()),
                    Storage::Bf16 => fill_elements(bytes, noise, |bits| bf16::from_f32(value(bits)).to_le_bytes()),
                }
            }
            Self::Codes(encoding, scale) => {
                fill_codes(bytes, noise);
                encoding.declaration().make_typical(bytes, scale);
            }
            Self::Exponents { lowest, chance } => {
                fill_elements(bytes, noise, |bits| [lowest + (bits & 1) as u8 + u8::from(bits >> 1 < chance)]);
            }
            Self::Bits => fill_elements(bytes, noise, |bits| i32::from(bits & 1).to_le_bytes()),
            Self::WideBits => fill_elements(bytes, noise, |bits| i64::from(bits & 1).to_le_bytes()),
        }
    }
}

/// The mean square that a weight should have once it is scaled.
fn wanted_square(weight: &Weight) -> f64 {
    if let [_, .., columns] = weight.shape[..] { 1.0 / columns.max(1) as f64 } else { 1.0 }
}

/// Draws sixteen bits for each element, in batches that let BLAKE3 use its widest vectors.
fn fill_elements<const BYTES: usize>(
    bytes: &mut [u8],
    mut noise: blake3::OutputReader,
    encode: impl Fn(u16) -> [u8; BYTES],
) {
    let mut batch = [[0; 2]; 2048];
    for elements in bytes.as_chunks_mut().0.chunks_mut(batch.len()) {
        noise.fill(batch.as_flattened_mut());
        for (element, bits) in elements.iter_mut().zip(batch) {
            *element = encode(u16::from_le_bytes(bits));
        }
    }
}

/// Fills `bytes` with random codes. Codes are most of a quantised model, so `noise` only seeds a generator that keeps
/// up with memory: SplitMix64.
fn fill_codes(bytes: &mut [u8], mut noise: blake3::OutputReader) {
    let mut seed = [0; 8];
    noise.fill(&mut seed);
    let mut state = u64::from_le_bytes(seed);
    let mut batch = [[0; 8]; 512];
    for codes in bytes.chunks_mut(size_of_val(&batch)) {
        batch.fill_with(|| {
            state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let bits = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            (bits ^ bits >> 31).to_le_bytes()
        });
        codes.copy_from_slice(&batch.as_flattened()[..codes.len()]);
    }
}
