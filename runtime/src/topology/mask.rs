//! Sets of CPUs or of NUMA nodes.

use std::ops::{BitAnd, BitOr};
use std::{array, fmt};

const WORDS: usize = 64;

/// A set of the kernel's numbers for CPUs or nodes, laid out as its system calls take one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mask(pub(crate) [u64; WORDS]);

impl Mask {
    pub(crate) const EMPTY: Self = Self([0; WORDS]);

    /// One more than the largest number that a mask can hold.
    pub(super) const CAPACITY: usize = WORDS * 64;

    /// Reads the kernel's list format, as in `0-3,8`.
    pub(crate) fn parse(list: &str) -> Option<Self> {
        list.trim().split_terminator(',').try_fold(Self::EMPTY, |mask, item| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last && last < Self::CAPACITY).then(|| mask | (first..=last).collect())
        })
    }

    pub(crate) fn contains(&self, number: usize) -> bool {
        self.0.get(number / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::EMPTY
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        (0..Self::CAPACITY).filter(move |&number| self.contains(number))
    }
}

impl FromIterator<usize> for Mask {
    fn from_iter<I: IntoIterator<Item = usize>>(numbers: I) -> Self {
        let mut mask = Self::EMPTY;
        numbers.into_iter().for_each(|number| mask.0[number / 64] |= 1 << (number % 64));
        mask
    }
}

impl BitAnd for Mask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(array::from_fn(|word| self.0[word] & other.0[word]))
    }
}

impl BitOr for Mask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(array::from_fn(|word| self.0[word] | other.0[word]))
    }
}

impl fmt::Debug for Mask {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_and_anything_else_is_refused() {
        let numbers = |list| Mask::parse(list).map(|mask| Vec::from_iter(mask.iter()));
        assert_eq!(numbers("0-2,63-64,4095\n"), Some(vec![0, 1, 2, 63, 64, 4095]));
        assert_eq!(numbers("\n"), Some(Vec::new()));
        for odd in ["3-1", "4096", "0-99999999999999999999", "-1", "1,,2", "ff"] {
            assert_eq!(numbers(odd), None, "{odd}");
        }
    }
}
