//! What the interpreter computes on.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crate::{Class, Global, Rows, Source, Space, Type};

/// The numbers of a value. Its [`Type`] says how to read them.
#[derive(Clone, Debug)]
pub enum Data<'w> {
    /// Row after row, each in row-major order.
    Dense(Rc<[f64]>),
    /// A weight as it lies in a checkpoint, or each matrix of a stack. Decoded only as it is read.
    Stored(Vec<&'w [u8]>),
    Cache(Cached),
    Groups(Rc<Sorted>),
}

impl<'w> Data<'w> {
    /// A global before the first step. `weights` gives the bytes of each tensor that it names.
    pub fn of_global(global: &Global, weights: impl Fn(&str) -> &'w [u8]) -> Self {
        match &global.source {
            Source::Weight(name) => Self::Stored(vec![weights(name)]),
            Source::Stack(names) => Self::Stored(names.iter().map(|name| weights(name)).collect()),
            Source::Constant(values) => Self::Dense(values.iter().map(|value| value.get().into()).collect()),
            Source::Cache => Self::Cache(Cached::default()),
        }
    }

    /// All the numbers of a plain tensor.
    pub fn numbers(&self, ty: &Type) -> Cow<'_, [f64]> {
        match self {
            Self::Dense(numbers) => Cow::Borrowed(numbers),
            Self::Stored(parts) => parts.iter().flat_map(|bytes| ty.format.decode(bytes)).collect(),
            Self::Cache(_) | Self::Groups(_) => unreachable!("shape rules allow only plain tensors here"),
        }
    }

    /// The `index`th run of `len` numbers.
    pub(super) fn run(&self, ty: &Type, index: usize, len: usize) -> Cow<'_, [f64]> {
        match self {
            Self::Dense(numbers) => Cow::Borrowed(&numbers[index * len..][..len]),
            Self::Stored(parts) => {
                let bytes = len * ty.format.bytes();
                let per_part = parts[0].len() / bytes;
                ty.format.decode(&parts[index / per_part][index % per_part * bytes..][..bytes]).into()
            }
            Self::Cache(_) | Self::Groups(_) => unreachable!("shape rules allow only plain tensors here"),
        }
    }

    /// The numbers of one row. A fixed value is the same for every row.
    pub(super) fn row(&self, ty: &Type, row: usize) -> Cow<'_, [f64]> {
        self.run(ty, if ty.class == Class::Fixed { 0 } else { row }, ty.elements())
    }
}

/// What a cache holds for each sequence and position.
///
/// Clones share it. That is sound because the verifier lets nothing read a version that has been written to.
#[derive(Clone, Debug, Default)]
pub struct Cached(Rc<RefCell<ByPosition>>);

type ByPosition = BTreeMap<(usize, usize), Rc<[f64]>>;

impl Cached {
    pub fn set(&self, sequence: usize, position: usize, numbers: Rc<[f64]>) {
        self.0.borrow_mut().insert((sequence, position), numbers);
    }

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

/// The tokens of one step.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub segments: Vec<Segment>,
}

/// The tokens that one sequence brings to a step.
#[derive(Clone, Debug)]
pub struct Segment {
    pub sequence: usize,
    /// The position of the first token.
    pub start: usize,
    pub tokens: Vec<u32>,
    /// How many of the last tokens are wanted.
    pub wanted: usize,
}

/// One row of a row space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Row {
    pub(super) sequence: usize,
    pub(super) position: usize,
    pub(super) token: u32,
}

impl Step {
    /// How many rows there are in this step.
    pub fn count(&self, rows: Rows) -> usize {
        self.rows(rows.space).len() * rows.fan_out()
    }

    pub(super) fn rows(&self, space: Space) -> Vec<Row> {
        let mut rows = Vec::new();
        for Segment { sequence, start, tokens, wanted } in &self.segments {
            let skipped = match space {
                Space::Wanted => tokens.len() - wanted,
                Space::Long(least) if tokens.len() < least => tokens.len(),
                Space::Short(limit) if tokens.len() >= limit => tokens.len(),
                Space::Tokens | Space::Long(_) | Space::Short(_) => 0,
            };
            let all = (*start..).zip(tokens).map(|(position, &token)| Row { sequence: *sequence, position, token });
            rows.extend(all.skip(skipped));
        }
        rows
    }
}
