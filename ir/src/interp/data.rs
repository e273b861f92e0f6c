//! What the interpreter computes on.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::quantized::{WORD_BYTES, untangled};
use crate::{Class, Format, Global, Source, Type};

/// The numbers of a value. Its [`Type`] says how to read them.
#[derive(Clone, Debug)]
pub enum Data<'w> {
    /// Row after row, each in row-major order.
    Dense(Rc<[f64]>),
    /// A weight as it lies in a checkpoint, or each matrix of a stack. Decoded only as it is read.
    Stored(Vec<Stored<'w>>),
    Cache(Cached),
    Groups(Rc<Sorted>),
}

/// One tensor of a checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct Stored<'w> {
    format: Format,
    elements: usize,
    row_len: usize,
    bytes: &'w [u8],
    scales: &'w [u8],
}

impl<'w> Stored<'w> {
    /// `scales` is empty unless the format is packed.
    pub fn new(format: Format, shape: &[usize], bytes: &'w [u8], scales: &'w [u8]) -> Self {
        Self { format, elements: shape.iter().product(), row_len: shape.last().copied().unwrap_or(1), bytes, scales }
    }

    /// The numbers of one row.
    pub fn row(&self, row: usize) -> Vec<f64> {
        self.decode(row * self.row_len, self.row_len)
    }

    fn decode(&self, start: usize, len: usize) -> Vec<f64> {
        let Format::Scaled(scaled) = self.format else {
            return self.format.decode(&self.bytes[start * self.format.bytes()..][..len * self.format.bytes()]);
        };
        let row = |row: usize| {
            let (code_bytes, scale_bytes) = (scaled.code_bytes(self.row_len), scaled.scale_bytes(1, self.row_len));
            if scaled.is_quantized() {
                let scales = untangled(self.scales, row, scale_bytes, scaled.scale.bytes());
                return scaled.decode(&untangled(self.bytes, row, code_bytes, WORD_BYTES), &scales, self.row_len);
            }
            scaled.decode(
                &self.bytes[row * code_bytes..],
                &self.scales[row / scaled.rows * scale_bytes..],
                self.row_len,
            )
        };
        if len == self.row_len && start.is_multiple_of(len) {
            return row(start / len);
        }
        let rows = start / self.row_len..(start + len).div_ceil(self.row_len);
        rows.flat_map(row).skip(start % self.row_len).take(len).collect()
    }
}

impl<'w> Data<'w> {
    /// A global before the first step. `weights` gives the bytes of the first rank's part of each tensor that it names.
    pub fn of_global(global: &Global, weights: impl Fn(&str) -> &'w [u8]) -> Self {
        let stored = |name: &str, scales: Option<&str>, shape: &[usize]| {
            Stored::new(global.ty.format, shape, weights(name), scales.map_or(&[], &weights))
        };
        match &global.source {
            Source::Weight(_) | Source::Stack(_) => {
                let (all, shape) = global.weights();
                Self::Stored(all.iter().map(|named| stored(&named.name, named.scales.as_deref(), shape)).collect())
            }
            Source::Supplied(name) => Self::Stored(vec![stored(name, None, &global.ty.shape)]),
            Source::Constant(values) => Self::Dense(values.iter().map(|value| value.get().into()).collect()),
            Source::Integers(values) => {
                Self::Dense(values.iter().map(|value| f64::from_bits(value.cast_unsigned())).collect())
            }
            Source::Cache => Self::Cache(Cached::default()),
        }
    }

    /// All the numbers of a plain tensor.
    pub fn numbers(&self) -> Cow<'_, [f64]> {
        match self {
            Self::Dense(numbers) => Cow::Borrowed(numbers),
            Self::Stored(parts) => parts.iter().flat_map(|part| part.decode(0, part.elements)).collect(),
            Self::Cache(_) | Self::Groups(_) => unreachable!("shape rules allow only plain tensors here"),
        }
    }

    /// The `index`th run of `len` numbers.
    pub(super) fn run(&self, index: usize, len: usize) -> Cow<'_, [f64]> {
        match self {
            Self::Dense(numbers) => Cow::Borrowed(&numbers[index * len..][..len]),
            Self::Stored(parts) => {
                let per_part = parts[0].elements / len;
                parts[index / per_part].decode(index % per_part * len, len).into()
            }
            Self::Cache(_) | Self::Groups(_) => unreachable!("shape rules allow only plain tensors here"),
        }
    }

    /// The numbers of one row. A fixed value is the same for every row.
    pub(super) fn row(&self, ty: &Type, row: usize) -> Cow<'_, [f64]> {
        self.run(if ty.class == Class::Fixed { 0 } else { row }, ty.elements())
    }
}

/// What a cache holds for each sequence and position.
///
/// Clones share it. That is sound because the verifier lets nothing read a version that has been written to.
#[derive(Clone, Debug, Default)]
pub struct Cached(Rc<RefCell<ByPosition>>);

type ByPosition = BTreeMap<(usize, usize), Rc<[f64]>>;

impl Cached {
    /// Stores the entry that a sequence writes at `position`.
    pub fn set(&self, sequence: usize, position: usize, numbers: Rc<[f64]>) {
        self.0.borrow_mut().insert((sequence, position), numbers);
    }

    /// The entry that a sequence wrote at `position`.
    ///
    /// # Panics
    /// If nothing was stored there.
    pub fn get(&self, sequence: usize, position: usize) -> Rc<[f64]> {
        self.0.borrow()[&(sequence, position)].clone()
    }
}

/// The result of a sort. A slot is one choice of one row, numbered row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sorted {
    /// Where each group starts in `slots`, and then where the last one ends.
    pub starts: Vec<usize>,
    /// The slots in sorted order.
    pub slots: Vec<usize>,
}
