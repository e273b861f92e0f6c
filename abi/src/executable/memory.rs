//! Whose memory holds each weight, and how much memory a KV cache takes. Sizes saturate.

use super::{Argument, Cache, Code, Executable, Part, Role, Transfer};
use crate::{Limits, Pools};

/// The bytes of weights that the CPUs of some ranks on one machine read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostWeights {
    /// Weights that are used in place in their mapped files, so the ranks share them and the system can page them.
    pub mapped: u64,
    /// Lookup tables, which are also used in place, but of which a step reads only a few rows.
    pub tables: u64,
    /// Shards that are not contiguous in their matrices. Each rank copies its own, and no file backs them.
    pub copied: u64,
}

/// Whose memory holds a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Home {
    pub device: bool,
    pub host: bool,
}

impl Executable {
    /// The host memory that weights take on a machine that runs `ranks` of the executable's ranks.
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

    /// The home of each weight. A CPU counts as the device.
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
        // Weights that are streamed to the device live on the host.
        for &stack in self.streams().flatten() {
            of_stacks[stack] = Home { device: false, host: true };
        }
        for (stack, home) in self.stacks.iter().zip(of_stacks) {
            stack.iter().for_each(|&weight| homes[weight] = home);
        }
        homes.into_iter().map(|home| Home { device: home.device || !home.host, ..home }).collect()
    }

    /// The stacks of each [`Transfer::Stream`].
    pub fn streams(&self) -> impl Iterator<Item = &Vec<usize>> {
        self.plans.iter().flat_map(|plan| &plan.transfers).filter_map(|(_, transfer)| match transfer {
            Transfer::Stream { stacks, .. } => Some(stacks),
            _ => None,
        })
    }
}

impl Limits {
    /// The size of the pool of one KV cache.
    pub fn pool_bytes(self, pools: Pools, cache: Cache) -> usize {
        match cache {
            Cache::Paged { page_bytes } => pools.pages.saturating_mul(page_bytes),
            Cache::Ring { entry_bytes, positions, window } => {
                let saved = pools.snapshots.saturating_mul(window.saturating_sub(1));
                self.max_batch.saturating_mul(positions).saturating_add(saved).saturating_mul(entry_bytes)
            }
        }
    }
}
