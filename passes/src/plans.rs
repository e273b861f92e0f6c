//! The result of the passes: kernels, and for each size of step a plan of launches, transfers and buffers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dsc_abi::executable::{self, Buffer, BufferId, CallId};
use dsc_ir::{Entry, GlobalId, Input};
use serde::{Deserialize, Serialize};

use crate::tuning::{fingerprint, key};
use crate::{Kernel, KernelId, Keys, Switches, Work};

/// A program, ready for a code generator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Planned {
    pub kernels: Vec<Kernel>,
    /// A plan for each entry point and size of step, in order of entry point and then smallest first.
    pub plans: Vec<Plan>,
    /// Whether the plans are [batch-invariant](crate::Passes::invariant), which the back end then has to be too.
    pub invariant: bool,
}

impl Planned {
    /// The size of the arena that serves every plan.
    pub fn arena_bytes(&self) -> usize {
        self.plans.iter().map(Plan::arena_bytes).max().unwrap_or(0)
    }
}

/// How to run a step of `entry` with up to `rows` tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub entry: Entry,
    pub rows: usize,
    /// The context length, in cached positions, that the plan's [`Work`] is estimated for.
    pub depth: usize,
    /// The invocations of each launch, which do not depend on each other.
    pub launches: Vec<Vec<Invocation>>,
    /// The indices of the launches that a GPU leaves to its host, in order. The GPU goes on with earlier launches
    /// meanwhile.
    pub host_launches: Vec<usize>,
    /// See [`executable::Plan::device_starts`].
    pub device_starts: Vec<usize>,
    /// The transfers in order, each with the index of the launch that it follows.
    pub transfers: Vec<(usize, Transfer)>,
    pub buffers: Vec<Buffer>,
    /// See [`executable::Plan::inputs`].
    pub inputs: Vec<(Input, BufferId)>,
    /// See [`executable::Plan::output`].
    pub output: Option<BufferId>,
    /// The buffer for each of [`dsc_ir::Program::layers`]. A buffer holds its value from the first launch of its life
    /// to the last.
    pub layers: Vec<BufferId>,
    /// The optimisations for GPUs that are turned off for all the plan's kernels. Most of them concern the back end.
    pub without: Switches,
    /// A name for each buffer that holds a result of a block, from which the kernels' parameters get their names.
    #[serde(skip)]
    pub(crate) words: BTreeMap<usize, String>,
}

impl Plan {
    /// The key under which the tuning results for a whole step are stored. It depends on the plan's blocks, and not on
    /// their forms.
    pub fn key(&self) -> Arc<str> {
        let blocks: BTreeSet<&str> = self.launches.iter().flatten().map(|call| &*call.keys.block).collect();
        key("step", self.rows, &fingerprint(String::from_iter(blocks)))
    }
}

/// A kernel with its operands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invocation {
    pub kernel: KernelId,
    /// The call that the invocation is a part of, among those of its entry point once blocks have been cut at their
    /// sites.
    pub call: usize,
    /// The layer of that call. Calls after the last layer count as one more.
    pub layer: usize,
    /// The location of each parameter of the kernel's body.
    pub inputs: Vec<Location>,
    /// The location of each result of the kernel's body. A KV cache is written in place.
    pub outputs: Vec<Location>,
    /// The most rows that the invocation can have in its plan.
    pub rows: usize,
    pub work: Work,
    pub keys: Keys,
    /// See [`executable::Call::depends_on`].
    pub depends_on: Vec<CallId>,
}

/// The memory that holds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    Global(GlobalId),
    Buffer(BufferId),
}

/// A transfer whose buffers have no place in the arena yet.
pub type Transfer = executable::Transfer<BufferId, GlobalId>;
