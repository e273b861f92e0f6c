//! Finds the routed experts of a block, which may be computed by other ranks or on another device than the rest.

use dsc_ir::{Function, Map, Op, Reduction, Value};

/// The routed experts of one MoE layer: the values from its first routed matmuls to the sum over its top-k experts,
/// which comes last.
pub(crate) struct Mixture(pub(crate) Vec<Value>);

impl Mixture {
    /// Finds the mixtures of `block`. One counts only if an expert whose matrices are zeros adds nothing to its sum,
    /// since that is how absent experts are skipped.
    pub(crate) fn all(block: &Function) -> Vec<Self> {
        let mut is_routed: Vec<bool> = Vec::new();
        for (_, inst) in block.insts() {
            let carries = |operand: &Value| is_routed[operand.0] && !matches!(block[*operand].op, Op::Reduce(..));
            is_routed.push(inst.op == Op::RoutedMatmul || inst.operands.iter().any(carries));
        }
        let sums = block.insts().filter(|(_, inst)| inst.op == Op::Reduce(Reduction::Sum, 0));
        sums.filter_map(|(sum, _)| Self::ending_in(block, sum, &is_routed)).collect()
    }

    fn ending_in(block: &Function, sum: Value, is_routed: &[bool]) -> Option<Self> {
        let mut members = vec![sum];
        for (value, _) in block.insts().rev().filter(|(value, _)| is_routed[value.0]) {
            if members.iter().any(|&member| block[member].operands.contains(&value)) {
                members.push(value);
            }
        }
        members.reverse();
        let mixture = Self(members);
        let choices: Vec<Value> = mixture.matmuls(block).map(|matmul| block[matmul].operands[2]).collect();
        let is_closed = |&member: &Value| member == sum || users(block, member).all(|user| mixture.has(user));
        let is_one = choices.iter().all(|&other| other == choices[0]) && mixture.0.iter().all(is_closed);
        (is_one && scales_a_matmul(block, block[sum].operands[0])).then_some(mixture)
    }

    /// Whether a CPU and a GPU give each expert's term the same bits, if both round the inputs of matmuls to int8.
    pub(crate) fn is_portable(&self, block: &Function) -> bool {
        self.terms().iter().all(|&member| match block[member].op {
            Op::RoutedMatmul => block.takes_int8(block[member].operands[1]),
            Op::Map(function) => !matches!(function, Map::Log | Map::Sin | Map::Cos | Map::Tanh),
            Op::View(_) => true,
            _ => false,
        })
    }

    /// The values that lead to the terms of the sum, one for each chosen expert.
    pub(crate) fn terms(&self) -> &[Value] {
        &self.0[..self.0.len() - 1]
    }

    pub(crate) fn has(&self, value: impl Into<Option<Value>>) -> bool {
        value.into().is_some_and(|value| self.0.contains(&value))
    }

    pub(crate) fn sum(&self) -> Value {
        self.0[self.0.len() - 1]
    }

    pub(crate) fn matmuls<'a>(&'a self, block: &'a Function) -> impl Iterator<Item = Value> + 'a {
        self.0.iter().copied().filter(|&member| block[member].op == Op::RoutedMatmul)
    }
}

/// The values that read `value`, and `None` if it is a result.
pub(crate) fn users(block: &Function, value: Value) -> impl Iterator<Item = Option<Value>> {
    let readers = block.insts().filter(move |(_, inst)| inst.operands.contains(&value));
    readers.map(|(user, _)| Some(user)).chain(block.results.contains(&value).then_some(None))
}

fn scales_a_matmul(block: &Function, value: Value) -> bool {
    let inst = &block[value];
    inst.op == Op::RoutedMatmul
        || inst.op == Op::Map(Map::Mul) && inst.operands.iter().any(|&factor| scales_a_matmul(block, factor))
}
