//! Lists a program's weights, constants and caches as the runtime wants them.

use dsc_ir::{Class, Code, Format, Global, Layout, Named, Op, Operand, Program, RANK, Scale, Source};
use dsc_runtime::executable::{Argument, Cache, Element, Part, Role, Weight};

use crate::lower::pool;

/// The tensors that an executable for `program` reads, in its order.
pub fn weight_table(program: &Program) -> Vec<Weight> {
    Globals::of(program, 1).weights
}

#[derive(Default)]
pub(crate) struct Globals {
    pub(crate) weights: Vec<Weight>,
    pub(crate) stacks: Vec<Vec<usize>>,
    pub(crate) constants: Vec<Vec<u32>>,
    pub(crate) caches: Vec<Cache>,
    /// For each global of the program.
    pub(crate) arguments: Vec<Declared>,
}

/// How a kernel is given a global.
pub(crate) struct Declared {
    pub(crate) numbers: Argument,
    pub(crate) scales: Option<Argument>,
}

impl Globals {
    pub(crate) fn of(program: &Program, max_rows: usize) -> Self {
        let mut globals = Self::default();
        for (global, role) in program.globals.iter().zip(roles(program)) {
            let declared = globals.declare(global, role, program.layout, max_rows);
            globals.arguments.push(declared);
        }
        globals
    }

    fn declare(&mut self, global: &Global, role: Role, layout: Layout, max_rows: usize) -> Declared {
        let (ty, mut shape) = (&global.ty, global.weights().1.to_vec());
        let mut part = Part::Whole;
        if let Some(axis) = global.cut.filter(|_| !shape.is_empty()) {
            // A stack's first axis is not one of its tensors'.
            let axis = axis + shape.len() - ty.shape.len();
            (shape[axis], part) = (shape[axis] * layout.tp, Part::Cut { axis, parts: layout.tp });
        }
        let numbers = match &global.source {
            Source::Weight(named) => {
                let (numbers, scales) = self.weight(named, ty.format, &shape, role, part);
                return Declared { numbers: Argument::Weight(numbers), scales: scales.map(Argument::Weight) };
            }
            Source::Stack(all) => {
                let parts: Vec<Part> = match ty.class {
                    Class::Stack(Some(count)) => (0..layout.ep)
                        .flat_map(|rank| layout.share(rank, count).map(move |_| Part::Owner(rank)))
                        .collect(),
                    _ => vec![part; all.len()],
                };
                let (numbers, scales): (_, Vec<_>) = all
                    .iter()
                    .zip(parts)
                    .map(|(named, part)| self.weight(named, ty.format, &shape, role, part))
                    .unzip();
                let mut stack = |weights| Argument::Stack(push(&mut self.stacks, weights));
                return Declared {
                    numbers: stack(numbers),
                    scales: scales.into_iter().collect::<Option<_>>().map(stack),
                };
            }
            Source::Supplied(name) => {
                let part = if name == RANK { Part::Number } else { Part::Whole };
                Argument::Weight(self.weight(&name.into(), ty.format, &ty.shape, Role::Supplied, part).0)
            }
            Source::Constant(values) => self.constant(values.iter().map(|value| value.get().to_bits())),
            Source::Integers(values) => {
                self.constant(values.iter().flat_map(|&value| [value as u32, (value >> 32) as u32]))
            }
            Source::Cache => Argument::Cache(push(&mut self.caches, pool(ty, max_rows))),
        };
        Declared { numbers, scales: None }
    }

    fn constant(&mut self, words: impl Iterator<Item = u32>) -> Argument {
        Argument::Constant(push(&mut self.constants, words.collect()))
    }

    /// Adds a weight, and its scales if it has any.
    fn weight(
        &mut self,
        named: &Named,
        format: Format,
        shape: &[usize],
        role: Role,
        part: Part,
    ) -> (usize, Option<usize>) {
        let shape = match (format, shape) {
            (Format::Scaled(scaled), &[rows, len]) => &scaled.padded([rows, len]),
            _ => shape,
        };
        let weight = Weight { name: named.name.clone(), element: element(format), shape: shape.to_vec(), role, part };
        let numbers = push(&mut self.weights, weight);
        let (Format::Scaled(scaled), Some(name)) = (format, named.scales.clone()) else { return (numbers, None) };
        let element = match scaled.scale {
            Scale::E8M0 => Element::E8M0,
            Scale::E4M3 => Element::E4M3,
            Scale::Bf16 => Element::Bf16,
            Scale::F32 => Element::F32,
        };
        let shape = scaled.scale_shape(shape[0], shape[1]).to_vec();
        (numbers, Some(push(&mut self.weights, Weight { name, element, shape, role: Role::Scales(numbers), part })))
    }
}

/// For each global, whether nothing but gathers read it.
fn roles(program: &Program) -> Vec<Role> {
    let mut roles = vec![Role::Table; program.globals.len()];
    for call in &program.calls {
        let block = &program.blocks[call.block.0];
        for &operand in block.insts().filter(|(_, inst)| inst.op != Op::Gather).flat_map(|(_, inst)| &inst.operands) {
            if let Op::Param(index, _) = block[operand].op
                && let Operand::Global(id) = call.operands[index]
            {
                roles[id.0] = Role::Plain;
            }
        }
    }
    roles
}

fn element(format: Format) -> Element {
    match format {
        Format::F32 => Element::F32,
        Format::F16 => Element::F16,
        Format::Bf16 => Element::Bf16,
        Format::I32 => Element::I32,
        Format::I64 => Element::I64,
        Format::Scaled(scaled) => match scaled.code {
            Code::E4M3 => Element::E4M3,
            Code::E2M1 => Element::E2M1,
            Code::I8 => Element::Q8,
            Code::L4 => Element::Q4,
        },
    }
}

fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}
