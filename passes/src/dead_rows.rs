//! Computes a value for the wanted rows alone when nothing needs its other rows.
//!
//! A prefill wants the logits of its last token only. Whatever follows the last cache write is then dead for all other
//! tokens: the head, the last feed-forward, and the last attention with its queries.

use std::collections::BTreeSet;

use dsc_ir::{BlockId, Call, Function, Inst, Op, Operand, Program, Space, Type, Value, intern};

/// The same program, with each value that is live in the wanted rows only moved to that space.
pub(crate) fn prune(program: &Program) -> Program {
    let mut whole_operands = BTreeSet::new();
    let mut whole_values = vec![Vec::new(); program.calls.len()];
    for (call, Call { block, operands }) in program.calls.iter().enumerate().rev() {
        let block = &program.blocks[block.0];
        let whole = needed_whole(block, |index| whole_operands.contains(&Operand::Result { call, index }));
        whole_operands.extend(operands.iter().zip(block.params()).filter(|(_, p)| whole[p.0]).map(|(&o, _)| o));
        whole_values[call] = whole;
    }

    let mut pruned = Program { blocks: Vec::new(), calls: Vec::new(), ..program.clone() };
    for (call, whole) in program.calls.iter().zip(&whole_values) {
        let params = call.operands.iter().map(|&operand| pruned.type_of(operand).expect("a verified program").clone());
        let block = narrow(&program.blocks[call.block.0], whole, &params.collect::<Vec<_>>());
        let block = BlockId(intern(&mut pruned.blocks, block));
        pruned.calls.push(Call { block, operands: call.operands.clone() });
    }
    pruned
}

/// For each value, whether it has to stay as it is.
fn needed_whole(block: &Function, result_is_whole: impl Fn(usize) -> bool) -> Vec<bool> {
    let mut whole: Vec<bool> = block.insts().map(|(_, inst)| !can_narrow(inst)).collect();
    for (index, result) in block.results.iter().enumerate() {
        whole[result.0] |= result_is_whole(index);
    }
    for (value, inst) in block.insts().rev() {
        if whole[value.0] && inst.op != Op::Restrict(Space::Wanted) {
            inst.operands.iter().for_each(|operand| whole[operand.0] = true);
        }
    }
    whole
}

/// Whether each row of the result depends on the same row of the operands alone.
fn can_narrow(inst: &Inst) -> bool {
    has_token_rows(&inst.ty) && !matches!(inst.op, Op::Collect | Op::Merge | Op::Restrict(_))
}

fn has_token_rows(ty: &Type) -> bool {
    ty.rows() == Some(Space::Tokens.into())
}

fn narrow(block: &Function, whole: &[bool], params: &[Type]) -> Function {
    let mut narrowed = Function::new(&block.name);
    let mut new: Vec<Value> = Vec::new();
    for (value, inst) in block.insts() {
        let mut operands: Vec<Value> = inst.operands.iter().map(|operand| new[operand.0]).collect();
        let op = match inst.op {
            Op::Param(index, _) => Op::Param(index, params[index].clone()),
            Op::Restrict(Space::Wanted) => {
                new.push(wanted_rows(&mut narrowed, operands[0]));
                continue;
            }
            _ if whole[value.0] => inst.op.clone(),
            Op::Token(_) => Op::Token(Space::Wanted),
            Op::Position(_) => Op::Position(Space::Wanted),
            _ => {
                operands.iter_mut().for_each(|operand| *operand = wanted_rows(&mut narrowed, *operand));
                inst.op.clone()
            }
        };
        new.push(narrowed.push(op, &operands).expect("all operands moved to the same space"));
    }
    narrowed.results = block.results.iter().map(|result| new[result.0]).collect();
    narrowed
}

fn wanted_rows(function: &mut Function, value: Value) -> Value {
    if !has_token_rows(&function[value].ty) {
        return value;
    }
    function.push(Op::Restrict(Space::Wanted), &[value]).expect("the value has a row for each token")
}
