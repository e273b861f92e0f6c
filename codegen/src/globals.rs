//! Turns a program's globals into the executable's tables of weights, stacks, constants and KV caches.

use std::collections::BTreeMap;
use std::iter::zip;

use dsc_abi::executable::{Argument, Cache, Part, Role, Weight};
use dsc_ir::{Class, Format, Global, Op, Operand, ParallelConfig, Program, RANK, Source, WeightRef};

use crate::lower::cache_layout;

/// The weights that an executable for `program` reads, in the order of its weight table.
pub fn weight_table(program: &Program) -> Vec<Weight> {
    Globals::of(program, 1).weights
}

/// The executable's tables, with the entries that stand for each of the program's globals.
#[derive(Default)]
pub(crate) struct Globals {
    pub(crate) weights: Vec<Weight>,
    pub(crate) stacks: Vec<Vec<usize>>,
    pub(crate) constants: Vec<Vec<u32>>,
    pub(crate) caches: Vec<Cache>,
    pub(crate) cache_names: BTreeMap<String, usize>,
    /// The arguments that stand for each global of the program. An input has none, as it lies in the arena.
    pub(crate) arguments: Vec<Option<Declared>>,
}

/// The arguments through which a kernel reads a global: its numbers, and its scales if those are stored apart.
pub(crate) struct Declared {
    pub(crate) numbers: Argument,
    pub(crate) scales: Option<Argument>,
}

impl Globals {
    pub(crate) fn of(program: &Program, max_rows: usize) -> Self {
        let mut globals = Self::default();
        for ((global, role), whole) in program.globals.iter().zip(roles(program)).zip(holders(program)) {
            let declared = globals.declare(global, (role, whole), program.layout, max_rows);
            globals.arguments.push(declared);
        }
        globals
    }

    /// Adds `global` to the tables. `whole` says which ranks hold it if it is a weight that is not sharded.
    fn declare(
        &mut self,
        global: &Global,
        (role, whole): (Role, Part),
        layout: ParallelConfig,
        max_rows: usize,
    ) -> Option<Declared> {
        let (ty, shape) = (&global.ty, global.uncut_shape(layout));
        let part = global.weight_cut().map_or(whole, |axis| Part::Cut { axis, parts: layout.tp });
        let numbers = match &global.source {
            Source::Weight(named) | Source::SparseTable(named) => {
                let (numbers, scales) = self.weight(named, ty.format, &shape, role, part);
                return Some(Declared { numbers: Argument::Weight(numbers), scales: scales.map(Argument::Weight) });
            }
            Source::Stack(all) => {
                let parts: Vec<Part> = match ty.class {
                    Class::Stack(Some(count)) => (0..layout.ep)
                        .flat_map(|rank| layout.share(rank, count).map(move |_| Part::Owner(rank)))
                        .collect(),
                    _ => vec![part; all.len()],
                };
                // A matrix that a stack lists twice is one weight.
                let mut known = BTreeMap::new();
                let (numbers, scales): (_, Vec<_>) = zip(all, parts)
                    .map(|(named, part)| match part {
                        Part::Whole => *known
                            .entry(named.label())
                            .or_insert_with(|| self.weight(named, ty.format, &shape, role, part)),
                        _ => self.weight(named, ty.format, &shape, role, part),
                    })
                    .unzip();
                let mut stack = |weights| Argument::Stack(push(&mut self.stacks, weights));
                return Some(Declared {
                    numbers: stack(numbers),
                    scales: scales.into_iter().collect::<Option<_>>().map(stack),
                });
            }
            Source::Supplied(name) => {
                let part = if name == RANK { Part::Number } else { Part::Whole };
                Argument::Weight(self.weight(&name.into(), ty.format, &ty.shape, Role::Supplied, part).0)
            }
            Source::Constant(values) => self.constant(values.iter().map(|value| value.get().to_bits())),
            Source::Integers(values) => {
                self.constant(values.iter().flat_map(|&value| [value as u32, (value >> 32) as u32]))
            }
            Source::Cache(name) => {
                self.cache_names.extend(name.clone().map(|name| (name, self.caches.len())));
                Argument::Cache(push(&mut self.caches, cache_layout(ty, max_rows)))
            }
            Source::Activation(name) => {
                let shape = [&[max_rows], &ty.shape[..]].concat();
                Argument::Weight(self.weight(&name.into(), ty.format, &shape, Role::Supplied, Part::Whole).0)
            }
            Source::Input(_) => return None,
        };
        Some(Declared { numbers, scales: None })
    }

    fn constant(&mut self, words: impl Iterator<Item = u32>) -> Argument {
        Argument::Constant(push(&mut self.constants, words.collect()))
    }

    /// Adds a weight, and its scales if it has any, and returns their indices.
    fn weight(
        &mut self,
        named: &WeightRef,
        format: Format,
        shape: &[usize],
        role: Role,
        part: Part,
    ) -> (usize, Option<usize>) {
        let WeightRef { name, scales, slice } = named.clone();
        let weight = Weight { name, slice, format, shape: shape.to_vec(), role, part };
        let numbers = push(&mut self.weights, weight.clone());
        (numbers, scales.map(|name| push(&mut self.weights, Weight { name, role: Role::Scales(numbers), ..weight })))
    }
}

/// The role of each global. One that only gathers read is a lookup table, and any other is plain.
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

/// The ranks that hold each global if it is not sharded: all of them, or rank 0 if only the vision tower reads it.
fn holders(program: &Program) -> Vec<Part> {
    let Some(vision) = program.vision.filter(|_| program.layout.ranks() > 1) else {
        return vec![Part::Whole; program.globals.len()];
    };
    let mut holders = vec![Part::Owner(0); program.globals.len()];
    for &operand in program.calls[..vision.entry.first_call].iter().flat_map(|call| &call.operands) {
        if let Operand::Global(id) = operand {
            holders[id.0] = Part::Whole;
        }
    }
    holders
}

fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}
