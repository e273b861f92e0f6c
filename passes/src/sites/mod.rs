//! Cuts blocks where a collective or the host comes between their values, so that each piece runs in one place.

mod pieces;

use std::collections::BTreeMap;

use dsc_ir::{BlockId, Call, Class, Function, Op, Operand, Program, Source, TokenDim, Value, View, intern};

use self::pieces::{Draft, Piece, pieces, without_repeats};
use crate::experts::Mixture;
use crate::target::Workload;
use crate::{Experts, Host};

/// Where a call runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    Device,
    /// On the CPU of a GPU's host.
    Host,
    /// On the device, once its stacks have been copied there from the host.
    Streamed,
    /// Among ranks. The call's block is one collective, and has no kernel.
    Collective,
}

/// A program whose calls each run in one place.
pub(crate) struct Placed {
    pub(crate) program: Program,
    pub(crate) sites: Vec<Site>,
}

/// What decides where values are computed.
#[derive(Clone, Copy)]
pub(crate) struct Placer<'a> {
    pub(crate) host: Option<&'a Host>,
    pub(crate) experts: Experts,
    /// Whether large steps may copy the host's experts to the device. The two round differently, so an invariant step
    /// cannot choose between them.
    pub(crate) may_stream: bool,
}

impl Placer<'_> {
    pub(crate) fn place(self, program: &Program, workload: &Workload) -> Placed {
        let mut placed =
            Placed { program: Program { blocks: Vec::new(), calls: Vec::new(), ..program.clone() }, sites: Vec::new() };
        let mut results: Vec<Vec<Operand>> = Vec::new();
        let moved = |results: &[Vec<Operand>], operand| match operand {
            Operand::Global(_) => operand,
            Operand::Result { call, index } => results[call][index],
        };
        for call in &program.calls {
            let block = &program.blocks[call.block.0];
            let operands: Vec<Operand> = call.operands.iter().map(|&operand| moved(&results, operand)).collect();
            // A value that the block computes twice would be transferred twice.
            let distinct = &without_repeats(block);
            let partitions = self.partitions(program, (distinct, &call.operands), workload);
            results.push(match partitions.is_empty() {
                true => placed.add(block.clone(), operands, Site::Device),
                false => self.add_pieces(&mut placed, distinct, &operands, &pieces(distinct, partitions)),
            });
        }
        placed.program.output = moved(&results, program.output);
        placed.program.layers = program.layers.iter().map(|&layer| moved(&results, layer)).collect();
        placed
    }

    /// The most rows of a group for which the host computes all experts of `program`, unless it always does.
    pub(crate) fn most_host_rows(self, program: &Program) -> Option<usize> {
        let of_block = |block| Mixture::all(block).iter().filter_map(|it| self.break_even(block, it)).min();
        Some(
            program.blocks.iter().filter_map(of_block).min()?
                / if program.layout.ep > 1 { program.layout.dp } else { 1 },
        )
    }

    /// The rows that the host computes in the time that it takes to copy the mixture's matrices to the device.
    fn break_even(self, block: &Function, mixture: &Mixture) -> Option<usize> {
        let host = self.host.filter(|_| self.may_stream && self.experts != Experts::Device)?;
        let (mut bytes, mut multiply_adds) = (0.0, 0.0);
        for product in mixture.products(block) {
            let (stack, choices) = (&block[block[product].operands[1]].ty, block[product].ty.shape[0]);
            let all = if let Class::Stack(Some(all)) = stack.class { all } else { stack.shape[0] };
            bytes += stack.bytes() as f64;
            multiply_adds += (stack.elements() * choices) as f64 / all as f64;
        }
        Some((bytes / host.link_bytes_per_second * host.target.multiply_adds_per_second / multiply_adds) as usize)
    }

    /// The pieces of a block that are not ordinary work of the device: collectives, and the lookups and experts that
    /// its host holds.
    fn partitions(
        self,
        program: &Program,
        (block, operands): (&Function, &[Operand]),
        workload: &Workload,
    ) -> Vec<Piece> {
        let is_sparse = |value: Value| {
            let Op::Param(index, _) = block[value].op else { return false };
            matches!(operands[index], Operand::Global(id) if matches!(program.globals[id.0].source, Source::SparseTable(_)))
        };
        let mut partitions: Vec<Piece> = Vec::new();
        for (value, inst) in block.insts() {
            match (&inst.op, &inst.operands[..]) {
                (Op::Collective(_), _) => partitions.push(Piece { values: vec![value], site: Site::Collective }),
                // A reshape of a collective's result names the same bytes.
                (Op::View(View::Reshape(_)), &[x]) if matches!(block[x].op, Op::Collective(_)) => {
                    partitions.iter_mut().filter(|it| it.values[0] == x).for_each(|it| it.values.push(value));
                }
                (Op::Gather, &[table, _]) if self.host.is_some() && is_sparse(table) => {
                    partitions.push(Piece { values: vec![value], site: Site::Host });
                }
                _ => {}
            }
        }
        let is_hosted = self.host.is_some() && self.experts != Experts::Device;
        for mixture in Mixture::all(block).into_iter().filter(|_| is_hosted) {
            let dim = block[mixture.sum()].ty.rows().expect("choices have rows").dim;
            let share = if let TokenDim::Reach(reach) = dim.own() { workload.share_within(reach) } else { 1.0 };
            let rows = workload.typical(dim.into()) as f64 * share;
            let streams = self.break_even(block, &mixture).is_some_and(|most| rows > most as f64);
            partitions.push(Piece { values: mixture.0, site: if streams { Site::Streamed } else { Site::Host } });
        }
        partitions
    }

    /// Adds a call for each piece, and returns the results of the whole block.
    fn add_pieces(self, placed: &mut Placed, block: &Function, operands: &[Operand], pieces: &[Piece]) -> Vec<Operand> {
        let mut stored: BTreeMap<Value, Operand> =
            block.params().iter().copied().zip(operands.iter().copied()).collect();
        let rounds_to_int8 =
            |piece: &Piece| piece.site == Site::Host && self.experts == Experts::Host { int8_inputs: true };
        // Later pieces say what earlier ones have to store.
        let (mut wanted, mut drafts) = (block.results.clone(), Vec::new());
        for piece in pieces.iter().rev() {
            let results: Vec<Value> = piece.values.iter().copied().filter(|value| wanted.contains(value)).collect();
            let mut draft = Draft::new(block, piece, rounds_to_int8(piece));
            draft.function.results = results.iter().map(|&result| draft.copy(result)).collect();
            wanted.extend(&draft.inputs);
            drafts.extend((!results.is_empty()).then_some((draft, results)));
        }
        for (nth, (mut draft, results)) in drafts.into_iter().rev().enumerate() {
            draft.function.name = match draft.piece.site {
                Site::Host => format!("{}_host", block.name),
                _ if nth == 0 => block.name.clone(),
                _ => format!("{}_part{}", block.name, nth + 1),
            };
            let inputs = draft.inputs.iter().map(|input| stored[input]).collect();
            stored.extend(results.into_iter().zip(placed.add(draft.function, inputs, draft.piece.site)));
        }
        block.results.iter().map(|result| stored[result]).collect()
    }
}

impl Placed {
    fn add(&mut self, block: Function, operands: Vec<Operand>, site: Site) -> Vec<Operand> {
        let (call, results) = (self.program.calls.len(), 0..block.results.len());
        self.program.calls.push(Call { block: BlockId(intern(&mut self.program.blocks, block)), operands });
        self.sites.push(site);
        results.map(|index| Operand::Result { call, index }).collect()
    }

    /// Each block with its site, in order of first use.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = (&Function, Site)> {
        self.program.blocks.iter().enumerate().map(|(id, block)| {
            let call = self.program.calls.iter().position(|call| call.block.0 == id);
            (block, self.sites[call.expect("a block is added with its call")])
        })
    }
}
