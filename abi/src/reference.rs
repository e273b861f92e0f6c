//! Weight references: how a model names a weight in a checkpoint.

use serde::{Deserialize, Serialize};

use crate::Encoding;

/// The location of a weight in a checkpoint. The weight's shape comes from the type that the reference is used with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightRef {
    /// The name of the tensor that holds the weight's numbers, or their codes.
    pub name: String,
    /// The name of the tensor that holds the scales, if the encoding keeps those apart.
    pub scales: Option<String>,
    /// The rows of those tensors that make up the weight, unless it is all of them.
    pub slice: Option<Slice>,
}

/// Consecutive rows of a tensor, such as one expert's matrix among those of a layer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    /// The shape of the whole tensor, in numbers.
    pub tensor_shape: Vec<usize>,
    /// The offset, in rows. A row runs along the last axis, and rows are counted through all the others.
    pub first_row: usize,
}

impl<T: Into<String>> From<T> for WeightRef {
    fn from(name: T) -> Self {
        Self { name: name.into(), scales: None, slice: None }
    }
}

impl WeightRef {
    /// A name that tells this weight from the other slices of its tensor.
    pub fn label(&self) -> String {
        label(&self.name, self.slice.as_ref())
    }

    /// A reference to the tensors that dsc makes when it quantises this weight to `encoding`.
    pub fn quantized(&self, encoding: Encoding) -> Self {
        let name = format!("{}.{encoding}", self.label());
        Self { scales: encoding.geometry().scales.map(|_| format!("{name}_scales")), name, slice: None }
    }

    /// The label of the weight that the [quantised](Self::quantized) tensor `name` is made from.
    pub fn original_label(name: &str) -> &str {
        name.rsplit_once('.').map_or(name, |(original, _)| original)
    }

    /// The [label](Self::label) of the weight's scales, if they have a tensor of their own.
    pub fn scales_label(&self) -> Option<String> {
        self.scales.as_ref().map(|name| label(name, self.slice.as_ref()))
    }
}

pub(crate) fn label(name: &str, slice: Option<&Slice>) -> String {
    slice.map_or_else(|| name.to_owned(), |slice| format!("{name}[{}]", slice.first_row))
}

impl Slice {
    /// Checks that a matrix of `shape` can start here, if its rows share scales in blocks of `block_rows`. An error is
    /// the rest of a sentence that starts with the matrix's name.
    pub fn check(&self, shape: &[usize], block_rows: usize) -> Result<(), String> {
        let Self { tensor_shape, first_row } = self;
        let (&[rows, len], &[ref leading @ .., height, width]) = (shape, &tensor_shape[..]) else {
            return Err(format!("is {shape:?} within {tensor_shape:?}, and only a matrix can be a slice"));
        };
        if len != width {
            return Err(format!("has rows of {len} numbers, and its tensor, {tensor_shape:?}, has rows of {width}"));
        }
        let all_rows = leading.iter().try_fold(height, |rows, &count| rows.checked_mul(count));
        if rows == 0 || first_row.checked_add(rows).zip(all_rows).is_none_or(|(end, all)| end > all) {
            return Err(format!(
                "has {rows} rows from row {first_row} on, which reach past its tensor, {tensor_shape:?}"
            ));
        }
        let within = first_row % height;
        if block_rows > 1 && (!within.is_multiple_of(block_rows) || within + rows > height) {
            return Err(format!("starts at row {within} of a matrix, which divides a block of {block_rows} rows"));
        }
        Ok(())
    }

    /// The slice's offset in a plane that has a row for every `block_rows` of each matrix. It must have passed
    /// [`Self::check`].
    pub(crate) fn first_block_row(&self, block_rows: usize) -> usize {
        let height = self.tensor_shape[self.tensor_shape.len() - 2];
        self.first_row / height * height.div_ceil(block_rows) + self.first_row % height / block_rows
    }
}
