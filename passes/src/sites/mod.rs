//! Device placement: cuts blocks where a collective or the host comes between their values, so that each piece runs in
//! one place, its **site**.

mod pieces;

use std::collections::BTreeMap;

use dsc_abi::{Entry, Side, Split};
use dsc_ir::{BlockId, Call, Class, Function, Op, Operand, Program, Source, TokenDim, Value, View, intern};

use self::pieces::{Adaptation, Piece, PieceWriter, pieces, without_common_subexpressions};
use crate::experts::Mixture;
use crate::split::layers_of_calls;
use crate::target::Workload;
use crate::{Experts, Host};

/// The place where a call runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    On(Side),
    /// Routed experts that a CPU computes, once it has loaded the chosen ones.
    Loaded(Side),
    /// Routed experts, of which this device computes those that it has cached, and the host the others. Each result is
    /// the sum of what the two give, and the call has them as separate results, the device's first.
    Divided {
        device: usize,
        may_move: bool,
    },
    /// Routed experts that this device computes, once the chosen ones have been copied there from the host.
    Streamed(usize),
    /// A collective among ranks. The call's block holds only that, and has no kernel.
    Collective,
}

/// A program whose calls each run in one place.
pub(crate) struct PlacedProgram {
    pub(crate) program: Program,
    pub(crate) sites: Vec<Site>,
    pub(crate) devices: usize,
}

/// The settings that decide where values are computed.
#[derive(Clone, Copy)]
pub(crate) struct Placer<'a> {
    pub(crate) host: Option<&'a Host>,
    pub(crate) experts: Experts,
    pub(crate) split: Option<Split>,
    /// Whether an expert has to give the same bits in every step.
    pub(crate) invariant: bool,
}

impl Placer<'_> {
    pub(crate) fn place(self, program: &Program, workload: &Workload) -> PlacedProgram {
        let devices = self.split.map_or(1, Split::devices);
        let empty = Program { blocks: Vec::new(), calls: Vec::new(), ..program.clone() };
        let mut placed = PlacedProgram { program: empty, sites: Vec::new(), devices };
        let mut results: Vec<Vec<Operand>> = Vec::new();
        let moved = |results: &[Vec<Operand>], operand| match operand {
            Operand::Global(_) => operand,
            Operand::Result { call, index } => results[call][index],
        };
        for (call, layer) in program.calls.iter().zip(layers_of_calls(program)) {
            let split = self.split.filter(|_| workload.entry == Entry::Main);
            let side = split.map_or(Side::Device(devices - 1), |split| split.side_of(layer));
            let block = &program.blocks[call.block.0];
            let operands: Vec<Operand> = call.operands.iter().map(|&operand| moved(&results, operand)).collect();
            // A value that the block computes twice would be transferred twice.
            let distinct = &without_common_subexpressions(block);
            let partitions = self.partitions(program, (distinct, &call.operands), side, workload);
            results.push(match partitions.is_empty() && side != Side::Host {
                true => placed.add(block.clone(), operands, Site::On(side)),
                false => self.add_pieces(&mut placed, distinct, &operands, &pieces(distinct, partitions, side)),
            });
        }
        placed.program.output = program.output.map(|output| moved(&results, output));
        placed.program.layers = program.layers.iter().map(|&layer| moved(&results, layer)).collect();
        placed
    }

    /// The most tokens of a replica for which the host still computes the experts of `program`. Longer steps stream
    /// them to the device. It is `None` if no step does.
    pub(crate) fn most_host_rows(self, program: &Program) -> Option<usize> {
        let of_block = |block| Mixture::all(block).iter().filter_map(|it| self.break_even(block, it)).min();
        Some(
            program.blocks.iter().filter_map(of_block).min()?
                / if program.layout.ep > 1 { program.layout.dp } else { 1 },
        )
    }

    /// Whether the mixture's experts may run on a device in one step, and on its host in the next.
    fn may_move(self, block: &Function, mixture: &Mixture) -> bool {
        !self.invariant || self.experts == (Experts::Host { int8_inputs: true }) && mixture.is_portable(block)
    }

    /// The rows that the host computes in the time that it takes to copy the mixture's matrices to the device.
    fn break_even(self, block: &Function, mixture: &Mixture) -> Option<usize> {
        let host = self.host.filter(|_| self.experts != Experts::Device && self.may_move(block, mixture))?;
        let (mut bytes, mut multiply_adds) = (0.0, 0.0);
        for matmul in mixture.matmuls(block) {
            let (stack, choices) = (&block[block[matmul].operands[1]].ty, block[matmul].ty.shape[0]);
            let all = if let Class::Stack(Some(all)) = stack.class { all } else { stack.shape[0] };
            bytes += stack.bytes() as f64;
            multiply_adds += (stack.elements() * choices) as f64 / all as f64;
        }
        Some((bytes / host.link_bytes_per_second * host.target.multiply_adds_per_second / multiply_adds) as usize)
    }

    /// The pieces of a block that are not ordinary work of its `side`: collectives, and the lookups and experts that
    /// lie elsewhere.
    fn partitions(
        self,
        program: &Program,
        (block, operands): (&Function, &[Operand]),
        side: Side,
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
                    partitions.push(Piece { values: vec![value], site: Site::On(Side::Host) });
                }
                _ => {}
            }
        }
        for mixture in Mixture::all(block) {
            let site = match (self.experts, side) {
                (Experts::Disk, _) | (_, Side::Host) => Site::Loaded(side),
                (Experts::Host { .. }, Side::Device(device)) if self.host.is_some() => {
                    let dim = block[mixture.sum()].ty.rows().expect("choices have rows").dim;
                    let share = if let TokenDim::Reach(reach) = dim.own() { workload.share_within(reach) } else { 1.0 };
                    let rows = workload.typical(dim.into()) as f64 * share;
                    match self.break_even(block, &mixture).is_some_and(|most| rows > most as f64) {
                        true => Site::Streamed(device),
                        false => Site::Divided { device, may_move: self.may_move(block, &mixture) },
                    }
                }
                _ => continue,
            };
            // The sum is left to the next piece, so its order does not depend on who computes each term.
            partitions.push(Piece { values: mixture.terms().to_vec(), site });
        }
        partitions
    }

    /// The changes that the operations of a piece need to suit its site.
    fn adaptation(self, site: Site) -> Adaptation {
        let int8_inputs = self.experts == Experts::Host { int8_inputs: true };
        match site {
            Site::On(Side::Host) | Site::Loaded(Side::Host) => {
                Adaptation { int8_inputs, is_host: true, is_divided: false }
            }
            Site::Divided { .. } => Adaptation { int8_inputs, is_host: false, is_divided: true },
            // Tensor cores are faster, but only integers give the bits that the host would.
            Site::Streamed(_) => Adaptation { int8_inputs: int8_inputs && self.invariant, ..Adaptation::default() },
            Site::On(_) | Site::Loaded(_) | Site::Collective => Adaptation::default(),
        }
    }

    /// Adds a call for each piece, and returns the results of the whole block.
    fn add_pieces(
        self,
        placed: &mut PlacedProgram,
        block: &Function,
        operands: &[Operand],
        pieces: &[Piece],
    ) -> Vec<Operand> {
        let mut stored: BTreeMap<Value, Vec<Operand>> =
            block.params().iter().zip(operands).map(|(&param, &operand)| (param, vec![operand])).collect();
        // Pieces are written last to first, since what later ones read decides what earlier ones have to store.
        let (mut wanted, mut writers) = (block.results.clone(), Vec::new());
        for piece in pieces.iter().rev() {
            let results: Vec<Value> = piece.values.iter().copied().filter(|value| wanted.contains(value)).collect();
            let mut writer = PieceWriter::new(block, pieces, piece, self.adaptation(piece.site));
            writer.function.results = results.iter().map(|&result| writer.copy(result)).collect();
            wanted.extend(writer.inputs.iter().map(|&(value, _)| value));
            writers.extend((!results.is_empty()).then_some((writer, results)));
        }
        for (nth, (mut writer, results)) in writers.into_iter().rev().enumerate() {
            let site = writer.piece.site;
            let part = if nth == 0 { block.name.clone() } else { format!("{}_part{}", block.name, nth + 1) };
            writer.function.name = match site {
                Site::On(Side::Host) | Site::Loaded(Side::Host) => format!("{part}_host"),
                Site::Divided { .. } => format!("{}_experts", block.name),
                _ => part,
            };
            let inputs = writer.inputs.iter().map(|&(value, term)| stored[&value][term]).collect();
            for (&value, operand) in results.iter().cycle().zip(placed.add(writer.function, inputs, site)) {
                stored.entry(value).or_default().push(operand);
            }
        }
        block.results.iter().map(|result| stored[result][0]).collect()
    }
}

impl Site {
    /// The number of terms that each result comes in, which its reader has to add up.
    fn terms(self) -> usize {
        if let Self::Divided { .. } = self { 2 } else { 1 }
    }
}

impl PlacedProgram {
    fn add(&mut self, block: Function, operands: Vec<Operand>, site: Site) -> Vec<Operand> {
        let (call, results) = (self.program.calls.len(), 0..site.terms() * block.results.len());
        self.program.calls.push(Call { block: BlockId(intern(&mut self.program.blocks, block)), operands });
        self.sites.push(site);
        results.map(|index| Operand::Result { call, index }).collect()
    }

    /// The program's blocks in order, with a copy for each side (the host or a GPU) that needs kernels for the block.
    /// Where both do, the copies get different names, which tell their kernels apart.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Vec<(Function, Side)>> {
        self.program.blocks.iter().enumerate().map(|(id, block)| {
            let call = self.program.calls.iter().position(|call| call.block.0 == id);
            let named = |suffix| {
                let mut named = block.clone();
                named.name += suffix;
                named
            };
            match self.sites[call.expect("a block is added with its call")] {
                Site::On(side) | Site::Loaded(side) => vec![(named(""), side)],
                Site::Streamed(device) => vec![(named(""), Side::Device(device))],
                Site::Divided { device, .. } => {
                    vec![(named("_cached"), Side::Device(device)), (named("_host"), Side::Host)]
                }
                Site::Collective => Vec::new(),
            }
        })
    }
}
