//! Builds programs from code that reads like the maths.
//!
//! A model's configuration is validated before it gets here, so operands that break a shape rule are a bug in the
//! caller, and panic at the caller's line.

use std::cell::RefCell;
use std::ops::{self, Range};

use crate::{
    Attend, BlockId, Call, Class, Format, Function, Global, GlobalId, Map, Op, Operand, Program, Real, Reduction,
    Source, Space, Type, Value, View, intern,
};

/// Collects a program call by call.
#[derive(Debug)]
pub struct ProgramBuilder {
    program: Program,
}

impl Default for ProgramBuilder {
    fn default() -> Self {
        let output = Operand::Result { call: 0, index: 0 };
        Self { program: Program { globals: Vec::new(), blocks: Vec::new(), calls: Vec::new(), output } }
    }
}

impl ProgramBuilder {
    /// Adds a call of the block that `body` describes. Calls that differ only in their operands share one block.
    pub fn call<const N: usize>(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&'b Block<'b>) -> [Tensor<'b>; N],
    ) -> [Operand; N] {
        let draft = RefCell::new(Draft { function: Function::new(name), operands: Vec::new(), globals: Vec::new() });
        let results = body(&Block { program: &self.program, draft: &draft }).map(|tensor| tensor.value);
        let Draft { mut function, operands, globals } = draft.into_inner();
        function.results = results.to_vec();
        self.program.globals.extend(globals);
        let block = BlockId(intern(&mut self.program.blocks, function));
        let call = self.program.calls.len();
        self.program.calls.push(Call { block, operands });
        std::array::from_fn(|index| Operand::Result { call, index })
    }

    pub fn finish(self, output: Operand) -> Program {
        Program { output, ..self.program }
    }
}

#[derive(Debug)]
struct Draft {
    function: Function,
    operands: Vec<Operand>,
    /// Those that this call is the first to name.
    globals: Vec<Global>,
}

/// A block that is being described.
#[derive(Debug)]
pub struct Block<'b> {
    program: &'b Program,
    draft: &'b RefCell<Draft>,
}

impl<'b> Block<'b> {
    /// The result of an earlier call.
    pub fn import(&'b self, operand: Operand) -> Tensor<'b> {
        self.param(operand, self.program.type_of(operand).expect("an operand of this program").clone())
    }

    /// The checkpoint's tensor `name`. Naming one twice gives the same global.
    pub fn weight(&'b self, name: &str, format: Format, shape: &[usize]) -> Tensor<'b> {
        let global = Global { ty: Type::new(Class::Fixed, format, shape), source: Source::Weight(name.to_owned()) };
        let known = self.program.globals.iter().chain(&self.draft.borrow().globals).position(|known| *known == global);
        match known {
            Some(index) => self.param(Operand::Global(GlobalId(index)), global.ty),
            None => self.global(global.ty, global.source),
        }
    }

    /// The checkpoint's `[out, in]` matrices with these names, as one stack.
    pub fn stack(&'b self, names: Vec<String>, format: Format, [out, depth]: [usize; 2]) -> Tensor<'b> {
        self.global(Type::new(Class::Stack, format, &[names.len(), out, depth]), Source::Stack(names))
    }

    pub fn constant(&'b self, values: impl IntoIterator<Item = f32>) -> Tensor<'b> {
        let values: Vec<Real> = values.into_iter().map(Real::new).collect();
        self.global(Type::new(Class::Fixed, Format::F32, &[values.len()]), Source::Constant(values))
    }

    /// A new cache, as it stands before this step.
    pub fn cache(&'b self, format: Format, groups: usize, width: usize) -> Tensor<'b> {
        self.global(Type::new(Class::Cache, format, &[groups, width]), Source::Cache)
    }

    pub fn tokens(&'b self) -> Tensor<'b> {
        self.apply(Op::Token(Space::Tokens), &[])
    }

    pub fn positions(&'b self) -> Tensor<'b> {
        self.apply(Op::Position(Space::Tokens), &[])
    }

    pub fn scalar(&'b self, value: f32) -> Tensor<'b> {
        self.apply(Op::Scalar(Real::new(value)), &[])
    }

    /// Any operation.
    #[track_caller]
    pub fn apply(&'b self, op: Op, operands: &[Tensor<'b>]) -> Tensor<'b> {
        let operands: Vec<Value> = operands.iter().map(|tensor| tensor.value).collect();
        match self.draft.borrow_mut().function.push(op, &operands) {
            Ok(value) => Tensor { block: self, value },
            Err(error) => panic!("{error}"),
        }
    }

    /// An element-wise function. Operands of lower rank are repeated along the leading axes that they lack.
    #[track_caller]
    pub fn map(&'b self, function: Map, operands: &[Tensor<'b>]) -> Tensor<'b> {
        let shape = operands.iter().map(|tensor| tensor.shape()).max_by_key(Vec::len).unwrap_or_default();
        let widen = |tensor: &Tensor<'b>| {
            let missing = &shape[..shape.len() - tensor.shape().len()];
            missing.iter().rev().fold(*tensor, |tensor, &len| tensor.broadcast(0, len))
        };
        self.apply(Op::Map(function), &operands.iter().map(widen).collect::<Vec<_>>())
    }

    fn global(&'b self, ty: Type, source: Source) -> Tensor<'b> {
        let id = GlobalId(self.program.globals.len() + self.draft.borrow().globals.len());
        self.draft.borrow_mut().globals.push(Global { ty: ty.clone(), source });
        self.param(Operand::Global(id), ty)
    }

    fn param(&'b self, operand: Operand, ty: Type) -> Tensor<'b> {
        let index = self.draft.borrow().operands.len();
        self.draft.borrow_mut().operands.push(operand);
        self.apply(Op::Param(index, ty), &[])
    }
}

/// A value of a block that is being described. Methods are named after the [`Op`] that they add.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'b> {
    block: &'b Block<'b>,
    value: Value,
}

impl<'b> Tensor<'b> {
    pub fn block(self) -> &'b Block<'b> {
        self.block
    }

    pub fn ty(self) -> Type {
        self.block.draft.borrow().function[self.value].ty.clone()
    }

    pub fn shape(self) -> Vec<usize> {
        self.ty().shape
    }

    pub fn last_axis(self) -> usize {
        self.shape().len() - 1
    }

    /// The length of the last axis.
    pub fn width(self) -> usize {
        self.shape()[self.last_axis()]
    }

    #[track_caller]
    pub fn map(self, function: Map) -> Self {
        self.block.map(function, &[self])
    }

    #[track_caller]
    pub fn reduce(self, reduction: Reduction, axis: usize) -> Self {
        self.block.apply(Op::Reduce(reduction, axis), &[self])
    }

    #[track_caller]
    pub fn view(self, view: View) -> Self {
        self.block.apply(Op::View(view), &[self])
    }

    #[track_caller]
    pub fn reshape(self, shape: &[usize]) -> Self {
        self.view(View::Reshape(shape.to_vec()))
    }

    #[track_caller]
    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        self.view(View::Slice { axis, start: range.start, len: range.len() })
    }

    #[track_caller]
    pub fn broadcast(self, axis: usize, len: usize) -> Self {
        self.view(View::Broadcast { axis, len })
    }

    /// Repeats each number along a new last axis.
    #[track_caller]
    pub fn spread(self, len: usize) -> Self {
        self.broadcast(self.shape().len(), len)
    }

    #[track_caller]
    pub fn concat(self, axis: usize, other: Self) -> Self {
        self.block.apply(Op::Concat(axis), &[self, other])
    }

    #[track_caller]
    pub fn top_k(self, k: usize) -> Self {
        self.block.apply(Op::TopK(k), &[self])
    }

    #[track_caller]
    pub fn take(self, indices: Self) -> Self {
        self.block.apply(Op::Take, &[self, indices])
    }

    #[track_caller]
    pub fn gather(self, index: Self) -> Self {
        self.block.apply(Op::Gather, &[self, index])
    }

    #[track_caller]
    pub fn contract(self, weights: Self) -> Self {
        self.block.apply(Op::Contract, &[self, weights])
    }

    #[track_caller]
    pub fn contract_chosen(self, stack: Self, indices: Self) -> Self {
        self.block.apply(Op::ContractChosen, &[self, stack, indices])
    }

    #[track_caller]
    pub fn restrict(self, space: Space) -> Self {
        self.block.apply(Op::Restrict(space), &[self])
    }

    #[track_caller]
    pub fn write(self, rows: Self) -> Self {
        self.block.apply(Op::Write, &[self, rows])
    }

    /// Attends from these queries to whole cached keys and values.
    #[track_caller]
    pub fn attend(self, keys: Self, values: Self, scale: f32) -> Self {
        let options = Attend { scale: Real::new(scale), value_width: values.width(), split: None };
        self.block.apply(Op::Attend(options), &[self, keys, values])
    }

    /// Attends from these queries to keys and values that are projected from a cached latent.
    #[track_caller]
    pub fn attend_projected(self, cache: Self, key_up: Self, value_up: Self, scale: f32) -> Self {
        let options = Attend { scale: Real::new(scale), value_width: value_up.shape()[1], split: None };
        self.block.apply(Op::Attend(options), &[self, cache, cache, key_up, value_up])
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident),*) => {$(
        impl ops::$operator for Tensor<'_> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: Self) -> Self {
                self.block.map(Map::$operator, &[self, other])
            }
        }

        impl ops::$operator<f32> for Tensor<'_> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: f32) -> Self {
                self.block.map(Map::$operator, &[self, self.block.scalar(other)])
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl ops::Neg for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.map(Map::Neg)
    }
}
