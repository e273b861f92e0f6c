use half::f16;

use super::*;

/// An encoding with all that GGUF's K-quants and I-quants have between them: one plane, two levels of scales, minima,
/// and a codebook whose entries are vectors.
///
/// A block of 256 numbers is an f16 factor for its scales and another for its minima, a byte with a 4-bit scale and a
/// 4-bit minimum for each 32 numbers, and a 2-bit index into the codebook for each pair.
struct Layered;

const PAIRS: [[f64; 2]; 4] = [[1.0, 1.0], [1.0, 3.0], [3.0, -1.0], [5.0, 7.0]];

impl Declaration for Layered {
    fn name(&self) -> String {
        "layered".to_owned()
    }

    fn geometry(&self) -> Geometry {
        let codes = Plane { dtypes: &[Dtype::U8], block_bytes: 4 + 8 + 32 };
        Geometry { block_rows: 1, block_columns: 256, is_padded: true, codes, scales: None }
    }

    fn decode(&self, block: &[u8], _: &[u8], numbers: &mut [f64]) {
        let [of_scales, of_minima] = [0, 2].map(|at| f16::from_le_bytes([block[at], block[at + 1]]).to_f64());
        for (index, number) in numbers.iter_mut().enumerate() {
            let (pair, both) = (index / 2, block[4 + index / 32]);
            let entry = PAIRS[usize::from(block[12 + pair / 4] >> (pair % 4 * 2) & 3)];
            *number = of_scales * f64::from(both & 0xf) * entry[index % 2] - of_minima * f64::from(both >> 4);
        }
    }

    fn has_integer_codes(&self) -> bool {
        false
    }

    fn make_typical(&self, codes: &mut [u8]) {
        for block in codes.chunks_mut(self.geometry().codes.block_bytes) {
            block[..4].copy_from_slice([f16::ONE, f16::ZERO].map(f16::to_le_bytes).as_flattened());
        }
    }

    fn typical_mean_square(&self) -> f64 {
        77.5 * 12.0
    }
}

#[test]
fn a_declaration_can_have_minima_two_levels_of_scales_and_a_codebook_in_one_plane() {
    let geometry = Layered.geometry();
    assert_eq!((geometry.code_bytes(300), geometry.scale_bytes(300), geometry.matrix_bytes(3, 300)), (88, 0, 264));
    assert_eq!(geometry.code_bits(), 1.375);

    let block = |of_scales: f32, of_minima: f32| {
        let factors = [of_scales, of_minima].map(|factor| f16::from_f32(factor).to_le_bytes());
        [factors.as_flattened(), &[0x12, 0x34, 0, 0, 0, 0, 0, 0xf1], &[0b1110_0100; 32]].concat()
    };
    let row = Layered.decode_row(&[block(0.5, 2.0), block(-1.0, 0.25)].concat(), &[], 300);
    assert_eq!(row[..8], [-1.0, -1.0, -1.0, 1.0, 1.0, -3.0, 3.0, 5.0]);
    assert_eq!([row[39], row[64], row[255]], [8.0, 0.0, -26.5]);
    assert_eq!([row[256], row[299]], [-2.25, -12.75]);
    assert_eq!(row.len(), 300);
}

fn round_trip(encoding: Encoding, numbers: &[f64]) -> Vec<f64> {
    let (geometry, quantize) = (encoding.geometry(), encoding.declaration().quantizer().unwrap());
    let block = |numbers: &[f64]| {
        let (mut codes, mut scales) = (vec![0; geometry.code_bytes(1)], vec![0; geometry.scale_bytes(1)]);
        quantize(&numbers.iter().map(|&number| number as f32).collect::<Vec<_>>(), &mut codes, &mut scales);
        encoding.decode_row(&codes, &scales, numbers.len())
    };
    numbers.chunks(geometry.block_columns).flat_map(block).collect()
}

#[test]
fn the_error_is_that_of_the_bits_at_any_size() {
    // Sums of unrelated waves are bell-shaped, as weights are.
    let bell = |i: usize| [2.0f64, 3.0, 5.0, 7.0, 11.0].map(|p| (1e3 * p.sqrt() * i as f64).sin()).iter().sum::<f64>();
    // Even steps over ±2.1 deviations leave 8.2% with 16 levels, and 0.5% with 255.
    for (encoding, most) in [(Encoding::Q4, 0.08), (Encoding::Q8, 0.006)] {
        for size in [1e-25, 0.02, 1e30] {
            let exact: Vec<f64> = (0..180 * INT8_BLOCK).map(|i| size * bell(i)).collect();
            let error: f64 = exact.iter().zip(round_trip(encoding, &exact)).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (error / exact.iter().map(|a| a * a).sum::<f64>()).sqrt();
            assert!(error < most, "{encoding} is off by {error} at {size}");
        }
    }
}

#[test]
fn numbers_that_an_encoding_holds_stay_as_they_are() {
    let levels = |scale: f64| Q4::CODEBOOK.repeat(2).into_iter().map(move |level| f64::from(level) * scale);
    let numbers: Vec<f64> = [0.25, -3.0, 0.0].into_iter().flat_map(levels).collect();
    assert_eq!(round_trip(Encoding::Q4, &numbers), numbers);
    let numbers: Vec<f64> = (96..128).map(|code| f64::from(code) / -8.0).chain([0.0; INT8_BLOCK]).collect();
    assert_eq!(round_trip(Encoding::Q8, &numbers), numbers);
}

#[test]
fn names_parse_back() {
    let fp8 = BlockFloat { code: Code::E4M3, scale: Scale::F32, rows: 128, columns: 64 };
    assert_eq!(fp8.to_string(), "e4m3_f32_128x64");
    for encoding in Encoding::FIXED.into_iter().chain([fp8, BlockFloat::MXFP4].map(Encoding::BlockFloat)) {
        assert_eq!(Encoding::named(&encoding.to_string()), Some(encoding));
    }
    assert_eq!(Encoding::named("e4m3_bf16_1x32"), None);
}
