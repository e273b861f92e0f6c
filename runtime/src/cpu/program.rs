//! Resolves every index in an executable's plans to an address, so that a step looks nothing up.

use std::sync::atomic::{AtomicPtr, Ordering};

use dsc_abi::cpu::{KernelFn, PrimitiveFn};
use dsc_abi::executable::{Argument, Blocks, Call, CpuCode, Executable};
use dsc_kernels::{Isa, Selection};

use super::code::Code;
use crate::buffers::Buffers;
use crate::error::Result;
use crate::kv::KvCacheManager;
use crate::region::Address;
use crate::tables::Tables;
use crate::weights::Weights;

/// The CPU's plans, bound to addresses. They may be run for as long as everything in their [`Operands`] lives.
pub(super) struct Program {
    /// The calls of each launch of each plan. A launch that runs on a GPU has none here.
    pub(super) plans: Vec<Vec<Vec<BoundCall>>>,
    pub(super) primitives: Vec<PrimitiveFn>,
    // The calls point into these two.
    _code: Code,
    stacks: Vec<Vec<AtomicPtr<u8>>>,
}

/// A [`Call`] that is ready to run.
pub(super) struct BoundCall {
    pub(super) kernel: KernelFn,
    pub(super) arguments: Box<[Address]>,
    /// The call's token dimension, as the plan's table layout numbers it.
    pub(super) dim: usize,
    pub(super) blocks: Blocks,
    pub(super) rows_per_block: usize,
    pub(super) tiles: usize,
    pub(super) threads: usize,
    /// The call's index among the CPU's calls of its plan.
    pub(super) number: usize,
}

/// The owners of the memory that kernel arguments point to.
pub(super) struct Operands<'a> {
    pub(super) executable: &'a Executable,
    pub(super) weights: &'a Weights,
    pub(super) buffers: &'a Buffers,
    pub(super) kv_manager: &'a KvCacheManager,
    pub(super) tables: &'a Tables,
}

impl Program {
    pub(super) fn bind(code: &CpuCode, operands: Operands<'_>, isa: Isa) -> Result<Self> {
        let Operands { executable, weights, .. } = operands;
        let stack = |stack: &Vec<usize>| {
            weights.held(stack).map(|weight| Address::of(weights.bytes(weight)).0.into()).collect()
        };
        let binder = Binder {
            operands,
            code: Code::load(&code.kernels)?,
            stacks: executable.stacks.iter().map(stack).collect(),
        };
        binder.code.tell_profiler(&code.kernels, &executable.kernels)?;
        let selection = Selection { isa, packings: weights.packings().clone() };
        Ok(Self {
            plans: (0..executable.plans.len()).map(|plan| binder.plan(plan)).collect(),
            primitives: code.imports.iter().map(|&primitive| selection.resolve(primitive)).collect(),
            _code: binder.code,
            stacks: binder.stacks,
        })
    }

    /// Sets the address at which later launches find this `entry` of a stack.
    pub(super) fn point(&self, stack: usize, entry: usize, address: Address) {
        // The store can be relaxed, because starting the threads on a launch orders it before their reads.
        self.stacks[stack][entry].store(address.0, Ordering::Relaxed);
    }
}

struct Binder<'a> {
    operands: Operands<'a>,
    code: Code,
    stacks: Vec<Vec<AtomicPtr<u8>>>,
}

impl Binder<'_> {
    fn plan(&self, plan: usize) -> Vec<Vec<BoundCall>> {
        let (mut numbers, executable) = (0.., self.operands.executable);
        let launches = executable.plans[plan].launches.iter().enumerate();
        let launch = |(launch, calls): (usize, &Vec<Call>)| {
            let own = calls.iter().filter(|_| executable.is_on_cpu(&executable.plans[plan], launch));
            own.zip(&mut numbers).map(|(call, number)| self.call(call, plan, number)).collect()
        };
        launches.map(launch).collect()
    }

    fn call(&self, call: &Call, plan: usize, number: usize) -> BoundCall {
        BoundCall {
            kernel: self.code.entry(call.kernel),
            arguments: call.arguments.iter().map(|&argument| self.address(argument, plan)).collect(),
            dim: self.operands.tables.layout(plan).dim(call.dim),
            blocks: call.blocks,
            rows_per_block: call.rows_per_block,
            tiles: call.tiles,
            threads: call.threads.map_or(usize::MAX, usize::from),
            number,
        }
    }

    fn address(&self, argument: Argument, plan: usize) -> Address {
        let Operands { executable, weights, buffers, kv_manager, tables } = self.operands;
        match argument {
            Argument::Arena { offset, .. } => buffers.arena.address().plus(offset),
            Argument::Weight(weight) => Address::of(weights.bytes(weight)),
            Argument::Stack(stack) => Address::of(&self.stacks[stack]),
            Argument::Constant(constant) => Address::of(&executable.constants[constant]),
            Argument::Cache(cache) => buffers.pools[cache].address(),
            Argument::Pages => kv_manager.page_table().address(),
            Argument::Table(..) => tables.entries().address().plus(tables.layout(plan).offset(argument)),
            Argument::Runs(_) | Argument::Scratch | Argument::Number(_) => {
                unreachable!("validation keeps these from CPU code")
            }
        }
    }
}
