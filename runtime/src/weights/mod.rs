//! The weights of a model: the bytes for each entry of an executable's weight table, from a checkpoint or generated at
//! random.

mod distribution;
mod lookup;
mod pages;
mod part;
mod random;
mod repeat;
mod residence;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use dsc_abi::executable::{Part, Role, Weight, validate_weights};
use dsc_abi::{Packing, Packings, PlaneBytes};
use dsc_checkpoint::{Checkpoint, TensorId};

use self::lookup::Located;
pub(crate) use self::part::Runs;
pub use self::random::Random;
use self::random::RandomWeights;
pub(crate) use self::residence::{HugePages, distribute};
use crate::error::{Error, Result};

/// The size above which read-ahead is turned off for a lookup table. A smaller table is soon wholly in memory, and
/// reading ahead gets it there sooner.
const LARGE_TABLE_BYTES: usize = 1 << 30;

/// A tensor for each entry of a weight table, as rank 0 sees it. Any number of sessions can share them.
///
/// Each constructor takes the names and bytes of [`Role::Supplied`] weights, and ignores any that the table lacks.
pub struct Weights {
    table: Arc<[Weight]>,
    /// The bytes of each entry that the caller supplied. The source has all the others.
    supplied: Arc<[Option<Vec<u8>>]>,
    source: Arc<Source>,
    /// A hash of the source, if the caller has one.
    digest: Option<[u8; 32]>,
    /// The packings that the source is in.
    found: Packings,
    /// The packings that kernels are given.
    packings: Packings,
    /// The rank that these weights are for, as a little-endian i32 that kernels can read.
    rank: [u8; 4],
    /// A copy of the rank's shard of each entry that cannot be used where it lies. It is made when it is first needed.
    gathered: Vec<OnceLock<Vec<u8>>>,
    /// The folder in which counts of the experts' uses are kept between runs.
    usage_folder: Option<PathBuf>,
    /// A back end's copy of these weights on each device, for as long as any session uses it.
    pub(crate) uploaded: Mutex<BTreeMap<usize, Weak<dyn Any + Send + Sync>>>,
}

/// The hashes by which ranks check that they have the same weights.
#[derive(Clone, Copy, Debug, serde::Deserialize, serde::Serialize)]
pub(crate) struct Identity {
    sample: [u8; 32],
    digest: Option<[u8; 32]>,
}

impl Identity {
    pub(crate) fn agrees_with(self, other: Self) -> bool {
        self.sample == other.sample && self.digest.zip(other.digest).is_none_or(|(own, other)| own == other)
    }
}

/// The memory that holds the tensors which were not supplied.
enum Source {
    Checkpoint { checkpoint: Checkpoint, tensors: Vec<Option<TensorId>> },
    Random(RandomWeights),
}

impl Weights {
    /// Checks the name, shape and type of each tensor that a checkpoint must hold. It reads none of them.
    pub fn check(table: &[Weight], checkpoint: &Checkpoint) -> Result<()> {
        validate(table)?;
        lookup::locate(table, checkpoint).map(drop)
    }

    /// Uses the tensors where they lie in the mapped files, after [checking](Self::check) them.
    pub fn from_checkpoint(table: &[Weight], checkpoint: Checkpoint, supplied: Vec<(String, Vec<u8>)>) -> Result<Self> {
        validate(table)?;
        let located = lookup::locate(table, &checkpoint)?;
        Self::mapped(table, checkpoint, located, supplied)
    }

    /// Like [`Self::from_checkpoint`], for the tensors of a bundle that has this format version.
    pub fn from_bundle(
        table: &[Weight],
        tensors: Checkpoint,
        version: u32,
        supplied: Vec<(String, Vec<u8>)>,
    ) -> Result<Self> {
        validate(table)?;
        let locate = if version > 1 { lookup::locate } else { lookup::locate_in_version_1 };
        let located = locate(table, &tensors)?;
        Self::mapped(table, tensors, located, supplied)
    }

    fn mapped(
        table: &[Weight],
        checkpoint: Checkpoint,
        located: Located,
        supplied: Vec<(String, Vec<u8>)>,
    ) -> Result<Self> {
        let Located { tensors, packings } = located;
        let supplied = assign(table, supplied)?;
        let is_missing = |&index: &usize| {
            table[index].role == Role::Supplied && table[index].part != Part::Number && supplied[index].is_none()
        };
        if let Some(index) = (0..table.len()).find(is_missing) {
            return Err(Error::NotSupplied { name: table[index].name.clone() });
        }
        Ok(Self::new(table, supplied, Source::Checkpoint { checkpoint, tensors }, packings))
    }

    /// Generates random weights that keep activations near unit size: vectors are near 1, and matrices, once scaled,
    /// have a variance of one over their columns. Integers are 0 or 1.
    ///
    /// A tensor's values depend only on `seed` and its own entry.
    pub fn random(table: &[Weight], seed: u64, supplied: Vec<(String, Vec<u8>)>) -> Result<Self> {
        Self::random_with(table, Random { seed, ..Random::default() }, supplied)
    }

    /// Like [`Self::random`], with more choices.
    pub fn random_with(table: &[Weight], random: Random, supplied: Vec<(String, Vec<u8>)>) -> Result<Self> {
        validate(table)?;
        let supplied = assign(table, supplied)?;
        Ok(Self::new(table, supplied, Source::Random(RandomWeights::new(table, &random)?), random.packings))
    }

    /// Returns these weights in other packings. Each tensor whose packing changes is copied when it is first used.
    pub fn repacked(self, packings: Packings) -> Self {
        Self { packings, ..self.for_rank(self.rank()) }
    }

    /// How [`Self::bytes`] and [`Self::tensor`] arrange the encoded weights.
    pub fn packings(&self) -> &Packings {
        &self.packings
    }

    /// The rank's shard of the table's entry `index`, or the whole entry if it is not sharded. The bytes need not be
    /// aligned.
    pub fn bytes(&self, index: usize) -> &[u8] {
        let runs = self.runs(index);
        runs.as_slice().unwrap_or_else(|| self.gathered[index].get_or_init(|| runs.to_vec()))
    }

    /// Like [`Self::bytes`], but with the packing too, which a reference decoder needs.
    pub fn plane(&self, index: usize) -> PlaneBytes<'_> {
        PlaneBytes { bytes: self.bytes(index), packing: self.packings.of(self.table[index].format) }
    }

    /// The whole tensor that the table's entry `index` lies in, or just the entry if the weights are random.
    pub fn tensor(&self, index: usize) -> Cow<'_, [u8]> {
        match self.change_of_packing(index) {
            [from, to] if from == to => self.source_tensor(index).into(),
            change => {
                let whole = Weight { part: Part::Whole, ..self.table[index].clone() };
                part::repacked(self.whole(index), &whole, change, 0).into()
            }
        }
    }

    pub(crate) fn runs(&self, index: usize) -> Runs<'_> {
        let (whole, weight, [from, to]) = (self.whole(index), &self.table[index], self.change_of_packing(index));
        let copy = || self.gathered[index].get_or_init(|| part::repacked(whole, weight, [from, to], self.rank()));
        Runs::of_rank(whole, weight, from, self.rank()).filter(|_| from == to).unwrap_or_else(|| copy()[..].into())
    }

    fn change_of_packing(&self, index: usize) -> [Packing; 2] {
        [&self.found, &self.packings].map(|packings| packings.of(self.table[index].format))
    }

    /// All of the entry `index`, before it is sharded over ranks, in the packing of the source.
    fn whole(&self, index: usize) -> &[u8] {
        let tensor = self.source_tensor(index);
        self.table[index].span().filter(|_| self.is_mapped(index)).map_or(tensor, |span| &tensor[span])
    }

    fn is_mapped(&self, index: usize) -> bool {
        matches!(&*self.source, Source::Checkpoint { tensors, .. } if tensors[index].is_some())
    }

    fn source_tensor(&self, index: usize) -> &[u8] {
        match (&self.supplied[index], &*self.source) {
            _ if self.table[index].part == Part::Number => &self.rank,
            (Some(bytes), _) => bytes,
            (None, Source::Checkpoint { checkpoint, tensors }) => {
                checkpoint.tensor(tensors[index].expect("what was not supplied was found")).data
            }
            (None, Source::Random(random)) => random.bytes(index),
        }
    }

    /// Fails if a file that the weights are mapped from has been written to.
    pub(crate) fn ensure_unchanged(&self) -> Result<()> {
        self.checkpoint().map_or(Ok(()), Checkpoint::ensure_unchanged).map_err(Error::WeightsChanged)
    }

    /// Adds a hash of all the tensors that the weights come from, which ranks then compare.
    pub fn with_digest(self, digest: [u8; 32]) -> Self {
        Self { digest: Some(digest), ..self }
    }

    /// Has sessions keep their counts of the experts' uses in `folder`, so that the next starts with the right ones.
    pub fn with_usage_folder(self, folder: PathBuf) -> Self {
        Self { usage_folder: Some(folder), ..self }
    }

    pub(crate) fn usage_folder(&self) -> Option<&Path> {
        self.usage_folder.as_deref()
    }

    pub(crate) fn checkpoint(&self) -> Option<&Checkpoint> {
        if let Source::Checkpoint { checkpoint, .. } = &*self.source { Some(checkpoint) } else { None }
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity { sample: self.sample(), digest: self.digest }
    }

    /// A hash of a few bytes of a few tensors, which tells most models apart without reading them.
    pub(crate) fn sample(&self) -> [u8; 32] {
        const TENSORS: usize = 64;
        const BYTES: usize = 64;
        let mut hasher = blake3::Hasher::new();
        for index in (0..self.table.len()).step_by(self.table.len() / TENSORS + 1) {
            if self.table[index].part != Part::Number && self.table[index].stored_bytes() > 0 {
                // Ranks on unlike CPUs may have the same weights in different packings.
                let (shape, [packing, _]) = (self.table[index].plane_shape(), self.change_of_packing(index));
                let row = packing.row(self.whole(index), shape, shape.rows / 2);
                hasher.update(row.chunks(BYTES).next().unwrap_or_default());
            }
        }
        hasher.finalize().into()
    }

    /// Returns a view of these tensors for another rank.
    pub(crate) fn for_rank(&self, rank: usize) -> Self {
        let (table, supplied, source) = (self.table.clone(), self.supplied.clone(), self.source.clone());
        let (found, packings) = (self.found.clone(), self.packings.clone());
        let (rank, gathered) = ((rank as i32).to_le_bytes(), vec![OnceLock::new(); table.len()]);
        Self {
            table,
            supplied,
            source,
            digest: self.digest,
            found,
            packings,
            rank,
            gathered,
            usage_folder: self.usage_folder.clone(),
            uploaded: Mutex::default(),
        }
    }

    pub(crate) fn rank(&self) -> usize {
        i32::from_le_bytes(self.rank) as usize
    }

    /// The entries of `stack` that the rank holds.
    pub(crate) fn held<'a>(&'a self, stack: &'a [usize]) -> impl Iterator<Item = usize> + 'a {
        stack.iter().copied().filter(|&index| self.table[index].is_held_by(self.rank()))
    }

    /// Whether the rank holds the entry `index`, and steps read all of it. They read only a few rows of a lookup table,
    /// and some of those are far larger than any memory.
    pub(crate) fn is_read_whole(&self, index: usize) -> bool {
        self.table[index].is_held_by(self.rank()) && owner(&self.table[index], &self.table).role != Role::Table
    }

    /// Whether the entry `index` is a table that the rank holds, and that is [not large](LARGE_TABLE_BYTES).
    pub(crate) fn is_small_table(&self, index: usize) -> bool {
        let owner = owner(&self.table[index], &self.table);
        self.table[index].is_held_by(self.rank())
            && owner.role == Role::Table
            && owner.stored_bytes() <= LARGE_TABLE_BYTES
    }

    /// Pages in the `entries`, stopping early if `is_enough` returns true.
    pub(crate) fn touch(&self, entries: impl Iterator<Item = usize>, is_enough: impl Fn() -> bool) {
        /// The bytes read between checks of `is_enough`: little enough to read in a moment, even from a disk.
        const STRETCH_BYTES: usize = 1 << 20;
        let weights = entries.map(|index| self.bytes(index));
        weights.flat_map(|bytes| bytes.chunks(STRETCH_BYTES)).take_while(|_| !is_enough()).for_each(touch_pages);
    }

    /// Has the system start to read an entry from its file.
    pub(crate) fn read_ahead(&self, index: usize) {
        if let Source::Checkpoint { checkpoint, tensors } = &*self.source
            && let Some(tensor) = tensors[index]
        {
            checkpoint.read_ahead(tensor, self.table[index].span());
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

    fn new(table: &[Weight], supplied: Vec<Option<Vec<u8>>>, source: Source, packings: Packings) -> Self {
        Self {
            table: table.into(),
            supplied: supplied.into(),
            source: source.into(),
            digest: None,
            found: packings.clone(),
            packings,
            rank: [0; 4],
            gathered: vec![OnceLock::new(); table.len()],
            usage_folder: None,
            uploaded: Mutex::default(),
        }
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

fn touch_pages(bytes: &[u8]) {
    /// The smallest page of any system.
    const PAGE_BYTES: usize = 4096;
    black_box(bytes.iter().step_by(PAGE_BYTES).chain(bytes.last()).fold(0, |sum, byte| sum ^ byte));
}

fn validate(table: &[Weight]) -> Result<()> {
    validate_weights(table).map_err(|problem| Error::Inconsistent { problem })
}

/// The weight whose scales `weight` holds, or else `weight` itself.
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
