//! The reference interpreter: slow, plain, and the definition of every operation.
//!
//! It runs a sharded program as rank 0, as if the other ranks brought no rows and added nothing to an all-reduce.
//!
//! Each operation is computed in f64, and its result is then rounded as a [`Precision`] says.

mod attend;
mod data;
mod ops;
mod sparse;
mod step;

pub use data::{Cached, Data, Sorted};
pub use sparse::Ranking;
pub use step::{Row, Segment, Step};

use dsc_abi::PlaneBytes;

use crate::{Class, Entry, Function, Input, Op, Operand, Program, Source, Type, Value};

/// The rounding that the interpreter applies to each result, which it computes in f64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The result is rounded to the format of its type. This is what an operation means.
    Typed,
    /// The result stays in f64, even in caches and in the operations whose purpose is to round.
    F64,
}

/// The results of `function` in one step.
pub fn evaluate<'w>(function: &Function, arguments: &[Data<'w>], step: &Step) -> Vec<Data<'w>> {
    Evaluation::new(function, step, Precision::Typed).finish(arguments)
}

/// The evaluation of a function in one step, which can be advanced and inspected a value at a time.
#[derive(Debug)]
pub struct Evaluation<'a, 'w> {
    function: &'a Function,
    step: &'a Step,
    precision: Precision,
    values: Vec<Data<'w>>,
}

impl<'a, 'w> Evaluation<'a, 'w> {
    /// An evaluation in which nothing has been computed yet.
    pub fn new(function: &'a Function, step: &'a Step, precision: Precision) -> Self {
        Self { function, step, precision, values: Vec::new() }
    }

    /// Computes the next value, if there is one.
    pub fn advance(&mut self, arguments: &[Data<'w>]) -> Option<Value> {
        let (value, inst) = self.function.insts().nth(self.values.len())?;
        self.values.push(ops::apply(inst, &self.operands(value), arguments, self.step, self.precision));
        Some(value)
    }

    /// Computes all that is left, and returns the function's results.
    pub fn finish(mut self, arguments: &[Data<'w>]) -> Vec<Data<'w>> {
        while self.advance(arguments).is_some() {}
        self.function.results.iter().map(|&result| self.get(result).clone()).collect()
    }

    /// A value that has been computed.
    pub fn get(&self, value: Value) -> &Data<'w> {
        &self.values[value.0]
    }

    /// Overwrites a computed value, so that later operations read `data` in its place.
    pub fn replace(&mut self, value: Value, data: Data<'w>) {
        self.values[value.0] = data;
    }

    /// The scores that one row of a selection chose from, with a ranking for each list that it gives. It is `None` if
    /// `value` is no selection.
    pub fn rankings(&self, value: Value, row: usize) -> Option<Vec<Ranking>> {
        let Op::Select(options) = &self.function[value].op else { return None };
        let token = self.step.rows(ops::dim(&self.function[value].ty))[row];
        Some(sparse::rankings(options, &self.operands(value), row, &token))
    }

    fn operands(&self, value: Value) -> Vec<ops::Typed<'_, 'w>> {
        self.function[value].operands.iter().map(|&operand| (&self.function[operand].ty, self.get(operand))).collect()
    }
}

/// Runs a whole program step after step, keeping its caches.
#[derive(Debug)]
pub struct Interpreter<'w> {
    program: &'w Program,
    globals: Vec<Data<'w>>,
}

impl<'w> Interpreter<'w> {
    /// An interpreter with empty caches. `weights` is as for [`Data::of_global`].
    pub fn new(program: &'w Program, weights: impl Fn(&str) -> PlaneBytes<'w>) -> Self {
        Self { program, globals: program.globals.iter().map(|global| Data::of_global(global, &weights)).collect() }
    }

    /// Sets the rows that later steps find in `input`.
    pub fn supply(&mut self, input: Input, numbers: &[f64]) {
        let globals = self.program.globals.iter().zip(&mut self.globals);
        globals
            .filter(|(it, _)| it.source == Source::Input(input))
            .for_each(|(_, it)| *it = Data::Dense(numbers.into()));
    }

    /// Runs one step of the main model, and returns the output's rows, one after another.
    pub fn step(&mut self, step: &Step) -> Vec<f64> {
        self.step_entry(Entry::Main, step)
    }

    /// Like [`Self::step`], for any entry point.
    ///
    /// # Panics
    /// If the program has no such entry point.
    pub fn step_entry(&mut self, entry: Entry, step: &Step) -> Vec<f64> {
        let (_, calls, output) = self.program.entries().find(|it| it.0 == entry).expect("the program has it");
        let mut results: Vec<Vec<Data<'w>>> = vec![Vec::new(); calls.start];
        let fetch = |results: &[Vec<Data<'w>>], operand| match operand {
            Operand::Global(id) => match (&self.program.globals[id.0].ty, &self.globals[id.0]) {
                // The rows of an input that were not supplied are undefined, and here they are zeros.
                (ty @ Type { class: Class::Rows(rows), .. }, data) => {
                    let mut numbers = data.numbers().into_owned();
                    numbers.resize(step.count(*rows) * ty.elements(), 0.0);
                    Data::Dense(numbers.into())
                }
                (_, data) => data.clone(),
            },
            Operand::Result { call, index } => results[call][index].clone(),
        };
        for call in &self.program.calls[calls] {
            let arguments: Vec<_> = call.operands.iter().map(|&operand| fetch(&results, operand)).collect();
            results.push(evaluate(&self.program.blocks[call.block.0], &arguments, step));
        }
        output.map(|output| fetch(&results, output).numbers().into_owned()).unwrap_or_default()
    }
}
