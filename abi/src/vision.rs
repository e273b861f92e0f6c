//! The protocol of a vision tower: what its entry point is given, and how its results enter the main model.
//!
//! An image is cut into square **patches**, which are the tokens of [`Entry::Vision`](crate::Entry::Vision). Squares of
//! patches form **cells**, which are its outputs. In a prompt, the image is a **span** of positions: a start marker,
//! each row of cells followed by a newline marker, and an end marker.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Format, Limits, TokenDim};

/// The colour channels of a pixel.
pub const CHANNELS: usize = 3;

/// How many of the largest images an engine keeps the embeddings of, for each sequence in flight.
const KEPT_IMAGES: usize = 2;

/// The sizes that running a vision tower depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VisionTower {
    /// The pixels along a side of a patch.
    pub patch: usize,
    /// The patches along a side of a cell.
    pub cell: usize,
    /// The most cells of one image.
    pub max_cells: usize,
    /// The numbers in a cell's embedding.
    pub width: usize,
}

/// A tensor that the runtime hands to a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Input {
    /// The bytes of each patch's pixels as numbers, by channel, row and column. Patches are in reading order.
    Pixels,
    /// Each patch's row and column.
    Coordinates,
    /// The indices of each cell's patches, in reading order. Past an edge of the image they are -1.
    Members,
    /// The main model's input: the embedding at each position that is a [`Slot::Cell`]. Other rows are undefined.
    Embeddings,
}

/// What a position of a span holds. Kernels see it as the token whose id is the vocabulary's size plus this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Cell,
    Start,
    Newline,
    End,
}

/// The rows and columns of an image's patches or cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

/// Sizes saturate, so that those of a damaged artifact are refused instead of overflowing.
impl VisionTower {
    /// The limits of a step of the tower, which takes one whole image.
    pub fn limits(self) -> Limits {
        let patches = self.max_cells.saturating_mul(self.cell.saturating_pow(2));
        Limits { max_context: patches, max_batch: 1, max_rows: patches, max_outputs: self.max_cells }
    }

    /// The cells that cover these `patches`.
    pub fn cells(self, patches: Grid) -> Grid {
        Grid { rows: patches.rows.div_ceil(self.cell), columns: patches.columns.div_ceil(self.cell) }
    }

    /// The token dimension of `input`, its format, and the length of each of its rows.
    pub fn layout(self, input: Input) -> (TokenDim, Format, usize) {
        match input {
            Input::Pixels => (TokenDim::Tokens, Format::Bf16, self.patch.saturating_pow(2).saturating_mul(CHANNELS)),
            Input::Coordinates => (TokenDim::Tokens, Format::F32, 2),
            Input::Members => (TokenDim::Outputs, Format::I32, self.cell.saturating_pow(2)),
            Input::Embeddings => (TokenDim::Tokens, Format::F32, self.width),
        }
    }

    /// The host memory for the embeddings of recent images, in a session with these `limits`.
    pub fn kept_bytes(self, limits: Limits) -> usize {
        [KEPT_IMAGES, limits.max_batch, self.max_cells, self.width]
            .into_iter()
            .fold(size_of::<f32>(), usize::saturating_mul)
    }
}

impl Input {
    pub const ALL: [Self; 4] = [Self::Pixels, Self::Coordinates, Self::Members, Self::Embeddings];

    pub fn name(self) -> &'static str {
        match self {
            Self::Pixels => "pixels",
            Self::Coordinates => "coordinates",
            Self::Members => "members",
            Self::Embeddings => "embeddings",
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Grid {
    pub fn count(self) -> usize {
        self.rows * self.columns
    }

    /// The positions that an image with these cells takes in a prompt.
    pub fn span_len(self) -> usize {
        self.rows * (self.columns + 1) + 2
    }

    /// What each position of the span holds.
    pub fn slots(self) -> impl Iterator<Item = Slot> {
        let row = std::iter::repeat_n(Slot::Cell, self.columns).chain([Slot::Newline]);
        [Slot::Start].into_iter().chain(std::iter::repeat_n(row, self.rows).flatten()).chain([Slot::End])
    }
}

impl Slot {
    /// The token id under which kernels see this slot, in a model with `vocabulary` tokens.
    pub fn token(self, vocabulary: usize) -> u32 {
        vocabulary as u32 + self as u32
    }
}
