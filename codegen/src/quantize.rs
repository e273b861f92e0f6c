//! Rounds weights to [`Scaled::Q8`] and [`Scaled::Q4`].

use dsc_ir::quantized::{GROUP_ROWS, LEVELS, WORD_BYTES};
use dsc_ir::{Code, Scaled};
use dsc_runtime::abi::{self, BLOCK};
use half::bf16;

// The runtime may not know the IR, so each states these formats. Here they are held to each other.
const _: () = {
    assert!(BLOCK == Scaled::Q8.columns && BLOCK == Scaled::Q4.columns);
    assert!(BLOCK == Scaled::BYTES.columns && BLOCK == Scaled::FP4.columns);
    assert!(GROUP_ROWS == abi::GROUP_ROWS && WORD_BYTES == abi::WORD_BYTES);
    assert!(matches!(LEVELS, abi::LEVELS));
};

/// The levels that a block's largest number is tried at. Those beyond the last clip it, for the sake of the rest.
const AIMS: [f32; 6] = [-16.0, 16.0, -15.0, 15.0, -17.0, 17.0];

/// Levels are whole numbers, so the nearest one changes only at multiples of a half.
const HALVES: usize = 128;

/// The nearest level's code, for each half from -32 on.
const NEAREST: [u8; HALVES] = {
    let (mut codes, mut half, mut code) = ([0; HALVES], 0, 0);
    while half < HALVES {
        if code + 1 < LEVELS.len() && half as i8 - (HALVES / 2) as i8 >= LEVELS[code] + LEVELS[code + 1] {
            code += 1;
        }
        codes[half] = code as u8;
        half += 1;
    }
    codes
};

/// Some groups of rows of a quantised matrix, as they are stored.
#[derive(Debug, Default)]
pub struct Quantized {
    pub codes: Vec<u8>,
    pub scales: Vec<u8>,
}

/// Where a number is that cannot be quantised.
#[derive(Debug, PartialEq, Eq)]
pub struct NotFinite {
    pub row: usize,
    pub column: usize,
}

/// Quantises `rows`, which have `len` numbers each and are padded to whole groups.
///
/// # Panics
/// If `format` is not a quantised one.
pub fn quantize(
    format: Scaled,
    len: usize,
    rows: impl ExactSizeIterator<Item = Vec<f64>>,
) -> Result<Quantized, NotFinite> {
    assert!(format.is_quantized(), "weights are not quantised to {format}");
    let ([height, width], block_bytes) = (format.padded([rows.len(), len]), format.code_bytes(BLOCK));
    let blocks = width / BLOCK;
    let (mut codes, mut scales) = (vec![0; height * blocks * block_bytes], vec![[0; 2]; height * blocks]);
    for (row, numbers) in rows.enumerate() {
        if let Some(column) = numbers.iter().position(|number| !number.is_finite()) {
            return Err(NotFinite { row, column });
        }
        for (index, part) in numbers.chunks(BLOCK).enumerate() {
            let mut block = [0.0; BLOCK];
            block.iter_mut().zip(part).for_each(|(to, &from)| *to = from as f32);
            let (scale, bytes) = if format.code == Code::I8 { to_bytes(&block) } else { to_levels(&block) };

            let place = (row / GROUP_ROWS * blocks + index) * GROUP_ROWS;
            scales[place + row % GROUP_ROWS] = scale.to_le_bytes();
            let words = codes[place * block_bytes..].chunks_mut(WORD_BYTES).skip(row % GROUP_ROWS).step_by(GROUP_ROWS);
            bytes[..block_bytes].chunks(WORD_BYTES).zip(words).for_each(|(from, to)| to.copy_from_slice(from));
        }
    }
    Ok(Quantized { codes, scales: scales.into_flattened() })
}

/// The number of the largest magnitude, or zero if that is too small to divide by.
fn extreme(block: &[f32; BLOCK]) -> f32 {
    let extreme =
        block.iter().fold(0.0f32, |extreme, &number| if number.abs() > extreme.abs() { number } else { extreme });
    if extreme.abs() < 1e-30 { 0.0 } else { extreme }
}

fn to_bytes(block: &[f32; BLOCK]) -> (bf16, [u8; BLOCK]) {
    /// Adding this leaves a whole number in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // Rounded up, so that nothing is clipped.
    let scale = bf16::from_bits((extreme(block).abs() / Code::I8.largest()).to_bits().div_ceil(1 << 16) as u16);
    let inverse = if scale == bf16::ZERO { 0.0 } else { scale.to_f32().recip() };
    (scale, block.map(|number| (number * inverse + ROUNDER).to_bits() as u8))
}

/// Only the first half of the bytes is used.
fn to_levels(block: &[f32; BLOCK]) -> (bf16, [u8; BLOCK]) {
    let extreme = extreme(block);
    let unit = block.map(|number| if extreme == 0.0 { 0.0 } else { number / extreme });
    let (mut best, mut scale) = (0.0, 0.0);
    for aim in AIMS {
        // For given levels, the least squares leave an error of `Σx² - (Σxl)² / Σl²`.
        let levels = nearest(&unit, aim).map(|code| f32::from(LEVELS[usize::from(code) % LEVELS.len()]));
        let (along, squares) = (dot(&unit, &levels), dot(&levels, &levels));
        if along * along > best * squares {
            (best, scale) = (along * along / squares, along / squares);
        }
    }
    let scale = bf16::from_f32(scale * extreme);
    let codes = nearest(&unit, if scale == bf16::ZERO { 0.0 } else { extreme / scale.to_f32() });
    (scale, std::array::from_fn(|byte| codes[2 * byte % BLOCK] | codes[(2 * byte + 1) % BLOCK] << 4))
}

/// The codes for `factor` times numbers of at most one. The factor is below 32.
fn nearest(unit: &[f32; BLOCK], factor: f32) -> [u8; BLOCK] {
    /// Adding this leaves the count of halves in the low bits, rounded to the nearest.
    const ROUNDER: f32 = (3 << 22) as f32 + (HALVES / 2) as f32;
    let halves = unit.map(|number| (2.0 * factor * number - 0.5 + ROUNDER).to_bits());
    halves.map(|half| NEAREST[half as usize % HALVES])
}

fn dot(a: &[f32; BLOCK], b: &[f32; BLOCK]) -> f32 {
    // Independent sums let the compiler vectorise.
    let pairs = a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0);
    pairs.fold([0.0; 8], |sums, (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i])).iter().sum()
}

#[cfg(test)]
mod tests {
    use dsc_ir::Format;
    use dsc_ir::interp::Stored;

    use super::*;

    fn round_trip(format: Scaled, rows: &[Vec<f64>]) -> Vec<Vec<f64>> {
        let shape = [rows.len(), rows[0].len()];
        let Quantized { codes, scales } = quantize(format, shape[1], rows.iter().cloned()).unwrap();
        let stored = Stored::new(Format::Scaled(format), &shape, &codes, &scales);
        (0..rows.len()).map(|row| stored.row(row)).collect()
    }

    /// Sums of unrelated waves are bell-shaped, as weights are.
    fn bell(rows: usize, len: usize, size: f64) -> Vec<Vec<f64>> {
        let number = |i: usize| {
            size * [2.0f64, 3.0, 5.0, 7.0, 11.0].map(|p| (1e3 * p.sqrt() * i as f64).sin()).iter().sum::<f64>()
        };
        (0..rows).map(|row| (row * len..(row + 1) * len).map(number).collect()).collect()
    }

    #[test]
    fn the_error_is_that_of_the_bits_at_any_size_and_shape() {
        // Even steps over ±2.1 deviations leave 8.2% with 16 levels, and 0.5% with 255.
        for (format, most) in [(Scaled::Q4, 0.08), (Scaled::Q8, 0.006)] {
            for size in [1e-25, 0.02, 1e30] {
                let rows = bell(19, 300, size);
                let (exact, rounded) = (rows.concat(), round_trip(format, &rows).concat());
                let error: f64 = exact.iter().zip(rounded).map(|(a, b)| (a - b).powi(2)).sum();
                let error = (error / exact.iter().map(|a| a * a).sum::<f64>()).sqrt();
                assert!(error < most, "{format} is off by {error} at {size}");
            }
        }
    }

    #[test]
    fn numbers_that_the_format_holds_stay_as_they_are() {
        let levels = |scale: f64| LEVELS.repeat(2).into_iter().map(|level| f64::from(level) * scale).collect();
        let rows = [levels(0.25), levels(-3.0), levels(0.0)];
        assert_eq!(round_trip(Scaled::Q4, &rows), rows);
        let rows = [(96..128).map(|code| f64::from(code) / -8.0).collect(), vec![0.0; BLOCK]];
        assert_eq!(round_trip(Scaled::Q8, &rows), rows);
    }

    #[test]
    fn a_number_that_is_not_finite_is_pointed_out() {
        let mut rows = bell(9, 40, 1.0);
        rows[8][33] = f64::INFINITY;
        assert_eq!(quantize(Scaled::Q4, 40, rows.into_iter()).unwrap_err(), NotFinite { row: 8, column: 33 });
    }
}
