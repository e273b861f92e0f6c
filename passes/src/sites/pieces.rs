//! Cuts a block into pieces around its partitions, and writes the block of each.

use std::collections::BTreeMap;

use dsc_ir::{Class, Function, Inst, Op, Rounding, Value};

use super::Site;

/// Values that become one block, in ascending order.
pub(super) struct Piece {
    pub(super) values: Vec<Value>,
    pub(super) site: Site,
}

/// The same block, in which no operation is applied twice to the same operands.
pub(super) fn without_repeats(block: &Function) -> Function {
    let (mut distinct, mut known, mut new) = (Function::new(&block.name), BTreeMap::new(), Vec::<Value>::new());
    for (_, Inst { op, operands, .. }) in block.insts() {
        let operands: Vec<Value> = operands.iter().map(|operand| new[operand.0]).collect();
        let add =
            |(_, operands): &(_, Vec<Value>)| distinct.push(op.clone(), operands).expect("the types are the same");
        new.push(*known.entry((op, operands)).or_insert_with_key(add));
    }
    distinct.results = block.results.iter().map(|result| new[result.0]).collect();
    distinct
}

/// The partitions, and the other values in as few pieces as can run between them, in order.
pub(super) fn pieces(block: &Function, partitions: Vec<Piece>) -> Vec<Piece> {
    let partition_of = |value: Value| partitions.iter().find(|partition| partition.values.contains(&value));
    // Partitions are at odd levels. A whole partition waits for its latest operand, which may raise values that came
    // before it.
    let mut levels = vec![0_usize; block.insts().len()];
    loop {
        let before = levels.clone();
        for (value, inst) in block.insts() {
            let members = partition_of(value).map_or(&[][..], |partition| &partition.values);
            let latest = inst.operands.iter().chain(members).map(|other| levels[other.0]).max().unwrap_or(0);
            levels[value.0] = if members.is_empty() { latest.next_multiple_of(2) } else { latest | 1 };
        }
        if levels == before {
            break;
        }
    }
    let mut ordinary: BTreeMap<usize, Vec<Value>> = BTreeMap::new();
    for (value, _) in
        block.insts().filter(|&(value, inst)| partition_of(value).is_none() && !matches!(inst.op, Op::Param(..)))
    {
        ordinary.entry(levels[value.0]).or_default().push(value);
    }
    let mut all: Vec<Piece> =
        ordinary.into_values().map(|values| Piece { values, site: Site::Device }).chain(partitions).collect();
    // Other pieces read only the last value of a mixture, and the first of a collective.
    let read_at = |piece: &Piece| piece.values[if piece.site == Site::Collective { 0 } else { piece.values.len() - 1 }];
    all.sort_by_key(|piece| (levels[piece.values[0].0], read_at(piece)));
    all
}

/// The block of a piece, while it is being written.
pub(super) struct Draft<'b> {
    block: &'b Function,
    pub(super) piece: &'b Piece,
    rounds_to_int8: bool,
    pub(super) function: Function,
    /// The value of the original block that each parameter stands for.
    pub(super) inputs: Vec<Value>,
    copies: BTreeMap<Value, Value>,
}

impl<'b> Draft<'b> {
    pub(super) fn new(block: &'b Function, piece: &'b Piece, rounds_to_int8: bool) -> Self {
        Self {
            block,
            piece,
            rounds_to_int8,
            function: Function::default(),
            inputs: Vec::new(),
            copies: BTreeMap::new(),
        }
    }

    pub(super) fn copy(&mut self, value: Value) -> Value {
        if let Some(&copy) = self.copies.get(&value) {
            return copy;
        }
        let inst = &self.block[value];
        let copy = if self.piece.values.contains(&value) || self.piece.site != Site::Collective && is_free(inst) {
            let mut operands: Vec<Value> = inst.operands.iter().map(|&operand| self.copy(operand)).collect();
            if self.rounds_to_int8 && inst.op == Op::RoutedMatmul && self.function[operands[1]].ty.takes_int8() {
                operands[0] =
                    self.function.push(Op::Quantize(Rounding::Int8), &operands[..1]).expect("an input is real");
            }
            self.function.push(inst.op.clone(), &operands)
        } else {
            self.inputs.push(value);
            self.function.param(inst.ty.clone())
        };
        *self.copies.entry(value).or_insert(copy.expect("the operands have the types that they had"))
    }
}

/// Whether the value is so cheap that each piece that uses it computes it for itself.
fn is_free(inst: &Inst) -> bool {
    match inst.op {
        Op::Param(..) => false,
        Op::View(_) | Op::Token(_) | Op::Position(_) | Op::Quantize(Rounding::Int8) => true,
        _ => inst.ty.class == Class::Fixed,
    }
}
