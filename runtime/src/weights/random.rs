//! Generates random weights, for running a model without its checkpoint.
//!
//! Every tensor is a window on a pool of random draws. It has the pool to itself unless the weights overlap. Each piece
//! of a pool has a generator of its own, so the values do not depend on which thread fills it.

use std::ops::Range;

use dsc_abi::Packings;
use dsc_abi::executable::{Role, Weight};
use memmap2::{Mmap, MmapMut};
use rayon::iter::{IntoParallelIterator, ParallelBridge, ParallelIterator};

use super::distribution::Distribution;
use super::pages::{self, Advice};
use super::{owner, repeat};
use crate::error::{Error, Result};
use crate::{host, region};

const PURPOSE: &str = "random weights";

const POOL_ALIGNMENT: usize = 64;

/// The elements that a thread fills at a time.
const PIECE_ELEMENTS: usize = 1 << 20;

/// The size up to which a tensor never shares a pool.
const SMALL_BYTES: usize = 64 << 10;

/// The offset from one window on a pool to the next. It gives as little alignment as a real checkpoint does.
const WINDOW_STEP: usize = 8;

/// The settings for generating random weights.
#[derive(Clone, Debug, Default)]
pub struct Random {
    pub seed: u64,
    /// Lets a model be larger than memory. Large tensors of one kind are then overlapping windows on one pool, each at
    /// an offset of its own, and a large table repeats itself.
    ///
    /// The tensors still all differ, which is enough to check results. They stay in the CPU's caches, so they are no
    /// use for timing.
    pub overlaps: bool,
    /// The packings to generate the weights in. Unless the weights overlap, their values do not depend on the packings.
    pub packings: Packings,
}

/// The random tensors of a whole weight table.
pub(super) struct RandomWeights {
    /// The mapping that holds all pools that do not repeat.
    common: MmapMut,
    /// Where the memory of each pool is.
    homes: Vec<Home>,
    /// The pool of each tensor, and its range of bytes within that.
    windows: Vec<(usize, Range<usize>)>,
}

enum Home {
    Common { start: usize },
    Repeating(Mmap),
}

/// A run of random draws, on which one or more tensors are windows.
struct Pool<'a> {
    /// The first weight in the pool, whose label seeds it.
    first: &'a Weight,
    kind: Kind,
    bytes: usize,
    windows: usize,
}

/// The properties that tensors must have in common to share a pool.
#[derive(Clone, Copy, PartialEq)]
struct Kind {
    distribution: Distribution,
    /// Whether the pool may repeat itself. Only lookup tables may: repeated rows of another matrix would make its
    /// outputs tie.
    may_repeat: bool,
}

impl RandomWeights {
    /// Generates the tensors of `table`, which must be valid.
    pub(super) fn new(table: &[Weight], random: &Random) -> Result<Self> {
        host::with_thread_pool(usize::MAX, || Self::generate(table, random))?
    }

    fn generate(table: &[Weight], random: &Random) -> Result<Self> {
        let (seed, (pools, windows)) = (random.seed, lay_out(table, random));
        let needed = pools.iter().map(Pool::memory_bytes).fold(0, usize::saturating_add);
        if let Some(available) = host::available_memory().filter(|&available| available < needed as u64) {
            return Err(Error::WeightsDoNotFit { needed: needed as u64, available });
        }
        let unrepeated = pools.iter().filter(|pool| pool.period().is_none());
        let common_bytes = unrepeated.map(Pool::memory_bytes).fold(0, usize::saturating_add);
        let mut common = region::map(common_bytes, PURPOSE)?;
        pages::advise(pages::addresses(&common), Advice::HugePage);
        let (mut homes, mut pieces, mut rest) = (Vec::new(), Vec::new(), &mut common[..]);
        for pool in &pools {
            if let Some(period) = pool.period() {
                let fill = |bytes: &mut [u8]| pool.pieces(bytes).par_bridge().for_each(|piece| piece.fill(seed));
                let mapping = repeat::map(pool.bytes, period, fill);
                let refused = |cause| Error::MappingRefused { purpose: PURPOSE, bytes: pool.bytes, cause };
                homes.push(Home::Repeating(mapping.map_err(refused)?));
            } else {
                homes.push(Home::Common { start: common_bytes - rest.len() });
                let padded = rest.split_off_mut(..pool.memory_bytes()).expect("the mapping has room for every pool");
                pieces.extend(pool.pieces(&mut padded[..pool.bytes]));
            }
        }
        pieces.into_par_iter().for_each(|piece| piece.fill(seed));
        // Any bytes are a matrix in any packing, so those that other tensors share can stay as they were drawn.
        let (mut rest, mut planes) = (&mut common[..], Vec::new());
        for pool in pools.iter().filter(|_| !random.overlaps) {
            let padded = rest.split_off_mut(..pool.memory_bytes()).expect("the mapping has room for every pool");
            planes.push((pool.first, &mut padded[..pool.bytes]));
        }
        planes
            .into_par_iter()
            .for_each(|(weight, plane)| random.packings.of(weight.format).pack(plane, weight.plane_shape()));
        Ok(Self { common, homes, windows })
    }

    pub(super) fn bytes(&self, index: usize) -> &[u8] {
        let (pool, window) = self.windows[index].clone();
        match &self.homes[pool] {
            Home::Common { start } => &self.common[*start..][window],
            Home::Repeating(mapping) => &mapping[window],
        }
    }
}

/// The pools, and each tensor's window on one.
fn lay_out<'a>(table: &'a [Weight], random: &Random) -> (Vec<Pool<'a>>, Vec<(usize, Range<usize>)>) {
    let (mut pools, mut windows) = (Vec::<Pool<'_>>::new(), Vec::new());
    // There is one shared pool for each kind of tensor, and a model has few kinds.
    let mut shared_pools = Vec::<usize>::new();
    for weight in table {
        let shares = random.overlaps && weight.stored_bytes() > SMALL_BYTES;
        let may_repeat = shares && owner(weight, table).role == Role::Table;
        let kind = Kind { distribution: Distribution::of(weight), may_repeat };
        let existing = shared_pools.iter().copied().find(|&pool| shares && pools[pool].kind == kind);
        let number = existing.unwrap_or_else(|| {
            shared_pools.extend(shares.then_some(pools.len()));
            pools.push(Pool { first: weight, kind, bytes: 0, windows: 0 });
            pools.len() - 1
        });
        windows.push((number, pools[number].add_window(random.packings.of(weight.format).bytes(weight.plane_shape()))));
    }
    (pools, windows)
}

impl Pool<'_> {
    fn add_window(&mut self, bytes: usize) -> Range<usize> {
        let start = self.windows * WINDOW_STEP * unit_bytes(self.first);
        let end = start.saturating_add(bytes);
        (self.windows, self.bytes) = (self.windows + 1, self.bytes.max(end));
        start..end
    }

    fn period(&self) -> Option<usize> {
        repeat::period(self.bytes).filter(|_| self.kind.may_repeat && unit_bytes(self.first) == 1)
    }

    fn memory_bytes(&self) -> usize {
        self.period().unwrap_or(self.bytes).checked_next_multiple_of(POOL_ALIGNMENT).unwrap_or(usize::MAX)
    }

    fn pieces<'a>(&'a self, memory: &'a mut [u8]) -> impl Iterator<Item = Piece<'a>> {
        let chunks = memory.chunks_mut(piece_bytes(self.first));
        chunks.enumerate().map(|(number, bytes)| Piece { pool: self, number, bytes })
    }
}

/// The part of a pool that one thread fills at a time.
struct Piece<'a> {
    pool: &'a Pool<'a>,
    /// The piece's index within its pool.
    number: usize,
    bytes: &'a mut [u8],
}

impl Piece<'_> {
    fn fill(self, seed: u64) {
        let mut key = blake3::Hasher::new();
        key.update(&seed.to_le_bytes()).update(&(self.number as u64).to_le_bytes());
        self.pool.kind.distribution.fill(self.bytes, key.update(self.pool.first.label().as_bytes()));
    }
}

/// The size of a block, if that has its scales among its codes and so must not be cut, and otherwise one.
fn unit_bytes(weight: &Weight) -> usize {
    let geometry = weight.format.encoding().map(|encoding| encoding.geometry());
    geometry.filter(|geometry| geometry.scales.is_none()).map_or(1, |geometry| geometry.codes.block_bytes)
}

/// The size of [`PIECE_ELEMENTS`] of a weight.
fn piece_bytes(weight: &Weight) -> usize {
    match (weight.format.encoding(), weight.role) {
        (Some(encoding), Role::Plain | Role::Table | Role::Supplied) => encoding.geometry().code_bytes(PIECE_ELEMENTS),
        (None, _) | (_, Role::Scales(_)) => PIECE_ELEMENTS * weight.plane_shape().word_bytes,
    }
}
