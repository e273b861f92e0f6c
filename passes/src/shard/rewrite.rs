//! Rewrites one call for a rank, from its results backwards.

use std::collections::BTreeMap;

use dsc_ir::{Call, Class, Collective, Format, Function, Inst, Map, Op, Operand, Program, Reduction, Value, View};

use super::parts::Parts;
use super::writer::{Holding, Writer};
use crate::experts::Mixture;

/// The size of matrix, in numbers, from which cutting it is worth an all-reduce of its own in a block that has none
/// otherwise.
const LARGE_MATRIX: usize = 32 << 20;

/// A form in which a rank has a value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    Whole,
    /// The whole value, or else a partial sum of it that still needs an all-reduce.
    Cheapest,
    Part {
        axis: usize,
    },
    /// The value for every row that may be routed to one of the rank's experts.
    Routed,
    /// Top-k ids for the same rows as `Routed`, each turned into an index into the rank's share of the experts.
    Places,
}

#[derive(Clone, Copy)]
struct Made {
    value: Value,
    /// Whether the value is a partial sum, which the group's ranks have yet to all-reduce.
    is_term: bool,
}

impl From<Value> for Made {
    fn from(value: Value) -> Self {
        Self { value, is_term: false }
    }
}

pub(super) struct Rewriter<'a, 'p> {
    parts: Parts<'p>,
    /// Whether tensor parallelism cuts tensors at all.
    cuts: bool,
    /// The mixtures whose experts are shared out among the ranks.
    mixtures: Vec<Mixture>,
    out: Writer<'a, 'p>,
    made: BTreeMap<(Value, Form), Made>,
}

impl<'a, 'p> Rewriter<'a, 'p> {
    pub(super) fn new(program: &'p Program, call: &'p Call, out: Writer<'a, 'p>, cuts: bool) -> Self {
        let (block, layout) = (&program.blocks[call.block.0], out.layout());
        let mixtures = if layout.ep > 1 { Mixture::all(block) } else { Vec::new() };
        Self {
            parts: Parts { program, block, operands: &call.operands, layout },
            cuts,
            mixtures,
            out,
            made: BTreeMap::new(),
        }
    }

    /// Returns the rank's block, whose results are whole, and the operands to call it with.
    pub(super) fn finish(mut self, is_output: impl Fn(usize) -> bool) -> (Function, Vec<Operand>) {
        let is_product = |inst: &Inst| matches!(inst.op, Op::Matmul | Op::RoutedMatmul);
        let has_sum = self.parts.block.insts().any(|(value, inst)| is_product(inst) && self.cuts_depth(value));
        for (index, &result) in self.parts.block.results.iter().enumerate() {
            let (ty, least) = (&self.inst(result).ty, if is_output(index) { 1 } else { LARGE_MATRIX });
            let is_vector = ty.rows().is_some() && ty.format == Format::F32 && ty.shape.len() == 1;
            let value = if self.cuts && !has_sum && is_vector && self.parts.gain(result, 0, None) >= least {
                let own = self.get(result, Form::Part { axis: 0 });
                let all = self.out.side_by_side(Collective::AllReduce, own);
                self.out.push(Op::View(View::Reshape(ty.shape.clone())), &[all])
            } else {
                self.get(result, Form::Whole)
            };
            self.out.function.results.push(value);
        }
        (self.out.function, self.out.operands)
    }

    fn inst(&self, value: Value) -> &'p Inst {
        &self.parts.block[value]
    }

    fn get(&mut self, value: Value, form: Form) -> Value {
        self.make(value, form).value
    }

    fn make(&mut self, value: Value, form: Form) -> Made {
        if let Some(&made) = self.made.get(&(value, form)) {
            return made;
        }
        let made = match form {
            Form::Whole => match self.make(value, Form::Cheapest) {
                Made { value, is_term: true } => self.out.sum(Collective::AllReduce, value).into(),
                whole => whole,
            },
            Form::Cheapest => self.cheapest(value),
            Form::Part { axis } => self.part(value, axis).into(),
            Form::Routed => self.routed(value).into(),
            Form::Places => self.places(value).into(),
        };
        self.made.insert((value, form), made);
        made
    }

    /// The operation of `value`, on its operands in these forms.
    fn apply(&mut self, value: Value, op: &Op, forms: impl IntoIterator<Item = Form>) -> Value {
        let operands = self.inst(value).operands.iter().zip(forms);
        let operands: Vec<Value> = operands.map(|(&operand, form)| self.get(operand, form)).collect();
        self.out.push(op.clone(), &operands)
    }

    fn param(&mut self, value: Value, holding: Holding) -> Value {
        let Inst { op: Op::Param(index, ty), .. } = self.inst(value) else { unreachable!("it is a parameter") };
        self.out.param(self.parts.operands[*index], ty, holding)
    }

    fn cheapest(&mut self, value: Value) -> Made {
        let Inst { op, operands, ty } = self.inst(value);
        let term = |value| Made { value, is_term: true };
        if self.mixtures.iter().any(|mixture| mixture.sum() == value) {
            let mut sum = self.get(value, Form::Routed);
            if self.parts.layout.dp > 1 {
                sum = self.out.sum(Collective::ReduceScatter(ty.rows().expect("choices have rows").dim), sum);
            }
            return Made { value: sum, is_term: self.cuts };
        }
        let is_term: Vec<bool> = match op {
            Op::Map(Map::Add | Map::Mul) | Op::Reduce(Reduction::Sum, _) => {
                operands.iter().map(|&operand| self.make(operand, Form::Cheapest).is_term).collect()
            }
            _ => Vec::new(),
        };
        match (op, &is_term[..]) {
            (Op::Param(..), _) => self.param(value, Holding::Whole).into(),
            (Op::Matmul | Op::RoutedMatmul, _) if self.cuts_depth(value) => {
                let depth = |nth: usize| Form::Part { axis: self.inst(operands[nth]).ty.shape.len() - 1 };
                term(self.apply(value, op, [depth(0), depth(1), Form::Whole]))
            }
            (Op::Map(Map::Round(Format::F32)), _) if self.cuts_vocabulary(operands[0]) => {
                term(self.look_up(operands[0]))
            }
            // Adding before the all-reduce lets the addition stay in the matmul's epilogue.
            (Op::Map(Map::Add), &[a, b]) if a != b => {
                let [term_of, whole] =
                    [a, b].map(|is_second| self.get(operands[usize::from(!is_second)], Form::Cheapest));
                let once = self.out.once(whole);
                term(self.out.push(op.clone(), &[once, term_of]))
            }
            (Op::Map(Map::Add), [true, true]) | (Op::Map(Map::Mul), [true, false] | [false, true]) | (_, [true]) => {
                term(self.apply(value, op, std::iter::repeat(Form::Cheapest)))
            }
            _ => self.apply(value, op, std::iter::repeat(Form::Whole)).into(),
        }
    }

    fn cuts_depth(&self, product: Value) -> bool {
        let [x, weights] = [0, 1].map(|nth| self.inst(product).operands[nth]);
        let last = |value| self.inst(value).ty.shape.len() - 1;
        self.cuts && self.parts.can_cut(weights, last(weights)) && self.parts.gain(x, last(x), Some(product)) > 0
    }

    fn cuts_vocabulary(&self, lookup: Value) -> bool {
        let (Op::Gather, &[table, index]) = (&self.inst(lookup).op, &self.inst(lookup).operands[..]) else {
            return false;
        };
        self.cuts && matches!(self.inst(index).op, Op::Token(_)) && self.parts.can_cut(table, 0)
    }

    /// Looks a token up in a table that is cut among the ranks. A rank gets the entry if its part has it, and else
    /// zeros.
    fn look_up(&mut self, lookup: Value) -> Value {
        let operands = &self.inst(lookup).operands;
        let (table, index) = (self.get(operands[0], Form::Part { axis: 0 }), self.get(operands[1], Form::Whole));
        let (len, place) = (self.out.integer(self.out.function[table].ty.shape[0]), self.out.place());
        let (within, first) = (self.out.map(Map::Rem, &[index, len]), self.out.map(Map::Mul, &[place, len]));
        let (entry, held) = (self.out.push(Op::Gather, &[table, within]), self.out.map(Map::Add, &[first, within]));
        self.out.if_equal(held, index, entry)
    }

    fn part(&mut self, value: Value, axis: usize) -> Value {
        let Inst { op, ty, .. } = self.inst(value);
        let mut shape = ty.shape.clone();
        shape[axis] /= self.parts.layout.tp;
        let op = match *op {
            Op::Param(..) => return self.param(value, Holding::Part { axis }),
            Op::View(View::Reshape(_)) => Op::View(View::Reshape(shape)),
            Op::View(View::Broadcast { axis: added, .. }) => {
                Op::View(View::Broadcast { axis: added, len: shape[added] })
            }
            ref other => other.clone(),
        };
        let axes = self.parts.operand_axes(value, axis).expect("it was found to divide");
        self.apply(value, &op, axes.into_iter().map(|axis| axis.map_or(Form::Whole, |axis| Form::Part { axis })))
    }

    fn routed(&mut self, value: Value) -> Value {
        let Inst { op, ty, .. } = self.inst(value);
        let is_inside = self.mixtures.iter().any(|mixture| mixture.has(value));
        match (op, ty.class) {
            (_, Class::Stack(_)) => self.param(value, Holding::Share),
            (_, Class::Fixed) => self.get(value, Form::Whole),
            (Op::RoutedMatmul, _) if is_inside => self.apply(value, op, [Form::Routed, Form::Routed, Form::Places]),
            // A value that is repeated for each expert is all-gathered once, before it is repeated.
            _ if is_inside || matches!(op, Op::View(_) | Op::Quantize(_)) => {
                self.apply(value, op, std::iter::repeat(Form::Routed))
            }
            _ => {
                let own = self.get(value, Form::Whole);
                if self.parts.layout.dp > 1 {
                    self.out.push(Op::Collective(Collective::AllGather), &[own])
                } else {
                    own
                }
            }
        }
    }

    fn places(&mut self, choices: Value) -> Value {
        let (block, layout) = (self.parts.block, self.parts.layout);
        let mut products = block.insts().filter(|(_, inst)| inst.op == Op::RoutedMatmul && inst.operands[2] == choices);
        let count = block[products.next().expect("a product asked for them").1.operands[1]].ty.shape[0];
        let absent = layout.share(0, count).len();
        let of_rank = |rank| {
            let share = layout.share(rank, count);
            (0..count).map(move |expert| if share.contains(&expert) { expert - share.start } else { absent } as i64)
        };
        let table = self.out.integers((0..layout.ep).flat_map(of_rank).collect(), &[layout.ep * count]);
        let (chosen, row) = (self.get(choices, Form::Routed), [self.out.rank(), self.out.integer(count)]);
        let first = self.out.map(Map::Mul, &row);
        let index = self.out.map(Map::Add, &[chosen, first]);
        let places = self.out.push(Op::Gather, &[table, index]);
        self.out.map(Map::Round(Format::I32), &[places])
    }
}
