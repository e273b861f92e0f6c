//! Opening sound and damaged checkpoints.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use dsc_checkpoint::{Checkpoint, Dtype, INDEX_FILE, SINGLE_FILE, shard_names};
use miette::Diagnostic;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;
use tempfile::TempDir;

/// A safetensors file with this header, and data that counts up from zero.
fn file(header: &str, data_len: usize) -> Vec<u8> {
    let data = (0..data_len).map(|i| i as u8);
    (header.len() as u64).to_le_bytes().into_iter().chain(header.bytes()).chain(data).collect()
}

/// A safetensors file of two-element BF16 tensors.
fn file_of(names: &[impl AsRef<str>]) -> Vec<u8> {
    let record = |i: usize| json!({"dtype": "BF16", "shape": [2], "data_offsets": [4 * i, 4 * i + 4]});
    let header: serde_json::Value = names.iter().enumerate().map(|(i, name)| (name.as_ref(), record(i))).collect();
    file(&header.to_string(), 4 * names.len())
}

fn index(weight_map: serde_json::Value) -> Vec<u8> {
    json!({"metadata": {"total_size": 0}, "weight_map": weight_map}).to_string().into_bytes()
}

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let dir = TempDir::with_prefix("modèle ").unwrap();
    for (name, bytes) in files {
        fs::write(dir.path().join(name), bytes).unwrap();
    }
    dir
}

#[track_caller]
fn check_refused(dir: &Path, expected: &str) {
    let error = Checkpoint::open(dir).unwrap_err();
    let message = error.to_string();
    assert!(message.contains(expected) && message.contains(dir.to_str().unwrap()), "{message}");
    assert!(error.help().is_some());
}

#[test]
fn a_single_file_gives_its_tensors_in_name_order() {
    let header = r#"{"__metadata__": {"format": "pt"},
        "scalar": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
        "matrix": {"dtype": "F16", "shape": [2, 1], "data_offsets": [4, 8]},
        "empty": {"dtype": "BF16", "shape": [0, 7], "data_offsets": [4, 4]},
        "scales": {"dtype": "F8_E8M0", "shape": [3], "data_offsets": [8, 11]},
        "novel": {"dtype": "F3_NEW", "shape": [5], "data_offsets": [11, 13]}}  "#;
    let dir = folder(&[(SINGLE_FILE, &file(header, 13)), ("stray.safetensors", b"junk")]);
    assert!(Checkpoint::is_present(dir.path()));
    let checkpoint = Checkpoint::open(dir.path()).unwrap();
    assert_eq!(checkpoint.dir(), dir.path());

    let listed: Vec<_> = checkpoint.tensors().map(|t| format!("{} {} {:?}", t.name, t.dtype, t.data)).collect();
    let expected = [
        "empty BF16 []",
        "matrix F16 [4, 5, 6, 7]",
        "novel F3_NEW [11, 12]",
        "scalar F32 [0, 1, 2, 3]",
        "scales F8_E8M0 [8, 9, 10]",
    ];
    assert_eq!(listed, expected);
    assert_eq!(checkpoint.require("matrix").unwrap().dtype, &Dtype::F16);
    assert!(checkpoint.get("__metadata__").is_none());

    assert!(
        checkpoint.require("absent").unwrap_err().to_string().ends_with("model.safetensors has no tensor `absent`")
    );
}

#[test]
fn packed_and_integer_types_are_known() {
    let known = [
        ("F8_E4M3", Dtype::F8E4M3, 4),
        ("F8_E8M0", Dtype::F8E8M0, 4),
        ("I8", Dtype::I8, 4),
        ("U8", Dtype::U8, 4),
        ("I32", Dtype::I32, 1),
    ];
    for (name, dtype, len) in known {
        let header = json!({"w": {"dtype": name, "shape": [len], "data_offsets": [0, 4]}});
        let dir = folder(&[(SINGLE_FILE, &file(&header.to_string(), 4))]);
        let checkpoint = Checkpoint::open(dir.path()).unwrap();
        assert_eq!(checkpoint.tensor(checkpoint.find("w").unwrap()).dtype, &dtype);
        assert_eq!(dtype.to_string(), name);
    }
}

#[test]
fn the_index_alone_decides_where_a_tensor_comes_from() {
    let index = ["\u{feff}".as_bytes(), &index(json!({"a": "two", "b": "./one", "c": "one"})), b"\r\n"].concat();
    let dir = folder(&[(INDEX_FILE, &index), ("one", &file_of(&["a", "b", "c", "d"])), ("two", &file_of(&["a"]))]);
    let checkpoint = Checkpoint::open(dir.path()).unwrap();
    let homes: Vec<_> = checkpoint.tensors().map(|t| (t.name, t.file.to_owned())).collect();
    assert_eq!(homes, [("a", "two"), ("b", "one"), ("c", "one")].map(|(name, home)| (name, dir.path().join(home))));
    assert_eq!(shard_names(&dir.path().join(INDEX_FILE)).unwrap(), ["one", "two"]);
}

#[test]
fn links_are_followed_and_broken_ones_named() {
    let cache = folder(&[("blob", &file_of(&["a"]))]);
    let snapshot = cache.path().join("snapshot");
    fs::create_dir(&snapshot).unwrap();
    symlink("../blob", snapshot.join(SINGLE_FILE)).unwrap();
    assert_eq!(Checkpoint::open(&snapshot).unwrap().get("a").unwrap().data, [0, 1, 2, 3]);

    fs::remove_file(cache.path().join("blob")).unwrap();
    check_refused(&snapshot, "is a symbolic link to ../blob, which is missing");
}

#[test]
fn tensors_by_the_hundred_thousand_are_found_from_any_thread() {
    let dir = folder(&[]);
    let mut weight_map = serde_json::Map::new();
    for shard in 0..48 {
        let names: Vec<_> = (0..2000).map(|expert| format!("layers.{shard}.experts.{expert}.weight")).collect();
        fs::write(dir.path().join(shard.to_string()), file_of(&names)).unwrap();
        weight_map.extend(names.into_iter().map(|name| (name, shard.to_string().into())));
    }
    fs::write(dir.path().join(INDEX_FILE), index(weight_map.into())).unwrap();

    let checkpoint = std::sync::Arc::new(Checkpoint::open(dir.path()).unwrap());
    assert_eq!(checkpoint.tensors().count(), 96_000);
    let reader = std::thread::spawn(move || checkpoint.get("layers.47.experts.2.weight").unwrap().data.to_vec());
    assert_eq!(reader.join().unwrap(), [8, 9, 10, 11]);
}

#[test]
fn damaged_files_are_refused() {
    let tensor = |dtype: &str, shape: &[u64], offsets: [u64; 2]| {
        file(&json!({"w": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).to_string(), 4)
    };
    let pair = |second: &str, start: usize| {
        let record = |start: usize| json!({"dtype": "U8", "shape": [2], "data_offsets": [start, start + 2]});
        file(&format!(r#"{{"a": {}, "{second}": {}}}"#, record(0), record(start)), start + 2)
    };
    let cases = [
        (Vec::new(), "is empty"),
        (vec![1, 2, 3], "shorter than a header's 8-byte length"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n".to_vec(), "is a Git LFS pointer"),
        (b"GGUF\x03\0\0\0".to_vec(), "is a GGUF file"),
        (b"PK\x03\x04\0\0\x08\x08".to_vec(), "is a PyTorch pickle file"),
        (vec![0xff; 16], "claims a header of 18446744073709551615 bytes, and the limit is 100 MB"),
        (file("{      }", 0)[..10].to_vec(), "is 6 bytes shorter than its header says"),
        (tensor("U8", &[41_000_004], [0, 41_000_004]), "is 41 MB shorter than its header says"),
        (tensor("U8", &[3], [0, 3]), "is 1 byte longer than its header says"),
        (file("{not json", 0), "is damaged: key must be a string"),
        (file(r#"{"w": {"dtype": "F32"}}"#, 0), "`w`: missing field `shape`"),
        (tensor("F32", &[2], [0, 4]), "`w` has 4 bytes, but F32 [2] takes 8"),
        (tensor("F8_E4M3", &[2], [0, 4]), "`w` has 4 bytes, but F8_E4M3 [2] takes 2"),
        (tensor("F32", &[(1 << 62) + 1], [0, 4]), "takes 18446744073709551620"),
        (tensor("F32", &[1 << 40, 1 << 40], [0, 4]), "whose size overflows"),
        (tensor("F32", &[1], [4, 0]), "impossible offsets [4, 0]"),
        (tensor("F32", &[1], [u64::MAX - 4, u64::MAX]), "impossible offsets"),
        (pair("b", 1), "`a` and `b` overlap"),
        (pair("a", 2), "`a` is listed twice"),
    ];
    for (bytes, expected) in cases {
        check_refused(folder(&[(SINGLE_FILE, &bytes)]).path(), expected);
    }
}

#[test]
fn damaged_indexes_are_refused() {
    let cases = [
        (b"{\"weight_map\": {".to_vec(), "index.json is damaged: EOF"),
        (b"{}".to_vec(), "missing field `weight_map`"),
        (b"\xff\xfe{\0}\0".to_vec(), "UTF-16"),
        (index(json!({})), "`weight_map` is empty"),
        (index(json!({"a": "one", "b": "two"})), "two is missing"),
        (index(json!({"a": "one", "b": "one"})), "one has no tensor `b`, though the index puts it there"),
    ];
    let escapes = ["../one", "x/../../one", "/one", "..\\one", "C:one", "", "."]
        .map(|shard| (index(json!({"a": shard})), "which is not a file inside its folder"));
    for (bytes, expected) in cases.into_iter().chain(escapes) {
        check_refused(folder(&[(INDEX_FILE, &bytes), ("one", &file_of(&["a"]))]).path(), expected);
    }
}

#[test]
fn folders_without_a_checkpoint_say_what_they_hold() {
    for (name, expected) in [
        ("config.json", "has neither model.safetensors nor model.safetensors.index.json"),
        ("model-00001-of-00002.safetensors", "has model-00001-of-00002.safetensors, but neither"),
        ("model-q4.gguf", "has the GGUF models model-q4.gguf"),
        ("pytorch_model.bin", "pytorch_model.bin is a PyTorch pickle file"),
    ] {
        let dir = folder(&[(name, b"x")]);
        assert!(!Checkpoint::is_present(dir.path()));
        check_refused(dir.path(), expected);
        check_refused(&dir.path().join("absent"), "cannot read");
    }
}

#[test]
fn mutated_indexes_give_tensors_from_inside_the_folder_or_an_error() {
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    let dir = folder(&[("one", &file_of(&["a", "b"])), ("two", &file_of(&["c"]))]);
    // The way out of the folder and back in leads to a sound shard.
    let detour = format!("../{}/", dir.path().file_name().unwrap().display());
    let absolute = format!("{}/", dir.path().display());
    let pieces =
        [&detour, &absolute, "./", "/", "\\\\", "\\u0000", "\"", ",", "{", "[", "null", "1e999", "a", "one", " "];
    let sound = index(json!({"a": "one", "b": "one", "c": "two"}));
    let mut opened = 0;
    for _ in 0..2000 {
        let mut bytes = sound.clone();
        for _ in 0..rng.random_range(1..3) {
            let at = rng.random_range(0..bytes.len());
            let end = bytes.len().min(at + [0, 0, 1, 3][rng.random_range(0..4)]);
            bytes.splice(at..end, pieces[rng.random_range(0..pieces.len())].bytes());
        }
        fs::write(dir.path().join(INDEX_FILE), bytes).unwrap();
        let Ok(checkpoint) = Checkpoint::open(dir.path()) else { continue };
        opened += 1;
        for tensor in checkpoint.tensors() {
            assert_eq!(tensor.file, dir.path().join(if tensor.name == "c" { "two" } else { "one" }));
        }
    }
    assert!((1..2000).contains(&opened));
}

#[test]
fn headers_with_extreme_values_give_sound_tensors_or_an_error() {
    let mut rng = ChaCha8Rng::seed_from_u64(3);
    let dir = folder(&[]);
    let numbers = json!([0, 0, 1, 2, 4, 8, -1, 0.5, 1u64 << 32, 1u64 << 63, u64::MAX, null]);
    let mut opened = 0;
    for _ in 0..2000 {
        let mut header = json!({
            "a": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]},
            "b": {"dtype": "BF16", "shape": [4, 0], "data_offsets": [8, 8]},
        });
        for _ in 0..rng.random_range(1..4) {
            let field =
                &mut header[["a", "b"][rng.random_range(0..2)]][["shape", "data_offsets"][rng.random_range(0..2)]];
            field[rng.random_range(0..2)] = numbers[rng.random_range(0..12)].clone();
        }
        fs::write(dir.path().join(SINGLE_FILE), file(&header.to_string(), 8)).unwrap();
        let Ok(checkpoint) = Checkpoint::open(dir.path()) else { continue };
        opened += 1;
        for tensor in checkpoint.tensors() {
            assert_eq!(tensor.data.len() as u128, 2 * tensor.shape.iter().map(|&size| size as u128).product::<u128>());
        }
    }
    assert!((1..2000).contains(&opened));
}

#[test]
fn mutated_files_give_sound_tensors_or_an_error() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let dir = folder(&[]);
    let sound = file_of(&["a", "b", "c"]);
    let mut opened = 0;
    for _ in 0..2000 {
        let mut bytes = sound.clone();
        let at = rng.random_range(0..bytes.len());
        match rng.random_range(0..4) {
            0 => bytes.truncate(at),
            1 => bytes[at] = rng.random(),
            _ => bytes[at] = rng.random_range(b'0'..=b'9'),
        }
        fs::write(dir.path().join(SINGLE_FILE), bytes).unwrap();
        let Ok(checkpoint) = Checkpoint::open(dir.path()) else { continue };
        opened += 1;
        for tensor in checkpoint.tensors().filter(|tensor| *tensor.dtype == Dtype::Bf16) {
            assert_eq!(tensor.data.len(), 2 * tensor.shape.iter().product::<usize>());
        }
    }
    assert!((1..2000).contains(&opened));
}
