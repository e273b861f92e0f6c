//! Images as the runtime knows them: pixels for the vision tower, and embeddings for the main model.

use std::sync::Arc;

use dsc_abi::vision::{CHANNELS, Grid, Input, VisionTower};

use crate::error::{Error, Result};

/// An image whose sides are whole patches.
#[derive(Clone, Copy, Debug)]
pub struct Pixels<'a> {
    pub width: usize,
    pub height: usize,
    /// The red, green and blue byte of each pixel, row after row.
    pub rgb: &'a [u8],
}

/// The vision tower's output for one image.
#[derive(Clone, Debug, PartialEq)]
pub struct Embeddings {
    pub cells: Grid,
    /// The embedding of each cell, in reading order.
    pub numbers: Vec<f32>,
}

/// An image's place in a sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// The position of the image's start marker.
    pub start: usize,
    pub embeddings: Arc<Embeddings>,
}

impl Span {
    /// The position after the image's end marker.
    pub fn end(&self) -> usize {
        self.start + self.embeddings.cells.span_len()
    }
}

impl Pixels<'_> {
    /// The image's grid of patches. It fails if the image does not suit `tower`.
    pub(crate) fn patches(self, tower: VisionTower) -> Result<Grid> {
        let Self { width, height, rgb } = self;
        let patches = Grid { rows: height / tower.patch, columns: width / tower.patch };
        let is_whole = width.is_multiple_of(tower.patch) && height.is_multiple_of(tower.patch);
        let has_bytes = rgb.len() == width.saturating_mul(height).saturating_mul(CHANNELS);
        match is_whole && has_bytes && (1..=tower.max_cells).contains(&tower.cells(patches).count()) {
            true => Ok(patches),
            false => Err(Error::UnfitImage { width, height }),
        }
    }

    /// The bytes of each of the tower's inputs, for an image with these `patches`.
    pub(crate) fn inputs(self, tower: VisionTower, patches: Grid) -> [(Input, Vec<u8>); 3] {
        let (side, cell) = (tower.patch, tower.cell);
        let mut pixels = Vec::with_capacity(2 * self.rgb.len());
        for (row, column) in reading_order(patches) {
            for (channel, y) in reading_order(Grid { rows: CHANNELS, columns: side }) {
                let line = &self.rgb[((row * side + y) * self.width + column * side) * CHANNELS..][..side * CHANNELS];
                let bytes = line[channel..].iter().step_by(CHANNELS);
                pixels.extend(bytes.flat_map(|&byte| half::bf16::from(byte).to_le_bytes()));
            }
        }
        let coordinates = reading_order(patches).flat_map(|(row, column)| [row as f32, column as f32]);
        let members = reading_order(tower.cells(patches)).flat_map(|(row, column)| {
            reading_order(Grid { rows: cell, columns: cell }).map(move |(y, x)| {
                let (y, x) = (row * cell + y, column * cell + x);
                if y < patches.rows && x < patches.columns { (y * patches.columns + x) as i32 } else { -1 }
            })
        });
        [
            (Input::Pixels, pixels),
            (Input::Coordinates, coordinates.flat_map(f32::to_le_bytes).collect()),
            (Input::Members, members.flat_map(i32::to_le_bytes).collect()),
        ]
    }
}

fn reading_order(grid: Grid) -> impl Iterator<Item = (usize, usize)> {
    (0..grid.rows).flat_map(move |row| (0..grid.columns).map(move |column| (row, column)))
}
