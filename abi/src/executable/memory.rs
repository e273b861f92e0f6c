//! Memory accounting: which processor holds each weight and KV cache, and how many bytes they take. Sizes saturate.

use std::collections::BTreeSet;

use super::{Argument, Cache, Code, Executable, Part, Role, Routing, Transfer};
use crate::{Limits, Pools, Side};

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

/// The set of sides whose memory holds a weight or a KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Home(u16);

impl Home {
    fn bit(side: Side) -> u16 {
        if let Side::Device(device) = side { 2 << device } else { 1 }
    }

    fn only(side: Side) -> Self {
        Self(Self::bit(side))
    }

    pub fn has(self, side: Side) -> bool {
        self.0 & Self::bit(side) != 0
    }
}

/// The home of each weight and of each KV cache.
#[derive(Clone, Debug)]
pub struct Homes {
    pub weights: Vec<Home>,
    pub caches: Vec<Home>,
}

impl Executable {
    /// The host memory that weights take on a machine that runs `ranks` of the executable's ranks.
    pub fn host_weights(&self, ranks: usize) -> HostWeights {
        let (mut all, is_cpu) = (HostWeights::default(), matches!(self.code, Code::Cpu(_)));
        for (weight, _) in
            self.weights.iter().zip(self.homes().weights).filter(|(_, home)| home.has(Side::Host) || is_cpu)
        {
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

    /// Works out which sides hold each weight and KV cache. One that no kernel reads goes to the last device.
    pub fn homes(&self) -> Homes {
        let [mut weights, mut stacks, mut caches] =
            [self.weights.len(), self.stacks.len(), self.caches.len()].map(|len| vec![Home::default(); len]);
        for plan in self.plans.iter().filter(|_| matches!(self.code, Code::Cuda(_))) {
            for (launch, calls) in plan.launches.iter().enumerate() {
                for argument in calls.iter().flat_map(|call| &call.arguments) {
                    let home = match *argument {
                        Argument::Weight(weight) => &mut weights[weight],
                        Argument::Stack(stack) => &mut stacks[stack],
                        Argument::Cache(cache) => &mut caches[cache],
                        _ => continue,
                    };
                    home.0 |= Home::bit(plan.side_of(launch));
                }
            }
        }
        // A device only borrows the experts that it caches, or that are streamed to it.
        for &stack in (0..self.devices()).flat_map(|device| self.borrowed_experts(device)).flatten() {
            stacks[stack] = Home::only(Side::Host);
        }
        for (stack, home) in self.stacks.iter().zip(stacks) {
            stack.iter().for_each(|&weight| weights[weight] = home);
        }
        for home in weights.iter_mut().chain(&mut caches).filter(|home| home.0 == 0) {
            *home = Home::only(Side::Device(self.devices() - 1));
        }
        Homes { weights, caches }
    }

    /// The stacks of each layer whose experts live on the host, and of which `device` may cache some.
    pub fn borrowed_experts(&self, device: usize) -> Vec<&[usize]> {
        self.distinct_stacks(|transfer| match transfer {
            Transfer::Divide { device: own, routing, .. } | Transfer::Stream { device: own, routing } => {
                Some(routing).filter(|_| *own == device)
            }
            _ => None,
        })
    }

    /// The stacks of each layer whose experts are ever streamed to `device`.
    pub fn streamed_experts(&self, device: usize) -> Vec<&[usize]> {
        self.distinct_stacks(|transfer| match transfer {
            Transfer::Stream { device: own, routing } if *own == device => Some(routing),
            _ => None,
        })
    }

    /// The stacks of each layer whose experts the CPU need not keep resident.
    pub fn loaded_experts(&self) -> Vec<&[usize]> {
        self.distinct_stacks(|transfer| if let Transfer::Load(routing) = transfer { Some(routing) } else { None })
    }

    /// The bytes of all experts of these `layers`, on all ranks together. A layer is given as the indices of its
    /// stacks.
    pub fn expert_bytes(&self, layers: &[&[usize]]) -> u64 {
        let weights = layers.iter().copied().flatten().flat_map(|&stack| &self.stacks[stack]);
        weights.fold(0, |total, &weight| total.saturating_add(self.weights[weight].stored_bytes() as u64))
    }

    /// Whether experts may enter and leave the caches of devices during a run.
    pub fn experts_may_move(&self) -> bool {
        !self.transfers().any(|transfer| matches!(transfer, Transfer::Divide { may_move: false, .. }))
    }

    fn distinct_stacks<'a>(&'a self, select: impl Fn(&'a Transfer) -> Option<&'a Routing>) -> Vec<&'a [usize]> {
        Vec::from_iter(BTreeSet::from_iter(self.transfers().filter_map(select).map(|routing| &routing.stacks[..])))
    }

    fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.plans.iter().flat_map(|plan| &plan.transfers).map(|(_, transfer)| transfer)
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
