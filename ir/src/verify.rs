//! The invariants that shape rules alone do not give.
//!
//! - Parameters are numbered in order, and results exist.
//! - A cache has one history: a version that is written to has no other use, so a write can happen in place.
//! - A call's operands come before it in its entry point, and have its block's parameter types.
//! - A global's source fits its type, and a slice lies within its tensor.
//! - A drafter has the entry points of its kind, and no two caches have the same name.
//! - Inputs have the types that the vision tower gives them.
//! - Each entry point gives a vector of f32 for each output row: the same logits, or the tower's embeddings.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::{
    Class, Entry, Format, Function, Global, NativeDrafter, Op, Operand, Program, Source, TokenDim, Type, Value,
    WeightRef,
};

/// A broken invariant.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid IR in {place}: {problem}")]
pub struct VerifyError {
    place: String,
    problem: String,
}

fn ensure(holds: bool, place: &str, problem: impl FnOnce() -> String) -> Result<(), VerifyError> {
    if holds { Ok(()) } else { Err(VerifyError { place: place.to_owned(), problem: problem() }) }
}

impl Function {
    /// Checks the invariants of one function.
    pub fn verify(&self) -> Result<(), VerifyError> {
        for (index, &param) in self.params().iter().enumerate() {
            let in_order = matches!(self[param].op, Op::Param(number, _) if number == index);
            ensure(in_order, &self.name, || format!("{param} should be parameter {index}"))?;
        }
        for result in &self.results {
            ensure(result.0 < self.insts().len(), &self.name, || format!("the result {result} is not defined"))?;
        }
        for version in self.overwritten() {
            let uses = self.insts().flat_map(|(_, inst)| &inst.operands).chain(&self.results);
            let alone = uses.filter(|&&used| used == version).count() == 1;
            ensure(alone, &self.name, || format!("the cache version {version} is written to and also used"))?;
        }
        Ok(())
    }

    fn overwritten(&self) -> impl Iterator<Item = Value> {
        self.insts().filter(|(_, inst)| inst.op == Op::Write).map(|(_, inst)| inst.operands[0])
    }
}

impl Program {
    /// Checks the invariants of the program and its blocks.
    pub fn verify(&self) -> Result<(), VerifyError> {
        ensure(self.layout.is_valid(), "the layout", || "`ep` is 1, or the number of ranks".to_owned())?;
        self.blocks.iter().try_for_each(Function::verify)?;
        for (index, global) in self.globals.iter().enumerate() {
            ensure(source_fits(global, self), "the globals", || format!("${index} cannot be a {}", global.ty))?;
            let (references, shape) = (global.weights().0, global.uncut_shape(self.layout));
            let block_rows = global.ty.format.encoding().map_or(1, |encoding| encoding.geometry().block_rows);
            for WeightRef { name, slice, .. } in references {
                let problem = slice.as_ref().and_then(|slice| slice.check(&shape, block_rows).err());
                ensure(problem.is_none(), "the globals", || {
                    format!("a slice of `{name}` {}", problem.unwrap_or_default())
                })?;
            }
        }

        let mut names = BTreeSet::new();
        for global in &self.globals {
            if let Source::Cache(Some(name)) = &global.source {
                ensure(names.insert(name), "the globals", || format!("two caches are called `{name}`"))?;
            }
        }
        let is_whole = self.drafter.as_ref().is_none_or(|drafter| {
            drafter.entries.len() + 1 == NativeDrafter::entries(Some(drafter.kind)).len()
                && self.entries().all(|(_, calls, _)| !calls.is_empty())
        });
        ensure(is_whole, "the drafter", || "it does not have calls for each of its entry points, in order".to_owned())?;
        let has_calls = self.vision.is_none() || self.entries().all(|(_, calls, _)| !calls.is_empty());
        ensure(has_calls, "the vision tower", || "its calls do not follow those of the model".to_owned())?;
        self.entries().try_for_each(|(entry, calls, output)| self.verify_entry(entry, calls, output))?;

        let main_calls = self.entries().next().map_or(0..0, |(_, calls, _)| calls);
        for &layer in &self.layers {
            let is_state = self.type_of(layer).is_some_and(|ty| ty.rows().is_some() && ty.format == Format::F32);
            ensure(is_state && is_among(layer, &main_calls), "the layers", || {
                format!("{layer} is not an activation in f32")
            })?;
        }
        Ok(())
    }

    fn verify_entry(&self, entry: Entry, calls: Range<usize>, output: Operand) -> Result<(), VerifyError> {
        let mut uses: BTreeMap<Operand, usize> = BTreeMap::new();
        for &operand in self.calls[calls.clone()].iter().flat_map(|call| &call.operands) {
            *uses.entry(operand).or_default() += 1;
        }
        for (index, call) in calls.clone().zip(&self.calls[calls.clone()]) {
            let place = format!("call {index}");
            ensure(call.block.0 < self.blocks.len(), &place, || format!("there is no block {}", call.block))?;
            let block = &self.blocks[call.block.0];
            let count = block.params().len();
            ensure(call.operands.len() == count, &place, || format!("`{}` takes {count} operands", block.name))?;
            for (&operand, &param) in call.operands.iter().zip(block.params()) {
                let earlier = is_among(operand, &(calls.start..index));
                let ty = &block[param].ty;
                let fits = earlier && self.type_of(operand) == Some(ty);
                ensure(fits, &place, || format!("{operand} is not an earlier {ty}"))?;
                let alone = uses[&operand] == 1 || block.overwritten().all(|version| version != param);
                ensure(alone, &place, || format!("the cache version {operand} is written to and also used"))?;
            }
        }

        let is_logits = self.type_of(output).is_some_and(|ty| {
            ty.rows() == Some(TokenDim::Outputs.into()) && ty.format == Format::F32 && ty.shape.len() == 1
        });
        let has_width = match self.vision.filter(|_| entry == Entry::Vision) {
            Some(vision) => self.type_of(output).is_some_and(|ty| ty.shape == [vision.tower.width]),
            None => self.type_of(output) == self.type_of(self.output),
        };
        let fits = is_logits && is_among(output, &calls) && has_width && !matches!(output, Operand::Global(_));
        ensure(fits, "the output", || format!("{output} is not a vector of f32 for each output row"))
    }
}

/// Whether `operand` is a global, or a result of one of these `calls`.
fn is_among(operand: Operand, calls: &Range<usize>) -> bool {
    !matches!(operand, Operand::Result { call, .. } if !calls.contains(&call))
}

fn source_fits(Global { ty, source, cut }: &Global, program: &Program) -> bool {
    let can_cut = |axis| match source {
        Source::Weight(_) | Source::SparseTable(_) | Source::Cache(_) => axis < ty.shape.len(),
        Source::Stack(_) => (1..ty.shape.len()).contains(&axis),
        Source::Supplied(_) | Source::Constant(_) | Source::Integers(_) | Source::Input(_) => false,
    };
    if !cut.is_none_or(can_cut) {
        return false;
    }
    let is_constant = |format, len| ty.class == Class::Fixed && ty.format == format && ty.elements() == len;
    let is_stored = |named: &WeightRef, rank| match ty.format {
        Format::Encoded(encoding) => named.scales.is_some() == encoding.geometry().scales.is_some() && rank == 2,
        plain => named.scales.is_none() && (plain.is_real() || ty.class == Class::Fixed),
    };
    match source {
        Source::Weight(named) | Source::SparseTable(named) => {
            ty.class == Class::Fixed && is_stored(named, ty.shape.len())
        }
        Source::Stack(all) => {
            let held = match ty.class {
                Class::Stack(None) => all.len(),
                Class::Stack(Some(count)) if count == all.len() => program.layout.share(0, count).len(),
                _ => return false,
            };
            ty.shape[0] == held && all.iter().all(|named| is_stored(named, 2))
        }
        Source::Supplied(_) => ty.class == Class::Fixed && !ty.format.is_encoded(),
        Source::Constant(values) => is_constant(Format::F32, values.len()),
        Source::Integers(values) => is_constant(Format::I64, values.len()),
        Source::Cache(_) => ty.keep().is_some_and(|keep| ty.class == keep.into()),
        Source::Input(input) => program.vision.is_some_and(|vision| *ty == Type::of_input(vision.tower, *input)),
    }
}
