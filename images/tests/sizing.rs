//! The canvas that an image gets.

use std::io::Cursor;

use dsc_images::{Image, MAX_SIDE, Sizing};
use image::{ImageFormat, Rgb, RgbImage};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const V41: Sizing = Sizing { patch: 14, cell: 3, max_tokens: 1024, min_pixels: 295936, max_aspect: None };

#[test]
fn screens_get_the_sizes_that_the_rounding_of_the_reference_gives() {
    assert_eq!(V41.canvas_size([1920, 1080]), [1708, 966]);
    assert_eq!(V41.canvas_size([2560, 1440]), [1708, 952]);
}

#[test]
fn every_canvas_is_whole_patches_within_the_tokens() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for _ in 0..100_000 {
        let size = [(); 2].map(|()| (random.random_range(0..MAX_SIDE) >> random.random_range(0..=20)) + 1);
        let max_aspect = random.random_bool(0.3).then(|| random.random_range(1.0..20.0));
        let sizing = Sizing { max_tokens: random.random_range(4..2000), max_aspect, ..V41 };
        let canvas = sizing.canvas_size(size);
        let [columns, rows] = canvas.map(|side| side.div_ceil(42));
        let fits = rows * (columns + 1) + 2 <= sizing.max_tokens;
        assert!(fits && canvas.iter().all(|side| *side > 0 && side % 14 == 0), "{size:?} {sizing:?} {canvas:?}");
    }
}

#[test]
fn an_image_that_is_one_pixel_wide_or_high_is_drawn() {
    for (width, height) in [(1, 1), (1, 100_000), (100_000, 1), (1, 7)] {
        let mut file = Cursor::new(Vec::new());
        RgbImage::from_pixel(width, height, Rgb([1, 2, 3])).write_to(&mut file, ImageFormat::Png).unwrap();
        let canvas = V41.draw(&Image::from_bytes("line", file.into_inner()).unwrap()).unwrap();
        assert!(canvas.rgb.chunks(3).any(|pixel| pixel == [1, 2, 3]), "{width} x {height}");
    }
}
