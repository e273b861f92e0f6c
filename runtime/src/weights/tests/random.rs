use dsc_abi::encoding::{BlockFloat, Code, Scale};
use dsc_abi::executable::{Role, Weight};
use dsc_abi::{Encoding, Format, Packing, TensorView};

use crate::fixtures::{weight, with_role};
use crate::weights::{Random, Weights};

fn random(table: &[Weight], seed: u64) -> Weights {
    Weights::random(table, seed, Vec::new()).unwrap()
}

fn overlapping(table: &[Weight], seed: u64) -> Weights {
    Weights::random_with(table, Random { seed, overlaps: true, ..Random::default() }, Vec::new()).unwrap()
}

fn block_float(code: Code, scale: Scale) -> Format {
    BlockFloat::by_row(code, scale, 32).into()
}

/// The two entries of an encoded matrix.
fn encoded(format: Format, shape: &[usize]) -> [Weight; 2] {
    [weight("w", format, shape), with_role(Role::Scales(0), "s", format, shape)]
}

#[test]
fn random_weights_keep_activations_near_unit_size() {
    for format in [Format::F32, Format::F16, Format::Bf16] {
        let weights = random(&[weight("norm", format, &[33]), weight("m", format, &[3001, 501])], 1);
        let (vector, matrix) = (format.decode(weights.bytes(0)), format.decode(weights.bytes(1)));
        assert_eq!((vector.len(), matrix.len()), (33, 3001 * 501));
        assert!(vector.iter().all(|value| (value - 1.0).abs() < 0.11));
        assert_ne!(matrix[..100], matrix[1 << 20..][..100]);
        // Both bounds are over ten standard errors.
        let mean = matrix.iter().sum::<f64>() / matrix.len() as f64;
        let variance = matrix.iter().map(|value| value * value).sum::<f64>() / matrix.len() as f64;
        assert!(mean.abs() < 5e-4 && (variance * 501.0 - 1.0).abs() < 0.01, "{mean} {variance}");
    }
}

#[test]
fn random_weights_depend_on_seed_and_name_alone() {
    let [a, b] = ["a", "b"].map(|name| weight(name, Format::F32, &[5, 7]));
    let both = random(&[a, b.clone()], 1);
    let alone = |seed| random(std::slice::from_ref(&b), seed);
    assert_ne!(both.bytes(0), both.bytes(1));
    assert_eq!(both.bytes(1), alone(1).bytes(0));
    assert_ne!(both.bytes(1), alone(2).bytes(0));
}

#[test]
fn random_weights_that_cannot_fit_are_refused() {
    let refusal = |shape| Weights::random(&[weight("w", Format::F16, shape)], 1, Vec::new()).unwrap_err().to_string();
    assert!(refusal(&[10_000_000, 10_000_000]).starts_with("random weights need 200.0 TB of memory"));
    assert!(refusal(&[usize::MAX, usize::MAX]).starts_with("random weights need"));
}

#[test]
fn encoded_weights_have_the_variance_of_plain_ones() {
    let formats = [
        block_float(Code::E4M3, Scale::E8M0),
        block_float(Code::E2M1, Scale::E8M0),
        block_float(Code::E4M3, Scale::F32),
        Format::Encoded(Encoding::Q8),
        Format::Encoded(Encoding::Q4),
    ];
    // Between them, the widths ask for scales all through a step of the exponent.
    for (format, columns) in formats.into_iter().flat_map(|format| [64, 96, 160, 224].map(|columns| (format, columns)))
    {
        let shape = [(1 << 20) / columns, columns];
        let table = encoded(format, &shape);
        for weights in [random(&table, 1), overlapping(&table, 1)] {
            let scales = Vec::from_iter(weights.bytes(1).chunks(table[1].plane_shape().word_bytes));
            let changes = scales.array_windows().filter(|[a, b]| a != b).count();
            assert!(changes > scales.len() * 2 / 5, "{changes}");
            let matrix = TensorView::new(format, &shape, weights.plane(0), weights.plane(1));
            let numbers = matrix.numbers(0, matrix.elements());
            let scaled = || numbers.iter().map(|number| number * (columns as f64).sqrt());
            let mean = scaled().sum::<f64>() / numbers.len() as f64;
            let variance = scaled().map(|value| value * value).sum::<f64>() / numbers.len() as f64;
            // Both bounds are over six standard errors. The levels of q4 have a mean of their own.
            let is_centred = mean.abs() < 0.01 || format == Format::Encoded(Encoding::Q4);
            assert!(is_centred && (variance - 1.0).abs() < 0.05, "{table:?} {mean} {variance}");
        }
    }
}

#[test]
fn random_weights_are_the_same_numbers_in_every_packing() {
    let (format, shape) = (Format::Encoded(Encoding::Q4), [37, 96]);
    let numbers = Packing::ALL.map(|packing| {
        let random = Random { packings: [(Encoding::Q4, packing)].into_iter().collect(), ..Random::default() };
        let weights = Weights::random_with(&encoded(format, &shape), random, Vec::new()).unwrap();
        TensorView::new(format, &shape, weights.plane(0), weights.plane(1)).numbers(0, 37 * 96)
    });
    assert!(numbers.iter().all(|other| *other == numbers[0]));
}

#[test]
fn supplied_weights_are_kept_or_made_up() {
    let table = ["given", "absent"].map(|name| with_role(Role::Supplied, name, Format::I32, &[50]));
    let weights = Weights::random(&table, 1, vec![("given".into(), vec![7; 200])]).unwrap();
    assert_eq!(weights.bytes(0), [7; 200]);
    let made_up = Format::I32.decode(weights.bytes(1));
    assert!(made_up.contains(&0.0) && made_up.contains(&1.0) && made_up.iter().all(|value| [0.0, 1.0].contains(value)));
}

#[test]
fn shared_weights_differ_and_a_terabyte_of_them_fits() {
    let [fp8, fp4] = [Code::E4M3, Code::E2M1].map(|code| block_float(code, Scale::E8M0));
    let mut table = vec![with_role(Role::Table, "table", fp8, &[400_000_000, 256])];
    table.push(with_role(Role::Scales(0), "table.scale", fp8, &[400_000_000, 256]));
    table.extend((0..40_000).map(|expert| weight(&format!("expert{expert}"), fp4, &[8192, 6144])));
    table.push(weight("norm", Format::F32, &[8]));
    let weights = overlapping(&table, 1);

    let all = || (0..table.len()).map(|index| weights.bytes(index));
    assert!(
        all()
            .zip(&table)
            .all(|(bytes, weight)| bytes.len() == weight.stored_bytes() && bytes.as_ptr().addr().is_multiple_of(8))
    );
    assert_eq!(all().map(|bytes| &bytes[..32]).collect::<std::collections::HashSet<_>>().len(), table.len());
    assert_eq!(weights.bytes(table.len() - 1), random(&table[table.len() - 1..], 1).bytes(0));
    let row = |row: usize| &weights.bytes(0)[row * 256..][..256];
    for far in [1 << 23, 1 << 24, 1 << 28, 399_999_999] {
        assert_ne!(row(far), row(far % (1 << 23)));
        assert!(
            fp8.encoding()
                .unwrap()
                .decode_row(row(far), &[127; 8], 256)
                .iter()
                .filter(|value| value.abs() >= 2.0)
                .count()
                > 240
        );
    }
    assert!((100..127).contains(weights.bytes(1).last().unwrap()));
}

#[test]
fn an_inconsistent_table_is_an_error() {
    let error = Weights::random(&[with_role(Role::Scales(3), "s", Format::F32, &[1])], 1, Vec::new()).unwrap_err();
    assert!(error.to_string().contains("weight 3 is named"), "{error}");
}
