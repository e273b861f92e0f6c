//! The kernel IR's index expressions: signed 64-bit arithmetic for addresses and loop bounds.

use std::ops::{Add, Div, Mul, Rem, Sub};

use dsc_ir::entity;

use super::Address;

entity!(
    /// A loop counter or a named index.
    Var,
    "i"
);

/// An integer that is worked out as the kernel runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Index {
    Constant(usize),
    Var(Var),
    Item(Item),
    /// The integer at this address.
    Read(Box<Address>),
    Binary(Operator, Box<[Index; 2]>),
}

/// A coordinate of the current work item, which the runtime supplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Item {
    FirstRow,
    /// The number of rows in the block, which is at least one.
    Rows,
    Group,
    Tile,
}

/// An operation on two indices. Division, remainder and minimum take their operands as unsigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
}

impl Operator {
    /// The operator's infix symbol, or `None` for `Min`, which is written as a function.
    pub(crate) fn symbol(self) -> Option<char> {
        match self {
            Self::Add => Some('+'),
            Self::Sub => Some('-'),
            Self::Mul => Some('*'),
            Self::Div => Some('/'),
            Self::Rem => Some('%'),
            Self::Min => None,
        }
    }
}

impl Index {
    pub(crate) const ZERO: Self = Self::Constant(0);

    pub(crate) fn min(self, other: impl Into<Self>) -> Self {
        Self::binary(Operator::Min, self, other.into())
    }

    /// Whether the index is a multiple of `factor`, a power of two, whatever its variables hold.
    pub(crate) fn is_multiple_of(&self, factor: usize) -> bool {
        self.trailing_zeros() >= factor.trailing_zeros()
    }

    /// The quotient by `divisor`, if the form of the expression shows that it divides exactly.
    pub(crate) fn divided_exactly(&self, divisor: usize) -> Option<Self> {
        match self {
            Self::Constant(constant) if constant.is_multiple_of(divisor) => Some((constant / divisor).into()),
            Self::Binary(Operator::Add, terms) => {
                Some(terms[0].divided_exactly(divisor)? + terms[1].divided_exactly(divisor)?)
            }
            Self::Binary(Operator::Mul, factors) => Some(factors[0].clone() * factors[1].divided_exactly(divisor)?),
            _ => None,
        }
    }

    /// A lower bound on the trailing zero bits of the index's value.
    fn trailing_zeros(&self) -> u32 {
        match self {
            Self::Constant(constant) => constant.trailing_zeros(),
            Self::Binary(operator, operands) => {
                let [left, right] = operands.each_ref().map(Self::trailing_zeros);
                match operator {
                    Operator::Add | Operator::Sub | Operator::Min | Operator::Rem => left.min(right),
                    Operator::Mul => left + right,
                    Operator::Div => 0,
                }
            }
            Self::Var(_) | Self::Item(_) | Self::Read(_) => 0,
        }
    }

    /// Builds an operation, folding constants and identities.
    fn binary(operator: Operator, left: Self, right: Self) -> Self {
        use Index::Constant;
        match (operator, left, right) {
            (Operator::Add, Constant(a), Constant(b)) => Constant(a + b),
            (Operator::Mul, Constant(a), Constant(b)) => Constant(a * b),
            (Operator::Add, Constant(0), other) | (Operator::Add | Operator::Sub, other, Constant(0)) => other,
            (Operator::Mul | Operator::Div, other, Constant(1)) => other,
            (Operator::Mul, _, Constant(0)) | (Operator::Rem, _, Constant(1)) | (Operator::Div, Constant(0), _) => {
                Constant(0)
            }
            (operator, left, right) => Self::Binary(operator, Box::new([left, right])),
        }
    }
}

impl From<usize> for Index {
    fn from(constant: usize) -> Self {
        Self::Constant(constant)
    }
}

impl From<Var> for Index {
    fn from(var: Var) -> Self {
        Self::Var(var)
    }
}

impl From<Item> for Index {
    fn from(item: Item) -> Self {
        Self::Item(item)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<T: Into<Index>> $operator<T> for Index {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self::binary(Operator::$operator, self, other.into())
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div, Rem rem);
