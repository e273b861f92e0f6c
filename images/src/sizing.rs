//! Chooses the size at which a vision tower sees an image, and pads the image to that size, which is its canvas.
//!
//! The arithmetic is in f64 and in the order of the model's own preprocessing, since exact arithmetic would give
//! another canvas for some sizes.

use crate::error::Error;
use crate::file::Image;
use crate::resize::{CHANNELS, resize};

/// The colour of a canvas where the image does not cover it.
const GREY: u8 = 127;

/// A vision tower's rule for the size of its input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sizing {
    /// The pixels along a side of a patch. A canvas is whole patches.
    pub patch: usize,
    /// The patches along a side of a cell. A cell takes one token, and so does the end of each row of them.
    pub cell: usize,
    /// The most tokens of an image, with the two that enclose it. It is at least 4.
    pub max_tokens: usize,
    /// The fewest pixels of an image. A smaller one is enlarged.
    pub min_pixels: usize,
    /// The largest ratio of width to height. A wider image is squeezed.
    pub max_aspect: Option<f64>,
}

/// The pixels that a vision tower reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Canvas {
    pub width: usize,
    pub height: usize,
    /// The red, green and blue byte of each pixel, row after row.
    pub rgb: Vec<u8>,
}

impl Sizing {
    /// The width and the height of the canvas for an image of this `size`.
    pub fn canvas_size(self, size: [u32; 2]) -> [usize; 2] {
        let [mut width, mut height] = size.map(f64::from);
        width = self.max_aspect.map_or(width, |aspect| width.min(aspect * height));
        if width * height < self.min_pixels as f64 {
            let growth = (self.min_pixels as f64 / (width * height)).sqrt();
            [width, height] = [width, height].map(|side| (side * growth).trunc());
        }
        let (patch, cell) = (self.patch as f64, self.patch * self.cell);
        let whole = [width, height].map(|side| (side / patch).ceil() as usize * self.patch);
        let ([columns, rows], room) = (whole.map(|side| side.div_ceil(cell)), self.max_tokens - 2);
        if rows * (columns + 1) <= room {
            return whole;
        }
        // These are the columns and rows of cells that have the image's shape and fill the room.
        let ratio = height / width;
        let columns = (room as f64 / ratio + 0.25).sqrt() - 0.5;
        match columns * ratio {
            _ if columns < 1.0 => [cell, cell * (room / 2)],
            ..1.0 => [cell * (room - 1), cell],
            rows => {
                let scale = (columns.floor() * cell as f64 / width).min(rows.floor() * cell as f64 / height);
                [width, height].map(|side| ((side * scale / patch) as usize).max(1) * self.patch)
            }
        }
    }

    /// Decodes `image`, and draws it in the middle of its canvas, as large as it fits.
    pub fn draw(self, image: &Image) -> Result<Canvas, Error> {
        let (pixels, [width, height]) = (image.decode()?, self.canvas_size(image.size()));
        let [inner_width, inner_height] = self.fitted(image.size(), [width, height]);
        let inner = resize(pixels, [inner_width, inner_height]);
        let [left, top] = [width - inner_width, height - inner_height].map(|gap| rounded(gap as f64 / 2.0));
        let mut rgb = vec![GREY; width * height * CHANNELS];
        for (line, drawn) in rgb.chunks_mut(width * CHANNELS).skip(top).zip(inner.chunks(inner_width * CHANNELS)) {
            line[left * CHANNELS..][..drawn.len()].copy_from_slice(drawn);
        }
        Ok(Canvas { width, height, rgb })
    }

    /// The size that an image has on its `canvas`. A side that would round to nothing keeps one pixel.
    fn fitted(self, size: [u32; 2], canvas: [usize; 2]) -> [usize; 2] {
        let ([width, height], [outer_width, outer_height]) = (size.map(f64::from), canvas.map(|side| side as f64));
        let is_squeezed = self.max_aspect.is_some_and(|aspect| width >= aspect * height);
        match (width / height, outer_width / outer_height) {
            (own, outer) if is_squeezed || own == outer => canvas,
            (own, outer) if own > outer => [canvas[0], rounded(height / width * outer_width).max(1)],
            (own, _) => [rounded(own * outer_height).max(1), canvas[1]],
        }
    }
}

fn rounded(length: f64) -> usize {
    length.round_ties_even() as usize
}
