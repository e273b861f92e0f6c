//! Decides how the inputs of each matmul and attention are rounded, from a target's numerics and the operands' types.
//!
//! A model says only which inputs must stay in f32, with [`dsc_ir::Tensor::in_f32`]. Every program goes through this
//! pass, which removes those marks.

use std::collections::BTreeMap;

use dsc_abi::cpu::int16;
use dsc_ir::{
    Attend, Format, Function, Inst, Map, Op, Operand, Products, Program, Real, Reduction, Rounding, Sets, Value, View,
};

use crate::experts::users;

/// The fewest heads that must share their keys to repay rounding those to int16.
const LEAST_INT16_HEADS: usize = 8;
/// The fewest such heads in sparse attention, which needs more because a row shares its rounded entries with no other.
const LEAST_SPARSE_INT16_HEADS: usize = 16;

/// How far the inputs of matmuls and attention may be rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputRounding {
    /// The format that inputs are rounded to for a matmul whose weights are stored in it, or are encoded.
    pub float: Format,
    /// Whether inputs are rounded to int8 instead, where the weights can take int8 activations.
    pub int8: bool,
    /// Whether the outliers of the output head's input are quantised to int8 apart from the rest, so that they coarsen
    /// no other number. With weights of eight bits, rounding that input would otherwise be a fifth of the model's whole
    /// error.
    pub splits_head: bool,
    /// The lowest precision in which attention may multiply.
    pub attention: Products,
}

/// Rewrites `program` so that the inputs of each matmul and attention are rounded as `rounding` allows.
pub fn round_activations(program: &Program, rounding: InputRounding) -> Program {
    let head =
        if let Some(Operand::Result { call, .. }) = program.output { Some(program.calls[call].block.0) } else { None };
    let rewrite = |(id, block)| {
        let splits_head = rounding.splits_head && head == Some(id);
        Rewriter::new(block, InputRounding { splits_head, ..rounding }).finish()
    };
    Program { blocks: program.blocks.iter().enumerate().map(rewrite).collect(), ..program.clone() }
}

/// A rounding that is to be inserted.
struct Insertion {
    op: Op,
    source: Value,
    /// The instruction that reads the result as its first operand: the hero, or a broadcast on the way to it.
    reader: Value,
}

/// Inserts the roundings into one block.
struct Rewriter<'b> {
    block: &'b Function,
    /// The roundings to insert, keyed by the value that they follow.
    insertions: BTreeMap<Value, Vec<Insertion>>,
    /// The matmuls whose input is split into its outliers and the rest.
    split: Vec<Value>,
    marks: Vec<Value>,
    attention: Products,
    rewritten: Function,
}

impl<'b> Rewriter<'b> {
    fn new(block: &'b Function, rounding: InputRounding) -> Self {
        let (rewritten, attention) = (Function::new(&block.name), rounding.attention);
        let mut this =
            Self { block, insertions: BTreeMap::new(), split: Vec::new(), marks: Vec::new(), attention, rewritten };
        for (matmul, _) in block.insts().filter(|(_, inst)| matches!(inst.op, Op::Matmul | Op::RoutedMatmul)) {
            this.decide(matmul, rounding);
        }
        for (attention, inst) in block.insts().filter(|(_, inst)| matches!(inst.op, Op::Attend(_))) {
            // Queries in bf16 let MLA's projections use the instructions that multiply pairs of bf16. That is not done
            // on a GPU, whose scores in f16 would lose precision by it.
            let is_paired = |up: &Value| [block[*up].ty.format, rounding.float] == [Format::Bf16; 2];
            if rounding.attention == Products::Int16 && inst.operands.get(3).is_some_and(is_paired) {
                let (op, source) = (Op::Map(Map::Round(Format::Bf16)), inst.operands[0]);
                this.insertions.entry(source).or_default().push(Insertion { op, source, reader: attention });
            }
        }
        this
    }

    fn decide(&mut self, matmul: Value, rounding: InputRounding) {
        let (block, [input, weights]) = (self.block, [0, 1].map(|nth| self.block[matmul].operands[nth]));
        let Inst { op, operands, .. } = &block[input];
        if *op == Op::Map(Map::Round(Format::F32)) && block[operands[0]].ty.format == Format::F32 {
            return self.marks.push(input);
        }
        let (parameter, stored) = (viewed(block, weights), block[weights].ty.format);
        let insertion = if rounding.int8 && block.takes_int8(weights) {
            if rounding.splits_head && block[matmul].op == Op::Matmul && block[input].ty.shape.len() == 1 {
                return self.split.push(matmul);
            }
            Insertion { op: Op::Quantize(Rounding::Int8), source: input, reader: matmul }
        } else if rounding.float != Format::F32 && (stored == rounding.float || stored.is_encoded()) {
            // An input that several experts share is rounded once, before it is repeated.
            let is_shared = matches!(op, Op::View(View::Broadcast { .. })) && users(block, input).count() == 1;
            let (source, reader) = if is_shared { (operands[0], input) } else { (input, matmul) };
            Insertion { op: Op::Map(Map::Round(rounding.float)), source, reader }
        } else {
            return;
        };
        // Tuning results are keyed by the text of a block, so this place, the first at which both the input and the
        // weights are known, must not change.
        let after = if parameter < insertion.reader { insertion.source.max(parameter) } else { insertion.source };
        self.insertions.entry(after).or_default().push(insertion);
    }

    fn finish(mut self) -> Function {
        let (mut copies, mut rounded) = (Vec::<Value>::new(), BTreeMap::new());
        for (value, inst) in self.block.insts() {
            let mut operands: Vec<Value> = inst.operands.iter().map(|operand| copies[operand.0]).collect();
            if let Some(&input) = rounded.get(&value) {
                operands[0] = input;
            }
            copies.push(match value {
                _ if self.marks.contains(&value) => operands[0],
                _ if self.split.contains(&value) => self.split_matmul(operands[0], operands[1]),
                _ => self.push(self.with_products(inst), &operands),
            });
            for Insertion { op, source, reader } in self.insertions.remove(&value).unwrap_or_default() {
                rounded.insert(reader, self.push(op, &[copies[source.0]]));
            }
        }
        self.rewritten.results = self.block.results.iter().map(|result| copies[result.0]).collect();
        self.rewritten
    }

    /// The operation of `inst`, which is told the precision of its products if it is an attention.
    fn with_products(&self, inst: &Inst) -> Op {
        let heads = |operand: usize| self.block[inst.operands[operand]].ty.shape[0];
        let is_wide = |value: &Value| self.block[*value].ty.shape.iter().skip(1).any(|&len| len > int16::MOST_WIDTH);
        let products = |repays: bool| match self.attention {
            Products::Int16 if !repays || inst.operands.iter().any(is_wide) => Products::F32,
            allowed => allowed,
        };
        match inst.op {
            Op::Attend(options) => {
                // An attention without a KV cache never decodes token by token, so many rows always share its keys.
                let is_fresh = self.block[inst.operands[1]].ty.keep().is_none();
                Op::Attend(Attend {
                    products: products(is_fresh || heads(0) / heads(1) >= LEAST_INT16_HEADS),
                    ..options
                })
            }
            Op::AttendSets(options) => {
                Op::AttendSets(Sets { products: products(heads(0) >= LEAST_SPARSE_INT16_HEADS), ..options })
            }
            ref other => other.clone(),
        }
    }

    /// Emits `weights · usual + weights · (x - usual)`, where `usual` is `x` clamped to twice its mean magnitude.
    fn split_matmul(&mut self, x: Value, weights: Value) -> Value {
        let len = self.rewritten[x].ty.elements();
        let magnitudes = self.map(Map::Abs, &[x]);
        let sum = self.push(Op::Reduce(Reduction::Sum, 0), &[magnitudes]);
        let mean = self.with_scalar(Map::Div, sum, len as f32);
        let limit = self.with_scalar(Map::Mul, mean, 2.0);
        let upper = self.push(Op::View(View::Broadcast { axis: 0, len }), &[limit]);
        let (capped, lower) = (self.map(Map::Min, &[x, upper]), self.map(Map::Neg, &[upper]));
        let usual = self.map(Map::Max, &[capped, lower]);
        let outliers = self.map(Map::Sub, &[x, usual]);
        let parts = [usual, outliers].map(|part| self.push(Op::View(View::Reshape(vec![1, len])), &[part]));
        let both = self.push(Op::Concat(0), &parts);
        let input = self.push(Op::Quantize(Rounding::Int8), &[both]);
        let products = self.push(Op::Matmul, &[input, weights]);
        self.push(Op::Reduce(Reduction::Sum, 0), &[products])
    }

    fn with_scalar(&mut self, function: Map, x: Value, scalar: f32) -> Value {
        let scalar = self.push(Op::Scalar(Real::new(scalar)), &[]);
        self.map(function, &[x, scalar])
    }

    fn map(&mut self, function: Map, operands: &[Value]) -> Value {
        self.push(Op::Map(function), operands)
    }

    fn push(&mut self, op: Op, operands: &[Value]) -> Value {
        self.rewritten.push(op, operands).expect("a rounding keeps the shape, and a matmul takes any real input")
    }
}

/// The value that `value` is a view of, or else itself.
fn viewed(block: &Function, value: Value) -> Value {
    if let Op::View(_) = block[value].op { viewed(block, block[value].operands[0]) } else { value }
}

#[cfg(test)]
mod tests {
    use dsc_ir::{Encoding, ProgramBuilder, WeightRef};

    use super::*;

    /// The operations that give the inputs of a projection and of a router, whose weights have this format.
    fn inputs(format: Format, float: Format, int8: bool) -> Vec<String> {
        let mut model = ProgramBuilder::default();
        let [output] = model.call("block", |block| {
            let x = block.weight("table", Format::F32, &[4, 64]).gather(block.tokens());
            let weight = |name| block.weight(WeightRef::from(name), format, &[8, 64]);
            [x.matmul(weight("projection")) + x.in_f32().matmul(weight("router"))]
        });
        let block = &round_activations(
            &model.finish(output),
            InputRounding { float, int8, splits_head: false, attention: Products::F32 },
        )
        .blocks[0];
        let matmuls = block.insts().filter(|(_, inst)| inst.op == Op::Matmul);
        matmuls.map(|(_, inst)| block[inst.operands[0]].op.to_string()).collect()
    }

    #[test]
    fn an_input_is_rounded_to_suit_its_weights_unless_it_is_marked() {
        let q4 = Format::Encoded(Encoding::Q4);
        assert_eq!(inputs(q4, Format::Bf16, true), ["quantize int8", "gather"]);
        assert_eq!(inputs(q4, Format::Bf16, false), ["round bf16", "gather"]);
        assert_eq!(inputs(q4, Format::F32, false), ["gather", "gather"]);
        assert_eq!(inputs(Format::Bf16, Format::Bf16, true), ["round bf16", "gather"]);
        assert_eq!(inputs(Format::F16, Format::Bf16, true), ["gather", "gather"]);
    }
}
