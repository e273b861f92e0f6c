//! Files as cameras and programs save them, and files that cannot be used.

use std::fs;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dsc_images::{Canvas, Error, Image, Problem, Sizing, from_data_url};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// This leaves a small image as it is.
const UNCHANGED: Sizing = Sizing { patch: 1, cell: 1, max_tokens: 1000, min_pixels: 0, max_aspect: None };

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/images")
}

fn files() -> Vec<PathBuf> {
    let mut files = Vec::from_iter(fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path()));
    files.retain(|file| file.extension().unwrap() != "rgb");
    files.sort();
    assert_eq!(files.len(), 22);
    files
}

fn drawn(bytes: &[u8]) -> Result<Canvas, Error> {
    UNCHANGED.draw(&Image::from_bytes("cat", bytes)?)
}

#[test]
fn every_kind_of_file_gives_the_pixels_that_its_owner_sees() {
    for file in files() {
        let (canvas, name) = (drawn(&fs::read(&file).unwrap()).unwrap(), file.file_name().unwrap().to_str().unwrap());
        let expected = fs::read(file.with_extension("rgb")).unwrap();
        let is_on_its_side =
            ["5", "6", "7", "8", "jpeg", "webp"].iter().any(|it| name.starts_with(&format!("turned-{it}")));
        assert_eq!([canvas.width, canvas.height], if is_on_its_side { [16, 24] } else { [24, 16] }, "{name}");
        // The JPEG standard leaves the rounding of its transform and the upsampling of colour to the decoder.
        let allowed = if name.ends_with(".jpg") { 3 } else { 0 };
        let error = canvas.rgb.iter().zip(&expected).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
        assert!(canvas.rgb.len() == expected.len() && error <= allowed, "{name} is off by {error}");
    }
}

#[test]
fn a_data_url_is_read_whatever_type_it_states_and_no_other_url_is() {
    let bytes = fs::read(folder().join("baseline.jpg")).unwrap();
    let (text, expected) = (BASE64_STANDARD.encode(&bytes), Image::from_bytes("cat", bytes).unwrap());
    let (head, tail) = text.split_at(76);
    for url in [
        format!("data:image/png;base64,{text}"),
        format!("DATA:;base64,{}", text.trim_end_matches('=')),
        format!("data:application/octet-stream;base64,{head}\r\n{tail}\n"),
    ] {
        assert_eq!(from_data_url("cat", &url).unwrap(), expected);
    }
    for url in ["https://example.com/a,b.png", "file:///cat.png", "cat.png", "", "data:"] {
        assert!(matches!(from_data_url("cat", url).unwrap_err().problem, Problem::Url | Problem::NotData), "{url}");
    }
    assert!(matches!(from_data_url("cat", "data:,<svg/>").unwrap_err().problem, Problem::NotBase64(_)));
}

#[test]
fn another_format_is_refused_by_name() {
    for bytes in [&b""[..], b"BM\0\0\0\0", b"II*\0", b"<svg/>", b"\0\0\0\x18ftypheic"] {
        assert_eq!(drawn(bytes).unwrap_err().to_string(), "the image cat is not a PNG, JPEG, WebP or GIF file");
    }
}

#[test]
fn a_file_that_is_cut_off_is_refused_unless_all_its_pixels_are_there() {
    for file in files() {
        let bytes = fs::read(&file).unwrap();
        let whole = drawn(&bytes).unwrap();
        for len in 0..bytes.len() {
            assert!(drawn(&bytes[..len]).ok().is_none_or(|canvas| canvas == whole), "{file:?} cut to {len} bytes");
        }
    }
}

#[test]
fn damage_never_panics() {
    let (mut random, mut refused) = (ChaCha8Rng::seed_from_u64(1), 0);
    for file in files() {
        for _ in 0..50 {
            let mut bytes = fs::read(&file).unwrap();
            let at = random.random_range(0..bytes.len());
            bytes[at] ^= 1 << random.random_range(0..8);
            refused += usize::from(drawn(&bytes).is_err());
        }
    }
    assert!(refused > 200, "{refused}");
}

#[test]
fn too_many_pixels_are_refused_from_the_header() {
    let mut bytes = fs::read(folder().join("animated-gif.gif")).unwrap();
    bytes[6..10].fill(0xFF);
    let error = Image::from_bytes("cat", bytes).unwrap_err();
    assert!(matches!(error.problem, Problem::TooManyPixels { width: 65535, height: 65535 }), "{error}");
}
