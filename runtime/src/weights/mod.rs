//! The bytes behind an executable's weight table.

mod distribution;
mod lookup;
mod part;
mod random;
mod repeat;
#[cfg(test)]
mod tests;

use std::fmt;
use std::hint::black_box;
use std::sync::{Arc, OnceLock};

use dsc_checkpoint::{Checkpoint, TensorId};

pub(crate) use self::part::Runs;
use self::random::{RandomWeights, Sharing};
use crate::cuda::Uploaded;
use crate::error::{Error, Result};
use crate::executable::{Part, Role, Weight};
use crate::validate::validate_weights;

/// A smaller table is soon wholly in memory, and reading ahead gets it there sooner.
const LARGE_TABLE_BYTES: usize = 1 << 30;

/// A tensor for each entry of a weight table. Any number of sessions can share them. They are the first rank's.
///
/// Each constructor takes the names and bytes of [`Role::Supplied`] weights, and ignores any that the table lacks.
pub struct Weights {
    table: Arc<[Weight]>,
    /// For each entry, its bytes if the caller gave them. The source has all others.
    supplied: Arc<[Option<Vec<u8>>]>,
    source: Arc<Source>,
    /// As a little-endian i32.
    rank: [u8; 4],
    /// For each entry whose part is scattered over the tensor, a copy, once something needs it in one piece.
    gathered: Vec<OnceLock<Vec<u8>>>,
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
        let is_missing = |&index: &usize| {
            table[index].role == Role::Supplied && table[index].part != Part::Number && supplied[index].is_none()
        };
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

    /// The rank's part of the table's entry `index`, or all of one that is not cut.
    pub fn bytes(&self, index: usize) -> &[u8] {
        let runs = self.runs(index);
        runs.as_slice().unwrap_or_else(|| self.gathered[index].get_or_init(|| runs.to_vec()))
    }

    /// The elements of the table's entry `index`: little-endian, row-major and not necessarily aligned.
    pub fn whole(&self, index: usize) -> &[u8] {
        match (&self.supplied[index], &*self.source) {
            _ if self.table[index].part == Part::Number => &self.rank,
            (Some(bytes), _) => bytes,
            (None, Source::Checkpoint { checkpoint, tensors }) => {
                checkpoint.tensor(tensors[index].expect("what was not supplied was found")).data
            }
            (None, Source::Random(random)) => random.bytes(index),
        }
    }

    pub(crate) fn runs(&self, index: usize) -> Runs<'_> {
        let weight = &self.table[index];
        Runs::of_rank(self.whole(index), weight, owner(weight, &self.table).element, self.rank())
    }

    /// A hash of a few bytes of a few tensors: enough to tell two trainings apart, though not to find damage.
    pub(crate) fn sample(&self) -> [u8; 32] {
        const TENSORS: usize = 64;
        const BYTES: usize = 64;
        let mut hasher = blake3::Hasher::new();
        for index in (0..self.table.len()).step_by(self.table.len() / TENSORS + 1) {
            if self.table[index].part != Part::Number {
                let bytes = self.whole(index);
                hasher.update(bytes[bytes.len() / 2..].chunks(BYTES).next().unwrap_or_default());
            }
        }
        hasher.finalize().into()
    }

    /// The same tensors, for another rank.
    pub(crate) fn for_rank(&self, rank: usize) -> Self {
        let (table, supplied, source) = (self.table.clone(), self.supplied.clone(), self.source.clone());
        let gathered = vec![OnceLock::new(); table.len()];
        Self { table, supplied, source, rank: (rank as i32).to_le_bytes(), gathered, uploaded: Uploaded::default() }
    }

    pub(crate) fn rank(&self) -> usize {
        i32::from_le_bytes(self.rank) as usize
    }

    /// Those of a stack that the rank holds.
    pub(crate) fn held<'a>(&'a self, stack: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
        stack.iter().copied().filter(|&index| self.table[index].is_held_by(self.rank()))
    }

    /// Pages in those of `entries` that the rank holds, until they all are or `is_enough`.
    pub(crate) fn touch(&self, entries: impl Iterator<Item = usize>, is_enough: impl Fn() -> bool) {
        /// The smallest page of any system.
        const PAGE_BYTES: usize = 4096;
        /// Little enough to read in a moment, even from a disk.
        const STRETCH_BYTES: usize = 1 << 20;
        // A step reads a few rows of a table, and some are far larger than any memory.
        let is_read = |&index: &usize| {
            self.table[index].is_held_by(self.rank()) && owner(&self.table[index], &self.table).role != Role::Table
        };
        let stretches = entries.filter(is_read).flat_map(|index| self.bytes(index).chunks(STRETCH_BYTES));
        for stretch in stretches.take_while(|_| !is_enough()) {
            black_box(stretch.iter().step_by(PAGE_BYTES).chain(stretch.last()).fold(0, |sum, byte| sum ^ byte));
        }
    }

    /// Has the system start to read an entry from its file.
    pub(crate) fn read_ahead(&self, index: usize) {
        if let Source::Checkpoint { checkpoint, tensors } = &*self.source
            && let Some(tensor) = tensors[index]
        {
            checkpoint.read_ahead(tensor);
        }
    }

    pub(crate) fn table(&self) -> &[Weight] {
        &self.table
    }

    /// Keeps the system from reading far around each row that is taken from a large table or its scales.
    pub(crate) fn advise_random_access_to_tables(&self, is_read_in_place: impl Fn(usize) -> bool) {
        let Source::Checkpoint { checkpoint, tensors } = &*self.source else { return };
        for (index, (weight, tensor)) in self.table.iter().zip(tensors).enumerate() {
            let owner = owner(weight, &self.table);
            if let Some(tensor) = *tensor
                && is_read_in_place(index)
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
        let (gathered, uploaded) = (vec![OnceLock::new(); table.len()], Uploaded::default());
        Self { table: table.into(), supplied: supplied.into(), source: source.into(), rank: [0; 4], gathered, uploaded }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.source {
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
