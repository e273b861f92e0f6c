use half::{bf16, f16};
use miette::Diagnostic;

use super::*;
use crate::fixtures::weight;

fn values(bytes: &[u8], storage: Storage) -> Vec<f64> {
    match storage {
        Storage::F32 => bytes.as_chunks().0.iter().map(|&bits| f32::from_le_bytes(bits).into()).collect(),
        Storage::F16 => bytes.as_chunks().0.iter().map(|&bits| f16::from_le_bytes(bits).into()).collect(),
        Storage::Bf16 => bytes.as_chunks().0.iter().map(|&bits| bf16::from_le_bytes(bits).into()).collect(),
    }
}

#[test]
fn a_checkpoint_must_match_in_name_shape_and_type() {
    let dir = tempfile::tempdir().unwrap();
    let header = br#"{"w":{"dtype":"BF16","shape":[1,2],"data_offsets":[0,4]}}"#;
    let file = [&(header.len() as u64).to_le_bytes()[..], header, &[1, 2, 3, 4]].concat();
    std::fs::write(dir.path().join("model.safetensors"), file).unwrap();
    let load = |weight| Weights::from_checkpoint(&[weight], Checkpoint::open(dir.path()).unwrap());

    assert_eq!(load(weight("w", Storage::Bf16, &[1, 2])).unwrap().bytes(0), [1, 2, 3, 4]);
    for (weight, expected) in [
        (weight("v", Storage::Bf16, &[1, 2]), "has no tensor `v`"),
        (weight("w", Storage::Bf16, &[2, 1]), "is BF16 [1, 2], but the compiled model needs BF16 [2, 1]"),
        (weight("w", Storage::F16, &[1, 2]), "needs F16 [1, 2]"),
    ] {
        let error = load(weight).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert!(error.help().unwrap().to_string().ends_with("compile again"));
    }
}

#[test]
fn random_weights_keep_activations_near_unit_size() {
    for storage in [Storage::F32, Storage::F16, Storage::Bf16] {
        let weights =
            Weights::random(&[weight("norm", storage, &[33]), weight("m", storage, &[3001, 501])], 1).unwrap();
        let (vector, matrix) = (values(weights.bytes(0), storage), values(weights.bytes(1), storage));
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
    let [a, b] = ["a", "b"].map(|name| weight(name, Storage::F32, &[5, 7]));
    let both = Weights::random(&[a, b.clone()], 1).unwrap();
    let alone = |seed| Weights::random(std::slice::from_ref(&b), seed).unwrap();
    assert_ne!(both.bytes(0), both.bytes(1));
    assert_eq!(both.bytes(1), alone(1).bytes(0));
    assert_ne!(both.bytes(1), alone(2).bytes(0));
}

#[test]
fn random_weights_that_cannot_fit_are_refused() {
    let refusal = |shape| Weights::random(&[weight("w", Storage::F16, shape)], 1).unwrap_err().to_string();
    assert!(refusal(&[10_000_000, 10_000_000]).starts_with("random weights need 200.0 TB of memory"));
    assert!(refusal(&[usize::MAX, usize::MAX]).starts_with("random weights need"));
}
