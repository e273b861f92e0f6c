//! Unrolls a program's calls into kernels, and groups those into launches.

use dsc_ir::{Class, Function, GlobalId, Op, Operand, Type, intern};
use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::fuse::{FusedBlock, Slot};
use crate::memory::{self, Buffer, BufferId};
use crate::sites::{Placed, Site};
use crate::target::Workload;
use crate::{Filled, Kernel, KernelId, Keys, Transfer, Work};

/// How to run a step of up to `rows` tokens.
#[derive(Clone, Debug)]
pub struct Plan {
    pub rows: usize,
    /// The cached positions that its [`Work`] is reckoned for.
    pub depth: usize,
    /// The invocations of one launch do not depend on each other.
    pub launches: Vec<Vec<Invocation>>,
    /// Those that a GPU leaves to its host, in order. The GPU goes on with earlier launches meanwhile.
    pub host_launches: Vec<usize>,
    /// In order, each with the launch that it follows.
    pub transfers: Vec<(usize, Transfer)>,
    pub buffers: Vec<Buffer>,
    pub output: BufferId,
    /// For each of [`dsc_ir::Program::layers`]. A buffer holds its value from the first launch of its life to the last.
    pub layers: Vec<BufferId>,
}

/// A kernel with its operands.
#[derive(Clone, Debug)]
pub struct Invocation {
    pub kernel: KernelId,
    /// For each parameter of the kernel's body.
    pub inputs: Vec<Location>,
    /// For each of its results. A cache is written in place.
    pub outputs: Vec<Location>,
    /// The most rows that it can have in its plan.
    pub rows: usize,
    pub work: Work,
    pub keys: Keys,
}

/// Where a value lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Global(GlobalId),
    Buffer(BufferId),
}

/// A value, and the invocation that has to run before it can be read.
#[derive(Clone, Copy)]
struct Produced {
    location: Location,
    by: Option<NodeIndex>,
}

enum Task {
    Kernel(Invocation),
    Collective(Transfer),
}

/// The tasks of a whole step, with an edge for each dependency. They wait until something has to follow them.
struct Unrolled<'a> {
    graph: DiGraph<Task, ()>,
    /// For each task that has its place: how many launches have run when its results can be read.
    ready: Vec<Option<usize>>,
    launches: Vec<Vec<Invocation>>,
    host_launches: Vec<usize>,
    transfers: Vec<(usize, Transfer)>,
    share_launches: bool,
    /// The bytes of each buffer.
    sizes: Vec<usize>,
    kernels: &'a mut Vec<Kernel>,
    workload: &'a Workload,
}

/// Schedules a program whose blocks were fused into `blocks`, all but its collectives. Adds the kernels that it uses to
/// `kernels`.
pub(crate) fn schedule(
    Placed { program, sites }: &Placed,
    blocks: &[Option<FusedBlock>],
    workload: &Workload,
    share_launches: bool,
    kernels: &mut Vec<Kernel>,
) -> Plan {
    let (graph, ready, launches, host_launches, transfers, sizes) = Default::default();
    let mut unrolled =
        Unrolled { graph, ready, launches, host_launches, transfers, share_launches, sizes, kernels, workload };
    let mut results: Vec<Vec<Produced>> = Vec::new();
    let find = |results: &[Vec<Produced>], operand| match operand {
        Operand::Global(id) => Produced { location: Location::Global(id), by: None },
        Operand::Result { call, index } => results[call][index],
    };
    for (call, site) in program.calls.iter().zip(sites) {
        let operands: Vec<Produced> = call.operands.iter().map(|&operand| find(&results, operand)).collect();
        let block = &program.blocks[call.block.0];
        results.push(match (&blocks[call.block.0], site) {
            (None, _) => unrolled.collective(block, operands[0]),
            (Some(fused), Site::Host) => unrolled.on_host(block, fused, &operands),
            (Some(fused), Site::Streamed) => unrolled.streamed(block, fused, &operands),
            (Some(fused), _) => unrolled.call(fused, &operands),
        });
    }
    let buffer = |&operand: &Operand| find(&results, operand).buffer();
    let (output, layers) = (buffer(&program.output), program.layers.iter().map(buffer).collect());

    unrolled.place(|_| true);
    let Unrolled { launches, host_launches, mut transfers, sizes, .. } = unrolled;
    transfers.sort_by_key(|&(after, _)| after);
    let buffers = memory::place(&sizes, &launches, &transfers, output);
    Plan { rows: workload.rows, depth: workload.depth, launches, host_launches, transfers, buffers, output, layers }
}

impl Produced {
    fn buffer(self) -> BufferId {
        match self.location {
            Location::Buffer(id) => id,
            Location::Global(_) => unreachable!("it has rows, and no global does"),
        }
    }

    /// `None` unless it has rows.
    fn filled(self, ty: &Type) -> Option<Filled> {
        ty.rows().map(|rows| Filled { buffer: self.buffer(), space: rows.space, row_bytes: ty.bytes() })
    }
}

fn stacks(block: &Function, operands: &[Produced]) -> Vec<GlobalId> {
    let stack = |(ty, operand): (&Type, &Produced)| match (ty.class, operand.location) {
        (Class::Stack(_), Location::Global(id)) => Some(id),
        _ => None,
    };
    block.types(block.params()).into_iter().zip(operands).filter_map(stack).collect()
}

impl Unrolled<'_> {
    fn collective(&mut self, block: &Function, operand: Produced) -> Vec<Produced> {
        let mut exchanges = block.insts().filter_map(|(_, inst)| match inst.op {
            Op::Exchange(exchange) => Some((exchange, &inst.ty, operand.filled(&block[inst.operands[0]].ty)?)),
            _ => None,
        });
        let (exchange, ty, from) = exchanges.next().expect("the block is a collective");
        let to = self.buffer(ty, ty.rows().expect("ranks exchange rows"));
        let by = Some(self.add(Task::Collective(Transfer::Collective { exchange, from, to }), &[operand]));
        vec![Produced { location: Location::Buffer(to), by }; block.results.len()]
    }

    /// The host is sent its operands as early as it can be, so that the device has the rest to do meanwhile.
    fn on_host(&mut self, block: &Function, fused: &FusedBlock, operands: &[Produced]) -> Vec<Produced> {
        let mut is_needed = vec![false; self.graph.node_count()];
        let mut unvisited: Vec<NodeIndex> = operands.iter().filter_map(|operand| operand.by).collect();
        while let Some(task) = unvisited.pop() {
            if self.ready[task.index()].is_none() && !std::mem::replace(&mut is_needed[task.index()], true) {
                unvisited.extend(self.graph.neighbors_directed(task, Direction::Incoming));
            }
        }
        self.place(|task| is_needed[task.index()]);
        let given = |param| {
            let index = block.params().iter().position(|&known| known == param)?;
            operands[index].filled(&block[param].ty)
        };
        self.transfer(block.params().iter().copied().filter_map(given).map(Transfer::Fetch));
        let product = block.insts().find(|(_, inst)| inst.op == Op::ContractChosen);
        let choices = product.and_then(|(_, inst)| given(inst.operands[2]));
        self.transfer(choices.map(|choices| Transfer::ReadAhead { choices, stacks: stacks(block, operands) }));
        self.place(|_| true);

        let (first, results) = (self.launches.len(), self.call(fused, operands));
        self.place(|_| true);
        self.host_launches.extend(first..self.launches.len());
        let sent = results.iter().zip(block.types(&block.results)).filter_map(|(result, ty)| result.filled(ty));
        self.transfer(sent.map(Transfer::Send));
        results
    }

    fn streamed(&mut self, block: &Function, fused: &FusedBlock, operands: &[Produced]) -> Vec<Produced> {
        self.place(|_| true);
        let space = block[block.results[0]].ty.rows().expect("choices have rows").space;
        self.transfer([Transfer::Stream { space, stacks: stacks(block, operands) }]);
        self.call(fused, operands)
    }

    fn call(&mut self, block: &FusedBlock, operands: &[Produced]) -> Vec<Produced> {
        let mut results: Vec<Vec<Produced>> = Vec::new();
        let find = |results: &[Vec<Produced>], slot| match slot {
            Slot::Param(index) => operands[index],
            Slot::Result { kernel, index } => results[kernel][index],
        };
        for fused in &block.kernels {
            let inputs: Vec<Produced> = fused.inputs.iter().map(|&slot| find(&results, slot)).collect();
            let outputs = self.outputs(&fused.kernel, &inputs);
            let invocation = Invocation {
                kernel: KernelId(intern(self.kernels, fused.kernel.clone())),
                inputs: inputs.iter().map(|input| input.location).collect(),
                outputs: outputs.clone(),
                rows: self.workload.capacity(fused.kernel.rows),
                work: fused.work,
                keys: fused.keys.clone(),
            };
            let node = self.add(Task::Kernel(invocation), &inputs);
            results.push(outputs.into_iter().map(|location| Produced { location, by: Some(node) }).collect());
        }
        block.results.iter().map(|&slot| find(&results, slot)).collect()
    }

    fn outputs(&mut self, kernel: &Kernel, inputs: &[Produced]) -> Vec<Location> {
        let body = &kernel.body;
        let location = |&result| {
            let inst: &dsc_ir::Inst = &body[result];
            if inst.ty.keep().is_some() {
                let Op::Param(index, _) = body[inst.operands[0]].op else { unreachable!("a cache is always loaded") };
                return inputs[index].location;
            }
            Location::Buffer(self.buffer(&inst.ty, kernel.rows))
        };
        body.results.iter().map(location).collect()
    }

    fn buffer(&mut self, ty: &Type, rows: dsc_ir::Rows) -> BufferId {
        self.sizes.push(memory::buffer_bytes(ty, self.workload.capacity(rows)));
        BufferId(self.sizes.len() - 1)
    }

    fn add(&mut self, task: Task, inputs: &[Produced]) -> NodeIndex {
        let node = self.graph.add_node(task);
        self.ready.push(None);
        for producer in inputs.iter().filter_map(|input| input.by) {
            self.graph.update_edge(producer, node, ());
        }
        node
    }

    /// Has `transfers` follow all launches so far.
    fn transfer(&mut self, transfers: impl IntoIterator<Item = Transfer>) {
        for transfer in transfers {
            self.transfers.push((self.launches.len() - 1, transfer));
        }
    }

    /// Puts each waiting task that `is_due` in new launches, as soon after those that it depends on as it can be.
    fn place(&mut self, is_due: impl Fn(NodeIndex) -> bool) {
        let first = self.launches.len();
        for task in self.graph.node_indices() {
            if self.ready[task.index()].is_some() || !is_due(task) {
                continue;
            }
            let producers = self.graph.neighbors_directed(task, Direction::Incoming);
            let earliest = producers.filter_map(|producer| self.ready[producer.index()]).fold(first, usize::max);
            self.ready[task.index()] = Some(match &self.graph[task] {
                Task::Kernel(invocation) => {
                    let launch = if self.share_launches { earliest } else { self.launches.len() };
                    self.launches.resize(self.launches.len().max(launch + 1), Vec::new());
                    self.launches[launch].push(invocation.clone());
                    launch + 1
                }
                Task::Collective(transfer) => {
                    self.transfers.push((earliest - 1, transfer.clone()));
                    earliest
                }
            });
        }
    }
}
