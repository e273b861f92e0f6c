//! The verifier, which checks the invariants that shape rules alone do not give.
//!
//! - Parameters are numbered in order, and results exist.
//! - A cache has one history: a version that is written to has no other use, so a write can happen in place.
//! - A call's operands come before it in its entry point, and have its block's parameter types.
//! - A global's source fits its type, and a slice lies within its tensor.
//! - A drafter has the entry points and the rings of its kind, and a short ring has room for all rows that write to it.
//! - A name stands for one cache or input.
//! - Inputs have the types that the vision tower gives them.
//! - Only a bare block has named inputs, and it is for one device.
//! - Each entry point of a model gives a vector of f32 for each output row: the same logits, or the tower's embeddings.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use crate::{
    Cache, Class, Entry, Format, Function, Global, Inst, NativeDrafter, Op, Operand, ParallelConfig, Program, RANK,
    Retention, Source, TokenDim, Type, Value, WeightRef,
};

/// A broken invariant.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid IR in {culprit}: {problem}")]
pub struct VerifyError {
    pub(crate) culprit: Culprit,
    pub(crate) problem: String,
}

/// The part of a program that breaks an invariant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Culprit {
    Layout,
    Global(usize),
    Function(String),
    Value(String, Value),
    Call(usize),
    Entry(Entry),
    Drafter,
    Layers,
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Layout => f.write_str("the layout"),
            Self::Global(index) => write!(f, "the global ${index}"),
            Self::Function(name) => f.write_str(name),
            Self::Value(function, value) => write!(f, "{value} of {function}"),
            Self::Drafter => f.write_str("the drafter"),
            Self::Call(index) => write!(f, "call {index}"),
            Self::Entry(entry) => write!(f, "the entry point `{entry}`"),
            Self::Layers => f.write_str("the layers"),
        }
    }
}

fn ensure(holds: bool, culprit: &Culprit, problem: impl FnOnce() -> String) -> Result<(), VerifyError> {
    if holds { Ok(()) } else { Err(VerifyError { culprit: culprit.clone(), problem: problem() }) }
}

impl Function {
    /// Checks the invariants of one function.
    pub fn verify(&self) -> Result<(), VerifyError> {
        let culprit = &Culprit::Function(self.name.clone());
        for (index, &param) in self.params().iter().enumerate() {
            let in_order = matches!(self[param].op, Op::Param(number, _) if number == index);
            ensure(in_order, culprit, || format!("{param} should be parameter {index}"))?;
        }
        for result in &self.results {
            ensure(result.0 < self.insts().len(), culprit, || format!("the result {result} is not defined"))?;
        }
        for version in self.overwritten() {
            let uses = self.insts().flat_map(|(_, inst)| &inst.operands).chain(&self.results);
            let alone = uses.filter(|&&used| used == version).count() == 1;
            let culprit = &Culprit::Value(self.name.clone(), version);
            ensure(alone, culprit, || "this cache version is written to and also used".to_owned())?;
        }
        Ok(())
    }

    /// The versions of KV caches that the function writes to.
    pub(crate) fn overwritten(&self) -> impl Iterator<Item = Value> {
        self.insts().filter(|(_, inst)| inst.op == Op::Write).map(|(_, inst)| inst.operands[0])
    }
}

impl Program {
    /// Checks the invariants of the program and its blocks.
    pub fn verify(&self) -> Result<(), VerifyError> {
        ensure(self.layout.is_valid(), &Culprit::Layout, || {
            "each count is positive, and `ep` is 1 or the number of ranks".to_owned()
        })?;
        let is_single = self.layout == ParallelConfig::SINGLE;
        ensure(is_single || !self.is_block(), &Culprit::Layout, || "a bare block is for one rank".to_owned())?;
        for block in &self.blocks {
            block.verify()?;
            let is_local = |(_, inst): (_, &Inst)| {
                !matches!(inst.op, Op::Collective(_)) && inst.ty.rows().is_none_or(|rows| rows.dim == rows.dim.own())
            };
            ensure(!is_single || block.insts().all(is_local), &Culprit::Function(block.name.clone()), || {
                format!("`{}` exchanges rows, and there is only one rank", block.name)
            })?;
        }
        let weights = self.globals.iter().flat_map(|global| global.weights().0);
        let mut names = BTreeMap::from_iter(weights.map(|weight| (&weight.name, None)));
        for (index, global) in self.globals.iter().enumerate() {
            let culprit = &Culprit::Global(index);
            ensure(source_fits(global, self), culprit, || format!("such a global cannot be a {}", global.ty))?;
            let (references, shape) = (global.weights().0, global.uncut_shape(self.layout));
            let block_rows = global.ty.format.encoding().map_or(1, |encoding| encoding.geometry().block_rows);
            for WeightRef { name, slice, .. } in references {
                let problem = slice.as_ref().and_then(|slice| slice.check(&shape, block_rows).err());
                ensure(problem.is_none(), culprit, || format!("a slice of `{name}` {}", problem.unwrap_or_default()))?;
            }
            if let Source::Cache(Some(name)) | Source::Activation(name) | Source::Supplied(name) = &global.source {
                // Several entry points may each name the same supplied tensor.
                let own = matches!(global.source, Source::Supplied(_)).then_some(&global.ty);
                let is_free = names.insert(name, own).is_none_or(|other| own.is_some() && other == own);
                ensure(is_free, culprit, || format!("two globals are called `{name}`"))?;
            }
        }
        let is_whole = self
            .drafter
            .as_ref()
            .is_none_or(|drafter| drafter.entries.len() + 1 == NativeDrafter::entries(Some(drafter.kind)).len());
        ensure(is_whole, &Culprit::Entry(Entry::Draft), || "the drafter has other entry points".to_owned())?;
        for (entry, calls, _) in self.entries() {
            let has_calls = !calls.is_empty() && calls.end <= self.calls.len();
            ensure(has_calls, &Culprit::Entry(entry), || "it has no calls before those of the next".to_owned())?;
        }
        self.entries().try_for_each(|(entry, calls, output)| self.verify_entry(entry, calls, output))?;
        self.drafter.iter().try_for_each(|drafter| self.verify_drafter(drafter.kind))?;
        let main_calls = self.entries().next().map_or(0..0, |(_, calls, _)| calls);
        for &layer in &self.layers {
            let is_state = self.type_of(layer).is_some_and(|ty| ty.rows().is_some() && ty.format == Format::F32);
            ensure(is_state && is_among(layer, &main_calls), &Culprit::Layers, || {
                format!("{layer} is not an activation in f32")
            })?;
        }
        Ok(())
    }

    fn verify_drafter(&self, kind: NativeDrafter) -> Result<(), VerifyError> {
        let ring = |name: &str| {
            let global = self.globals.iter().find(|it| matches!(&it.source, Source::Cache(Some(own)) if own == name));
            global
                .map(|it| &it.ty)
                .filter(|ty| ty.format == Format::F32 && matches!(ty.keep(), Some(Retention::Handover(_))))
        };
        let culprit = &Culprit::Drafter;
        match kind {
            NativeDrafter::Mtp => {
                let [state, next] = [NativeDrafter::STATE, NativeDrafter::NEXT_STATE];
                let agree = ring(state).zip(ring(next)).is_some_and(|(one, other)| one.shape == other.shape);
                ensure(agree, culprit, || format!("it needs `{state}` and `{next}`, as f32 handovers of one shape"))
            }
            NativeDrafter::Dspark { block, noise } => {
                let vocabulary = self.output.and_then(|logits| self.type_of(logits)).map_or(0, Type::elements);
                ensure(block > 0, culprit, || "its block has no token".to_owned())?;
                ensure((noise as usize) < vocabulary, culprit, || format!("{noise} is no token among {vocabulary}"))?;
                let name = NativeDrafter::CONFIDENCE;
                let is_number = ring(name).is_some_and(|ty| ty.elements() == 1);
                ensure(is_number, culprit, || format!("it needs `{name}`, as a handover of one f32"))
            }
        }
    }

    /// Whether the cache of this `version`, if it is a handover, has a position for each row that a sequence writes to
    /// it in `entry`.
    fn has_room(&self, entry: Entry, version: &Type) -> bool {
        let Class::Cache(Cache { keep: Retention::Handover(Some(room)), written }) = version.class else { return true };
        match self.drafter.as_ref().map(|drafter| drafter.kind) {
            Some(NativeDrafter::Mtp) => entry == Entry::Draft && written == TokenDim::Outputs,
            kind => kind.and_then(|kind| kind.tokens_in(entry)).is_some_and(|rows| rows <= room),
        }
    }

    fn verify_entry(&self, entry: Entry, calls: Range<usize>, output: Option<Operand>) -> Result<(), VerifyError> {
        let mut uses: BTreeMap<Operand, usize> = BTreeMap::new();
        for &operand in self.calls[calls.clone()].iter().flat_map(|call| &call.operands) {
            *uses.entry(operand).or_default() += 1;
        }
        for (index, call) in calls.clone().zip(&self.calls[calls.clone()]) {
            let culprit = &Culprit::Call(index);
            ensure(call.block.0 < self.blocks.len(), culprit, || format!("there is no block {}", call.block))?;
            let block = &self.blocks[call.block.0];
            let count = block.params().len();
            ensure(call.operands.len() == count, culprit, || format!("`{}` takes {count} operands", block.name))?;
            let has_room = block.insts().all(|(_, inst)| inst.op != Op::Write || self.has_room(entry, &inst.ty));
            ensure(has_room, culprit, || {
                format!("more rows of `{}` may write to a handover than it holds", block.name)
            })?;
            for (nth, (&operand, &param)) in (1..).zip(call.operands.iter().zip(block.params())) {
                let earlier = is_among(operand, &(calls.start..index));
                let ty = &block[param].ty;
                let fits = earlier && self.type_of(operand) == Some(ty);
                ensure(fits, culprit, || match self.type_of(operand).filter(|_| earlier) {
                    Some(found) => format!("`{}` takes a {ty}, and operand {nth} is a {found}", block.name),
                    None => format!("operand {nth} is not an earlier {ty}"),
                })?;
                let alone = uses[&operand] == 1 || block.overwritten().all(|version| version != param);
                ensure(alone, culprit, || format!("the cache version in operand {nth} is written to and also used"))?;
            }
        }

        let Some(output) = output else { return Ok(()) };
        let is_logits = self.type_of(output).is_some_and(|ty| {
            ty.rows() == Some(TokenDim::Outputs.into()) && ty.format == Format::F32 && ty.shape.len() == 1
        });
        let has_width = match self.vision.filter(|_| entry == Entry::Vision) {
            Some(vision) => self.type_of(output).is_some_and(|ty| ty.shape == [vision.tower.width]),
            None => self.type_of(output) == self.output.and_then(|main| self.type_of(main)),
        };
        let fits = is_logits && is_among(output, &calls) && has_width && !matches!(output, Operand::Global(_));
        ensure(fits, &Culprit::Entry(entry), || format!("{output} is not a vector of f32 for each output row"))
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
        Source::Supplied(_) | Source::Constant(_) | Source::Integers(_) => false,
        Source::Input(_) | Source::Activation(_) => false,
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
        Source::Supplied(name) if name == RANK => is_constant(Format::I32, 1),
        Source::Supplied(_) => ty.class == Class::Fixed && !ty.format.is_encoded(),
        Source::Constant(values) => is_constant(Format::F32, values.len()),
        Source::Integers(values) => is_constant(Format::I64, values.len()),
        Source::Cache(_) => ty.keep().is_some_and(|keep| ty.class == keep.into()),
        Source::Activation(_) => program.is_block() && ty.rows().is_some_and(|rows| rows.choices.is_none()),
        Source::Input(input) => program.vision.is_some_and(|vision| *ty == Type::of_input(vision.tower, *input)),
    }
}
