use half::{bf16, f16};

use crate::abi::LEVELS;
use crate::executable::{Element, Role, Weight};
use crate::fixtures::{weight, with_role};
use crate::weights::Weights;

fn random(table: &[Weight], seed: u64) -> Weights {
    Weights::random(table, seed, Vec::new()).unwrap()
}

fn values(bytes: &[u8], element: Element) -> Vec<f64> {
    let e4m3 = |&code: &u8| {
        let (exponent, mantissa) = (i32::from(code >> 3 & 15), f64::from(code & 7));
        let magnitude = match exponent {
            15 if mantissa == 7.0 => f64::NAN,
            0 => mantissa / 512.0,
            _ => (1.0 + mantissa / 8.0) * 2f64.powi(exponent - 7),
        };
        if code < 128 { magnitude } else { -magnitude }
    };
    let e2m1 =
        |code: u8| [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code as usize & 7] * if code < 8 { 1.0 } else { -1.0 };
    match element {
        Element::F32 => bytes.as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits).into()).collect(),
        Element::F16 => bytes.as_chunks().0.iter().map(|&bits| f16::from_le_bytes(bits).into()).collect(),
        Element::Bf16 => bytes.as_chunks().0.iter().map(|&bits| bf16::from_le_bytes(bits).into()).collect(),
        Element::I64 => bytes.as_chunks().0.iter().map(|&bits| i64::from_le_bytes(bits) as f64).collect(),
        Element::I32 => bytes.as_chunks().0.iter().map(|&bits| i32::from_le_bytes(bits).into()).collect(),
        Element::E4M3 => bytes.iter().map(e4m3).collect(),
        Element::E2M1 => bytes.iter().flat_map(|pair| [pair & 15, pair >> 4].map(e2m1)).collect(),
        Element::E8M0 => bytes.iter().map(|&code| 2f64.powi(i32::from(code) - 127)).collect(),
        Element::Q8 => bytes.iter().map(|code| code.cast_signed().into()).collect(),
        Element::Q4 => {
            bytes.iter().flat_map(|pair| [pair & 15, pair >> 4].map(|code| f64::from(LEVELS[code as usize]))).collect()
        }
    }
}

#[test]
fn random_weights_keep_activations_near_unit_size() {
    for element in [Element::F32, Element::F16, Element::Bf16] {
        let weights = random(&[weight("norm", element, &[33]), weight("m", element, &[3001, 501])], 1);
        let (vector, matrix) = (values(weights.bytes(0), element), values(weights.bytes(1), element));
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
    let [a, b] = ["a", "b"].map(|name| weight(name, Element::F32, &[5, 7]));
    let both = random(&[a, b.clone()], 1);
    let alone = |seed| random(std::slice::from_ref(&b), seed);
    assert_ne!(both.bytes(0), both.bytes(1));
    assert_eq!(both.bytes(1), alone(1).bytes(0));
    assert_ne!(both.bytes(1), alone(2).bytes(0));
}

#[test]
fn random_weights_that_cannot_fit_are_refused() {
    let refusal = |shape| Weights::random(&[weight("w", Element::F16, shape)], 1, Vec::new()).unwrap_err().to_string();
    assert!(refusal(&[10_000_000, 10_000_000]).starts_with("random weights need 200.0 TB of memory"));
    assert!(refusal(&[usize::MAX, usize::MAX]).starts_with("random weights need"));
}

#[test]
fn scaled_weights_have_the_variance_of_plain_ones() {
    let formats = [
        (Element::E4M3, Element::E8M0),
        (Element::E2M1, Element::E8M0),
        (Element::E4M3, Element::F32),
        (Element::Bf16, Element::E8M0),
    ];
    // Between them, the widths ask for scales all through a step of the exponent.
    for ((codes, scales), columns) in
        formats.into_iter().flat_map(|format| [64, 96, 160, 224].map(|columns| (format, columns)))
    {
        let rows = (1 << 20) / columns;
        let table =
            [with_role(Role::Scales(1), "s", scales, &[rows, columns / 32]), weight("w", codes, &[rows, columns])];
        for make in [Weights::random, Weights::random_shared] {
            let weights = make(&table, 1, Vec::new()).unwrap();
            let (scales, codes) = (values(weights.bytes(0), scales), values(weights.bytes(1), codes));
            assert_eq!((codes.len(), scales.len()), (rows * columns, rows * columns / 32));
            let changes = scales.array_windows().filter(|[a, b]| a != b).count();
            assert!(changes > scales.len() * 2 / 5, "{changes}");
            let scaled =
                || codes.iter().enumerate().map(|(index, code)| code * scales[index / 32] * (columns as f64).sqrt());
            let mean = scaled().sum::<f64>() / codes.len() as f64;
            let variance = scaled().map(|value| value * value).sum::<f64>() / codes.len() as f64;
            // Both bounds are over six standard errors.
            assert!(mean.abs() < 0.01 && (variance - 1.0).abs() < 0.05, "{table:?} {mean} {variance}");
        }
    }
}

#[test]
fn supplied_weights_are_kept_or_made_up() {
    let table = ["given", "absent"].map(|name| with_role(Role::Supplied, name, Element::I32, &[50]));
    let weights = Weights::random(&table, 1, vec![("given".into(), vec![7; 200])]).unwrap();
    assert_eq!(weights.bytes(0), [7; 200]);
    let made_up = values(weights.bytes(1), Element::I32);
    assert!(made_up.contains(&0.0) && made_up.contains(&1.0) && made_up.iter().all(|value| [0.0, 1.0].contains(value)));
}

#[test]
fn shared_weights_differ_and_a_terabyte_of_them_fits() {
    let mut table = vec![with_role(Role::Table, "table", Element::E4M3, &[400_000_000, 256])];
    table.push(with_role(Role::Scales(0), "table.scale", Element::E8M0, &[400_000_000, 8]));
    table.extend((0..40_000).map(|expert| weight(&format!("expert{expert}"), Element::E2M1, &[8192, 6144])));
    table.push(weight("norm", Element::F32, &[8]));
    let weights = Weights::random_shared(&table, 1, Vec::new()).unwrap();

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
        assert!(values(row(far), Element::E4M3).iter().filter(|value| value.abs() >= 2.0).count() > 240);
    }
    assert!((100..127).contains(weights.bytes(1).last().unwrap()));
}

#[test]
fn an_inconsistent_table_is_an_error() {
    let error = Weights::random(&[with_role(Role::Scales(3), "s", Element::E8M0, &[1])], 1, Vec::new()).unwrap_err();
    assert!(error.to_string().contains("weight 3 is named"), "{error}");
}
