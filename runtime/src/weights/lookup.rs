//! Finds a weight table's tensors in a checkpoint, by their headers alone.

use dsc_checkpoint::{Checkpoint, Dtype, Tensor, TensorId};

use crate::error::{Error, Result};
use crate::executable::{Element, Role, Weight};

/// The tensor of each entry of a valid table, but for those that are supplied.
pub(super) fn find_all(table: &[Weight], checkpoint: &Checkpoint) -> Result<Vec<Option<TensorId>>> {
    let find = |weight: &Weight| {
        let missing = || Error::MissingWeight { dir: checkpoint.dir().to_owned(), name: weight.name.clone() };
        let id = checkpoint.find(&weight.name).ok_or_else(missing)?;
        let tensor = checkpoint.tensor(id);
        if fits(tensor, weight) { Ok(id) } else { Err(mismatch(tensor, weight, table)) }
    };
    table.iter().map(|weight| (weight.role != Role::Supplied).then(|| find(weight)).transpose()).collect()
}

fn fits(tensor: Tensor<'_>, weight: &Weight) -> bool {
    let is_unsigned_codes = weight.element == Element::E2M1 && *tensor.dtype == Dtype::U8;
    (*tensor.dtype == dtype(weight.element) || is_unsigned_codes) && tensor.shape == stored_shape(weight)
}

fn mismatch(tensor: Tensor<'_>, weight: &Weight, table: &[Weight]) -> Error {
    let (file, name) = (tensor.file.to_owned(), weight.name.clone());
    let found = format!("{} {:?}", tensor.dtype, tensor.shape);
    let mut expected = format!("{} {:?}", dtype(weight.element), stored_shape(weight));
    if weight.element == Element::E2M1 {
        expected += &format!(" (four-bit {:?}, two to a byte)", weight.shape);
    }
    match weight.role {
        Role::Scales(owner) => {
            Error::WrongScales { file, name, owner: table[owner].name.as_str().into(), found, expected }
        }
        Role::Plain | Role::Table | Role::Supplied => Error::WrongWeight { file, name, found, expected },
    }
}

impl Weight {
    /// The type and the shape that a checkpoint declares for it.
    pub fn declaration(&self) -> (Dtype, Vec<usize>) {
        (dtype(self.element), stored_shape(self))
    }
}

fn dtype(element: Element) -> Dtype {
    match element {
        Element::F32 => Dtype::F32,
        Element::F16 => Dtype::F16,
        Element::Bf16 => Dtype::Bf16,
        Element::E4M3 => Dtype::F8E4M3,
        Element::E2M1 | Element::Q8 => Dtype::I8,
        Element::Q4 => Dtype::U8,
        Element::E8M0 => Dtype::F8E8M0,
        Element::I32 => Dtype::I32,
        Element::I64 => Dtype::I64,
    }
}

fn stored_shape(weight: &Weight) -> Vec<usize> {
    let mut shape = weight.shape.clone();
    if let (Element::E2M1 | Element::Q4, Some(columns)) = (weight.element, shape.last_mut()) {
        *columns /= 2;
    }
    shape
}
