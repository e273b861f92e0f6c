//! Finds a rank's shard within a tensor, and copies it out where it cannot be used in place.

use dsc_abi::executable::{Part, Weight};
use dsc_abi::{Packing, PlaneShape};

/// A strided view: `count` runs of `len` bytes, `stride` apart, which are read as one sequence.
#[derive(Clone, Copy)]
pub(crate) struct Runs<'a> {
    /// The bytes from the start of the first run to the end of the tensor.
    bytes: &'a [u8],
    count: usize,
    len: usize,
    stride: usize,
}

impl<'a> From<&'a [u8]> for Runs<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self { bytes, count: 1, len: bytes.len(), stride: bytes.len() }
    }
}

impl<'a> Runs<'a> {
    /// A rank's shard of a valid `weight`, or `None` if the cut divides a group of rows that `packing` keeps together.
    pub(super) fn of_rank(whole: &'a [u8], weight: &Weight, packing: Packing, rank: usize) -> Option<Self> {
        let Part::Cut { axis, parts } = weight.part else { return Some(whole.into()) };
        let (rows, group) = (weight.plane_shape().rows, packing.group_rows());
        let count = match (axis, weight.format.is_encoded()) {
            (0, true) if parts > 1 && !rows.is_multiple_of(parts * group) => return None,
            (1, true) => rows.div_ceil(group),
            _ => weight.shape[..axis].iter().product(),
        };
        let (stride, len) = (whole.len() / count, whole.len() / count / parts);
        Some(Self { bytes: &whole[rank % parts * len..], count, len, stride })
    }

    pub(crate) fn len(self) -> usize {
        self.count * self.len
    }

    pub(super) fn as_slice(self) -> Option<&'a [u8]> {
        (self.count == 1).then(|| &self.bytes[..self.len])
    }

    pub(super) fn to_vec(self) -> Vec<u8> {
        let mut all = vec![0; self.len()];
        self.copy(0, &mut all);
        all
    }

    /// Fills `target` with the view's bytes from offset `start` on.
    pub(crate) fn copy(self, mut start: usize, mut target: &mut [u8]) {
        while !target.is_empty() {
            let (run, within) = (start / self.len, start % self.len);
            let part = target.split_off_mut(..target.len().min(self.len - within)).expect("it is no longer");
            part.copy_from_slice(&self.bytes[run * self.stride + within..][..part.len()]);
            start += part.len();
        }
    }
}

/// Copies a rank's shard of a valid `weight` from one packing into another.
pub(super) fn repacked(whole: &[u8], weight: &Weight, [from, to]: [Packing; 2], rank: usize) -> Vec<u8> {
    let shape = weight.plane_shape();
    let mut parts = [1, 1];
    if let Part::Cut { axis, parts: count } = weight.part {
        parts[axis] = count;
    }
    let part = PlaneShape { rows: shape.rows / parts[0], row_bytes: shape.row_bytes / parts[1], ..shape };
    let (first_row, first_byte) = (rank % parts[0] * part.rows, rank % parts[1] * part.row_bytes);
    let mut bytes = vec![0; to.bytes(part)];
    for (row, target) in (first_row..first_row + part.rows).zip(bytes.chunks_mut(part.row_bytes)) {
        target.copy_from_slice(&from.row(whole, shape, row)[first_byte..][..part.row_bytes]);
    }
    to.pack(&mut bytes, part);
    bytes
}

#[cfg(test)]
mod tests {
    use dsc_abi::{Encoding, Format};

    use super::*;
    use crate::fixtures::weight;

    #[test]
    fn a_part_is_the_same_rows_or_columns_in_every_packing() {
        for (rows, axis) in [(64, 0), (64, 1), (22, 0), (22, 1)] {
            let whole = weight("w", Format::Encoded(Encoding::Q8), &[rows, 64]);
            let cut = Weight { part: Part::Cut { axis, parts: 2 }, ..whole.clone() };
            let stored: Vec<u8> = (0..rows * 64).map(|byte| (byte % 251) as u8).collect();
            let expected = match axis {
                0 => stored[rows * 32..].to_vec(),
                _ => stored.chunks(64).flat_map(|row| &row[32..]).copied().collect(),
            };
            for packing in Packing::ALL {
                let packed = repacked(&stored, &whole, [Packing::AsStored, packing], 0);
                assert_eq!(repacked(&packed, &cut, [packing, Packing::AsStored], 3), expected);
                let in_place = Runs::of_rank(&packed, &cut, packing, 3).map(Runs::to_vec);
                assert_eq!(in_place.is_none(), (rows, axis) == (22, 0) && packing != Packing::AsStored);
                assert!(in_place.is_none_or(|bytes| bytes == repacked(&packed, &cut, [packing; 2], 3)));
            }
        }
    }
}
