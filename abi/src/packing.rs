//! Packings: how the bytes of an encoded matrix are arranged for the kernels that read it.
//!
//! A packing moves bytes and changes no number. Compiled code does not depend on it, so it is chosen when the weights
//! are loaded.

use std::borrow::Cow;

/// An arrangement of the planes of an encoded matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Packing {
    /// Row-major order, as checkpoints have it. Every encoding has kernels for this on every device.
    #[default]
    AsStored,
    /// Rows are interleaved in groups of eight, a [word](PlaneShape::word_bytes) at a time. One vector then holds the
    /// same columns of a whole group, and a matmul needs no sum across lanes. The last group is padded.
    Interleaved8,
    /// Rows are interleaved in groups of sixteen, for vectors of 512 bits.
    Interleaved16,
}

/// The size of one plane of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlaneShape {
    pub rows: usize,
    pub row_bytes: usize,
    /// The bytes of a row that stay together when rows are interleaved: [`Packing::CODE_WORD_BYTES`], or one scale.
    pub word_bytes: usize,
}

impl Packing {
    /// The bytes of codes that fill one lane of a vector.
    pub const CODE_WORD_BYTES: usize = 4;

    pub const ALL: [Self; 3] = [Self::AsStored, Self::Interleaved8, Self::Interleaved16];

    /// The packing whose [groups](Self::group_rows) have `rows` rows.
    ///
    /// # Panics
    /// If there is none.
    pub const fn with_group_rows(rows: usize) -> Self {
        let mut index = 0;
        while Self::ALL[index].group_rows() != rows {
            index += 1;
        }
        Self::ALL[index]
    }

    /// How many rows are interleaved in one group.
    pub const fn group_rows(self) -> usize {
        match self {
            Self::AsStored => 1,
            Self::Interleaved8 => 8,
            Self::Interleaved16 => 16,
        }
    }

    /// The bytes that a plane takes.
    pub fn bytes(self, shape: PlaneShape) -> usize {
        shape.rows.div_ceil(self.group_rows()).saturating_mul(self.group_rows()).saturating_mul(shape.row_bytes)
    }

    /// One row of a plane that is in this packing.
    pub fn row(self, plane: &[u8], shape: PlaneShape, row: usize) -> Cow<'_, [u8]> {
        let (rows, PlaneShape { row_bytes, word_bytes, .. }) = (self.group_rows(), shape);
        let group = &plane[row / rows * rows * row_bytes..][..rows * row_bytes];
        match rows {
            1 => group.into(),
            _ => group.chunks(word_bytes).skip(row % rows).step_by(rows).flatten().copied().collect(),
        }
    }

    /// Rearranges `plane` into this packing, in place. It must hold whole groups of rows, as stored.
    pub fn pack(self, plane: &mut [u8], PlaneShape { row_bytes, word_bytes, .. }: PlaneShape) {
        /// Interleaves one group of rows. The size of a word is a constant, so that moving one compiles to no call.
        fn interleave<const WORD: usize>(from: &[u8], to: &mut [u8], rows: usize) {
            for (row, bytes) in from.chunks(from.len() / rows).enumerate() {
                let places = to.as_chunks_mut::<WORD>().0.iter_mut().skip(row).step_by(rows);
                places.zip(bytes.as_chunks().0).for_each(|(place, word)| *place = *word);
            }
        }
        let (rows, mut copy) = (self.group_rows(), Vec::new());
        for group in plane.chunks_mut(rows * row_bytes).filter(|_| rows > 1) {
            group.clone_into(&mut copy);
            match word_bytes {
                4 => interleave::<4>(&copy, group, rows),
                2 => interleave::<2>(&copy, group, rows),
                1 => interleave::<1>(&copy, group, rows),
                _ => unreachable!("a word fits one lane"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_rows_take_turns_and_read_back() {
        let shape = PlaneShape { rows: 11, row_bytes: 4, word_bytes: 2 };
        let rows: Vec<u8> = (0..Packing::Interleaved8.bytes(shape) as u8).collect();
        let mut plane = rows.clone();
        Packing::Interleaved8.pack(&mut plane, shape);
        assert_eq!((plane.len(), &plane[..6], &plane[16..20]), (64, &[0, 1, 4, 5, 8, 9][..], &[2, 3, 6, 7][..]));
        for row in 0..shape.rows {
            assert_eq!(Packing::Interleaved8.row(&plane, shape, row), Packing::AsStored.row(&rows, shape, row));
        }
    }
}
