//! Sharding: turns the program of one device into the one that each of several ranks runs.
//!
//! No model says how to shard it. A matmul whose input the ranks of a replica can compute in [`parts`], with no
//! collective, is cut along its reduction dimension: that finds heads and feed-forward widths. Each rank then has a
//! partial sum of the result, and those are all-reduced as late as the operations after them allow. Anything else is
//! computed by every rank. A vision tower is left whole, since only rank 0 runs it.

mod parts;
mod rewrite;
mod writer;

use std::collections::BTreeSet;

use dsc_ir::{BlockId, Call, Global, Operand, ParallelConfig, Program, intern};

use self::rewrite::Rewriter;
use self::writer::{Globals, Writer};

/// The program that each rank of a valid `layout` runs. If `invariant`, no collective chooses the order of a sum.
pub fn shard(program: &Program, layout: ParallelConfig, invariant: bool) -> Program {
    if layout == ParallelConfig::SINGLE {
        program.clone()
    } else {
        rewritten(program, layout, invariant, layout.tp > 1)
    }
}

/// The globals of `program` that every rank of a replica holds whole, only because their sizes do not divide among the
/// ranks.
pub fn undivided(program: &Program, layout: ParallelConfig) -> Vec<&Global> {
    let cut_names = |layout| {
        let cut = rewritten(program, layout, false, true).globals.into_iter().filter(|global| global.cut.is_some());
        cut.filter_map(|global| Some(global.weights().0.first()?.name.clone())).collect::<BTreeSet<String>>()
    };
    // Every size divides by one, so `tp: 1` shows all the weights that could be cut.
    let (could, are) = (cut_names(ParallelConfig { tp: 1, dp: layout.ranks(), ..layout }), cut_names(layout));
    let is_left = |name: &String| could.contains(name) && !are.contains(name);
    program.globals.iter().filter(|global| global.weights().0.first().is_some_and(|it| is_left(&it.name))).collect()
}

fn rewritten(program: &Program, layout: ParallelConfig, invariant: bool, cuts: bool) -> Program {
    let (mut globals, mut blocks, mut calls) = (Globals::new(program, layout), Vec::new(), Vec::new());
    for (number, call) in program.calls.iter().enumerate() {
        let block = &program.blocks[call.block.0];
        let writer = Writer::new(&block.name, &mut globals, invariant);
        let is_output =
            |index| program.entries().any(|(.., output)| output == Some(Operand::Result { call: number, index }));
        let cuts = cuts && program.vision.is_none_or(|vision| number < vision.entry.first_call);
        let (block, operands) = Rewriter::new(program, call, writer, cuts).finish(is_output);
        calls.push(Call { block: BlockId(intern(&mut blocks, block)), operands });
    }
    let (output, layers, drafter) = (program.output, program.layers.clone(), program.drafter.clone());
    let (vision, result_names) = (program.vision, program.result_names.clone());
    Program { globals: globals.list, blocks, calls, output, layers, layout, drafter, vision, result_names }
}
