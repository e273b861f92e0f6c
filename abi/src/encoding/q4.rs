//! The encoding of `--weights q4`.

use half::bf16;

use super::{Declaration, Geometry, INT8_BLOCK as BLOCK, Plane, Quantizer, extreme};
use crate::Dtype;

/// Weights of 4.5 bits: a block is a bf16 scale and 32 indices into [`Self::CODEBOOK`], low nibble first.
#[derive(Clone, Copy, Debug)]
pub struct Q4;

impl Q4 {
    /// The codebook: the level that each four-bit code stands for.
    ///
    /// Levels lie closer where weights are dense, which leaves about a seventh less squared error than even steps. They
    /// are not symmetric, so the sign of a scale gives a block a second set to choose from. None is beyond ±16, so
    /// sixteen products with int8 activations fit sixteen bits.
    pub const CODEBOOK: [i8; 16] = [-16, -13, -10, -8, -6, -4, -2, -1, 0, 1, 3, 5, 7, 9, 12, 16];
}

impl Declaration for Q4 {
    fn name(&self) -> String {
        "q4".to_owned()
    }

    fn geometry(&self) -> Geometry {
        Geometry {
            block_rows: 1,
            block_columns: BLOCK,
            is_padded: true,
            codes: Plane { dtypes: &[Dtype::U8], block_bytes: BLOCK / 2 },
            scales: Some(Plane { dtypes: &[Dtype::Bf16], block_bytes: size_of::<bf16>() }),
        }
    }

    fn decode(&self, codes: &[u8], scales: &[u8], numbers: &mut [f64]) {
        let scale = bf16::from_le_bytes([scales[0], scales[1]]).to_f64();
        for (index, number) in numbers.iter_mut().enumerate() {
            *number = f64::from(level(codes[index / 2] >> (index % 2 * 4))) * scale;
        }
    }

    fn has_integer_codes(&self) -> bool {
        true
    }

    fn make_typical(&self, _: &mut [u8], _: f32) {}

    fn typical_mean_square(&self) -> f64 {
        Self::CODEBOOK.iter().map(|&level| f64::from(level).powi(2)).sum::<f64>() / 16.0
    }

    fn quantizer(&self) -> Option<Quantizer> {
        Some(quantize)
    }
}

/// The codebook's level for the code in the low nibble.
fn level(code: u8) -> f32 {
    Q4::CODEBOOK[usize::from(code & 0xf)].into()
}

/// The levels that the quantiser tries to map a block's largest number to. A level beyond the codebook's range clips
/// that number, to represent the rest more finely.
const AIMS: [f32; 6] = [-16.0, 16.0, -15.0, 15.0, -17.0, 17.0];

/// The length of [`NEAREST`]. Levels are integers, so the nearest one changes only at multiples of 0.5.
const HALVES: usize = 128;

/// The code of the nearest level, for each step of 0.5 from -32 on.
const NEAREST: [u8; HALVES] = {
    let (mut codes, mut half, mut code) = ([0; HALVES], 0, 0);
    while half < HALVES {
        if code + 1 < Q4::CODEBOOK.len()
            && half as i8 - (HALVES / 2) as i8 >= Q4::CODEBOOK[code] + Q4::CODEBOOK[code + 1]
        {
            code += 1;
        }
        codes[half] = code as u8;
        half += 1;
    }
    codes
};

/// Tries a few scales, and keeps the one that leaves the least squared error.
fn quantize(numbers: &[f32], codes: &mut [u8], scales: &mut [u8]) {
    let block: &[f32; BLOCK] = numbers.try_into().expect("a quantizer is given a whole block");
    let extreme = extreme(block);
    let unit = block.map(|number| if extreme == 0.0 { 0.0 } else { number / extreme });
    let (mut best, mut scale) = (0.0, 0.0);
    for aim in AIMS {
        // For given levels, the least squares leave an error of `Σx² - (Σxl)² / Σl²`.
        let levels = nearest(&unit, aim).map(level);
        let (along, squares) = (dot(&unit, &levels), dot(&levels, &levels));
        if along * along > best * squares {
            (best, scale) = (along * along / squares, along / squares);
        }
    }
    let scale = bf16::from_f32(scale * extreme);
    let chosen = nearest(&unit, if scale == bf16::ZERO { 0.0 } else { extreme / scale.to_f32() });
    codes.iter_mut().zip(chosen.as_chunks().0).for_each(|(byte, [low, high])| *byte = low | high << 4);
    scales.copy_from_slice(&scale.to_le_bytes());
}

/// The nearest code to `factor` times each number of `unit`. Those numbers are within ±1, and the factor is below 32.
fn nearest(unit: &[f32; BLOCK], factor: f32) -> [u8; BLOCK] {
    /// Adding this constant leaves the index into `NEAREST` in the low bits of an f32, rounded to the nearest.
    const ROUNDER: f32 = (3 << 22) as f32 + (HALVES / 2) as f32;
    let halves = unit.map(|number| (2.0 * factor * number - 0.5 + ROUNDER).to_bits());
    halves.map(|half| NEAREST[half as usize % HALVES])
}

fn dot(a: &[f32; BLOCK], b: &[f32; BLOCK]) -> f32 {
    // Independent sums let the compiler vectorise.
    let pairs = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    pairs.fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i])).iter().sum()
}
