//! Decodes a kernel's PTX into a [`Program`] when its module is loaded, and refuses any instruction that it does not
//! know.

mod float;
mod half;
mod instruction;
mod integer;
mod names;
mod opcode;
mod slots;
mod tensor;

use std::collections::HashMap;
use std::sync::Arc;

use self::names::Names;
use crate::error::{Result, Status};
use crate::program::{Action, Instruction, Program, SHARED_STRIDE, Slots};
use crate::ptx::{Entry, Operand, Space, Statement, Variable};

/// Decodes a kernel. `variables` are the module's, each with its address if it is global.
pub(crate) fn decode<'a>(entry: &'a Entry<'a>, variables: &[(&Variable<'a>, u64)], text: &Arc<str>) -> Result<Program> {
    let program = Program {
        name: entry.name.into(),
        text: text.clone(),
        param_bytes: entry.params.iter().map(|param| param.bytes.unwrap_or(0)).collect(),
        max_threads: entry.max_threads,
        code: Vec::new(),
        inputs: Vec::new(),
        slots: 0,
        shared_variables: Vec::new(),
        static_shared_bytes: 0,
        local_bytes: 0,
    };
    let mut decoder = Decoder { entry, program, names: Names::new(), labels: Vec::new() };
    for &(variable, address) in variables {
        match variable.space {
            Space::Global => decoder.names.declare_variable(variable.name, address),
            // A kernel is charged only for the module's shared variables that it uses.
            _ if mentions(entry, variable.name) => decoder.place(variable),
            _ => {}
        }
    }
    decoder.finish()
}

fn mentions(entry: &Entry, variable: &str) -> bool {
    let names_it =
        |operand: &Operand| matches!(*operand, Operand::Name(name) | Operand::Offset(name, _) if name == variable);
    entry
        .body
        .iter()
        .any(|statement| matches!(statement, Statement::Instruction(it) if it.operands.iter().any(names_it)))
}

struct Decoder<'a> {
    entry: &'a Entry<'a>,
    program: Program,
    names: Names<'a>,
    /// The labels that branches name. Until all are placed, a branch holds an index into this.
    labels: Vec<&'a str>,
}

impl<'a> Decoder<'a> {
    fn finish(mut self) -> Result<Program> {
        let refuse = |cause: String| Status::InvalidPtx.because(format!("{}: {cause}", self.entry.name));
        let mut places = HashMap::new();
        for statement in &self.entry.body {
            match statement {
                Statement::OpenScope => self.names.open_scope(),
                Statement::CloseScope => self.names.close_scope(),
                Statement::Registers { name, count, ty } => self.names.declare_registers(name, count.is_some(), *ty),
                Statement::Variable(variable) => self.place(variable),
                Statement::Label(label) => {
                    if places.insert(label, self.program.code.len()).is_some() {
                        return Err(refuse(format!("the simulator needs the label {label} to be unique")));
                    }
                }
                Statement::Instruction(instruction) => self.instruction(instruction).ok_or_else(|| {
                    refuse(format!("unknown instruction at {}", self.program.quote(instruction.line)))
                })?,
            }
        }
        let mut program = self.program;
        program.code.push(Instruction {
            action: Action::Exit,
            slots: Slots::default(),
            many_slots: Vec::new(),
            results: 0,
            guard: None,
            line: 1,
        });
        for instruction in &mut program.code {
            if let Action::Branch(target) = &mut instruction.action {
                let label = self.labels[*target];
                *target = *places.get(&label).ok_or_else(|| refuse(format!("there is no label {label}")))?;
            }
        }
        (program.inputs, program.slots) = slots::compact(&mut program.code, &self.names.contents);
        Ok(program)
    }

    /// Gives a shared or local variable its address.
    fn place(&mut self, variable: &Variable<'a>) {
        let program = &mut self.program;
        let address = match (variable.space, variable.bytes) {
            (Space::Shared, None) => SHARED_STRIDE,
            (Space::Shared, Some(bytes)) => {
                let start = program.shared_variables.last().map_or(0, |last| last.end.next_multiple_of(16));
                program.shared_variables.push(start..start + bytes);
                program.static_shared_bytes += bytes;
                (program.shared_variables.len() as u64 + 1) * SHARED_STRIDE
            }
            (Space::Local, Some(bytes)) => {
                let start = program.local_bytes.next_multiple_of(16);
                program.local_bytes = start + bytes;
                start as u64
            }
            // Any other variable is left without a name, so an instruction that uses it is refused.
            _ => return,
        };
        self.names.declare_variable(variable.name, address);
    }
}
