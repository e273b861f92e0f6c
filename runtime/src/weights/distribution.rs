//! What the elements of a made-up tensor are drawn from.
//!
//! Elements are independent, so any stretch of draws that starts at a whole element is as good as another.

use half::{bf16, f16};

use crate::abi::{LEVELS, Storage};
use crate::executable::{Element, Role, Weight};

/// The magnitudes of the E2M1 codes.
const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Distribution {
    Uniform {
        storage: Storage,
        centre: f32,
        radius: f32,
    },
    /// Codes leave it to their scales to bring them to size.
    E4M3Codes,
    E2M1Codes,
    Q8Codes,
    Q4Codes,
    /// One-byte scales: `lowest`, plus one at even odds, plus one more with a chance of `chance` in 2^15.
    Exponents {
        lowest: u8,
        chance: u16,
    },
    /// 0 or 1 as i32, which index almost anything.
    Bits,
    /// The same as i64.
    WideBits,
}

impl Distribution {
    /// `weight` is an entry of `table`, which is valid.
    pub(super) fn of(weight: &Weight, table: &[Weight]) -> Self {
        let scale_square = match weight.role {
            Role::Scales(owner) => Some(wanted_square(&table[owner]) / Self::of(&table[owner], table).mean_square()),
            Role::Plain | Role::Table | Role::Supplied => None,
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
        match weight.element {
            Element::F32 => uniform(Storage::F32),
            Element::F16 => uniform(Storage::F16),
            Element::Bf16 => uniform(Storage::Bf16),
            Element::E4M3 => scale_square.map_or(Self::E4M3Codes, Self::e4m3_scales),
            Element::E2M1 => Self::E2M1Codes,
            Element::Q8 => Self::Q8Codes,
            Element::Q4 => Self::Q4Codes,
            Element::E8M0 => Self::exponents(scale_square.unwrap_or(1.0)),
            Element::I32 => Self::Bits,
            Element::I64 => Self::WideBits,
        }
    }

    /// The step at even odds multiplies the mean square by 2.5, and one with a chance of `p` by `1 + 3p`.
    fn exponents(mean_square: f64) -> Self {
        let exponent = (mean_square / 2.5).log(4.0).floor();
        let chance = (mean_square / 2.5 / 4f64.powf(exponent) - 1.0) / 3.0;
        Self::Exponents { lowest: (exponent + 127.0) as u8, chance: (chance * 32768.0) as u16 }
    }

    /// The two codes on either side of the root, or the smallest two above zero.
    fn e4m3_scales(mean_square: f64) -> Self {
        let lowest = (1..0x7e).rfind(|&code| e4m3_magnitude(code).powi(2) <= mean_square).unwrap_or(1);
        Self::Exponents { lowest, chance: 0 }
    }

    fn mean_square(self) -> f64 {
        match self {
            Self::Uniform { centre, radius, .. } => f64::from(centre * centre + radius * radius / 3.0),
            Self::E4M3Codes => {
                let codes = (0..128).map(e4m3_code).filter(|&code| code != 0);
                codes.map(|code| e4m3_magnitude(code).powi(2)).sum::<f64>() / 128.0
            }
            Self::E2M1Codes => E2M1.iter().map(|magnitude| magnitude * magnitude).sum::<f64>() / 8.0,
            Self::Q8Codes => 127.0 * 128.0 / 3.0,
            Self::Q4Codes => LEVELS.iter().map(|&level| f64::from(level).powi(2)).sum::<f64>() / 16.0,
            Self::Exponents { lowest, chance } => {
                4f64.powi(i32::from(lowest) - 127) * 2.5 * (1.0 + 3.0 * f64::from(chance) / 32768.0)
            }
            Self::Bits | Self::WideBits => 0.5,
        }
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
            Self::E4M3Codes => fill_codes(bytes, noise, e4m3_code),
            Self::E2M1Codes => fill_codes(bytes, noise, |pair| pair),
            Self::Q8Codes => fill_codes(bytes, noise, |code| if code == 0x80 { 0 } else { code }),
            Self::Q4Codes => fill_codes(bytes, noise, |pair| pair),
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

fn e4m3_magnitude(code: u8) -> f64 {
    let significand = if code < 8 { code } else { 8 + (code & 7) };
    f64::from(significand) * f64::from(1u16 << (code >> 3).max(1)) / 1024.0
}

/// Keeps to the upper eight exponents, as a quantiser mostly does, and turns NaN into zero.
fn e4m3_code(bits: u8) -> u8 {
    let code = bits | 0x40;
    if code & 0x7f == 0x7f { 0 } else { code }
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

/// Codes are most of a packed model, so `noise` only seeds a generator that keeps up with memory: SplitMix64.
fn fill_codes(bytes: &mut [u8], mut noise: blake3::OutputReader, code: impl Fn(u8) -> u8) {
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
        codes.iter_mut().zip(batch.as_flattened()).for_each(|(byte, &bits)| *byte = code(bits));
    }
}
