//! The values of a block that is being described, and their operators.

use std::cell::RefCell;
use std::ops::{self, Range};

use super::{Block, PendingCall};
use crate::{Attend, BlockFloat, Class, Format, Map, Mask, Op, Reduction, Repeat, Sets, TokenDim, Type, Value, View};

/// A value of a block that is being described. Methods are named after the [`Op`] that they add.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'b> {
    pub(super) block: &'b Block<'b>,
    pub(super) value: Value,
}

impl<'b> Tensor<'b> {
    /// The block that this value belongs to.
    pub fn block(self) -> &'b Block<'b> {
        self.block
    }

    pub fn ty(self) -> Type {
        self.block.pending.borrow().function[self.value].ty.clone()
    }

    /// The constant axes, without the rows.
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

    /// An element-wise function of this and `other`.
    #[track_caller]
    pub fn zip(self, function: Map, other: Self) -> Self {
        self.block.map(function, &[self, other])
    }

    #[track_caller]
    pub fn quantize(self, format: BlockFloat) -> Self {
        self.block.apply(Op::Quantize(format.into()), &[self])
    }

    /// Marks this value as a matmul input that must stay in f32, whatever the numerics.
    #[track_caller]
    pub fn in_f32(self) -> Self {
        self.map(Map::Round(Format::F32))
    }

    /// Applies `step` to this value `times` times over. `step` may use nothing but its argument and scalars.
    #[track_caller]
    pub fn repeat(self, times: usize, step: impl for<'s> FnOnce(Tensor<'s>) -> Tensor<'s>) -> Self {
        let pending = RefCell::new(PendingCall::new("step"));
        let inner = Block { program: self.block.program, pending: &pending };
        let result = step(inner.apply(Op::Param(0, Type::new(Class::Fixed, Format::F32, &self.shape())), &[])).value;
        let mut body = pending.into_inner().function;
        body.results = vec![result];
        self.block.apply(Op::Repeat(Repeat { times, body: body.into() }), &[self])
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
    pub fn gather_rows(self, indices: Self) -> Self {
        self.block.apply(Op::GatherRows, &[self, indices])
    }

    #[track_caller]
    pub fn matmul(self, weights: Self) -> Self {
        self.block.apply(Op::Matmul, &[self, weights])
    }

    #[track_caller]
    pub fn routed_matmul(self, stack: Self, indices: Self) -> Self {
        self.block.apply(Op::RoutedMatmul, &[self, stack, indices])
    }

    #[track_caller]
    pub fn restrict(self, dim: TokenDim) -> Self {
        self.block.apply(Op::Restrict(dim), &[self])
    }

    #[track_caller]
    pub fn write(self, rows: Self) -> Self {
        self.block.apply(Op::Write, &[self, rows])
    }

    #[track_caller]
    pub fn recall(self) -> Self {
        self.block.apply(Op::Recall(TokenDim::Tokens), &[self])
    }

    /// Attends from these queries to whole entries. `sets` are the other operands of [`Sets`].
    #[track_caller]
    pub fn attend_sets(self, sets: &[Self], scale: f32) -> Self {
        self.attend_sets_under(Mask::Causal, sets, scale)
    }

    /// Like [`Self::attend_sets`], with any `mask`.
    pub fn attend_sets_under(self, mask: Mask, sets: &[Self], scale: f32) -> Self {
        let options = Sets { mask, ..Sets::new(scale, self.width()) };
        self.block.apply(Op::AttendSets(options), &[&[self], sets].concat())
    }

    /// Attends from these queries to the keys and values in a KV cache, or to those of the step's own tokens.
    #[track_caller]
    pub fn attend(self, keys: Self, values: Self, scale: f32) -> Self {
        let options = Attend::new(scale, values.width());
        self.block.apply(Op::Attend(options), &[self, keys, values])
    }

    /// Multi-head latent attention (MLA): attends from these queries to keys and values that are projected from a
    /// cached latent.
    #[track_caller]
    pub fn attend_projected(self, cache: Self, key_up: Self, value_up: Self, scale: f32) -> Self {
        let options = Attend::new(scale, value_up.shape()[1]);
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
