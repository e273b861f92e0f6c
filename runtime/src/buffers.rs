//! The memory that kernels write, which is the arena and the KV caches, and a view of it for tools that observe a step.

use dsc_abi::executable::{Argument, Cache, Executable, Home};
use dsc_abi::{PAGE_POSITIONS, Side};

use crate::error::Result;
use crate::kv::{KvCacheManager, Move, SequenceId};
use crate::options::SessionOptions;
use crate::region::{Paging, Region};
use crate::tables::{Step, Tables};

/// The arena and the KV caches of one side, in the host's memory.
pub(crate) struct Buffers {
    pub(crate) arena: Region<u8>,
    /// The memory of each KV cache.
    pub(crate) pools: Vec<Region<u8>>,
}

impl Buffers {
    pub(crate) fn new(executable: &Executable, options: &SessionOptions) -> Result<Self> {
        let pool = |&cache| Region::new(options.limits.pool_bytes(options.pools(), cache), Paging::Small, "a cache");
        Ok(Self {
            arena: Region::new(executable.arena_bytes, Paging::Huge, "the arena")?,
            pools: executable.caches.iter().map(pool).collect::<Result<_>>()?,
        })
    }

    /// Allocates the buffers of a GPU's host, which has an arena, and the KV caches of any layers that it runs.
    pub(crate) fn of_host(executable: &Executable, options: &SessionOptions) -> Result<Self> {
        let pool = |(&cache, home): (&Cache, Home)| {
            let bytes = if home.has(Side::Host) { options.limits.pool_bytes(options.pools(), cache) } else { 0 };
            Region::new(bytes, Paging::Small, "a cache")
        };
        Ok(Self {
            arena: Region::new(executable.arena_bytes, Paging::Small, "the arena")?,
            pools: executable.caches.iter().zip(executable.homes().caches).map(pool).collect::<Result<_>>()?,
        })
    }

    /// The bytes of an arena buffer or of a KV cache.
    pub(crate) fn of(&self, argument: Argument) -> &[u8] {
        match argument {
            Argument::Arena { offset, bytes } => &self.arena[offset..][..bytes],
            Argument::Cache(cache) => &self.pools[cache],
            _ => panic!("kernels do not write {argument:?}"),
        }
    }

    pub(crate) fn of_mut(&mut self, argument: Argument) -> &mut [u8] {
        match argument {
            Argument::Arena { offset, bytes } => &mut self.arena[offset..][..bytes],
            Argument::Cache(cache) => &mut self.pools[cache],
            _ => panic!("kernels do not write {argument:?}"),
        }
    }

    pub(crate) fn copy(&mut self, Move { from_cache, from, to_cache, to }: Move) {
        match self.pools.get_disjoint_mut([from_cache, to_cache]) {
            Ok([source, target]) => target[to..][..from.len()].copy_from_slice(&source[from]),
            Err(_) => self.pools[from_cache].copy_within(from, to),
        }
    }

    /// Views `len` f32 numbers of the arena, from an aligned `offset` in bytes.
    pub(crate) fn floats(&self, offset: usize, len: usize) -> &[f32] {
        // SAFETY: every pattern of bits is a valid f32.
        let (_, floats, _) = unsafe { self.arena.align_to::<f32>() };
        &floats[offset / size_of::<f32>()..][..len]
    }
}

/// A view of a session's memory between two launches. For CUDA it is a copy or, after a launch on the host, the host's
/// own memory.
pub struct Memory<'a> {
    pub(crate) executable: &'a Executable,
    pub(crate) buffers: &'a Buffers,
    pub(crate) kv_manager: &'a KvCacheManager,
    pub(crate) step: &'a Step,
}

impl<'a> Memory<'a> {
    /// The whole arena, aligned to 64.
    pub fn arena(&self) -> &'a [u8] {
        &self.buffers.arena
    }

    /// All the memory of a KV cache.
    ///
    /// # Panics
    /// If there is no such cache.
    pub fn pool(&self, cache: usize) -> &'a [u8] {
        &self.buffers.pools[cache]
    }

    /// The bytes that `argument` would point to if this step were taken by a `plan` of other `code`, which must be for
    /// the same program and buffers.
    ///
    /// # Panics
    /// If `argument` is not a buffer, a KV cache, a constant or a table of that plan.
    pub fn contents(&self, code: &Executable, plan: usize, argument: Argument) -> Result<Vec<u8>> {
        let bytes = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
        Ok(match argument {
            Argument::Constant(constant) => bytes(&code.constants[constant]),
            Argument::Pages => bytes(self.kv_manager.page_table()),
            Argument::Table(..) | Argument::Runs(_) => {
                let mut tables = Tables::new(code, code.limits, 0)?;
                tables.adopt(plan, self.step.clone());
                tables.table(plan, argument).iter().flat_map(|entry| entry.to_le_bytes()).collect()
            }
            _ => self.buffers.of(argument).to_vec(),
        })
    }

    /// The bytes in which `cache` keeps a position, which may be one that this step adds. For a paged cache that is the
    /// whole page. For a ring it is one entry, which a later position may have overwritten.
    ///
    /// # Panics
    /// If there is no such cache, the sequence is not open, or it has no page there.
    pub fn cached(&self, cache: usize, sequence: SequenceId, position: usize) -> &'a [u8] {
        let (number, bytes) = match self.executable.caches[cache] {
            Cache::Paged { page_bytes } => {
                (self.kv_manager.pages(sequence)[position / PAGE_POSITIONS] as usize, page_bytes)
            }
            Cache::Ring { entry_bytes, positions, .. } => {
                (self.kv_manager.slot(sequence) * positions + position % positions, entry_bytes)
            }
        };
        &self.buffers.pools[cache][number * bytes..][..bytes]
    }
}
