//! Reads the numbers of a weight, whatever its format and its packing, with the reference decoders.

use crate::{Format, Packing};

/// The bytes of one plane of a weight, and how they are arranged.
#[derive(Clone, Copy, Debug, Default)]
pub struct PlaneBytes<'w> {
    pub bytes: &'w [u8],
    pub packing: Packing,
}

impl<'w> From<&'w [u8]> for PlaneBytes<'w> {
    fn from(bytes: &'w [u8]) -> Self {
        Self { bytes, packing: Packing::AsStored }
    }
}

/// A weight that is decoded only as it is read.
#[derive(Clone, Copy, Debug)]
pub struct TensorView<'w> {
    format: Format,
    rows: usize,
    row_len: usize,
    numbers: PlaneBytes<'w>,
    scales: PlaneBytes<'w>,
}

impl<'w> TensorView<'w> {
    /// A view of a weight's planes. `scales` is empty unless the format keeps them in a plane of their own.
    pub fn new(format: Format, shape: &[usize], numbers: PlaneBytes<'w>, scales: PlaneBytes<'w>) -> Self {
        let (&row_len, leading) = shape.split_last().unwrap_or((&1, &[]));
        Self { format, rows: leading.iter().product(), row_len, numbers, scales }
    }

    /// The number of elements in the weight.
    pub fn elements(&self) -> usize {
        self.rows * self.row_len
    }

    /// The numbers of one row.
    pub fn row(&self, row: usize) -> Vec<f64> {
        let Format::Encoded(encoding) = self.format else { return self.numbers(row * self.row_len, self.row_len) };
        let (geometry, Self { rows, row_len, numbers, scales, .. }) = (encoding.geometry(), *self);
        let codes = numbers.packing.row(numbers.bytes, geometry.code_plane(rows, row_len), row);
        let scales = geometry
            .scale_plane(rows, row_len)
            .map(|shape| scales.packing.row(scales.bytes, shape, row / geometry.block_rows));
        encoding.decode_row(&codes, &scales.unwrap_or_default(), row_len)
    }

    /// Decodes `len` numbers from index `start` on, in row-major order.
    pub fn numbers(&self, start: usize, len: usize) -> Vec<f64> {
        if !self.format.is_encoded() {
            return self.format.decode(&self.numbers.bytes[start * self.format.bytes()..][..len * self.format.bytes()]);
        }
        if len == self.row_len && start.is_multiple_of(len) {
            return self.row(start / len);
        }
        let rows = start / self.row_len..(start + len).div_ceil(self.row_len);
        rows.flat_map(|row| self.row(row)).skip(start % self.row_len).take(len).collect()
    }
}
