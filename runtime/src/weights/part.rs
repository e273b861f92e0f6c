//! Where in a tensor a rank's part lies.

use crate::abi::GROUP_ROWS;
use crate::executable::{Element, Part, Weight};

/// Runs of bytes at even steps, which count as one sequence.
#[derive(Clone, Copy)]
pub(crate) struct Runs<'a> {
    /// From the start of the first to the end of the tensor.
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
    /// `codes` is the element of the matrix that the valid `weight` is, or scales.
    pub(super) fn of_rank(whole: &'a [u8], weight: &Weight, codes: Element, rank: usize) -> Self {
        let Part::Cut { axis, parts } = weight.part else { return whole.into() };
        let together = if matches!(codes, Element::Q8 | Element::Q4) { GROUP_ROWS } else { 1 };
        let count = weight.shape[..axis].iter().product::<usize>().div_ceil(together);
        let (stride, len) = (whole.len() / count, whole.len() / count / parts);
        Self { bytes: &whole[rank % parts * len..], count, len, stride }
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

    /// Copies the sequence from `start` on.
    pub(crate) fn copy(self, mut start: usize, mut target: &mut [u8]) {
        while !target.is_empty() {
            let (run, within) = (start / self.len, start % self.len);
            let part = target.split_off_mut(..target.len().min(self.len - within)).expect("it is no longer");
            part.copy_from_slice(&self.bytes[run * self.stride + within..][..part.len()]);
            start += part.len();
        }
    }
}

impl Weight {
    pub(crate) fn is_held_by(&self, rank: usize) -> bool {
        !matches!(self.part, Part::Owner(owner) if owner != rank)
    }

    /// The size of what `rank` holds of it.
    pub(crate) fn held_bytes(&self, rank: usize) -> usize {
        match self.part {
            Part::Cut { parts, .. } => self.stored_bytes() / parts,
            _ if self.is_held_by(rank) => self.stored_bytes(),
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::weight;

    #[test]
    fn a_part_is_rows_or_columns_and_interleaved_rows_stay_together() {
        let whole: Vec<u8> = (0..64).collect();
        let part = |axis, codes| {
            let weight = Weight { part: Part::Cut { axis, parts: 2 }, ..weight("w", Element::E4M3, &[16, 4]) };
            Runs::of_rank(&whole, &weight, codes, 3).to_vec()
        };
        assert_eq!(part(0, Element::E4M3), whole[32..]);
        assert_eq!(part(1, Element::E4M3)[..6], [2, 3, 6, 7, 10, 11]);
        assert_eq!(part(1, Element::Q8), [&whole[16..32], &whole[48..]].concat());
    }
}
