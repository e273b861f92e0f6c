//! Schedules a call at its site, with the transfers that bring it its operands and its experts.

use dsc_abi::Side;
use dsc_abi::executable::{BufferId, Filled, Routing};
use dsc_ir::{Class, Function, GlobalId, Op, Type};
use petgraph::Direction;
use petgraph::graph::NodeIndex;

use super::{Location, Produced, Transfer, Unrolled};
use crate::fuse::FusedBlock;
use crate::sites::Site;

impl Unrolled<'_> {
    /// Schedules one call of `block` at `site`. `fused` has the block's kernels for each side that runs it.
    pub(super) fn at_site(
        &mut self,
        site: Site,
        block: &Function,
        fused: &[FusedBlock],
        operands: Vec<Produced>,
    ) -> Vec<Produced> {
        match site {
            Site::Collective => {
                self.enter(Side::Device(0), block, &operands);
                return self.collective(block, operands[0]);
            }
            Site::Divided { device, may_move } => return self.divided(device, may_move, block, fused, operands),
            Site::On(side) => self.enter(side, block, &operands),
            Site::Loaded(side) => {
                self.enter(side, block, &operands);
                self.place_producers(&operands);
                self.transfer([Transfer::Load(routing(block, &operands))]);
            }
            Site::Streamed(device) => {
                self.enter(Side::Device(device), block, &operands);
                self.place(|_| true);
                let routing = routing(block, &operands);
                self.bring(routing.choices, Side::Host);
                self.transfer([Transfer::Stream { device, routing }]);
            }
        }
        self.call(&fused[0], &operands)
    }

    /// Schedules routed experts that are divided between `device` and its host. The host gets its operands first, so
    /// that it works while the device computes its own experts and all else.
    fn divided(
        &mut self,
        device: usize,
        may_move: bool,
        block: &Function,
        fused: &[FusedBlock],
        operands: Vec<Produced>,
    ) -> Vec<Produced> {
        self.bring_all(block, &operands, Side::Host);
        let (nth, ty) = choices(block);
        let [for_device, for_host] = [(); 2].map(|()| {
            let copy = self.buffer(ty, ty.rows().expect("choices have rows"));
            self.holders[copy.0] = vec![Side::Host];
            copy
        });
        let (routing, absent) =
            (routing(block, &operands), stack_types(block).next().expect("it has experts").shape[0]);
        self.transfer([Transfer::Divide { device, routing, for_device, for_host, absent, may_move }]);
        let [of_device, of_host] = [for_device, for_host].map(|copy| {
            let mut operands = operands.clone();
            operands[nth].location = Location::Buffer(copy);
            operands
        });

        // Each chosen expert is computed once, and counts as the host's work.
        let mut cached = fused[0].clone();
        cached.kernels.iter_mut().for_each(|it| (it.work.weight_bytes, it.work.multiply_adds) = (0.0, 0.0));
        let mut terms = self.at_site(Site::On(Side::Device(device)), block, &[cached], of_device);
        terms.extend(self.at_site(Site::Loaded(Side::Host), block, &fused[1..], of_host));
        terms
    }

    /// Makes `side` the current side, and brings it the `operands` of a call.
    fn enter(&mut self, side: Side, block: &Function, operands: &[Produced]) {
        self.bring_all(block, operands, side);
        if side != self.side {
            self.place(|_| true);
            self.side = side;
        }
    }

    /// Copies to `side` the operands that it lacks, as early as they can be computed.
    fn bring_all(&mut self, block: &Function, operands: &[Produced], side: Side) {
        let with_rows = block.types(block.params()).into_iter().zip(operands);
        let with_rows = with_rows.filter_map(|(ty, &operand)| Some((operand.filled(ty)?, operand)));
        let (rows, lacking): (Vec<_>, Vec<_>) =
            with_rows.filter(|(rows, _)| !self.holders[rows.buffer.0].contains(&side)).unzip();
        self.place_producers(&lacking);
        rows.into_iter().for_each(|rows| self.bring(rows, side));
    }

    /// Copies `rows`, which have been computed, to `side` unless it has them. From one GPU to another they go through
    /// the host.
    fn bring(&mut self, rows: Filled<BufferId>, side: Side) {
        let holders = &self.holders[rows.buffer.0];
        let transfer = match (holders[0], side) {
            _ if holders.contains(&side) => return,
            (_, Side::Device(device)) => {
                self.bring(rows, Side::Host);
                Transfer::Send { device, rows }
            }
            (Side::Device(device), Side::Host) => Transfer::Fetch { device, rows },
            (Side::Host, Side::Host) => unreachable!("the host has them"),
        };
        self.holders[rows.buffer.0].push(side);
        self.transfer([transfer]);
    }

    /// Puts the tasks that `values` depend on into launches, and leaves the others waiting.
    fn place_producers(&mut self, values: &[Produced]) {
        let mut unvisited: Vec<NodeIndex> = values.iter().filter_map(|value| value.by).collect();
        if unvisited.is_empty() {
            return;
        }
        let mut is_needed = vec![false; self.graph.node_count()];
        while let Some(task) = unvisited.pop() {
            if self.ready[task.index()].is_none() && !std::mem::replace(&mut is_needed[task.index()], true) {
                unvisited.extend(self.graph.neighbors_directed(task, Direction::Incoming));
            }
        }
        self.place(|task| is_needed[task.index()]);
    }
}

/// The index and the type of the parameter that holds the top-k ids, in a block of routed experts.
fn choices(block: &Function) -> (usize, &Type) {
    let (_, matmul) = block.insts().find(|(_, inst)| inst.op == Op::RoutedMatmul).expect("it has experts");
    let Op::Param(nth, ty) = &block[matmul.operands[2]].op else { unreachable!("another piece has the router") };
    (*nth, ty)
}

fn stack_types(block: &Function) -> impl Iterator<Item = &Type> {
    block.types(block.params()).into_iter().filter(|ty| matches!(ty.class, Class::Stack(_)))
}

fn routing(block: &Function, operands: &[Produced]) -> Routing<BufferId, GlobalId> {
    let stack = |(ty, operand): (&Type, &Produced)| match (ty.class, operand.location) {
        (Class::Stack(_), Location::Global(id)) => Some(id),
        _ => None,
    };
    let (nth, ty) = choices(block);
    Routing {
        choices: operands[nth].filled(ty).expect("choices have rows"),
        stacks: block.types(block.params()).into_iter().zip(operands).filter_map(stack).collect(),
    }
}
