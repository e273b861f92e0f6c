//! The values that the interpreter computes on.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use dsc_abi::{PlaneBytes, TensorView};

use crate::{Class, Global, Source, Type, WeightRef};

/// The numbers of a value. Its [`Type`] says how to read them.
#[derive(Clone, Debug)]
pub enum Data<'w> {
    /// An activation or a constant: row after row, each in row-major order.
    Dense(Rc<[f64]>),
    /// A weight as it lies in a checkpoint, or each matrix of a stack. Decoded only as it is read.
    Stored(Vec<TensorView<'w>>),
    Cache(Cached),
    Groups(Rc<Sorted>),
}

impl<'w> Data<'w> {
    /// The value of `global` before the first step, in which an input has no rows. `weights` gives the first rank's
    /// part of each plane, by its [label](WeightRef::label).
    pub fn of_global(global: &Global, weights: impl Fn(&str) -> PlaneBytes<'w>) -> Self {
        let view = |reference: &WeightRef, shape: &[usize]| {
            let scales = reference.scales_label().map(|label| weights(&label)).unwrap_or_default();
            TensorView::new(global.ty.format, shape, weights(&reference.label()), scales)
        };
        match &global.source {
            Source::Weight(_) | Source::SparseTable(_) | Source::Stack(_) => {
                let (all, shape) = global.weights();
                Self::Stored(all.iter().map(|reference| view(reference, shape)).collect())
            }
            Source::Supplied(name) => Self::Stored(vec![view(&name.into(), &global.ty.shape)]),
            Source::Constant(values) => Self::Dense(values.iter().map(|value| value.get().into()).collect()),
            Source::Integers(values) => {
                Self::Dense(values.iter().map(|value| f64::from_bits(value.cast_unsigned())).collect())
            }
            Source::Cache(_) => Self::Cache(Cached::default()),
            Source::Activation(name) => Self::Dense(global.ty.format.decode(weights(name).bytes).into()),
            Source::Input(_) => Self::Dense(Rc::new([])),
        }
    }

    /// All the numbers of a plain tensor.
    pub fn numbers(&self) -> Cow<'_, [f64]> {
        match self {
            Self::Dense(numbers) => Cow::Borrowed(numbers),
            Self::Stored(parts) => parts.iter().flat_map(|part| part.numbers(0, part.elements())).collect(),
            Self::Cache(_) | Self::Groups(_) => unreachable!("shape rules allow only plain tensors here"),
        }
    }

    /// The `index`th run of `len` numbers.
    pub(super) fn run(&self, index: usize, len: usize) -> Cow<'_, [f64]> {
        match self {
            Self::Dense(numbers) => Cow::Borrowed(&numbers[index * len..][..len]),
            Self::Stored(parts) => {
                let per_part = parts[0].elements() / len;
                parts[index / per_part].numbers(index % per_part * len, len).into()
            }
            Self::Cache(_) | Self::Groups(_) => unreachable!("shape rules allow only plain tensors here"),
        }
    }

    /// The numbers of one row. A fixed value is the same for every row.
    pub(super) fn row(&self, ty: &Type, row: usize) -> Cow<'_, [f64]> {
        self.run(if ty.class == Class::Fixed { 0 } else { row }, ty.elements())
    }
}

/// The entries of a KV cache, by sequence and position.
///
/// Clones share the entries. That is sound because the verifier lets nothing read a version that has been written to.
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

/// The result of a sort by expert. A slot is one top-k id of one row, and slots are numbered row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sorted {
    /// Where each group starts in `slots`, and then where the last one ends.
    pub starts: Vec<usize>,
    /// The slots in sorted order.
    pub slots: Vec<usize>,
}
