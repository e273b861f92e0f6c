//! Cuts a block into pieces around its partitions, and writes the block of each.

use std::collections::BTreeMap;

use dsc_abi::Side;
use dsc_ir::{Attend, Class, Format, Function, Inst, Map, Op, Products, Rounding, Sets, Type, Value};

use super::Site;
use crate::kernel::is_free;

/// A set of a block's values that become a block of their own, in ascending order.
pub(super) struct Piece {
    pub(super) values: Vec<Value>,
    pub(super) site: Site,
}

/// Eliminates common subexpressions from `block`.
pub(super) fn without_common_subexpressions(block: &Function) -> Function {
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

/// Orders the `partitions`, and groups the other values into as few pieces as can run between them on `side`.
pub(super) fn pieces(block: &Function, partitions: Vec<Piece>, side: Side) -> Vec<Piece> {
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
        ordinary.into_values().map(|values| Piece { values, site: Site::On(side) }).chain(partitions).collect();
    // Other pieces read only the last value of a mixture, and the first of a collective.
    let read_at = |piece: &Piece| piece.values[if piece.site == Site::Collective { 0 } else { piece.values.len() - 1 }];
    all.sort_by_key(|piece| (levels[piece.values[0].0], read_at(piece)));
    all
}

/// The ways in which the operations of a piece differ from those of its block.
#[derive(Clone, Copy, Default)]
pub(super) struct Adaptation {
    /// Whether the inputs of matmuls are rounded to int8, where they were rounded at all and the weights take that.
    pub(super) int8_inputs: bool,
    /// Whether it runs on a GPU's host, which has no products in f16.
    pub(super) is_host: bool,
    /// Whether a side computes only some of the chosen experts, and gives zeros for the others.
    pub(super) is_divided: bool,
}

/// Writes the block of one piece.
pub(super) struct PieceWriter<'b> {
    block: &'b Function,
    pieces: &'b [Piece],
    pub(super) piece: &'b Piece,
    adaptation: Adaptation,
    pub(super) function: Function,
    /// The value of the original block that each parameter stands for, and which of its terms that is.
    pub(super) inputs: Vec<(Value, usize)>,
    copies: BTreeMap<Value, Value>,
}

impl<'b> PieceWriter<'b> {
    pub(super) fn new(block: &'b Function, pieces: &'b [Piece], piece: &'b Piece, adaptation: Adaptation) -> Self {
        let (function, inputs, copies) = Default::default();
        Self { block, pieces, piece, adaptation, function, inputs, copies }
    }

    pub(super) fn copy(&mut self, value: Value) -> Value {
        if let Some(&copy) = self.copies.get(&value) {
            return copy;
        }
        let inst = &self.block[value];
        // Transfers read the top-k ids, so those have to be in a buffer.
        let chooses = |&own: &Value| self.block[own].op == Op::RoutedMatmul && self.block[own].operands[2] == value;
        let is_loaded = self.piece.site == Site::Collective || self.piece.values.iter().any(chooses);
        let is_own = self.piece.values.contains(&value) || !is_loaded && is_free(&inst.op, &inst.ty);
        let copy = if is_own { self.compute(inst) } else { self.load(value) };
        *self.copies.entry(value).or_insert(copy)
    }

    fn compute(&mut self, inst: &Inst) -> Value {
        let mut operands: Vec<Value> = inst.operands.iter().map(|&operand| self.copy(operand)).collect();
        let may_round = match inst.op {
            Op::RoutedMatmul => true,
            Op::Matmul => self.function[operands[0]].ty.format != Format::F32,
            _ => false,
        };
        if may_round && self.adaptation.int8_inputs && self.function.takes_int8(operands[1]) {
            operands[0] = self.push(Op::Quantize(Rounding::Int8), &operands[..1]);
        }
        let (is_host, products) = (self.adaptation.is_host, Products::F32);
        let op = match inst.op {
            Op::Attend(options) if is_host => Op::Attend(Attend { products, ..options }),
            Op::AttendSets(options) if is_host => Op::AttendSets(Sets { products, ..options }),
            ref other => other.clone(),
        };
        self.push(op, &operands)
    }

    /// Takes `value` from another piece, or from the block's caller.
    fn load(&mut self, value: Value) -> Value {
        let mut ty: Type = self.block[value].ty.clone();
        if self.adaptation.is_divided && ty.class == Class::Stack(None) {
            ty.class = Class::Stack(Some(ty.shape[0]));
        }
        let terms = self.pieces.iter().find(|piece| piece.values.contains(&value)).map_or(1, |it| it.site.terms());
        let param = |term| {
            self.inputs.push((value, term));
            self.function.param(ty.clone()).expect("the type is that of a value")
        };
        let params: Vec<Value> = (0..terms).map(param).collect();
        // One of two terms is zero, so adding them is exact.
        if let [only] = params[..] { only } else { self.push(Op::Map(Map::Add), &params) }
    }

    fn push(&mut self, op: Op, operands: &[Value]) -> Value {
        self.function.push(op, operands).expect("the operands have the types that they had")
    }
}
