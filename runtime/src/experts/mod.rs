//! Pools that hold the most used of a model's routed experts: a GPU's cache of them, or a CPU's memory in front of a
//! disk.
//!
//! Kernels reach experts through tables of addresses, so moving one changes no code.

mod directory;
mod usage;

use std::ops::Range;

use dsc_abi::executable::{Executable, Routing};

pub(crate) use self::directory::all_bytes;
pub use self::directory::{Arrival, Directory, LayerShape, PoolStatistics};
use self::usage::UsageFile;
use crate::weights::Weights;

/// The statistics of a session's pools of experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct ExpertStatistics {
    /// The caches of all the session's GPUs together, if their host holds the experts.
    pub cached: Option<PoolStatistics>,
    /// The CPU's resident pool, if it leaves some experts on disk.
    pub resident: Option<PoolStatistics>,
}

/// The weights that make up each expert of some layers, and where they lie within a slot.
pub(crate) struct Experts {
    layers: Vec<Layer>,
}

struct Layer {
    stacks: Vec<usize>,
    /// One entry for each of `stacks`: the index of every expert's weight in that stack, as far as this rank holds
    /// them, and the bytes that such a weight takes within an expert's slot.
    planes: Vec<(Vec<usize>, Range<usize>)>,
}

impl Experts {
    /// Lays out the slots. `layers` lists the stacks of each layer in order, and `room` rounds the size of a weight up
    /// to what it takes in a slot.
    pub(crate) fn new(executable: &Executable, rank: usize, layers: Vec<&[usize]>, room: fn(usize) -> usize) -> Self {
        let layer = |stacks: &[usize]| {
            let mut end = 0;
            let plane = |&stack: &usize| {
                let is_held = |&weight: &usize| executable.weights[weight].is_held_by(rank);
                let held: Vec<usize> = executable.stacks[stack].iter().copied().filter(is_held).collect();
                let bytes = held.iter().map(|&weight| executable.weights[weight].held_bytes(rank)).max();
                let start = end;
                end += room(bytes.unwrap_or(0));
                (held, start..end)
            };
            Layer { stacks: stacks.to_vec(), planes: stacks.iter().map(plane).collect() }
        };
        Self { layers: layers.into_iter().map(layer).collect() }
    }

    pub(crate) fn shapes(&self) -> Vec<LayerShape> {
        let shape = |Layer { planes, .. }: &Layer| LayerShape {
            experts: planes.iter().map(|(weights, _)| weights.len()).min().unwrap_or(0),
            bytes: planes.last().map_or(0, |(_, place)| place.end),
        };
        self.layers.iter().map(shape).collect()
    }

    pub(crate) fn layer_of(&self, routing: &Routing) -> usize {
        self.layers.partition_point(|layer| layer.stacks < routing.stacks)
    }

    /// Each stack of `layer`, with the weights of its experts and where one of those lies within a slot.
    pub(crate) fn planes(&self, layer: usize) -> impl Iterator<Item = (usize, &[usize], Range<usize>)> {
        let Layer { stacks, planes } = &self.layers[layer];
        stacks.iter().zip(planes).map(|(&stack, (weights, place))| (stack, &weights[..], place.clone()))
    }

    /// A flag for each expert of `layer`, which is set if it is among `ids`.
    pub(crate) fn chosen(&self, layer: usize, ids: impl Iterator<Item = usize>) -> Vec<bool> {
        let mut is_chosen = vec![false; self.planes(layer).map(|(_, weights, _)| weights.len()).min().unwrap_or(0)];
        ids.for_each(|id| is_chosen.get_mut(id).into_iter().for_each(|chosen| *chosen = true));
        is_chosen
    }
}

/// A [`Directory`] whose counts of use are saved to a file, so that the next run starts with the right experts.
pub(crate) struct SavedDirectory {
    pub(crate) directory: Directory,
    file: Option<UsageFile>,
}

impl SavedDirectory {
    /// Loads into `directory` the counts that were last saved for these `experts` in the pool called `name`. A pool
    /// with no name is neither loaded nor saved.
    pub(crate) fn open(mut directory: Directory, experts: &Experts, weights: &Weights, name: Option<&str>) -> Self {
        let file = weights.usage_folder().zip(name).map(|(folder, name)| {
            let mut key = blake3::Hasher::new();
            key.update(name.as_bytes()).update(&weights.sample()).update(&weights.rank().to_le_bytes());
            experts.layers.iter().for_each(|layer| _ = key.update(&layer.stacks[0].to_le_bytes()));
            UsageFile::new(folder, key.finalize())
        });
        file.iter().for_each(|file| _ = file.load(&mut directory));
        Self { directory, file }
    }

    /// Counts the top-k ids that a step has chosen in `layer`, and saves the counts if that is due.
    pub(crate) fn record(&mut self, layer: usize, choices: &[u8]) {
        self.directory.record(layer, ids(choices));
        if self.file.as_ref().is_some_and(UsageFile::is_due) {
            self.save();
        }
    }

    fn save(&mut self) {
        if let Some(file) = self.file.as_mut().filter(|_| self.directory.statistics().choices > 0) {
            let _ = file.save(&mut self.directory);
        }
    }
}

impl Drop for SavedDirectory {
    fn drop(&mut self) {
        self.save();
    }
}

/// The top-k ids in the bytes of a [`Routing`].
pub(crate) fn ids(choices: &[u8]) -> impl Iterator<Item = usize> + Clone {
    choices.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id) as usize)
}

impl std::iter::Sum for PoolStatistics {
    fn sum<I: Iterator<Item = Self>>(pools: I) -> Self {
        pools.fold(Self::default(), |a, b| Self {
            bytes: a.bytes + b.bytes,
            all_bytes: a.all_bytes + b.all_bytes,
            choices: a.choices + b.choices,
            hits: a.hits + b.hits,
            moved_bytes: a.moved_bytes + b.moved_bytes,
        })
    }
}
