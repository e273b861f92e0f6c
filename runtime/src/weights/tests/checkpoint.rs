use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use dsc_abi::encoding::{BlockFloat, Code, Scale};
use dsc_abi::executable::{Role, Weight};
use dsc_abi::{Format, Slice};
use dsc_checkpoint::Checkpoint;
use miette::Diagnostic;
use tempfile::TempDir;

use crate::fixtures::{weight, with_role};
use crate::weights::Weights;

const FP4: Format = Format::Encoded(dsc_abi::Encoding::BlockFloat(BlockFloat::MXFP4));

/// FP8 whose scales each serve 32 numbers of so many rows.
fn fp8(rows: usize) -> Format {
    BlockFloat { code: Code::E4M3, scale: Scale::E8M0, rows, columns: 32 }.into()
}

/// A sparse checkpoint of tensors with these names, types, shapes and sizes. Each ends in its number, counting from 1.
fn folder(tensors: &[(&str, &str, [usize; 2], u64)]) -> TempDir {
    let (mut records, mut ends) = (Vec::new(), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let start = ends.last().copied().unwrap_or(0);
        let offsets = [start, start + bytes];
        records.push(format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":{offsets:?}}}"#));
        ends.push(start + bytes);
    }
    let header = format!("{{{}}}", records.join(","));
    let header = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("model.safetensors");
    fs::write(&path, &header).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    for (end, number) in ends.into_iter().zip(1..) {
        file.write_all_at(&[number], header.len() as u64 + end - 1).unwrap();
    }
    dir
}

#[test]
fn a_checkpoint_must_match_in_name_shape_and_type() {
    let dir = folder(&[("w", "BF16", [1, 2], 4), ("signed", "I8", [1, 2], 2), ("unsigned", "U8", [1, 2], 2)]);
    let open = || Checkpoint::open(dir.path()).unwrap();
    let table = [weight("w", Format::Bf16, &[1, 2]), weight("signed", FP4, &[1, 4]), weight("unsigned", FP4, &[1, 4])];
    Weights::check(&table, &open()).unwrap();
    let weights = Weights::from_checkpoint(&table, open(), Vec::new()).unwrap();
    assert_eq!([0, 1, 2].map(|index| weights.bytes(index)), [&[0, 0, 0, 1][..], &[0, 2], &[0, 3]]);

    for (weight, expected) in [
        (weight("v", Format::Bf16, &[1, 2]), "has no tensor `v`"),
        (weight("w", Format::Bf16, &[2, 1]), "is BF16 [1, 2], but the compiled model needs BF16 [2, 1]"),
        (weight("w", Format::F16, &[1, 2]), "needs F16 [1, 2]"),
        (weight("signed", FP4, &[1, 2]), "needs I8 [1, 1] (four-bit [1, 2], two to a byte)"),
        (weight("unsigned", fp8(1), &[1, 2]), "is U8 [1, 2], but the compiled model needs F8_E4M3 [1, 2]"),
    ] {
        let table = [weight];
        let error = Weights::from_checkpoint(&table, open(), Vec::new()).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert!(error.help().unwrap().to_string().ends_with("compile again"));
        assert_eq!(Weights::check(&table, &open()).unwrap_err().to_string(), error.to_string());
    }
}

#[test]
fn a_slice_is_used_in_place_and_may_not_reach_past_its_tensor() {
    let dir = folder(&[("stacked", "BF16", [4, 2], 16)]);
    let load = |first_row, tensor_shape: [usize; 2]| {
        let slice = Some(Slice { tensor_shape: tensor_shape.into(), first_row });
        let table = [Weight { slice, ..weight("stacked", Format::Bf16, &[2, 2]) }];
        Weights::from_checkpoint(&table, Checkpoint::open(dir.path()).unwrap(), Vec::new())
    };
    let weights = load(2, [4, 2]).unwrap();
    assert_eq!(weights.bytes(0).as_ptr_range(), weights.tensor(0)[8..].as_ptr_range());
    for (first_row, tensor_shape, expected) in [
        (3, [4, 2], "`stacked[3]` has 2 rows from row 3 on, which reach past its tensor, [4, 2]"),
        (3, [5, 2], "is BF16 [4, 2], but the compiled model needs BF16 [5, 2]"),
    ] {
        let message = load(first_row, tensor_shape).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn wrong_scales_are_named_with_their_weight() {
    for (dtype, shape, bytes) in [("F8_E8M0", [2, 1], 2), ("F32", [1, 2], 8)] {
        let dir = folder(&[("w", "F8_E4M3", [2, 64], 128), ("s", dtype, shape, bytes)]);
        let table = [weight("w", fp8(2), &[2, 64]), with_role(Role::Scales(0), "s", fp8(2), &[2, 64])];
        let message = Weights::check(&table, &Checkpoint::open(dir.path()).unwrap()).unwrap_err().to_string();
        let expected = format!("holds the scales of `w`, so it should be F8_E8M0 [1, 2], but it is {dtype} {shape:?}");
        assert!(message.starts_with("`s` in ") && message.ends_with(&expected), "{message}");
    }
}

#[test]
fn supplied_weights_come_from_the_caller_alone() {
    let dir = folder(&[("map", "I32", [1, 1], 4)]);
    let open = || Checkpoint::open(dir.path()).unwrap();
    let table = [with_role(Role::Supplied, "map", Format::I32, &[2])];
    Weights::check(&table, &open()).unwrap();
    let load = |name: &str, len| Weights::from_checkpoint(&table, open(), vec![(name.into(), vec![9; len])]);
    assert_eq!(load("map", 8).unwrap().bytes(0), [9; 8]);
    assert!(load("other", 8).unwrap_err().to_string().contains("`map`, which is not part of a checkpoint"));
    assert_eq!(
        load("map", 7).unwrap_err().to_string(),
        "7 bytes were supplied for `map`, but the compiled model needs 8"
    );
}

#[test]
fn a_table_of_a_hundred_gigabytes_is_mapped_for_random_access() {
    const ROWS: usize = 400_000_000;
    let dir = folder(&[
        ("table", "F8_E4M3", [ROWS, 256], ROWS as u64 * 256),
        ("scales", "F8_E8M0", [ROWS, 8], ROWS as u64 * 8),
        ("small", "F8_E4M3", [1 << 12, 256], 1 << 20),
        ("plain", "F8_E4M3", [1 << 23, 256], 1 << 31),
    ]);
    let table = [
        with_role(Role::Table, "table", fp8(1), &[ROWS, 256]),
        with_role(Role::Scales(0), "scales", fp8(1), &[ROWS, 256]),
        with_role(Role::Table, "small", fp8(1), &[1 << 12, 256]),
        weight("plain", fp8(1), &[1 << 23, 256]),
    ];
    let weights = Weights::from_checkpoint(&table, Checkpoint::open(dir.path()).unwrap(), Vec::new()).unwrap();
    let tensors = [0, 1, 2, 3].map(|index| weights.bytes(index));
    assert_eq!(tensors.map(<[u8]>::len), table.each_ref().map(|weight| weight.stored_bytes()));
    weights.advise_random_access_to_tables(|_| true);
    assert_eq!(tensors.map(|bytes| bytes[bytes.len() - 1]), [1, 2, 3, 4]);
    if cfg!(target_os = "linux") {
        assert_eq!(tensors.map(|bytes| is_advised_random(&bytes[bytes.len() / 2])), [true, true, false, false]);
    }
}

fn is_advised_random(byte: &u8) -> bool {
    let holds_byte = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        Some((start?..end?).contains(&std::ptr::from_ref(byte).addr()))
    };
    let mappings = fs::read_to_string("/proc/self/smaps").unwrap();
    let mut lines = mappings.lines().skip_while(|line| holds_byte(line) != Some(true));
    lines.find(|line| line.starts_with("VmFlags:")).unwrap().split(' ').any(|flag| flag == "rr")
}
