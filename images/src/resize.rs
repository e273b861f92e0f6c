//! Bicubic resizing in fixed point, which gives the bytes that Pillow does, since models are trained on those.
//!
//! The resamplers of the `image` crate keep floats between their passes, and so differ by a level here and there.

use image::RgbImage;

pub(crate) const CHANNELS: usize = 3;

/// The fractional bits of a weight.
const PRECISION: u32 = 22;

/// The consecutive samples that one new sample is made of.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

/// The pixels of `image` at this `size`. Rows are resampled first, and then columns.
pub(crate) fn resize(image: RgbImage, [width, height]: [usize; 2]) -> Vec<u8> {
    let [old_width, old_height] = [image.width(), image.height()].map(|side| side as usize);
    let mut bytes = image.into_raw();
    if width != old_width {
        let (all, mut narrowed) = (taps(old_width, width), Vec::with_capacity(width * old_height * CHANNELS));
        for line in bytes.as_chunks::<CHANNELS>().0.chunks(old_width) {
            for Taps { first, weights } in &all {
                let mut sums = [0; CHANNELS];
                weights.iter().zip(&line[*first..]).for_each(|(&weight, pixel)| add(&mut sums, weight, pixel));
                narrowed.extend(sums.map(to_byte));
            }
        }
        bytes = narrowed;
    }
    if height != old_height {
        let (len, mut shortened) = (width * CHANNELS, Vec::with_capacity(width * height * CHANNELS));
        for Taps { first, weights } in taps(old_height, height) {
            let mut sums = vec![0; len];
            weights
                .into_iter()
                .zip(bytes[first * len..].chunks(len))
                .for_each(|(weight, line)| add(&mut sums, weight, line));
            shortened.extend(sums.into_iter().map(to_byte));
        }
        bytes = shortened;
    }
    bytes
}

/// The filter taps of each output sample, when `from` samples become `to`. When the image shrinks, the filter widens to
/// match.
fn taps(from: usize, to: usize) -> Vec<Taps> {
    let step = from as f64 / to as f64;
    let widening = step.max(1.0);
    let of_sample = |sample: usize| {
        let centre = (sample as f64 + 0.5) * step;
        let [first, end] = [-2.0, 2.0].map(|reach| ((centre + reach * widening + 0.5) as usize).min(from));
        let exact = Vec::from_iter((first..end).map(|old| cubic((old as f64 + 0.5 - centre).abs() / widening)));
        let total: f64 = exact.iter().sum();
        let fixed = |weight: &f64| (weight / total * f64::from(1 << PRECISION)).round() as i32;
        Taps { first, weights: exact.iter().map(fixed).collect() }
    };
    (0..to).map(of_sample).collect()
}

/// The Catmull-Rom kernel.
fn cubic(distance: f64) -> f64 {
    match distance {
        ..1.0 => (1.5 * distance - 2.5) * distance * distance + 1.0,
        ..2.0 => -0.5 * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
        _ => 0.0,
    }
}

fn add(sums: &mut [i32], weight: i32, bytes: &[u8]) {
    sums.iter_mut().zip(bytes).for_each(|(sum, &byte)| *sum += weight * i32::from(byte));
}

fn to_byte(sum: i32) -> u8 {
    ((sum + (1 << (PRECISION - 1))) >> PRECISION).clamp(0, 255) as u8
}
