//! Unrolls a program's calls into kernels, and groups those into launches.

mod crossings;

use std::collections::{BTreeMap, BTreeSet};

use dsc_abi::Side;
use dsc_abi::executable::{BufferId, CallId, Contents, Filled};
use dsc_ir::{Function, Global, GlobalId, Input, Op, Operand, Program, Source, Type, intern};
use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::fuse::{FusedBlock, Slot};
use crate::sites::PlacedProgram;
use crate::split::layers_of_calls;
use crate::target::Workload;
use crate::{Invocation, Kernel, KernelId, Location, Plan, Switches, Transfer, memory};

/// A value, and the invocation that has to run before it can be read.
#[derive(Clone, Copy)]
struct Produced {
    location: Location,
    by: Option<NodeIndex>,
}

/// A node of a step's dependency graph.
enum Task {
    Kernel(Invocation),
    Collective(Transfer),
}

/// The point in a plan from which the results of a task can be read.
struct Ready {
    /// How many launches have run by then.
    launches: usize,
    /// The task's own call, or for a collective the call that gave its operand.
    calls: Vec<CallId>,
}

/// The tasks of a whole step, with an edge for each dependency. A task is put in a launch only once a transfer, a
/// change of side or the end of the step forces that.
struct Unrolled<'a> {
    graph: DiGraph<Task, ()>,
    /// The point from which each task's results can be read, once the task is in a launch.
    ready: Vec<Option<Ready>>,
    launches: Vec<Vec<Invocation>>,
    /// The side of each launch.
    sides: Vec<Side>,
    /// The side of the tasks that are in no launch yet.
    side: Side,
    /// The sides that have a copy of each buffer, by the buffer's id. The first is the one that wrote it.
    holders: Vec<Vec<Side>>,
    transfers: Vec<(usize, Transfer)>,
    share_launches: bool,
    /// The call that is being unrolled, and its layer.
    origin: (usize, usize),
    /// What each buffer holds, and for how many rows.
    buffers: Vec<(Contents, usize)>,
    kernels: &'a mut Vec<Kernel>,
    workload: &'a Workload,
}

/// Schedules a program whose blocks were fused into `blocks`, once for each side that runs them. Adds the kernels that
/// it uses to `kernels`.
pub(crate) fn schedule(
    PlacedProgram { program, sites, devices }: &PlacedProgram,
    blocks: &[Vec<FusedBlock>],
    workload: &Workload,
    share_launches: bool,
    kernels: &mut Vec<Kernel>,
) -> Plan {
    let ((graph, ready, launches, sides, holders, transfers, buffers), side) = (Default::default(), Side::Device(0));
    let mut unrolled = Unrolled {
        graph,
        ready,
        launches,
        sides,
        side,
        holders,
        transfers,
        share_launches,
        origin: (0, 0),
        buffers,
        kernels,
        workload,
    };
    let mut results: Vec<Vec<Produced>> = Vec::new();
    let given = unrolled.inputs(program, *devices);
    let find = |results: &[Vec<Produced>], operand| match operand {
        Operand::Global(id) => {
            let location = given.get(&id).map_or(Location::Global(id), |&(_, buffer)| Location::Buffer(buffer));
            Produced { location, by: None }
        }
        Operand::Result { call, index } => results[call][index],
    };
    for ((call, site), origin) in program.calls.iter().zip(sites).zip(layers_of_calls(program).enumerate()) {
        unrolled.origin = origin;
        let operands: Vec<Produced> = call.operands.iter().map(|&operand| find(&results, operand)).collect();
        let (block, fused) = (&program.blocks[call.block.0], &blocks[call.block.0]);
        results.push(unrolled.at_site(*site, block, fused, operands));
        // The calls of a bare block may be copies of one, which stand for layers and so must not run side by side.
        if program.is_block() {
            unrolled.place(|_| true);
        }
    }
    let buffer = |&operand: &Operand| find(&results, operand).buffer();
    let (output, layers) = (program.output.as_ref().map(buffer), program.layers.iter().map(buffer).collect());
    let mut words = BTreeMap::new();
    for (call, results) in program.calls.iter().zip(&results) {
        let block = &program.blocks[call.block.0];
        let alone = (results.len() == 1).then_some(std::slice::from_ref(&block.name));
        for (result, word) in results.iter().zip(program.names_of_results(block).or(alone).unwrap_or_default()) {
            if let Location::Buffer(buffer) = result.location {
                words.entry(buffer.0).or_insert_with(|| word.clone());
            }
        }
    }

    unrolled.place(|_| true);
    let Unrolled { launches, sides, mut transfers, buffers, .. } = unrolled;
    transfers.sort_by_key(|&(after, _)| after);
    let (&Workload { entry, rows, depth, .. }, inputs) = (workload, Vec::from_iter(given.into_values()));
    let start = |device| sides.iter().position(|&side| side >= Side::Device(device)).unwrap_or(sides.len());
    Plan {
        entry,
        rows,
        depth,
        host_launches: (0..sides.len()).filter(|&launch| sides[launch] == Side::Host).collect(),
        device_starts: (1..*devices).map(start).collect(),
        buffers: memory::place(buffers, &launches, &transfers, &inputs, output),
        launches,
        transfers,
        inputs,
        output,
        layers,
        without: Switches::NONE,
        words,
    }
}

impl Produced {
    fn buffer(self) -> BufferId {
        match self.location {
            Location::Buffer(id) => id,
            Location::Global(_) => unreachable!("it has rows, so it has a buffer"),
        }
    }

    /// The part of the value's buffer that a step fills, or `None` if it has no buffer. The input of a bare block has
    /// none, as it is loaded like a weight.
    fn filled(self, ty: &Type) -> Option<Filled<BufferId>> {
        let Location::Buffer(buffer) = self.location else { return None };
        ty.rows().map(|rows| Filled { buffer, dim: rows.dim, row_bytes: ty.bytes() })
    }
}

impl Unrolled<'_> {
    /// Gives each input that `program` reads a buffer, which every side holds from the start.
    fn inputs(&mut self, program: &Program, devices: usize) -> BTreeMap<GlobalId, (Input, BufferId)> {
        let mut given = BTreeMap::new();
        for operand in program.calls.iter().flat_map(|call| &call.operands) {
            if let Operand::Global(id) = *operand
                && let Global { ty, source: Source::Input(input), .. } = &program.globals[id.0]
                && !given.contains_key(&id)
            {
                let buffer = self.buffer(ty, ty.rows().expect("an input has rows"));
                self.holders[buffer.0] = (0..devices).map(Side::Device).chain([Side::Host]).collect();
                given.insert(id, (*input, buffer));
            }
        }
        given
    }

    fn collective(&mut self, block: &Function, operand: Produced) -> Vec<Produced> {
        let mut collectives = block.insts().filter_map(|(_, inst)| match inst.op {
            Op::Collective(collective) => Some((collective, &inst.ty, operand.filled(&block[inst.operands[0]].ty)?)),
            _ => None,
        });
        let (collective, ty, from) = collectives.next().expect("the block is a collective");
        let to = self.buffer(ty, ty.rows().expect("ranks exchange rows"));
        let by = Some(self.add(Task::Collective(Transfer::Collective { collective, from, to }), &[operand]));
        vec![Produced { location: Location::Buffer(to), by }; block.results.len()]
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
                kernel: KernelId(intern(self.kernels, fused.kernel.clone().on(self.side))),
                call: self.origin.0,
                layer: self.origin.1,
                inputs: inputs.iter().map(|input| input.location).collect(),
                outputs: outputs.clone(),
                rows: self.workload.capacity(fused.kernel.rows),
                work: fused.work,
                keys: fused.keys.clone(),
                depends_on: Vec::new(),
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
        self.holders.push(vec![self.side]);
        self.buffers.push((memory::contents(ty), self.workload.capacity(rows)));
        BufferId(self.buffers.len() - 1)
    }

    fn add(&mut self, task: Task, inputs: &[Produced]) -> NodeIndex {
        let node = self.graph.add_node(task);
        self.ready.push(None);
        for producer in inputs.iter().filter_map(|input| input.by) {
            self.graph.update_edge(producer, node, ());
        }
        node
    }

    /// Adds `transfers` after all launches so far.
    fn transfer(&mut self, transfers: impl IntoIterator<Item = Transfer>) {
        for transfer in transfers {
            self.transfers.push((self.launches.len() - 1, transfer));
        }
    }

    /// Puts each waiting task that `is_due` into new launches, as early as its dependencies allow.
    fn place(&mut self, is_due: impl Fn(NodeIndex) -> bool) {
        let first = self.launches.len();
        for task in self.graph.node_indices() {
            if self.ready[task.index()].is_some() || !is_due(task) {
                continue;
            }
            let producers = self.graph.neighbors_directed(task, Direction::Incoming);
            let producers = producers.filter_map(|producer| self.ready[producer.index()].as_ref());
            let earliest = producers.clone().map(|ready| ready.launches).fold(first, usize::max);
            let depends_on: BTreeSet<CallId> = producers.flat_map(|ready| ready.calls.iter().copied()).collect();
            let depends_on = Vec::from_iter(depends_on);
            self.ready[task.index()] = Some(match &self.graph[task] {
                Task::Kernel(invocation) => {
                    let launch = if self.share_launches { earliest } else { self.launches.len() };
                    self.launches.resize(self.launches.len().max(launch + 1), Vec::new());
                    self.sides.resize(self.launches.len(), self.side);
                    let id = CallId { launch, call: self.launches[launch].len() };
                    self.launches[launch].push(Invocation { depends_on, ..invocation.clone() });
                    Ready { launches: launch + 1, calls: vec![id] }
                }
                Task::Collective(transfer) => {
                    self.transfers.push((earliest - 1, transfer.clone()));
                    Ready { launches: earliest, calls: depends_on }
                }
            });
        }
    }
}
