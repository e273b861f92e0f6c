//! Unrolls a program's calls into kernels, and groups those into launches.

use dsc_ir::{GlobalId, Op, Operand, Program, intern};
use petgraph::Direction;
use petgraph::algo::toposort;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::fuse::{FusedBlock, Slot};
use crate::memory::{self, Buffer, BufferId};
use crate::target::Workload;
use crate::{Kernel, KernelId, Keys, Work};

/// How to run a step of up to `rows` tokens.
#[derive(Clone, Debug)]
pub struct Plan {
    pub rows: usize,
    /// The cached positions that its [`Work`] is reckoned for.
    pub depth: usize,
    /// The invocations of one launch do not depend on each other.
    pub launches: Vec<Vec<Invocation>>,
    pub buffers: Vec<Buffer>,
    pub output: BufferId,
    /// For each of [`Program::layers`]. A buffer holds its value from the first launch of its life to the last.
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

/// The invocations of a whole step, with an edge for each dependency.
struct Unrolled<'a> {
    graph: DiGraph<Invocation, ()>,
    /// The bytes of each buffer.
    sizes: Vec<usize>,
    kernels: &'a mut Vec<Kernel>,
    workload: &'a Workload,
}

/// Schedules `program`, whose blocks were fused into `blocks`, and adds the kernels that it uses to `kernels`.
pub(crate) fn schedule(
    program: &Program,
    blocks: &[FusedBlock],
    workload: &Workload,
    share_launches: bool,
    kernels: &mut Vec<Kernel>,
) -> Plan {
    let mut unrolled = Unrolled { graph: DiGraph::new(), sizes: Vec::new(), kernels, workload };
    let mut results: Vec<Vec<Produced>> = Vec::new();
    let find = |results: &[Vec<Produced>], operand| match operand {
        Operand::Global(id) => Produced { location: Location::Global(id), by: None },
        Operand::Result { call, index } => results[call][index],
    };
    for call in &program.calls {
        let operands: Vec<Produced> = call.operands.iter().map(|&operand| find(&results, operand)).collect();
        results.push(unrolled.call(&blocks[call.block.0], &operands));
    }
    let buffer = |&operand: &Operand| match find(&results, operand).location {
        Location::Buffer(id) => id,
        Location::Global(_) => unreachable!("it has rows, and no global does"),
    };
    let (output, layers) = (buffer(&program.output), program.layers.iter().map(buffer).collect());

    let Unrolled { graph, sizes, .. } = unrolled;
    let launches = if share_launches {
        earliest_launches(&graph)
    } else {
        graph.node_weights().map(|invocation| vec![invocation.clone()]).collect()
    };
    let buffers = memory::place(&sizes, &launches, output);
    Plan { rows: workload.rows, depth: workload.depth, launches, buffers, output, layers }
}

impl Unrolled<'_> {
    fn call(&mut self, block: &FusedBlock, operands: &[Produced]) -> Vec<Produced> {
        let mut results: Vec<Vec<Produced>> = Vec::new();
        let find = |results: &[Vec<Produced>], slot| match slot {
            Slot::Param(index) => operands[index],
            Slot::Result { kernel, index } => results[kernel][index],
        };
        for fused in &block.kernels {
            let inputs: Vec<Produced> = fused.inputs.iter().map(|&slot| find(&results, slot)).collect();
            let outputs = self.outputs(&fused.kernel, &inputs);
            let node = self.graph.add_node(Invocation {
                kernel: KernelId(intern(self.kernels, fused.kernel.clone())),
                inputs: inputs.iter().map(|input| input.location).collect(),
                outputs: outputs.clone(),
                rows: self.workload.capacity(fused.kernel.rows),
                work: fused.work,
                keys: fused.keys.clone(),
            });
            for producer in inputs.iter().filter_map(|input| input.by) {
                self.graph.update_edge(producer, node, ());
            }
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
            self.sizes.push(memory::buffer_bytes(&inst.ty, self.workload.capacity(kernel.rows)));
            Location::Buffer(BufferId(self.sizes.len() - 1))
        };
        body.results.iter().map(location).collect()
    }
}

/// Puts each invocation in the launch after the last one that it depends on.
fn earliest_launches(graph: &DiGraph<Invocation, ()>) -> Vec<Vec<Invocation>> {
    let mut depths = vec![0; graph.node_count()];
    for node in toposort(graph, None).expect("a kernel depends only on earlier ones") {
        let producers = graph.neighbors_directed(node, Direction::Incoming);
        depths[node.index()] = producers.map(|producer| depths[producer.index()] + 1).max().unwrap_or(0);
    }
    let mut launches = vec![Vec::new(); depths.iter().max().map_or(0, |deepest| deepest + 1)];
    for (invocation, depth) in graph.node_weights().zip(depths) {
        launches[depth].push(invocation.clone());
    }
    launches
}
