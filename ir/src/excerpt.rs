//! Takes one call out of a model, as a block that runs alone.

use std::collections::BTreeMap;

use crate::{BlockId, Call, Global, GlobalId, Operand, Program, Source, WeightRef, intern};

impl Program {
    /// Extracts one `call` of a single-rank program as a bare block, in which it is the last call.
    ///
    /// The call's floating-point activations become the block's inputs. Indices and KV caches cannot be filled with
    /// random numbers, so the calls that give those are extracted too.
    pub fn excerpt(&self, call: usize) -> Self {
        let mut excerpt =
            Excerpt { whole: self, part: Self::default(), moved: BTreeMap::new(), calls: BTreeMap::new() };
        excerpt.call(call);
        excerpt.part
    }

    /// A bare block that runs `copies` copies of this one in turn. They share their inputs, but no weight or KV cache.
    pub fn repeated(&self, copies: usize) -> Self {
        let mut all = self.clone();
        for copy in 1..copies {
            let mut own = |(index, global): (usize, &Global)| {
                let mut global = global.clone();
                match &mut global.source {
                    Source::Weight(named) | Source::SparseTable(named) => rename(named, copy),
                    Source::Stack(named) => named.iter_mut().for_each(|named| rename(named, copy)),
                    Source::Cache(name) => *name = None,
                    _ => return GlobalId(index),
                }
                all.globals.push(global);
                GlobalId(all.globals.len() - 1)
            };
            let (globals, first) = (Vec::from_iter(self.globals.iter().enumerate().map(&mut own)), all.calls.len());
            let moved = |operand: &Operand| match *operand {
                Operand::Global(id) => Operand::Global(globals[id.0]),
                Operand::Result { call, index } => Operand::Result { call: first + call, index },
            };
            let copy = |call: &Call| Call { block: call.block, operands: call.operands.iter().map(moved).collect() };
            all.calls.extend(self.calls.iter().map(copy));
        }
        all
    }
}

fn rename(WeightRef { name, scales, .. }: &mut WeightRef, copy: usize) {
    [Some(name), scales.as_mut()].into_iter().flatten().for_each(|name| *name = format!("{copy}.{name}"));
}

/// A bare block, `part`, while it is being extracted from `whole`.
struct Excerpt<'a> {
    whole: &'a Program,
    part: Program,
    /// The global of `part` that stands for each operand of `whole`.
    moved: BTreeMap<Operand, GlobalId>,
    /// The call of `part` that stands for each call of `whole`.
    calls: BTreeMap<usize, usize>,
}

impl Excerpt<'_> {
    fn call(&mut self, index: usize) -> usize {
        if let Some(&known) = self.calls.get(&index) {
            return known;
        }
        let Call { block, operands } = &self.whole.calls[index];
        let operands = operands.iter().map(|&operand| self.operand(operand)).collect();
        let function = &self.whole.blocks[block.0];
        if let Some(names) = self.whole.names_of_results(function) {
            self.part.name_results(&function.name, &Vec::from_iter(names.iter().map(String::as_str)));
        }
        let block = BlockId(intern(&mut self.part.blocks, function.clone()));
        self.part.calls.push(Call { block, operands });
        *self.calls.entry(index).or_insert(self.part.calls.len() - 1)
    }

    fn operand(&mut self, operand: Operand) -> Operand {
        let ty = self.whole.type_of(operand).expect("a verified program").clone();
        let source = match operand {
            Operand::Global(id) => match self.whole.globals[id.0].source.clone() {
                Source::SparseTable(named) => Source::Weight(named),
                Source::Input(input) => Source::Activation(input.name().to_owned()),
                other => other,
            },
            Operand::Result { call, index } if ty.rows().is_some() && ty.format.is_real() => {
                let giver = &self.whole.blocks[self.whole.calls[call].block.0];
                let name = self.whole.names_of_results(giver).map_or(&giver.name, |names| &names[index]);
                Source::Activation(format!("{call}.{index}.{name}"))
            }
            Operand::Result { call, index } => return Operand::Result { call: self.call(call), index },
        };
        let globals = &mut self.part.globals;
        Operand::Global(*self.moved.entry(operand).or_insert_with(|| {
            globals.push(Global { ty, source, cut: None });
            GlobalId(globals.len() - 1)
        }))
    }
}
