//! Tests that packing to FP8 and FP4 rounds to the nearest code, and that unpacking is exact.

use super::*;

fn pack(isa: Isa, format: BlockFloat, numbers: &[f32], block: usize) -> Stored {
    let len = numbers.len();
    let mut input = Fenced::new(&numbers.iter().flat_map(|number| number.to_ne_bytes()).collect::<Vec<_>>());
    let mut codes = Buffer::new(format.code.bytes(len), 1);
    let mut scales = Buffer::new(len.div_ceil(block) * format.scale.bytes(), 3);
    let packed = Packed { numbers: input.pointer(), codes: codes.pointer(), scales: scales.pointer(), len, block };
    // SAFETY: the buffers have these sizes.
    unsafe { call(Primitive::Pack(format), isa, packed) };
    Stored {
        format,
        codes: codes.contents().to_vec(),
        scales: scales.contents().to_vec(),
        row_len: len,
        block: [1, block],
    }
}

/// The values of the finite codes that have no sign.
fn magnitudes(kind: Code) -> Vec<f64> {
    (0..if kind == Code::E4M3 { 127 } else { 8 }).map(|code| code_value(kind, code)).collect()
}

/// The nearest of `magnitudes` to `value`. A tie goes to the one with the even code.
fn round(magnitudes: &[f64], value: f32) -> f64 {
    let magnitude = f64::from(value.abs()).min(magnitudes[magnitudes.len() - 1]);
    let key = |&(code, candidate): &(usize, &f64)| ((candidate - magnitude).abs().to_bits(), code % 2);
    magnitudes.iter().enumerate().min_by_key(key).unwrap().1.copysign(value.into())
}

fn check_pack(format: BlockFloat, numbers: &[f32], block: usize) {
    let (codes, scales) = (magnitudes(format.code), magnitudes(Code::E4M3));
    let largest = codes[codes.len() - 1];
    let floor = match (format.code, format.scale) {
        (Code::E4M3, _) => 1e-4,
        (Code::E2M1, Scale::E4M3) => 6.0 / 512.0,
        (Code::E2M1, _) => 6.0 * f32::MIN_POSITIVE,
    };
    let results: Vec<_> = Isa::supported().into_iter().map(|isa| (isa, pack(isa, format, numbers, block))).collect();
    for (index, group) in numbers.chunks(block).enumerate() {
        let amax = group.iter().fold(floor, |amax: f32, number| amax.max(number.abs()));
        let scale = match format.scale {
            Scale::E8M0 => (-127..128).map(|e| 2f64.powi(e)).find(|s| s * largest >= amax.into()).unwrap(),
            Scale::E4M3 => round(&scales, amax / largest as f32).max(scales[1]),
            Scale::F32 => (amax / largest as f32).into(),
        };
        for (offset, number) in group.iter().enumerate() {
            let expected = round(&codes, number / scale as f32);
            for (isa, stored) in &results {
                assert_eq!(stored.scale(index), scale, "{format:?} on {isa}: the scale for {amax}");
                let found = code_value(format.code, stored.code(index * block + offset));
                assert_eq!(found.to_bits(), expected.to_bits(), "{format:?} on {isa}: {number} / {scale} gave {found}");
            }
        }
    }
}

#[test]
fn random_numbers_pack_to_the_nearest_codes() {
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    for format in formats() {
        for round in 0..150 {
            let exponent = if round % 3 == 0 { rng.random_range(-149..128) } else { rng.random_range(-16..14) };
            let len = if format.code == Code::E2M1 { 2 * rng.random_range(0..70) } else { rng.random_range(0..140) };
            let mut number = || rng.random_range(-1.0..1.0f64).powi(5) * 2f64.powi(exponent);
            let numbers: Vec<f32> = (0..len).map(|_| number() as f32).collect();
            check_pack(format, &numbers, [16, 32, 2, 6, 50, 128][rng.random_range(0..6)]);
        }
    }
}

#[test]
fn ties_and_their_neighbours_pack_to_the_nearest_codes() {
    for format in formats() {
        let codes = magnitudes(format.code);
        let largest = codes[codes.len() - 1] as f32;
        let ties = codes.windows(2).map(|pair| f64::midpoint(pair[0], pair[1]));
        let points: Vec<f32> = ties.chain(codes.iter().copied()).map(|point| point as f32).collect();
        for scale in [1.0, 0.125, 1.375, 1.0625, 1.1875, 0.8125, 448.0, 500.0] {
            let around = |point: &f32| [(point * scale).next_down(), point * scale, (point * scale).next_up()];
            let groups = points.iter().flat_map(around).flat_map(|near| [near, -near, largest * scale, -0.0]);
            check_pack(format, &groups.collect::<Vec<_>>(), 16);
        }
        check_pack(format, &[0.0, -0.0, f32::MAX, f32::MIN, f32::from_bits(1), 1e-4], 2);
    }
}

#[test]
fn only_groups_that_are_not_finite_unpack_to_nan() {
    for_each_isa(|isa, rng| {
        for format in formats() {
            for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let (mut numbers, place) = ([1.0; 70], rng.random_range(0..70));
                numbers[place] = bad;
                for (index, found) in pack(isa, format, &numbers, 32).unpack(isa).into_iter().enumerate() {
                    assert_eq!(found.is_nan(), index / 32 == place / 32, "{format:?} on {isa}, {bad} at {place}");
                }
            }
        }
    });
}

#[test]
fn any_bytes_unpack_exactly() {
    for_each_isa(|isa, rng| {
        for format in formats() {
            for round in 0..60 {
                let len = if round < 6 { 1 << 14 } else { 2 * rng.random_range(0..150) };
                let mut stored = Stored::random(rng, format, [1, len], [1, [16, 32, 2, 6, 50, 128][round % 6]]);
                rng.fill(&mut stored.codes[..]);
                rng.fill(&mut stored.scales[..]);
                for (index, found) in stored.unpack(isa).into_iter().enumerate() {
                    let expected = stored.get(0, index) as f32;
                    let is_right = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
                    assert!(is_right, "{format:?} on {isa}, {index} of {len}: {found} is not {expected}");
                }
            }
        }
    });
}
