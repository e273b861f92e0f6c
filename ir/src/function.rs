//! Functions: straight-line SSA in which every value has passed its shape rule.

use std::ops::Index;

use crate::{Op, ShapeError, Type, View, entity};

entity!(
    /// The result of an instruction.
    Value,
    "%"
);

/// A function of tensors: one kind of block, or the body of one fused kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Function {
    pub name: String,
    insts: Vec<Inst>,
    params: Vec<Value>,
    pub results: Vec<Value>,
}

/// An operation with its operands, which all come before it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Inst {
    pub op: Op,
    pub operands: Vec<Value>,
    pub ty: Type,
}

impl Function {
    /// A function with no instructions.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Appends an instruction. Parameters must come in the order of their indices, which [`Self::param`] ensures.
    pub fn push(&mut self, op: Op, operands: &[Value]) -> Result<Value, ShapeError> {
        let ty = op.infer(&self.types(operands))?;
        let value = Value(self.insts.len());
        if let Op::Param(..) = op {
            self.params.push(value);
        }
        self.insts.push(Inst { op, operands: operands.to_vec(), ty });
        Ok(value)
    }

    /// Appends the next parameter.
    pub fn param(&mut self, ty: Type) -> Result<Value, ShapeError> {
        self.push(Op::Param(self.params.len(), ty), &[])
    }

    /// The values of the parameters, in the order of their indices.
    pub fn params(&self) -> &[Value] {
        &self.params
    }

    /// Each instruction in order, with the value that it gives.
    pub fn insts(&self) -> impl DoubleEndedIterator<Item = (Value, &Inst)> + ExactSizeIterator {
        self.insts.iter().enumerate().map(|(index, inst)| (Value(index), inst))
    }

    /// Whether `weights` can be multiplied with [`crate::Rounding::Int8`] inputs in integers. They have to be whole
    /// stored rows, which may be grouped by heads.
    pub fn takes_int8(&self, weights: Value) -> bool {
        let Inst { op, operands, ty } = &self[weights];
        match op {
            Op::Param(..) => ty.takes_int8(),
            Op::View(View::Reshape(shape)) => {
                shape.last() == self[operands[0]].ty.shape.last() && self.takes_int8(operands[0])
            }
            _ => false,
        }
    }

    /// The type of each of `values`.
    pub fn types(&self, values: &[Value]) -> Vec<&Type> {
        values.iter().map(|&value| &self[value].ty).collect()
    }
}

impl Index<Value> for Function {
    type Output = Inst;

    fn index(&self, value: Value) -> &Inst {
        &self.insts[value.0]
    }
}
