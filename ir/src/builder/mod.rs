//! Builds programs from code that reads like the maths.
//!
//! A model's configuration is validated before it gets here, so operands that break a shape rule are a bug in the
//! caller, and panic at the caller's line.

mod tensor;

use std::cell::RefCell;

pub use tensor::Tensor;

use crate::{
    BlockId, Call, Class, Drafter, EntryPoint, Format, Function, Global, GlobalId, Input, Map, NativeDrafter, Op,
    Operand, Program, Real, Retention, Source, TokenDim, Type, Value, Vision, VisionTower, WeightRef, intern,
};

/// Collects a program call by call.
#[derive(Debug, Default)]
pub struct ProgramBuilder {
    program: Program,
    /// The entry points that have ended, each as the end of its calls and its logits.
    ended: Vec<(usize, Operand)>,
}

impl ProgramBuilder {
    /// Adds a call of the block that `body` describes. Calls that differ only in their operands share one block.
    pub fn call<const N: usize>(
        &mut self,
        name: &str,
        body: impl for<'b> FnOnce(&'b Block<'b>) -> [Tensor<'b>; N],
    ) -> [Operand; N] {
        let pending = RefCell::new(PendingCall::new(name));
        let results = body(&Block { program: &self.program, pending: &pending }).map(|tensor| tensor.value);
        let PendingCall { mut function, operands, globals } = pending.into_inner();
        function.results = results.to_vec();
        self.program.globals.extend(globals);
        let block = BlockId(intern(&mut self.program.blocks, function));
        let call = self.program.calls.len();
        self.program.calls.push(Call { block, operands });
        std::array::from_fn(|index| Operand::Result { call, index })
    }

    /// See [`Program::name_results`].
    pub fn name_results(&mut self, block: &str, names: &[&str]) {
        self.program.name_results(block, names);
    }

    /// Records `state` as the residual stream at the end of a layer. A drafter's layers do not count.
    pub fn end_layer(&mut self, state: Operand) {
        self.program.layers.extend(self.ended.is_empty().then_some(state));
    }

    /// The residual stream after each layer so far.
    pub fn layers(&self) -> &[Operand] {
        &self.program.layers
    }

    /// The program whose logits are `output`.
    pub fn finish(self, output: Operand) -> Program {
        Program { output: Some(output), ..self.program }
    }

    /// Ends an entry point whose logits are `output`. Further calls belong to the next.
    pub fn end_entry(&mut self, output: Operand) {
        self.ended.push((self.program.calls.len(), output));
    }

    /// Resumes a finished `program`, in order to add the entry point of its vision tower.
    pub fn after(program: Program) -> Self {
        Self { ended: Vec::from_iter(program.output.map(|output| (program.calls.len(), output))), program }
    }

    /// Ends the entry point that [`Self::after`] has begun.
    pub fn finish_vision(self, tower: VisionTower, embeddings: Operand) -> Program {
        let entry = EntryPoint { first_call: self.ended[0].0, output: embeddings };
        Program { vision: Some(Vision { tower, entry }), ..self.program }
    }

    /// Ends the last entry point of a program with this `kind` of drafter.
    pub fn finish_drafter(mut self, kind: NativeDrafter, output: Operand) -> Program {
        self.end_entry(output);
        let entries = self.ended.windows(2).map(|pair| EntryPoint { first_call: pair[0].0, output: pair[1].1 });
        Program {
            output: Some(self.ended[0].1),
            drafter: Some(Drafter { kind, entries: entries.collect() }),
            ..self.program
        }
    }
}

/// A call whose block is still being described.
#[derive(Debug)]
struct PendingCall {
    function: Function,
    operands: Vec<Operand>,
    /// The globals that this call is the first to name.
    globals: Vec<Global>,
}

impl PendingCall {
    fn new(name: &str) -> Self {
        Self { function: Function::new(name), operands: Vec::new(), globals: Vec::new() }
    }
}

/// A block that is being described.
#[derive(Debug)]
pub struct Block<'b> {
    program: &'b Program,
    pending: &'b RefCell<PendingCall>,
}

impl<'b> Block<'b> {
    /// The result of an earlier call.
    pub fn import(&'b self, operand: Operand) -> Tensor<'b> {
        self.param(operand, self.program.type_of(operand).expect("an operand of this program").clone())
    }

    /// The checkpoint's tensor `name`. Naming one twice gives the same global.
    pub fn weight(&'b self, name: impl Into<WeightRef>, format: Format, shape: &[usize]) -> Tensor<'b> {
        self.shared(Type::new(Class::Fixed, format, shape), Source::Weight(name.into()))
    }

    /// The checkpoint's `[out, in]` matrices with these names, as one stack.
    pub fn stack(&'b self, names: Vec<impl Into<WeightRef>>, format: Format, [out, depth]: [usize; 2]) -> Tensor<'b> {
        let ty = Type::new(Class::Stack(None), format, &[names.len(), out, depth]);
        self.global(ty, Source::Stack(names.into_iter().map(Into::into).collect()))
    }

    /// The checkpoint's tensor `name`, as a [`Source::SparseTable`].
    pub fn sparse_table(&'b self, name: impl Into<WeightRef>, format: Format, shape: &[usize]) -> Tensor<'b> {
        self.global(Type::new(Class::Fixed, format, shape), Source::SparseTable(name.into()))
    }

    /// A tensor that no checkpoint holds: see [`Source::Supplied`].
    pub fn supplied(&'b self, name: &str, format: Format, shape: &[usize]) -> Tensor<'b> {
        self.global(Type::new(Class::Fixed, format, shape), Source::Supplied(name.to_owned()))
    }

    /// A constant list of i64.
    pub fn integers(&'b self, values: &[i64]) -> Tensor<'b> {
        self.global(Type::new(Class::Fixed, Format::I64, &[values.len()]), Source::Integers(values.to_vec()))
    }

    /// A constant list of f32.
    pub fn constant(&'b self, values: impl IntoIterator<Item = f32>) -> Tensor<'b> {
        let values: Vec<Real> = values.into_iter().map(Real::new).collect();
        self.global(Type::new(Class::Fixed, Format::F32, &[values.len()]), Source::Constant(values))
    }

    /// A new KV cache with an entry for every position, as it stands before this step.
    pub fn cache(&'b self, format: Format, groups: usize, width: usize) -> Tensor<'b> {
        self.global(Type::new(Retention::ALL.into(), format, &[groups, width]), Source::Cache(None))
    }

    /// A new KV cache with one KV head, which keeps only the positions that `keep` says.
    pub fn cache_keeping(&'b self, keep: Retention, format: Format, width: usize) -> Tensor<'b> {
        self.global(Type::new(keep.into(), format, &[1, width]), Source::Cache(None))
    }

    /// Like [`Self::cache_keeping`], for a cache that entry points share. Naming one twice gives the same global.
    pub fn named_cache(&'b self, name: &str, keep: Retention, format: Format, width: usize) -> Tensor<'b> {
        self.shared(Type::new(keep.into(), format, &[1, width]), Source::Cache(Some(name.to_owned())))
    }

    /// An input of a program with this `tower`. Naming one twice gives the same global.
    pub fn input(&'b self, tower: VisionTower, input: Input) -> Tensor<'b> {
        self.shared(Type::of_input(tower, input), Source::Input(input))
    }

    /// The id of each token of the step.
    pub fn tokens(&'b self) -> Tensor<'b> {
        self.apply(Op::Token(TokenDim::Tokens), &[])
    }

    /// The position of each token of the step in its sequence.
    pub fn positions(&'b self) -> Tensor<'b> {
        self.apply(Op::Position(TokenDim::Tokens), &[])
    }

    /// One number, which is the same for every row.
    pub fn scalar(&'b self, value: f32) -> Tensor<'b> {
        self.apply(Op::Scalar(Real::new(value)), &[])
    }

    /// Adds any operation to the block, and returns its result.
    #[track_caller]
    pub fn apply(&'b self, op: Op, operands: &[Tensor<'b>]) -> Tensor<'b> {
        let operands: Vec<Value> = operands.iter().map(|tensor| tensor.value).collect();
        match self.pending.borrow_mut().function.push(op, &operands) {
            Ok(value) => Tensor { block: self, value },
            Err(error) => panic!("{error}"),
        }
    }

    /// An element-wise function. Operands of lower rank are repeated along the leading axes that they lack.
    #[track_caller]
    pub fn map(&'b self, function: Map, operands: &[Tensor<'b>]) -> Tensor<'b> {
        let shape = operands.iter().map(|tensor| tensor.shape()).max_by_key(Vec::len).unwrap_or_default();
        let widen = |tensor: &Tensor<'b>| {
            let missing = &shape[..shape.len() - tensor.shape().len()];
            missing.iter().rev().fold(*tensor, |tensor, &len| tensor.broadcast(0, len))
        };
        self.apply(Op::Map(function), &operands.iter().map(widen).collect::<Vec<_>>())
    }

    /// Binds a global, reusing an equal one if the program has it already.
    fn shared(&'b self, ty: Type, source: Source) -> Tensor<'b> {
        let global = Global { ty, source, cut: None };
        let known =
            self.program.globals.iter().chain(&self.pending.borrow().globals).position(|known| *known == global);
        match known {
            Some(index) => self.param(Operand::Global(GlobalId(index)), global.ty),
            None => self.global(global.ty, global.source),
        }
    }

    fn global(&'b self, ty: Type, source: Source) -> Tensor<'b> {
        let id = GlobalId(self.program.globals.len() + self.pending.borrow().globals.len());
        self.pending.borrow_mut().globals.push(Global { ty: ty.clone(), source, cut: None });
        self.param(Operand::Global(id), ty)
    }

    fn param(&'b self, operand: Operand, ty: Type) -> Tensor<'b> {
        let index = self.pending.borrow().operands.len();
        self.pending.borrow_mut().operands.push(operand);
        self.apply(Op::Param(index, ty), &[])
    }
}
