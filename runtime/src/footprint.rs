//! How much memory an executable needs. A session sizes its mappings by these same functions.
//!
//! Sizes saturate, so that an absurd model is refused for its size instead of overflowing.

use crate::abi::{PAGE_POSITIONS, WORKSPACE_BYTES};
use crate::cuda::Placement;
use crate::executable::{Argument, Cache, Code, Executable, Limits, Part, Role, Transfer};
use crate::session::table_bytes;
use crate::threads::Padded;

/// The memory that a [`crate::Session`] maps or, for CUDA, allocates on the device.
///
/// It is that of the first rank, which is the fullest. Code and launch lists, which are small, are not counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// A CPU maps these from the checkpoint, so they may exceed the machine's memory.
    pub weight_bytes: u64,
    /// Beside a GPU, and no part of the total: the experts and tables that stay mapped from the checkpoint.
    pub host_weight_bytes: u64,
    /// The pools of all caches, paged or rings.
    pub cache_bytes: u64,
    /// The values that pass between kernels.
    pub arena_bytes: u64,
    /// Scratch, workspaces and the tables of a step. For CUDA, also constants, padding and room for streamed stacks.
    pub thread_bytes: u64,
}

/// The weights that the CPUs of some ranks on one machine read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostWeights {
    /// Used in place, so the ranks share them and the system can page them.
    pub mapped: u64,
    /// Also in place, but a step reads only a few of their rows.
    pub tables: u64,
    /// Parts that are scattered over their matrices. Each rank copies its own, and no file backs them.
    pub copied: u64,
}

/// Whose memory holds a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Home {
    pub device: bool,
    pub host: bool,
}

/// The room in a session's caches, beside a slot in each ring for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Pools {
    /// Of [`PAGE_POSITIONS`] positions each, and enough for one whole context.
    pub pages: usize,
    /// How many positions the prefix cache can keep the rings' windows for.
    pub snapshots: usize,
}

impl Footprint {
    /// The sum of the four parts.
    pub fn total(&self) -> u64 {
        self.weight_bytes.saturating_add(self.working_bytes())
    }

    /// What no file backs.
    pub fn working_bytes(&self) -> u64 {
        self.cache_bytes.saturating_add(self.arena_bytes).saturating_add(self.thread_bytes)
    }
}

impl Executable {
    /// The memory of a session with these limits and this many threads, which CUDA does not use.
    pub fn footprint(&self, limits: Limits, threads: usize) -> Footprint {
        self.footprint_with(limits, limits.pools(), threads)
    }

    /// Like [`Self::footprint`], for a session whose sequences share these pools.
    pub fn footprint_with(&self, limits: Limits, pools: Pools, threads: usize) -> Footprint {
        let homes = self.homes();
        let held = |is_there: fn(&Home) -> bool| {
            sum(self.weights.iter().zip(&homes).filter(|(_, home)| is_there(home)).map(|(it, _)| it.held_bytes(0)))
        };
        let (weight_bytes, host_weight_bytes) = (held(|home| home.device), held(|home| home.host));
        let cache_bytes = sum(self.caches.iter().map(|&cache| limits.pool_bytes(pools, cache)));
        let tensors = Footprint {
            weight_bytes,
            host_weight_bytes,
            cache_bytes,
            arena_bytes: self.arena_bytes as u64,
            thread_bytes: 0,
        };
        let thread_bytes = match &self.code {
            Code::Cpu(_) => sum([
                self.bytes_per_thread().saturating_mul(threads),
                table_bytes(self, limits),
                limits.pages().saturating_mul(size_of::<u32>()),
            ]),
            Code::Cuda(code) => Placement::new(self, code, limits, pools, 0).bytes().saturating_sub(tensors.total()),
        };
        Footprint { thread_bytes, ..tensors }
    }

    /// What so many of its `ranks` read on one machine.
    pub fn host_weights(&self, ranks: usize) -> HostWeights {
        let (mut all, is_cpu) = (HostWeights::default(), matches!(self.code, Code::Cpu(_)));
        for (weight, _) in self.weights.iter().zip(self.homes()).filter(|(_, home)| home.host || is_cpu) {
            let role = if let Role::Scales(owner) = weight.role { self.weights[owner].role } else { weight.role };
            let in_place = if role == Role::Table { &mut all.tables } else { &mut all.mapped };
            let (total, holders) = match weight.part {
                Part::Cut { axis: 0, parts } => (in_place, ranks.min(parts)),
                Part::Cut { .. } => (&mut all.copied, ranks),
                Part::Owner(owner) => (in_place, usize::from(owner < ranks)),
                Part::Whole | Part::Number => (in_place, 1),
            };
            let holder = if let Part::Owner(owner) = weight.part { owner } else { 0 };
            *total = total.saturating_add(weight.held_bytes(holder).saturating_mul(holders) as u64);
        }
        all
    }

    /// For each weight. A CPU counts as the device.
    pub fn homes(&self) -> Vec<Home> {
        let mut homes = vec![Home { device: false, host: false }; self.weights.len()];
        let mut of_stacks = vec![Home { device: false, host: false }; self.stacks.len()];
        for plan in self.plans.iter().filter(|_| matches!(self.code, Code::Cuda(_))) {
            for (launch, calls) in plan.launches.iter().enumerate() {
                for argument in calls.iter().flat_map(|call| &call.arguments) {
                    let home = match *argument {
                        Argument::Weight(weight) => &mut homes[weight],
                        Argument::Stack(stack) => &mut of_stacks[stack],
                        _ => continue,
                    };
                    *if plan.is_on_host(launch) { &mut home.host } else { &mut home.device } = true;
                }
            }
        }
        // What a device is streamed does not live there.
        for &stack in self.streams().flatten() {
            of_stacks[stack] = Home { device: false, host: true };
        }
        for (stack, home) in self.stacks.iter().zip(of_stacks) {
            stack.iter().for_each(|&weight| homes[weight] = home);
        }
        homes.into_iter().map(|home| Home { device: home.device || !home.host, ..home }).collect()
    }

    /// The stacks of each [`Transfer::Stream`].
    pub(crate) fn streams(&self) -> impl Iterator<Item = &Vec<usize>> {
        self.plans.iter().flat_map(|plan| &plan.transfers).filter_map(|(_, transfer)| match transfer {
            Transfer::Stream { stacks, .. } => Some(stacks),
            _ => None,
        })
    }

    /// A workspace and then the largest scratch, padded so that no two threads share a cache line.
    pub(crate) fn bytes_per_thread(&self) -> usize {
        let Some(code) = self.cpu_code() else { return 0 };
        let scratch = code.kernels.iter().map(|kernel| kernel.scratch_bytes).max().unwrap_or(0);
        scratch.saturating_add(WORKSPACE_BYTES).checked_next_multiple_of(align_of::<Padded<u8>>()).unwrap_or(usize::MAX)
    }
}

impl Limits {
    pub(crate) fn pages_per_sequence(self) -> usize {
        self.max_context.div_ceil(PAGE_POSITIONS)
    }

    pub(crate) fn pages(self) -> usize {
        self.pages_per_sequence().saturating_mul(self.max_batch)
    }

    /// Pages for every sequence to fill its context, and no snapshots.
    pub(crate) fn pools(self) -> Pools {
        Pools { pages: self.pages(), snapshots: 0 }
    }

    pub(crate) fn pool_bytes(self, pools: Pools, cache: Cache) -> usize {
        match cache {
            Cache::Paged { page_bytes } => pools.pages.saturating_mul(page_bytes),
            Cache::Ring { entry_bytes, positions, window } => {
                let saved = pools.snapshots.saturating_mul(window.saturating_sub(1));
                self.max_batch.saturating_mul(positions).saturating_add(saved).saturating_mul(entry_bytes)
            }
        }
    }
}

fn sum(sizes: impl IntoIterator<Item = usize>) -> u64 {
    sizes.into_iter().fold(0, |total, bytes| total.saturating_add(bytes as u64))
}
