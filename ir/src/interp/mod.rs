//! The reference interpreter: slow, plain, and the definition of every operation.
//!
//! Each operation is computed in f64, and its result is then rounded to the format of its type.

mod attend;
mod data;
mod ops;
mod sparse;

pub use data::{Cached, Data, Segment, Sorted, Step, Stored};

use crate::{Function, Operand, Program};

/// The results of `function` in one step.
pub fn evaluate<'w>(function: &Function, arguments: &[Data<'w>], step: &Step) -> Vec<Data<'w>> {
    let mut values: Vec<Data<'w>> = Vec::new();
    for (_, inst) in function.insts() {
        let operands: Vec<_> = inst.operands.iter().map(|&value| (&function[value].ty, &values[value.0])).collect();
        values.push(ops::apply(inst, &operands, arguments, step));
    }
    function.results.iter().map(|result| values[result.0].clone()).collect()
}

/// Runs a whole program step after step, keeping its caches.
#[derive(Debug)]
pub struct Interpreter<'w> {
    program: &'w Program,
    globals: Vec<Data<'w>>,
}

impl<'w> Interpreter<'w> {
    /// `weights` gives the bytes of each tensor that the program names.
    pub fn new(program: &'w Program, weights: impl Fn(&str) -> &'w [u8]) -> Self {
        Self { program, globals: program.globals.iter().map(|global| Data::of_global(global, &weights)).collect() }
    }

    /// The output's rows, one after another.
    pub fn step(&mut self, step: &Step) -> Vec<f64> {
        let mut results: Vec<Vec<Data<'w>>> = Vec::new();
        let fetch = |results: &[Vec<Data<'w>>], operand| match operand {
            Operand::Global(id) => self.globals[id.0].clone(),
            Operand::Result { call, index } => results[call][index].clone(),
        };
        for call in &self.program.calls {
            let arguments: Vec<_> = call.operands.iter().map(|&operand| fetch(&results, operand)).collect();
            results.push(evaluate(&self.program.blocks[call.block.0], &arguments, step));
        }
        fetch(&results, self.program.output).numbers().into_owned()
    }
}
