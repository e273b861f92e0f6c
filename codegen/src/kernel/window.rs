//! Strided windows of memory. The tensor IR's views become arithmetic on these, so the kernel IR has none.

use dsc_ir::{Format, View};

use super::{Index, StageId};

/// The base from which an address counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    Param(usize),
    Stage(StageId),
    /// One matrix of a stack. The parameter points to a table of addresses, and the index picks one.
    Stacked(usize, Box<Index>),
}

/// Where a number lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) memory: Memory,
    pub(crate) format: Format,
    /// The offset from the start of `memory`: in numbers, or in bytes if those are encoded.
    pub(crate) offset: Index,
}

/// A tensor in memory, whose first number lies at `address`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) address: Address,
    pub(crate) shape: Vec<usize>,
    /// The stride of each axis, in numbers. A stride of zero repeats the same numbers along its axis.
    pub(crate) strides: Vec<usize>,
}

impl Address {
    /// An index that loads the integer at this address.
    pub(crate) fn read(self) -> Index {
        Index::Read(Box::new(self))
    }
}

impl Window {
    /// A window in row-major order from the start of `memory`.
    pub(crate) fn dense(memory: Memory, format: Format, shape: &[usize]) -> Self {
        let strides = dense_strides(shape);
        Self { address: Address { memory, format, offset: Index::ZERO }, shape: shape.to_vec(), strides }
    }

    /// Whether the numbers along `axis` follow each other in memory.
    pub(crate) fn is_adjacent(&self, axis: usize) -> bool {
        self.strides[axis] == 1 || self.shape[axis] == 1
    }

    /// A copy of this window that starts so many `numbers` further on in memory.
    pub(crate) fn shifted(&self, numbers: Index) -> Self {
        let mut shifted = self.clone();
        shifted.address.offset = self.address.offset.clone() + numbers;
        shifted
    }

    pub(crate) fn slice(&self, axis: usize, start: impl Into<Index>, len: usize) -> Self {
        let mut slice = self.shifted(start.into() * self.strides[axis]);
        slice.shape[axis] = len;
        slice
    }

    /// The window at one index of the first axis, without that axis.
    pub(crate) fn at(&self, index: impl Into<Index>) -> Self {
        let mut entry = self.shifted(index.into() * self.strides[0]);
        entry.shape.remove(0);
        entry.strides.remove(0);
        entry
    }

    /// This window as `view` shows it, or `None` if the numbers would have to move.
    pub(crate) fn view(&self, view: &View) -> Option<Self> {
        let mut result = self.clone();
        match *view {
            View::Reshape(ref shape) => return self.reshape(shape),
            View::Slice { axis, start, len } => return Some(self.slice(axis, start, len)),
            View::Broadcast { axis, len } => {
                result.shape.insert(axis, len);
                result.strides.insert(axis, 0);
            }
            View::Transpose(a, b) => {
                result.shape.swap(a, b);
                result.strides.swap(a, b);
            }
        }
        Some(result)
    }

    /// The same numbers in another shape, or `None` if an axis of `shape` would span numbers that are not evenly
    /// spaced.
    pub(crate) fn reshape(&self, shape: &[usize]) -> Option<Self> {
        // Runs of evenly spaced numbers, as (length, stride), outermost first.
        let mut runs: Vec<(usize, usize)> = merged_axes(&[self]).iter().map(|run| (run.len, run.strides[0])).collect();
        let mut strides = vec![1; shape.len()];
        for (axis, &len) in shape.iter().enumerate().rev().filter(|(_, len)| **len > 1) {
            let (available, stride) = runs.pop().filter(|(available, _)| available % len == 0)?;
            strides[axis] = stride;
            if available > len {
                runs.push((available / len, stride * len));
            }
        }
        Some(Self { address: self.address.clone(), shape: shape.to_vec(), strides })
    }
}

/// The strides of a tensor of this `shape` in row-major order.
pub(crate) fn dense_strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// An axis of a loop nest: its length, and each window's stride along it.
pub(crate) struct Axis {
    pub(crate) len: usize,
    pub(crate) strides: Vec<usize>,
}

/// The fewest axes that traverse `windows`, which have one shape. Axes of length one are dropped, and neighbours are
/// merged wherever the strides of all windows allow.
pub(crate) fn merged_axes(windows: &[&Window]) -> Vec<Axis> {
    let mut axes: Vec<Axis> = Vec::new();
    for (index, &len) in windows[0].shape.iter().enumerate().filter(|(_, len)| **len > 1) {
        let strides: Vec<usize> = windows.iter().map(|window| window.strides[index]).collect();
        match axes.last_mut() {
            Some(outer) if outer.strides.iter().zip(&strides).all(|(outer, inner)| *outer == inner * len) => {
                *outer = Axis { len: outer.len * len, strides };
            }
            _ => axes.push(Axis { len, strides }),
        }
    }
    axes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reshape_is_a_window_only_where_spacing_allows() {
        let whole = Window::dense(Memory::Param(0), Format::F32, &[4, 12]);
        let strides = |window: &Window, shape: &[usize]| window.reshape(shape).map(|window| window.strides);
        assert_eq!(strides(&whole, &[6, 8]), Some(vec![8, 1]));

        let part = whole.slice(1, 4, 8);
        assert_eq!(strides(&part, &[2, 2, 4, 2]), Some(vec![24, 12, 2, 1]));
        assert_eq!(strides(&part, &[32]), None);
        assert_eq!(strides(&part, &[8, 4]), None);

        let repeated = whole.view(&View::Broadcast { axis: 0, len: 6 }).unwrap();
        assert_eq!(strides(&repeated, &[2, 3, 48]), Some(vec![0, 0, 1]));
        assert_eq!(strides(&repeated, &[24, 12]), None);
    }
}
