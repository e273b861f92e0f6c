//! The bytes behind an executable's weight table.

mod distribution;
mod lookup;
mod random;
mod repeat;
#[cfg(test)]
mod tests;

use std::fmt;

use dsc_checkpoint::{Checkpoint, TensorId};

use self::random::{RandomWeights, Sharing};
use crate::cuda::Uploaded;
use crate::error::{Error, Result};
use crate::executable::{Role, Weight};
use crate::validate::validate_weights;

/// A smaller table is soon wholly in memory, and reading ahead gets it there sooner.
const LARGE_TABLE_BYTES: usize = 1 << 30;

/// A tensor for each entry of a weight table. Any number of sessions can share them.
///
/// Each constructor takes the names and bytes of [`Role::Supplied`] weights, and ignores any that the table lacks.
pub struct Weights {
    table: Vec<Weight>,
    /// For each entry, its bytes if the caller gave them. The source has all others.
    supplied: Vec<Option<Vec<u8>>>,
    source: Source,
    pub(crate) uploaded: Uploaded,
}

enum Source {
    Checkpoint { checkpoint: Checkpoint, tensors: Vec<Option<TensorId>> },
    Random(RandomWeights),
}

impl Weights {
    /// Checks the name, shape and type of each tensor that a checkpoint must hold. It reads none of them.
    pub fn check(table: &[Weight], checkpoint: &Checkpoint) -> Result<()> {
        validate(table)?;
        lookup::find_all(table, checkpoint).map(drop)
    }

    /// Uses the tensors where they lie in the mapped files, after [checking](Self::check) them.
    pub fn from_checkpoint(table: &[Weight], checkpoint: Checkpoint, supplied: Vec<(String, Vec<u8>)>) -> Result<Self> {
        validate(table)?;
        let tensors = lookup::find_all(table, &checkpoint)?;
        let supplied = assign(table, supplied)?;
        let is_missing = |&index: &usize| table[index].role == Role::Supplied && supplied[index].is_none();
        if let Some(index) = (0..table.len()).find(is_missing) {
            return Err(Error::NotSupplied { name: table[index].name.clone() });
        }
        Ok(Self::new(table, supplied, Source::Checkpoint { checkpoint, tensors }))
    }

    /// Makes up weights that keep activations near unit size: vectors are near 1, and matrices, once scaled, have a
    /// variance of one over their columns. Integers are 0 or 1.
    ///
    /// A tensor's values depend only on `seed`, its own entry and, for scales, the entry that they scale.
    pub fn random(table: &[Weight], seed: u64, supplied: Vec<(String, Vec<u8>)>) -> Result<Self> {
        Self::made_up(table, seed, supplied, Sharing::Never)
    }

    /// Like [`Self::random`], for a model that is larger than memory. Large tensors of one kind are overlapping
    /// windows on one pool, each at an offset of its own, and a large table repeats itself.
    ///
    /// They all differ, which is enough to check results. They stay in the CPU's caches, so they are no use for timing.
    pub fn random_shared(table: &[Weight], seed: u64, supplied: Vec<(String, Vec<u8>)>) -> Result<Self> {
        Self::made_up(table, seed, supplied, Sharing::LargeTensors)
    }

    /// The elements of the table's entry `index`: little-endian, row-major and not necessarily aligned.
    pub fn bytes(&self, index: usize) -> &[u8] {
        match (&self.supplied[index], &self.source) {
            (Some(bytes), _) => bytes,
            (None, Source::Checkpoint { checkpoint, tensors }) => {
                checkpoint.tensor(tensors[index].expect("what was not supplied was found")).data
            }
            (None, Source::Random(random)) => random.bytes(index),
        }
    }

    pub(crate) fn table(&self) -> &[Weight] {
        &self.table
    }

    /// Keeps the system from reading far around each row that is taken from a large table or its scales.
    pub(crate) fn advise_random_access_to_tables(&self) {
        let Source::Checkpoint { checkpoint, tensors } = &self.source else { return };
        for (weight, tensor) in self.table.iter().zip(tensors) {
            let owner = owner(weight, &self.table);
            if let Some(tensor) = *tensor
                && owner.role == Role::Table
                && owner.stored_bytes() > LARGE_TABLE_BYTES
            {
                checkpoint.advise_random_access(tensor);
            }
        }
    }

    fn made_up(table: &[Weight], seed: u64, supplied: Vec<(String, Vec<u8>)>, sharing: Sharing) -> Result<Self> {
        validate(table)?;
        let supplied = assign(table, supplied)?;
        Ok(Self::new(table, supplied, Source::Random(RandomWeights::new(table, seed, sharing)?)))
    }

    fn new(table: &[Weight], supplied: Vec<Option<Vec<u8>>>, source: Source) -> Self {
        Self { table: table.to_vec(), supplied, source, uploaded: Uploaded::default() }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Source::Checkpoint { checkpoint, .. } => {
                write!(formatter, "{} weights from {checkpoint:?}", self.table.len())
            }
            Source::Random(_) => write!(formatter, "{} random weights", self.table.len()),
        }
    }
}

fn validate(table: &[Weight]) -> Result<()> {
    validate_weights(table).map_err(|problem| Error::Inconsistent { problem })
}

/// The weight that this one scales, or else itself.
fn owner<'a>(weight: &'a Weight, table: &'a [Weight]) -> &'a Weight {
    if let Role::Scales(owner) = weight.role { &table[owner] } else { weight }
}

/// Gives each entry the bytes that were supplied for it.
fn assign(table: &[Weight], supplied: Vec<(String, Vec<u8>)>) -> Result<Vec<Option<Vec<u8>>>> {
    let mut assigned = vec![None; table.len()];
    for (name, bytes) in supplied {
        let Some(index) = table.iter().position(|weight| weight.role == Role::Supplied && weight.name == name) else {
            continue;
        };
        let (found, expected) = (bytes.len(), table[index].stored_bytes());
        if found != expected {
            return Err(Error::WrongSupply { name, found, expected });
        }
        assigned[index] = Some(bytes);
    }
    Ok(assigned)
}
