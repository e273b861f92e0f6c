//! The bytes behind an executable's weight table.

mod random;
#[cfg(test)]
mod tests;

use std::fmt;

use dsc_checkpoint::{Checkpoint, Dtype};

use self::random::RandomWeights;
use crate::abi::Storage;
use crate::error::{Error, Result};
use crate::executable::Weight;

/// A tensor for each entry of a weight table. Any number of sessions can share them.
pub struct Weights {
    table: Vec<Weight>,
    source: Source,
}

enum Source {
    Checkpoint(Checkpoint),
    Random(RandomWeights),
}

impl Weights {
    /// Uses the tensors where they lie in the mapped files, after checking each one's name, shape and type.
    pub fn from_checkpoint(table: &[Weight], checkpoint: Checkpoint) -> Result<Self> {
        table.iter().try_for_each(|weight| check(weight, &checkpoint))?;
        Ok(Self { table: table.to_vec(), source: Source::Checkpoint(checkpoint) })
    }

    /// Makes up weights that keep activations near unit size: vectors are near 1, and matrices are uniform with a
    /// variance of one over their columns. A tensor's values depend only on `seed` and its own entry.
    pub fn random(table: &[Weight], seed: u64) -> Result<Self> {
        Ok(Self { table: table.to_vec(), source: Source::Random(RandomWeights::new(table, seed)?) })
    }

    /// The elements of the table's entry `index`: little-endian, row-major and not necessarily aligned.
    pub fn bytes(&self, index: usize) -> &[u8] {
        match &self.source {
            Source::Checkpoint(checkpoint) => checkpoint.get(&self.table[index].name).expect("checked on loading").data,
            Source::Random(random) => random.bytes(index),
        }
    }

    pub(crate) fn table(&self) -> &[Weight] {
        &self.table
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Source::Checkpoint(checkpoint) => write!(formatter, "{} weights from {checkpoint:?}", self.table.len()),
            Source::Random(_) => write!(formatter, "{} random weights", self.table.len()),
        }
    }
}

fn check(Weight { name, storage, shape }: &Weight, checkpoint: &Checkpoint) -> Result<()> {
    let Some(tensor) = checkpoint.get(name) else {
        return Err(Error::MissingWeight { dir: checkpoint.dir().to_owned(), name: name.clone() });
    };
    let dtype = match storage {
        Storage::F32 => Dtype::F32,
        Storage::F16 => Dtype::F16,
        Storage::Bf16 => Dtype::Bf16,
    };
    if *tensor.dtype != dtype || tensor.shape != shape {
        return Err(Error::WrongWeight {
            file: tensor.file.to_owned(),
            name: name.clone(),
            found: format!("{} {:?}", tensor.dtype, tensor.shape),
            expected: format!("{dtype} {shape:?}"),
        });
    }
    Ok(())
}
