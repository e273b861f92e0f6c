//! Translates operations on tiles to vectorised loops.
//!
//! A tile that is used once is never stored: its expression is evaluated inside the loop of its user. Other tiles, and
//! those that a reduction or a primitive makes, get scratch memory.

use std::collections::BTreeMap;

use cranelift_codegen::ir::types::F32X4;
use cranelift_codegen::ir::{InstBuilder, Value};
use dsc_abi::cpu::Function;
use dsc_ir::{Format, Map, Real, Reduction};

use super::numbers::{LANES, Lanes, Numbers};
use super::translate::Translator;
use crate::kernel::{Axis, Memory, Routine, Stage, Statement, Tile, TileOp, TileType, Window, merged_axes};

/// The vectors in one iteration of an innermost loop. They are enough to hide the latency of a sum.
const UNROLL: usize = 4;

/// The most terms of a reduction that are combined in registers. Each needs pointers of its own.
const FEW_TERMS: usize = 8;

/// The number of uses of each tile, and the expression of each that has been defined.
pub(super) struct Tiles {
    uses: Vec<usize>,
    defined: BTreeMap<Tile, Expression>,
}

/// An expression that gives a tile's number at any index.
#[derive(Clone)]
enum Expression {
    Load(Window),
    Splat(Real),
    Map(Map, Vec<Expression>),
}

/// The place of one window's numbers along an innermost loop.
#[derive(Clone, Copy)]
struct Run {
    start: Value,
    format: Format,
    stride: usize,
    /// The number that a run of stride zero repeats, if it is loaded before the loop.
    hoisted: Option<Value>,
}

/// The numbers that one iteration of the loop takes from a [`Run`].
#[derive(Clone, Copy)]
struct Operand {
    lanes: Lanes,
    hoisted: Option<Value>,
}

impl Tiles {
    pub(super) fn new(routine: &Routine) -> Self {
        let mut uses = vec![0; routine.tiles.len()];
        let mut pending: Vec<&Statement> = routine.prologue.iter().chain(&routine.body).collect();
        while let Some(statement) = pending.pop() {
            match statement {
                Statement::Loop { body, .. } | Statement::Parallel { body, .. } => pending.extend(body),
                Statement::Composite(composite) => pending.extend(&composite.parts),
                Statement::IfLess { then, otherwise, .. } => pending.extend(then.iter().chain(otherwise)),
                Statement::Define(_, TileOp::Map(_, operands)) => operands.iter().for_each(|tile| uses[tile.0] += 1),
                Statement::Define(_, TileOp::Reduce(_, _, tile)) | Statement::Store(_, tile) => uses[tile.0] += 1,
                _ => {}
            }
        }
        Self { uses, defined: BTreeMap::new() }
    }
}

impl Expression {
    /// The windows that the expression loads, in the order in which evaluation reads them.
    fn windows(&self) -> Vec<&Window> {
        match self {
            Self::Load(window) => vec![window],
            Self::Splat(_) => Vec::new(),
            Self::Map(_, operands) => operands.iter().flat_map(Self::windows).collect(),
        }
    }

    /// The numbers at one index of an axis, without that axis.
    fn at(&self, axis: usize, index: usize) -> Self {
        match self {
            Self::Load(window) => {
                let mut window = window.slice(axis, index, 1);
                window.shape.remove(axis);
                window.strides.remove(axis);
                Self::Load(window)
            }
            Self::Splat(number) => Self::Splat(*number),
            Self::Map(function, operands) => {
                Self::Map(*function, operands.iter().map(|it| it.at(axis, index)).collect())
            }
        }
    }
}

impl Translator<'_> {
    pub(super) fn define(&mut self, tile: Tile, op: &TileOp) {
        let ty = &self.routine.tiles[tile.0];
        let expression = match op {
            TileOp::Load(window) => Expression::Load(window.clone()),
            TileOp::Splat(number) => Expression::Splat(*number),
            TileOp::Map(function, operands) => {
                let operands: Vec<Expression> = operands.iter().map(|tile| self.tiles.defined[tile].clone()).collect();
                if let Some(primitive) = primitive_for(*function) {
                    let window = self.materialize(ty, &operands[0]);
                    self.apply(primitive, &window.address, ty.shape.iter().product());
                    Expression::Load(window)
                } else if self.tiles.uses[tile.0] > 1 {
                    Expression::Load(self.materialize(ty, &Expression::Map(*function, operands)))
                } else {
                    Expression::Map(*function, operands)
                }
            }
            TileOp::Reduce(reduction, axis, operand) => Expression::Load(self.reduce(ty, *reduction, *axis, *operand)),
        };
        self.tiles.defined.insert(tile, expression);
    }

    pub(super) fn store(&mut self, to: &Window, tile: Tile) {
        let expression = match self.tiles.defined[&tile].clone() {
            // The store rounds by itself.
            Expression::Map(Map::Round(format), mut operands) if format == to.address.format => operands.remove(0),
            expression => expression,
        };
        self.assign(to, &expression);
    }

    /// Reduces `operand` along `axis`, into scratch memory. The order of a sum follows from the shape alone: the last
    /// axis is summed across lanes, and any other term by term.
    fn reduce(&mut self, ty: &TileType, reduction: Reduction, axis: usize, operand: Tile) -> Window {
        let (mut terms, whole) = (self.tiles.defined[&operand].clone(), &self.routine.tiles[operand.0]);
        let (count, is_last) = (whole.shape[axis], axis + 1 == whole.shape.len());
        let identity = Expression::Splat(Real::new(reduction.identity()));
        if !is_last && count <= FEW_TERMS {
            let combine = |total, index| Expression::Map(reduction.map(), vec![total, terms.at(axis, index)]);
            return self.materialize(ty, &(0..count).fold(identity, combine));
        }
        let totals = self.materialize(ty, &identity);
        let mut repeated = totals.clone();
        repeated.shape.insert(axis, count);
        repeated.strides.insert(axis, 0);
        if is_last && terms.windows().iter().any(|window| window.strides[axis] > 1) {
            terms = Expression::Load(self.materialize(whole, &terms));
        }
        self.accumulate(&repeated, reduction, &terms, is_last);
        totals
    }

    /// Evaluates `expression` into new scratch memory.
    fn materialize(&mut self, TileType { shape, format }: &TileType, expression: &Expression) -> Window {
        let stage = self.add_stage(Stage::Numbers { format: *format, count: shape.iter().product() });
        let window = Window::dense(Memory::Stage(stage), *format, shape);
        self.assign(&window, expression);
        window
    }

    fn assign(&mut self, to: &Window, expression: &Expression) {
        self.for_each_run(to, expression, &|this, len, runs| {
            let runs = [&runs[..1], &this.hoisted(&runs[1..])].concat();
            this.for_each_vector(len, &runs, true, |this, _, lanes| {
                let value = this.evaluate(expression, &mut lanes[1..].iter());
                Numbers(&mut this.builder).store(lanes[0].lanes, value);
            });
        });
    }

    /// Combines `expression` into `totals`, which repeats along the axis that is reduced.
    fn accumulate(&mut self, totals: &Window, reduction: Reduction, expression: &Expression, across_lanes: bool) {
        let combine = |this: &mut Self, a, b| Numbers(&mut this.builder).map(reduction.map(), &[a, b]);
        let combine_into = |this: &mut Self, total: Lanes, value| {
            let before = Numbers(&mut this.builder).load(total);
            let after = combine(this, before, value);
            Numbers(&mut this.builder).store(total, after);
        };
        self.for_each_run(totals, expression, &|this, len, runs| {
            if runs[0].stride != 0 || !across_lanes {
                return this.for_each_vector(len, runs, runs[0].stride != 0, |this, _, lanes| {
                    let value = this.evaluate(expression, &mut lanes[1..].iter());
                    combine_into(this, lanes[0].lanes, value);
                });
            }
            // The run has one total, so it stays in registers: one for each unrolled vector, and one for single
            // numbers.
            let identity = Numbers(&mut this.builder).real(reduction.identity());
            let partial = [(); UNROLL + 1].map(|()| this.builder.declare_var(F32X4));
            partial.iter().for_each(|&variable| this.builder.def_var(variable, identity));
            this.for_each_vector(len, &runs[1..], true, |this, vector, lanes| {
                let variable = partial[vector.unwrap_or(UNROLL)];
                let (before, value) = (this.builder.use_var(variable), this.evaluate(expression, &mut lanes.iter()));
                let after = combine(this, before, value);
                this.builder.def_var(variable, after);
            });
            let [vectors @ .., singles] = partial.map(|variable| this.builder.use_var(variable));
            let vector = vectors.into_iter().reduce(|a, b| combine(this, a, b)).expect("at least one vector");
            let total = (0..LANES).fold(singles, |total, lane| {
                let number = this.builder.ins().extractlane(vector, lane as u8);
                let number = this.builder.ins().splat(F32X4, number);
                combine(this, total, number)
            });
            combine_into(
                this,
                Lanes { pointer: runs[0].start, offset: 0, format: Format::F32, is_vector: false },
                total,
            );
        });
    }

    /// Loads the runs that repeat one number. Cranelift cannot tell that the loop's stores leave those alone.
    fn hoisted(&mut self, runs: &[Run]) -> Vec<Run> {
        let hoist = |&run: &Run| {
            let lanes = Lanes { pointer: run.start, offset: 0, format: run.format, is_vector: false };
            Run { hoisted: (run.stride == 0).then(|| Numbers(&mut self.builder).load(lanes)), ..run }
        };
        runs.iter().map(hoist).collect()
    }

    fn evaluate(&mut self, expression: &Expression, lanes: &mut std::slice::Iter<Operand>) -> Value {
        match expression {
            Expression::Load(_) => {
                let operand = lanes.next().expect("one for each load");
                operand.hoisted.unwrap_or_else(|| Numbers(&mut self.builder).load(operand.lanes))
            }
            Expression::Splat(number) => Numbers(&mut self.builder).real(number.get()),
            Expression::Map(function, operands) => {
                let operands: Vec<Value> = operands.iter().map(|operand| self.evaluate(operand, lanes)).collect();
                Numbers(&mut self.builder).map(*function, &operands)
            }
        }
    }

    /// Loops over all axes but the innermost. `body` gets the length of that one, and a run for `to` and for each load.
    fn for_each_run(&mut self, to: &Window, expression: &Expression, body: &dyn Fn(&mut Self, usize, &[Run])) {
        let windows: Vec<&Window> = std::iter::once(to).chain(expression.windows()).collect();
        let mut axes = merged_axes(&windows);
        let inner = axes.pop().unwrap_or(Axis { len: 1, strides: vec![0; windows.len()] });
        let run = |(window, &stride): (&&Window, _)| Run {
            start: self.pointer(&window.address),
            format: window.address.format,
            stride,
            hoisted: None,
        };
        let runs: Vec<Run> = windows.iter().zip(&inner.strides).map(run).collect();
        self.nest(&axes, &runs, &|this, runs| body(this, inner.len, runs));
    }

    fn nest(&mut self, axes: &[Axis], runs: &[Run], body: &dyn Fn(&mut Self, &[Run])) {
        let Some((axis, inner)) = axes.split_first() else { return body(self, runs) };
        let (start, end) = (self.word(0), self.word(axis.len));
        self.repeat(start, end, 1, |this, counter| {
            let runs = this.advanced(runs, axis.strides.iter().copied(), counter);
            this.nest(inner, &runs, body);
        });
    }

    fn advanced(&mut self, runs: &[Run], strides: impl Iterator<Item = usize>, count: Value) -> Vec<Run> {
        let advance = |(run, stride): (&Run, usize)| Run {
            start: self.advance(run.start, count, stride * run.format.bytes()),
            ..*run
        };
        runs.iter().zip(strides).map(advance).collect()
    }

    /// Loops over `len` numbers of the runs: in unrolled vectors, then in the remaining vectors, and then singly.
    /// `body` is told which of the unrolled vectors it is for, or `None` for a single number.
    fn for_each_vector(
        &mut self,
        len: usize,
        runs: &[Run],
        may_widen: bool,
        mut body: impl FnMut(&mut Self, Option<usize>, &[Operand]),
    ) {
        let is_wide = may_widen && runs.iter().all(|run| run.stride <= 1 && run.format != Format::I64);
        let vectors = if is_wide { len / LANES } else { 0 };
        let (unrolled, vectorised) = (vectors / UNROLL * UNROLL * LANES, vectors * LANES);
        let pieces =
            [(0..unrolled, UNROLL, LANES), (unrolled..vectorised, vectors % UNROLL, LANES), (vectorised..len, 1, 1)];
        for (range, count, width) in pieces.into_iter().filter(|(range, ..)| !range.is_empty()) {
            let (start, end) = (self.word(range.start), self.word(range.end));
            let mut iteration = |this: &mut Self, counter| {
                let runs = this.advanced(runs, runs.iter().map(|run| run.stride), counter);
                for vector in 0..count {
                    let lanes = |run: &Run| Lanes {
                        pointer: run.start,
                        offset: (vector * width * run.stride * run.format.bytes()) as i32,
                        format: run.format,
                        is_vector: width > 1 && run.stride == 1,
                    };
                    let operand = |run: &Run| Operand { lanes: lanes(run), hoisted: run.hoisted };
                    body(this, (width > 1).then_some(vector), &runs.iter().map(operand).collect::<Vec<_>>());
                }
            };
            if range.len() == count * width {
                iteration(self, start)
            } else {
                self.repeat(start, end, count * width, iteration)
            }
        }
    }
}

fn primitive_for(function: Map) -> Option<Function> {
    match function {
        Map::Exp => Some(Function::Exp),
        Map::Log => Some(Function::Log),
        Map::Sin => Some(Function::Sin),
        Map::Cos => Some(Function::Cos),
        Map::Tanh => Some(Function::Tanh),
        _ => None,
    }
}
