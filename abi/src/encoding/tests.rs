//! The quantisers stay within their errors, and the reference decoders match their definitions.

use super::*;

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
    for encoding in Encoding::fixed().chain([fp8, BlockFloat::MXFP4].map(Encoding::BlockFloat)) {
        assert_eq!(Encoding::named(&encoding.to_string()), Some(encoding));
    }
    assert_eq!(Encoding::named("e4m3_bf16_1x32"), None);
}

#[test]
fn made_up_blocks_have_the_size_that_is_asked_for() {
    for &ggml in Ggml::ALL {
        let mut codes: Vec<u8> = (0..ggml.geometry().code_bytes(4096)).map(|i| (i * i * 31 / 7 + i) as u8).collect();
        ggml.make_typical(&mut codes, (1e-3 / ggml.typical_mean_square()).sqrt() as f32);
        let square = ggml.decode_row(&codes, &[], 4096).iter().map(|number| number * number).sum::<f64>() / 4096.0;
        assert!((4e-4..2.5e-3).contains(&square), "{ggml:?} has a mean square of {square}");
    }
}

/// `scripts/ggml_cases.py` draws the same blocks, and hashes the bits of what the `gguf` package makes of them.
#[test]
fn the_decoders_of_ggml_equal_those_of_the_gguf_package() {
    const NUMBERS: usize = 1 << 18;
    const MULTIPLIER: u64 = 6364136223846793005;
    let line = |&ggml: &Ggml| {
        let states = std::iter::successors(Some(1u64), |state| Some(state.wrapping_mul(MULTIPLIER).wrapping_add(1)));
        let codes: Vec<u8> =
            states.skip(1).take(ggml.geometry().code_bytes(NUMBERS)).map(|state| (state >> 56) as u8).collect();
        let bits = |number: f64| if number.is_nan() { 1 } else { u64::from((number as f32).to_bits()) };
        let add = |state: u64, bits| state.rotate_left(5).wrapping_add(bits).wrapping_mul(MULTIPLIER);
        let hash = ggml.decode_row(&codes, &[], NUMBERS).into_iter().map(bits).fold(0, add);
        format!("{} {} {hash:016x}", ggml.label(), ggml.id())
    };
    assert_eq!(Vec::from_iter(Ggml::ALL.iter().map(line)), Vec::from_iter(include_str!("ggml/hashes.txt").lines()));
}
