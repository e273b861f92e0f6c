//! Rewrites one call for a rank, from its results backwards.

use std::collections::BTreeMap;

use dsc_ir::{Call, Class, Collective, Format, Function, Inst, Map, Op, Operand, Program, Reduction, Value, View};

use super::parts::Parts;
use super::writer::{Holding, Writer};
use crate::experts::Mixture;

/// The number of elements from which a matrix is worth sharding at the cost of an all-reduce, in a block that has none
/// otherwise.
const LARGE_MATRIX: usize = 32 << 20;

/// The way in which a value is distributed among the ranks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sharding {
    Whole,
    /// The whole value, or else a partial sum of it that still needs an all-reduce.
    Cheapest,
    Part {
        axis: usize,
    },
    /// The value for every row that may be routed to one of the rank's experts.
    Routed,
    /// Top-k ids for the same rows as `Routed`, each turned into an index into the rank's share of the experts.
    LocalIds,
}

/// A value of the rank's block.
#[derive(Clone, Copy)]
struct Made {
    value: Value,
    /// Whether the value is a partial sum, which the replica's ranks have yet to all-reduce.
    is_partial_sum: bool,
}

impl From<Value> for Made {
    fn from(value: Value) -> Self {
        Self { value, is_partial_sum: false }
    }
}

/// Rewrites one call, making each value in the sharding that its users ask for.
pub(super) struct Rewriter<'a, 'p> {
    parts: Parts<'p>,
    /// Whether tensor parallelism cuts tensors at all.
    cuts: bool,
    /// The mixtures whose experts are shared out among the ranks.
    mixtures: Vec<Mixture>,
    out: Writer<'a, 'p>,
    made: BTreeMap<(Value, Sharding), Made>,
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
        let is_matmul = |inst: &Inst| matches!(inst.op, Op::Matmul | Op::RoutedMatmul);
        let has_sum = self.parts.block.insts().any(|(value, inst)| is_matmul(inst) && self.cuts_depth(value));
        for (index, &result) in self.parts.block.results.iter().enumerate() {
            let (ty, least) = (&self.inst(result).ty, if is_output(index) { 1 } else { LARGE_MATRIX });
            let is_vector = ty.rows().is_some() && ty.format == Format::F32 && ty.shape.len() == 1;
            let value = if self.cuts && !has_sum && is_vector && self.parts.gain(result, 0, None) >= least {
                let own = self.get(result, Sharding::Part { axis: 0 });
                let all = self.out.gather_by_sum(Collective::AllReduce, own);
                self.out.push(Op::View(View::Reshape(ty.shape.clone())), &[all])
            } else {
                self.get(result, Sharding::Whole)
            };
            self.out.function.results.push(value);
        }
        (self.out.function, self.out.operands)
    }

    fn inst(&self, value: Value) -> &'p Inst {
        &self.parts.block[value]
    }

    fn get(&mut self, value: Value, sharding: Sharding) -> Value {
        self.make(value, sharding).value
    }

    fn make(&mut self, value: Value, sharding: Sharding) -> Made {
        if let Some(&made) = self.made.get(&(value, sharding)) {
            return made;
        }
        let made = match sharding {
            Sharding::Whole => match self.make(value, Sharding::Cheapest) {
                Made { value, is_partial_sum: true } => self.out.sum(Collective::AllReduce, value).into(),
                whole => whole,
            },
            Sharding::Cheapest => self.cheapest(value),
            Sharding::Part { axis } => self.part(value, axis).into(),
            Sharding::Routed => self.routed(value).into(),
            Sharding::LocalIds => self.local_ids(value).into(),
        };
        self.made.insert((value, sharding), made);
        made
    }

    /// Emits `op` on the operands of `value`, each distributed as `shardings` says.
    fn apply(&mut self, value: Value, op: &Op, shardings: impl IntoIterator<Item = Sharding>) -> Value {
        let operands = self.inst(value).operands.iter().zip(shardings);
        let operands: Vec<Value> = operands.map(|(&operand, sharding)| self.get(operand, sharding)).collect();
        self.out.push(op.clone(), &operands)
    }

    fn param(&mut self, value: Value, holding: Holding) -> Value {
        let Inst { op: Op::Param(index, ty), .. } = self.inst(value) else { unreachable!("it is a parameter") };
        self.out.param(self.parts.operands[*index], ty, holding)
    }

    fn cheapest(&mut self, value: Value) -> Made {
        let Inst { op, operands, ty } = self.inst(value);
        let term = |value| Made { value, is_partial_sum: true };
        if self.mixtures.iter().any(|mixture| mixture.sum() == value) {
            let mut sum = self.get(value, Sharding::Routed);
            if self.parts.layout.dp > 1 {
                sum = self.out.sum(Collective::ReduceScatter(ty.rows().expect("choices have rows").dim), sum);
            }
            return Made { value: sum, is_partial_sum: self.cuts };
        }
        let is_partial_sum: Vec<bool> = match op {
            Op::Map(Map::Add | Map::Mul) | Op::Reduce(Reduction::Sum, _) => {
                operands.iter().map(|&operand| self.make(operand, Sharding::Cheapest).is_partial_sum).collect()
            }
            _ => Vec::new(),
        };
        match (op, &is_partial_sum[..]) {
            (Op::Param(..), _) => self.param(value, Holding::Whole).into(),
            (Op::Matmul | Op::RoutedMatmul, _) if self.cuts_depth(value) => {
                let depth = |nth: usize| Sharding::Part { axis: self.inst(operands[nth]).ty.shape.len() - 1 };
                term(self.apply(value, op, [depth(0), depth(1), Sharding::Whole]))
            }
            (Op::Map(Map::Round(Format::F32)), _) if self.cuts_vocabulary(operands[0]) => {
                term(self.look_up(operands[0]))
            }
            // Adding before the all-reduce lets the addition stay in the matmul's epilogue.
            (Op::Map(Map::Add), &[a, b]) if a != b => {
                let [term_of, whole] =
                    [a, b].map(|is_second| self.get(operands[usize::from(!is_second)], Sharding::Cheapest));
                let on_first_rank = self.out.on_first_rank(whole);
                term(self.out.push(op.clone(), &[on_first_rank, term_of]))
            }
            (Op::Map(Map::Add), [true, true]) | (Op::Map(Map::Mul), [true, false] | [false, true]) | (_, [true]) => {
                term(self.apply(value, op, std::iter::repeat(Sharding::Cheapest)))
            }
            _ => self.apply(value, op, std::iter::repeat(Sharding::Whole)).into(),
        }
    }

    fn cuts_depth(&self, matmul: Value) -> bool {
        let [x, weights] = [0, 1].map(|nth| self.inst(matmul).operands[nth]);
        let last = |value| self.inst(value).ty.shape.len() - 1;
        self.cuts && self.parts.can_cut(weights, last(weights)) && self.parts.gain(x, last(x), Some(matmul)) > 0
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
        let (table, index) =
            (self.get(operands[0], Sharding::Part { axis: 0 }), self.get(operands[1], Sharding::Whole));
        let (len, local_rank) = (self.out.integer(self.out.function[table].ty.shape[0]), self.out.local_rank());
        let (within, first) = (self.out.map(Map::Rem, &[index, len]), self.out.map(Map::Mul, &[local_rank, len]));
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
        self.apply(
            value,
            &op,
            axes.into_iter().map(|axis| axis.map_or(Sharding::Whole, |axis| Sharding::Part { axis })),
        )
    }

    fn routed(&mut self, value: Value) -> Value {
        let Inst { op, ty, .. } = self.inst(value);
        let is_inside = self.mixtures.iter().any(|mixture| mixture.has(value));
        match (op, ty.class) {
            (_, Class::Stack(_)) => self.param(value, Holding::Share),
            (_, Class::Fixed) => self.get(value, Sharding::Whole),
            (Op::RoutedMatmul, _) if is_inside => {
                self.apply(value, op, [Sharding::Routed, Sharding::Routed, Sharding::LocalIds])
            }
            // A value that is repeated for each expert is all-gathered once, before it is repeated.
            _ if is_inside || matches!(op, Op::View(_) | Op::Quantize(_)) => {
                self.apply(value, op, std::iter::repeat(Sharding::Routed))
            }
            _ => {
                let own = self.get(value, Sharding::Whole);
                if self.parts.layout.dp > 1 {
                    self.out.push(Op::Collective(Collective::AllGather), &[own])
                } else {
                    own
                }
            }
        }
    }

    fn local_ids(&mut self, choices: Value) -> Value {
        let (block, layout) = (self.parts.block, self.parts.layout);
        let mut matmuls = block.insts().filter(|(_, inst)| inst.op == Op::RoutedMatmul && inst.operands[2] == choices);
        let count = block[matmuls.next().expect("a matmul asked for them").1.operands[1]].ty.shape[0];
        let absent = layout.share(0, count).len();
        let of_rank = |rank| {
            let share = layout.share(rank, count);
            (0..count).map(move |expert| if share.contains(&expert) { expert - share.start } else { absent } as i64)
        };
        let table = self.out.integers((0..layout.ep).flat_map(of_rank).collect(), &[layout.ep * count]);
        let (chosen, row) = (self.get(choices, Sharding::Routed), [self.out.rank(), self.out.integer(count)]);
        let first = self.out.map(Map::Mul, &row);
        let index = self.out.map(Map::Add, &[chosen, first]);
        let local_ids = self.out.push(Op::Gather, &[table, index]);
        self.out.map(Map::Round(Format::I32), &[local_ids])
    }
}
