//! Finds the tensors of a weight table in a checkpoint, and checks their types and shapes without reading their data.

use std::collections::BTreeMap;

use dsc_abi::executable::{Role, Weight};
use dsc_abi::{Dtype, Packing, Packings};
use dsc_checkpoint::{Checkpoint, Tensor, TensorId};

use crate::error::{Error, Result};

/// The tensors of a checkpoint that hold the entries of a weight table, and their packings.
pub(super) struct Located {
    /// The tensor of each entry, unless that is supplied.
    pub(super) tensors: Vec<Option<TensorId>>,
    pub(super) packings: Packings,
}

/// Finds and checks the tensor of each entry. The table must be valid. The shape of the first tensor of each encoding
/// says which packing all of them are in.
pub(super) fn locate(table: &[Weight], checkpoint: &Checkpoint) -> Result<Located> {
    let mut packings = BTreeMap::new();
    let tensors = find_all(table, checkpoint, |weight, tensor| {
        let Some(encoding) = weight.format.encoding() else { return weight.tensor_shape(Packing::AsStored) };
        let mut possible = Packing::ALL
            .into_iter()
            .filter(|&packing| weight.slice.is_none() && dsc_kernels::has_kernels(encoding, packing));
        let found = || possible.find(|&packing| weight.tensor_shape(packing) == tensor.shape).unwrap_or_default();
        let packing = *packings.entry(encoding).or_insert_with(found);
        weight.tensor_shape(if weight.slice.is_none() { packing } else { Packing::AsStored })
    })?;
    let packings: Packings = packings.into_iter().collect();
    match table.iter().find(|weight| weight.slice.is_some() && packings.of(weight.format) != Packing::AsStored) {
        Some(weight) => {
            Err(Error::Inconsistent { problem: format!("`{}` is a slice of a repacked tensor", weight.label()) })
        }
        None => Ok(Located { tensors, packings }),
    }
}

/// Like [`locate`], for the tensors of a bundle of format version 1. The weights that dsc quantised for such a bundle
/// are always [`Packing::Interleaved8`], but each is declared as a matrix with that packing's padding.
pub(super) fn locate_in_version_1(table: &[Weight], checkpoint: &Checkpoint) -> Result<Located> {
    let quantized = table.iter().filter_map(|weight| weight.format.encoding()).filter(|it| it.has_quantizer());
    let packings: Packings = quantized.map(|encoding| (encoding, Packing::Interleaved8)).collect();
    let tensors = find_all(table, checkpoint, |weight, _| {
        let mut shape = weight.tensor_shape(Packing::AsStored);
        if let Some(rows) = shape.first_mut() {
            *rows = rows.next_multiple_of(packings.of(weight.format).group_rows());
        }
        shape
    })?;
    Ok(Located { tensors, packings })
}

fn find_all(
    table: &[Weight],
    checkpoint: &Checkpoint,
    mut expected_shape: impl FnMut(&Weight, Tensor<'_>) -> Vec<usize>,
) -> Result<Vec<Option<TensorId>>> {
    let mut find = |weight: &Weight| {
        let missing = || Error::MissingWeight { dir: checkpoint.dir().to_owned(), name: weight.name.clone() };
        let id = checkpoint.find(&weight.name).ok_or_else(missing)?;
        let tensor = checkpoint.tensor(id);
        let shape = expected_shape(weight, tensor);
        // A GGUF file cannot say how much of a row's last block is padding, so rows must be whole blocks.
        let is_padded =
            matches!(tensor.dtype, Dtype::Block(it) if weight.shape.last().is_some_and(|len| len % it.block_len() > 0));
        let fits = !is_padded && weight.dtypes().contains(tensor.dtype) && tensor.shape == shape;
        if fits { Ok(id) } else { Err(mismatch(tensor, weight, &shape, table)) }
    };
    table.iter().map(|weight| (weight.role != Role::Supplied).then(|| find(weight)).transpose()).collect()
}

/// Describes a tensor's type and shape for an error. The rows of a block encoding are counted in numbers, as GGUF's
/// tools do, or are given as `row_len` if that is known.
fn described(dtype: &Dtype, shape: &[usize], row_len: Option<usize>) -> String {
    let mut shape = shape.to_vec();
    if let (Dtype::Block(encoding), Some(len)) = (dtype, shape.last_mut()) {
        *len = row_len.unwrap_or(len.saturating_mul(encoding.block_len()));
    }
    format!("{dtype} {shape:?}")
}

fn mismatch(tensor: Tensor<'_>, weight: &Weight, shape: &[usize], table: &[Weight]) -> Error {
    let (file, name) = (tensor.file.to_owned(), weight.name.clone());
    let found = described(tensor.dtype, tensor.shape, None);
    let mut expected = described(&weight.dtypes()[0], shape, weight.shape.last().copied());
    match weight.role {
        Role::Scales(owner) => {
            Error::WrongScales { file, name, owner: table[owner].name.as_str().into(), found, expected }
        }
        Role::Plain | Role::Table | Role::Supplied => {
            if weight.format.encoding().is_some_and(|encoding| encoding.geometry().code_bits() == 4.0) {
                expected += &format!(" (four-bit {:?}, two to a byte)", weight.shape);
            }
            Error::WrongWeight { file, name, found, expected }
        }
    }
}
