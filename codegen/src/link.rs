//! Gathers compiled kernels and planned launches into what the runtime executes.

use dsc_ir::{Program, Source, Space};
use dsc_passes::{Blocks, Invocation, Location, Planned};
use dsc_runtime::executable::{self, Argument, Executable, Limits, Weight};

use crate::cpu::{Backend, storage};
use crate::kernel::{Field, Kernel, Param};
use crate::{Error, lower};

/// The executable for `planned`, whose launches and calls it keeps in the same order.
pub fn link(program: &Program, planned: &Planned, limits: Limits) -> Result<Executable, Error> {
    let output = program.type_of(program.output).expect("a verified program");
    let mut executable = Executable {
        architecture: std::env::consts::ARCH.to_owned(),
        features: Backend::features(),
        imports: Vec::new(),
        kernels: Vec::new(),
        weights: Vec::new(),
        stacks: Vec::new(),
        constants: Vec::new(),
        caches: Vec::new(),
        plans: Vec::new(),
        arena_bytes: planned.arena_bytes(),
        vocabulary: output.elements(),
        limits,
    };
    let globals = program.globals.iter().map(|global| declare(global, &mut executable)).collect();
    let kernels = compile(planned, &mut executable)?;
    let linker = Linker { planned, globals, kernels };
    executable.plans = planned.plans.iter().map(|plan| linker.plan(plan)).collect();
    Ok(executable)
}

fn declare(global: &dsc_ir::Global, executable: &mut Executable) -> Argument {
    fn push<T>(list: &mut Vec<T>, item: T) -> usize {
        list.push(item);
        list.len() - 1
    }
    let mut weight = |name: &String, shape: &[usize]| {
        let weight = Weight { name: name.clone(), storage: storage(global.ty.format), shape: shape.to_vec() };
        push(&mut executable.weights, weight)
    };
    match &global.source {
        Source::Weight(name) => Argument::Weight(weight(name, &global.ty.shape)),
        Source::Stack(names) => {
            let stack = names.iter().map(|name| weight(name, &global.ty.shape[1..])).collect();
            Argument::Stack(push(&mut executable.stacks, stack))
        }
        Source::Constant(values) => {
            Argument::Constant(push(&mut executable.constants, values.iter().map(|value| value.get()).collect()))
        }
        Source::Cache => Argument::Cache(push(&mut executable.caches, global.ty.bytes())),
    }
}

/// A fused kernel's code, and what to call it with.
struct Compiled {
    index: usize,
    params: Vec<Param>,
}

/// Compiles each kernel. Those that differ only in their names and in which rows they are given share their code.
fn compile(planned: &Planned, executable: &mut Executable) -> Result<Vec<Compiled>, Error> {
    let mut backend = Backend::new()?;
    let (mut distinct, mut compiled): (Vec<Kernel>, _) = (Vec::new(), Vec::new());
    for fused in &planned.kernels {
        let mut kernel = lower(fused)?;
        let (name, params) = (std::mem::take(&mut kernel.name), std::mem::take(&mut kernel.params));
        let index = dsc_ir::intern(&mut distinct, kernel.clone());
        if index == executable.kernels.len() {
            kernel.name = unique_name(&name, &executable.kernels);
            executable.kernels.push(backend.compile(&kernel)?);
        }
        compiled.push(Compiled { index, params });
    }
    executable.imports = backend.into_imports();
    Ok(compiled)
}

fn unique_name(name: &str, taken: &[executable::Kernel]) -> String {
    let mut candidates = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}_v{number}")));
    candidates
        .find(|candidate| taken.iter().all(|kernel| kernel.name != *candidate))
        .expect("there is no end of numbers")
}

struct Linker<'p> {
    planned: &'p Planned,
    globals: Vec<Argument>,
    kernels: Vec<Compiled>,
}

impl Linker<'_> {
    fn plan(&self, plan: &dsc_passes::Plan) -> executable::Plan {
        let launch = |launch: &Vec<Invocation>| launch.iter().map(|invocation| self.call(plan, invocation)).collect();
        let work = || plan.launches.iter().flatten().map(|invocation| invocation.work);
        executable::Plan {
            max_rows: plan.rows,
            launches: plan.launches.iter().map(launch).collect(),
            output: plan.buffers[plan.output.0].bytes.start,
            weight_traffic: work().map(|work| work.weight_bytes).sum::<f64>().round() as u64,
            operations: work().map(|work| 2.0 * work.multiply_adds).sum::<f64>().round() as u64,
        }
    }

    fn call(&self, plan: &dsc_passes::Plan, invocation: &Invocation) -> executable::Call {
        let (fused, compiled) = (&self.planned.kernels[invocation.kernel.0], &self.kernels[invocation.kernel.0]);
        let locate = |location| match location {
            Location::Global(id) => self.globals[id.0],
            Location::Buffer(id) => Argument::Arena(plan.buffers[id.0].bytes.start),
        };
        let argument = |param: &Param| match *param {
            Param::Input(index) => locate(invocation.inputs[index]),
            Param::Output(index) => locate(invocation.outputs[index]),
            Param::Pages => Argument::Pages,
            Param::Table(of, what) => Argument::Table(space(of), field(what)),
        };
        let mut arguments: Vec<Argument> = compiled.params.iter().map(argument).collect();
        let blocks = match fused.blocks {
            Blocks::Anywhere => executable::Blocks::Rows { fan_out: fused.rows.fan_out() },
            Blocks::Sequences => executable::Blocks::Sequences,
            Blocks::Groups(sort) => {
                let index = fused.body.params().iter().position(|&param| param == sort).expect("a sort is loaded");
                let argument = dsc_ir::intern(&mut arguments, locate(invocation.inputs[index]));
                executable::Blocks::Groups { argument, count: fused.body[sort].ty.shape[1] }
            }
        };
        executable::Call {
            kernel: compiled.index,
            arguments,
            space: space(fused.rows.space),
            blocks,
            rows_per_block: fused.schedule.rows_per_block,
            tiles: fused.schedule.tiles(),
        }
    }
}

fn space(space: Space) -> executable::Space {
    match space {
        Space::Tokens => executable::Space::Tokens,
        Space::Wanted => executable::Space::Wanted,
        Space::Long(least) => executable::Space::Long(least),
        Space::Short(limit) => executable::Space::Short(limit),
    }
}

fn field(field: Field) -> executable::Field {
    match field {
        Field::Token => executable::Field::Token,
        Field::Position => executable::Field::Position,
        Field::FirstPage => executable::Field::FirstPage,
        Field::RowIn(other) => executable::Field::RowIn(space(other)),
    }
}
