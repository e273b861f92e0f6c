//! The weight table: the tensors that kernels read, and what each rank holds of them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::encoding::Plane;
use crate::{Dtype, Format, Packing, PlaneShape, Slice, reference};

/// One plane of a weight. An encoded matrix with a plane of scales has two entries, which differ only in name and role.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weight {
    /// The name of the checkpoint's tensor that holds the plane.
    pub name: String,
    /// The rows of that tensor that make up the plane, unless it is all of them.
    pub slice: Option<Slice>,
    pub format: Format,
    /// The shape in numbers, before it is cut among ranks.
    pub shape: Vec<usize>,
    pub role: Role,
    pub part: Part,
}

/// The shard of a weight that each rank holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    Whole,
    /// The weight is cut into `parts` along `axis`, and rank `r` holds the part `r % parts`.
    Cut {
        axis: usize,
        parts: usize,
    },
    /// Only this rank holds the weight. The other ranks' stacks omit it, and those ranks run no plan that names it.
    Owner(usize),
    /// Each rank is supplied with its own rank number, as an i32.
    Number,
}

/// Where a weight comes from and how it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Plain,
    /// A lookup table, whose rows tokens choose, so most of it may never be read.
    Table,
    /// The scales of the weight with this index.
    Scales(usize),
    /// A tensor that is not in the checkpoint. Whoever binds the weights gives its bytes.
    Supplied,
}

/// These methods expect an entry of a [valid](super::validate_weights) table. Sizes saturate.
impl Weight {
    /// A name that tells this weight from the other slices of its tensor.
    pub fn label(&self) -> String {
        reference::label(&self.name, self.slice.as_ref())
    }

    /// The size of the weight's plane, before that is cut among ranks.
    pub fn plane_shape(&self) -> PlaneShape {
        self.plane_shape_for(&self.shape)
    }

    /// The weight's size as a checkpoint stores it. A packing may pad that to a whole group of rows.
    pub fn stored_bytes(&self) -> usize {
        Packing::AsStored.bytes(self.plane_shape())
    }

    pub fn is_held_by(&self, rank: usize) -> bool {
        !matches!(self.part, Part::Owner(owner) if owner != rank)
    }

    /// The size of the part of the weight that `rank` holds.
    pub fn held_bytes(&self, rank: usize) -> usize {
        match self.part {
            Part::Cut { parts, .. } => self.stored_bytes() / parts,
            _ if self.is_held_by(rank) => self.stored_bytes(),
            _ => 0,
        }
    }

    /// The types that a file may declare for its tensor. dsc writes the first.
    pub fn dtypes(&self) -> Vec<Dtype> {
        self.plane().map_or_else(|| Vec::from_iter(self.format.dtype()), |(plane, _)| plane.dtypes.to_vec())
    }

    /// The shape that a file declares for the weight's tensor. An interleaved packing has a shape of its own,
    /// `[groups, words, rows in a group, elements in a word]`, so a file says which packing it is in.
    pub fn tensor_shape(&self, packing: Packing) -> Vec<usize> {
        let mut shape = self.slice.as_ref().map_or(&self.shape, |slice| &slice.tensor_shape).clone();
        let (Some((plane, _)), [.., height, width]) = (self.plane(), &mut shape[..]) else { return shape };
        let PlaneShape { rows, row_bytes, word_bytes } = self.plane_shape_for(&[*height, *width]);
        let element_bytes = plane.dtypes[0].bytes().expect("encodings use known types");
        (*height, *width) = (rows, row_bytes / element_bytes);
        match packing.group_rows() {
            1 => shape,
            group => vec![rows.div_ceil(group), row_bytes / word_bytes, group, word_bytes / element_bytes],
        }
    }

    /// The weight's range of bytes within its tensor, if it is a slice. A slice is never repacked.
    pub fn span(&self) -> Option<Range<usize>> {
        let first_row = self.slice.as_ref()?.first_block_row(self.plane().map_or(1, |(_, block_rows)| block_rows));
        let start = first_row.saturating_mul(self.plane_shape().row_bytes);
        Some(start..start.saturating_add(self.stored_bytes()))
    }

    /// The plane of an encoded weight, and how many rows of the matrix one row of that plane serves.
    fn plane(&self) -> Option<(Plane, usize)> {
        let geometry = self.format.encoding()?.geometry();
        match self.role {
            Role::Scales(_) => Some((geometry.scales?, geometry.block_rows)),
            Role::Plain | Role::Table | Role::Supplied => Some((geometry.codes, 1)),
        }
    }

    fn plane_shape_for(&self, shape: &[usize]) -> PlaneShape {
        let (&len, leading) = shape.split_last().unwrap_or((&1, &[]));
        let (rows, bytes) = (leading.iter().copied().fold(1, usize::saturating_mul), self.format.bytes());
        match (self.format.encoding().map(|encoding| encoding.geometry()), self.role) {
            (None, _) => PlaneShape { rows, row_bytes: len.saturating_mul(bytes), word_bytes: bytes },
            (Some(geometry), Role::Scales(_)) => geometry.scale_plane(rows, len).expect("the table is valid"),
            (Some(geometry), Role::Plain | Role::Table | Role::Supplied) => geometry.code_plane(rows, len),
        }
    }
}
