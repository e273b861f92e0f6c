//! Dead-row elimination: computes each value only for the rows that something needs.
//!
//! A prefill needs the logits of its last token only. Going back from there, a value is live for some reach before the
//! output positions. Reading a ring adds its sliding window to that reach, and writing any other KV cache makes every
//! row live. So whatever follows the last such write runs for few tokens: the head, the last feed-forward and the last
//! queries of any model, and most of each layer that writes only to a sliding window.

use std::collections::BTreeMap;

use dsc_ir::{BlockId, Call, Function, Inst, Op, Operand, Program, Retention, TokenDim, Type, Value, intern};

/// A value's receptive field: how many positions before an output position are live.
type Reach = usize;

const EVERY_ROW: Reach = usize::MAX;

/// Rewrites `program` so that each value ranges over its live rows only. No sequence is longer than `max_context`.
pub(crate) fn prune(program: &Program, max_context: usize) -> Program {
    let mut of_operands: BTreeMap<Operand, Reach> = BTreeMap::new();
    let mut of_values = vec![Vec::new(); program.calls.len()];
    for (call, Call { block, operands }) in program.calls.iter().enumerate().rev() {
        let block = &program.blocks[block.0];
        // A ring that nothing reads here is written for another entry point, which reads its window from an output on.
        let unread = |index: usize| {
            block[block.results[index]].ty.keep().and_then(Retention::window).map_or(0, |window| window - 1)
        };
        let reaches = reaches(block, |index| {
            of_operands.get(&Operand::Result { call, index }).copied().unwrap_or_else(|| unread(index))
        });
        for (&operand, param) in operands.iter().zip(block.params()) {
            raise(of_operands.entry(operand).or_default(), reaches[param.0]);
        }
        of_values[call] = reaches;
    }

    let dim = |&reach: &Reach| match reach {
        0 => TokenDim::Outputs,
        _ if reach < max_context => TokenDim::Reach(reach),
        _ => TokenDim::Tokens,
    };
    let mut pruned = Program { blocks: Vec::new(), calls: Vec::new(), ..program.clone() };
    for (call, reaches) in program.calls.iter().zip(&of_values) {
        let params = call.operands.iter().map(|&operand| pruned.type_of(operand).expect("a verified program").clone());
        let dims: Vec<TokenDim> = reaches.iter().map(dim).collect();
        let block = narrow(&program.blocks[call.block.0], &dims, &params.collect::<Vec<_>>());
        let block = BlockId(intern(&mut pruned.blocks, block));
        pruned.calls.push(Call { block, operands: call.operands.clone() });
    }
    pruned
}

fn raise(reach: &mut Reach, needed: Reach) {
    *reach = needed.max(*reach);
}

/// The reach of each value of `block`, given the reach that each of its results needs.
fn reaches(block: &Function, of_result: impl Fn(usize) -> Reach) -> Vec<Reach> {
    let mut reaches: Vec<Reach> =
        block.insts().map(|(_, inst)| if can_narrow(block, inst) { 0 } else { EVERY_ROW }).collect();
    for (index, result) in block.results.iter().enumerate() {
        raise(&mut reaches[result.0], of_result(index));
    }
    for (value, inst) in block.insts().rev().filter(|(_, inst)| inst.op != Op::Restrict(TokenDim::Outputs)) {
        for &operand in &inst.operands {
            let further = match block[operand].ty.keep() {
                Some(Retention::Last(window)) if inst.op != Op::Write => window - 1,
                _ => 0,
            };
            let needed = reaches[value.0].saturating_add(further);
            raise(&mut reaches[operand.0], needed);
        }
    }
    reaches
}

/// Whether `inst` may be computed for fewer rows: its rows are independent, and no later step needs them all.
fn can_narrow(block: &Function, inst: &Inst) -> bool {
    let has_token_rows =
        inst.ty.rows().is_some_and(|rows| rows.choices.is_none() && rows.dim.own() == TokenDim::Tokens);
    let reads_other_rows = match inst.op {
        Op::Attend(_) => block[inst.operands[1]].ty.keep().is_none(),
        ref op => matches!(op, Op::Collect | Op::Merge | Op::Restrict(_) | Op::GatherRows),
    };
    (has_token_rows && !reads_other_rows) || matches!(inst.ty.keep(), Some(Retention::Last(_)))
}

fn narrow(block: &Function, dims: &[TokenDim], params: &[Type]) -> Function {
    let mut narrowed = Function::new(&block.name);
    let mut new: Vec<Value> = Vec::new();
    for ((_, inst), &dim) in block.insts().zip(dims) {
        let mut operands: Vec<Value> = inst.operands.iter().map(|operand| new[operand.0]).collect();
        let op = match inst.op {
            Op::Param(index, _) => Op::Param(index, params[index].clone()),
            Op::Restrict(TokenDim::Outputs) => {
                new.push(restricted(&mut narrowed, operands[0], TokenDim::Outputs));
                continue;
            }
            _ if dim == TokenDim::Tokens => inst.op.clone(),
            _ => {
                operands.iter_mut().for_each(|operand| *operand = restricted(&mut narrowed, *operand, dim));
                inst.op.with_dims(|_| dim)
            }
        };
        new.push(narrowed.push(op, &operands).expect("all operands moved to the same dimension"));
    }
    narrowed.results = block.results.iter().map(|result| new[result.0]).collect();
    narrowed
}

fn restricted(function: &mut Function, value: Value, dim: TokenDim) -> Value {
    if function[value].ty.rows().is_none_or(|rows| rows.dim.own() == dim) {
        return value;
    }
    function.push(Op::Restrict(dim), &[value]).expect("a value reaches as far as any of its users")
}
