//! Blocks whose values come from elsewhere than our decoders: worked out by hand, or decoded by another library from a
//! released checkpoint.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::*;

fn bytes(buffer: &Value) -> Vec<u8> {
    let hex = buffer["hex"].as_str().unwrap();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

#[test]
fn fp8_blocks_have_the_values_worked_out_by_hand() {
    // These are zero, the subnormals' ends, the least normal number, some others, and the largest. The scale is 2⁹.
    let codes = [
        [0x00, 0x01, 0x04, 0x07, 0x08, 0x0f, 0x20, 0x2a, 0x30, 0x38, 0x39, 0x3f, 0x45, 0x5c, 0x70, 0x7e],
        [0xfe, 0xf1, 0xe6, 0xd3, 0xc0, 0xbc, 0xb8, 0xb5, 0xa8, 0x9d, 0x90, 0x89, 0x88, 0x86, 0x81, 0x80],
    ];
    let values = [
        [0, 1, 4, 7, 8, 15, 64, 160, 256, 512, 576, 960, 1664, 12288, 65536, 229376],
        [-229376, -73728, -28672, -5632, -1024, -768, -512, -416, -128, -52, -16, -9, -8, -6, -1, 0],
    ];
    check_block(FP8, &codes.concat(), &[136], &values.map(|half| half.map(|value: i32| value as f32)).concat());
}

#[test]
fn fp4_blocks_have_the_values_worked_out_by_hand() {
    // Each byte has its first code in the low nibble. The scale is a half.
    let codes = [0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe, 0xef, 0xcd, 0xab, 0x89, 0x67, 0x45, 0x23, 0x01];
    let values = [
        [0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, -0.0, -0.25, -0.5, -0.75, -1.0, -1.5, -2.0, -3.0],
        [-3.0, -2.0, -1.5, -1.0, -0.75, -0.5, -0.25, -0.0, 3.0, 2.0, 1.5, 1.0, 0.75, 0.5, 0.25, 0.0],
    ];
    check_block(FP4, &codes, &[126], &values.concat());
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_blocks_of_a_released_checkpoint_are_reproduced() {
    let public = std::env::var_os("DSC_TEST_PUBLIC").expect("DSC_TEST_PUBLIC must name the released models' folder");
    // A relative path starts from the repository's root.
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(public).join("deepseek-v41");
    let read = |name| {
        let path = folder.join(name);
        let text = fs::read(&path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));
        serde_json::from_slice::<Value>(&text).unwrap()
    };
    let (blocks, decoded) = (read("real_quant_blocks.json"), read("real_quant_blocks_decoded.json"));
    for (index, format) in [FP8, FP4].into_iter().enumerate() {
        let case = &blocks["cases"][index];
        let values = decoded[case["tensor"].as_str().unwrap()]["values"].as_array().unwrap();
        let values = Vec::from_iter(values.iter().map(|value| value.as_f64().unwrap() as f32));
        let [codes, scales] = ["weight", "scale"].map(|name| bytes(&case["buffers"][name]));
        check_block(format, &codes, &scales, &values);
    }
}

/// Asserts that a block of `codes` with its `scales` stands for `values`, on each instruction set.
fn check_block(format: BlockFloat, codes: &[u8], scales: &[u8], values: &[f32]) {
    // Four copies of the block are deep enough for scales to be read four at a time.
    for copies in [1, 4] {
        let (codes, scales, expected) = (codes.repeat(copies), scales.repeat(copies), values.repeat(copies));
        let stored = Stored { format, codes, scales, row_len: expected.len(), block: [1, 32] };
        for_each_isa(|isa, rng| check(isa, rng, &stored, &expected));
    }
}

/// Asserts that unpacking and every matmul read `stored` as `expected`. One-hot inputs pick out single weights.
fn check(isa: Isa, rng: &mut ChaCha8Rng, stored: &Stored, expected: &[f32]) {
    assert_eq!(stored.unpack(isa), expected, "{:?} on {isa}", stored.format);
    for (primitive, storage) in stored.dots() {
        let columns =
            if matches!(primitive, Primitive::DotEncoded(_, EncodedDot::Transposed)) { expected.len() } else { 1 };
        let depth = expected.len() / columns;
        let mut pick = |place| {
            let (mut input, mut output) =
                (Table::blank(rng, storage, 1, depth), Table::blank(rng, Storage::F32, 1, columns));
            for d in 0..depth {
                input.set(0, d, f32::from(d == place));
            }
            stored.dot(Selection::from(isa).resolve(primitive), [0, 0], &mut input, &mut output);
            output.read().concat()
        };
        assert_eq!((0..depth).flat_map(&mut pick).collect::<Vec<_>>(), expected, "{primitive:?} on {isa}");
    }
}
