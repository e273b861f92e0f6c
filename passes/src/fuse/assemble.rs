//! Writes a partition's kernels out as functions.

use std::collections::BTreeMap;
use std::sync::Arc;

use dsc_ir::{Function, Op, Value};

use super::choices::{Choices, GoalId, Selection};
use super::cost::{Partition, Priced};
use super::graph::Step;
use crate::kernel::is_hero;
use crate::names::mnemonic;
use crate::tuning::{fingerprint, key};
use crate::{Kernel, Keys, Place, Work};

/// A block as kernels, in an order that they can run in.
#[derive(Clone, Debug)]
pub(crate) struct FusedBlock {
    pub(crate) kernels: Vec<FusedKernel>,
    pub(crate) results: Vec<Slot>,
}

/// A kernel of a block, with the source of each of its parameters.
#[derive(Clone, Debug)]
pub(crate) struct FusedKernel {
    pub(crate) kernel: Kernel,
    pub(crate) inputs: Vec<Slot>,
    pub(crate) work: Work,
    pub(crate) keys: Keys,
}

impl FusedBlock {
    pub(super) fn fingerprint(&self) -> String {
        fingerprint(self.kernels.iter().map(|fused| &*fused.keys.kernel).collect::<String>())
    }
}

/// A buffer within a block: one of its parameters, or a result of one of its kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    Param(usize),
    Result { kernel: usize, index: usize },
}

/// Writes out each kernel of `partition` as a function. `block_key` and `rows` go into the kernels' [`Keys`].
pub(super) fn assemble(
    name: &str,
    block_key: &Arc<str>,
    rows: usize,
    choices: &Choices,
    selection: &Selection,
    partition: &Partition,
) -> FusedBlock {
    let slot = |buffer: GoalId| match choices.chosen(selection, buffer).step {
        Step::Given(index, _) => Slot::Param(index),
        _ => {
            let mut filled = partition.kernels.iter().enumerate().filter_map(|(kernel, priced)| {
                priced.buffers.iter().position(|&other| other == buffer).map(|index| Slot::Result { kernel, index })
            });
            filled.next().expect("the partition fills every buffer that it reads")
        }
    };
    let kernel = |priced: &Priced| {
        let mut writer = Writer::new(choices, selection);
        let results = priced.buffers.iter().map(|&buffer| writer.value(choices.chosen(selection, buffer).needs[0]));
        writer.body.results = results.collect();
        let Writer { mut body, places, loads, .. } = writer;
        body.name = name_in_keys(name, &body);
        let kernel = Kernel {
            name: String::new(),
            params: Vec::new(),
            block: name.to_owned(),
            body,
            places,
            rows: priced.rows,
            schedule: priced.schedule,
        };
        let keys = Keys { block: block_key.clone(), kernel: key(&kernel.body.name, rows, &kernel.fingerprint()) };
        FusedKernel { kernel, keys, inputs: loads.into_iter().map(slot).collect(), work: priced.work }
    };
    FusedBlock {
        kernels: partition.kernels.iter().map(kernel).collect(),
        results: choices.roots.iter().copied().map(slot).collect(),
    }
}

/// Writes the body of one kernel, following the selected choices from its results backwards.
struct Writer<'a> {
    choices: &'a Choices,
    selection: &'a Selection,
    body: Function,
    places: Vec<Place>,
    /// The buffer behind each parameter.
    loads: Vec<GoalId>,
    written: BTreeMap<GoalId, Value>,
}

impl<'a> Writer<'a> {
    fn new(choices: &'a Choices, selection: &'a Selection) -> Self {
        let (places, loads) = (Vec::new(), Vec::new());
        Self { choices, selection, body: Function::default(), places, loads, written: BTreeMap::new() }
    }

    fn value(&mut self, goal: GoalId) -> Value {
        if let Some(&value) = self.written.get(&goal) {
            return value;
        }
        let choice = self.choices.chosen(self.selection, goal);
        let (value, place) = match &choice.step {
            Step::Load(_) | Step::Inline | Step::Narrow(_) => return self.value(choice.needs[0]),
            Step::Given(..) | Step::Kernel => {
                self.loads.push(goal);
                (self.body.param(self.choices[goal].ty.clone()), Place::Memory)
            }
            Step::Compute(place, op) => {
                let operands: Vec<Value> = choice.needs.iter().map(|&need| self.value(need)).collect();
                (self.body.push(op.clone(), &operands), *place)
            }
        };
        let value = value.expect("the e-graph checked the shapes");
        self.places.push(place);
        self.written.insert(goal, value);
        value
    }
}

/// The name under which a kernel's tuning results are stored, which therefore cannot change.
fn name_in_keys(block: &str, body: &Function) -> String {
    let mut parts = vec![block.to_owned()];
    for (_, inst) in body.insts() {
        let telling =
            matches!(inst.op, Op::Reduce(..) | Op::TopK(_) | Op::Sort(_) | Op::Gather | Op::Write | Op::Repeat(_));
        if (telling || is_hero(&inst.op)) && !parts.contains(&mnemonic(&inst.op)) {
            parts.push(mnemonic(&inst.op));
        }
    }
    let result = &body[body.results[0]];
    if parts.len() == 1 {
        parts.push(mnemonic(&result.op));
    }
    if !result.ty.shape.is_empty() {
        parts.push(result.ty.shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x"));
    }
    parts.join("_")
}
