//! Translates a kernel's control flow and addresses to Cranelift's IR.

use std::collections::BTreeMap;
use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{AbiParam, Function, InstBuilder, MemFlagsData, SigRef, Signature, UserFuncName, Value};
use cranelift_codegen::isa::TargetIsa;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use dsc_abi::cpu::{Primitive, WorkItem, attend_state_bytes, best_state_bytes};
use dsc_ir::Format;

use super::tiles::Tiles;
use crate::kernel::{Address, Index, Item, Memory, Operator, Routine, Stage, StageId, Statement, Var};

const WORD: usize = size_of::<u64>();
const SCRATCH_ALIGNMENT: usize = 64;

/// Translates `routine` to a function, and returns that with the bytes of scratch memory that it needs. The primitives
/// that it calls are added to `imports`.
pub(super) fn translate(routine: &Routine, isa: &dyn TargetIsa, imports: &mut Vec<Primitive>) -> (Function, usize) {
    // Kernels and primitives alike take one pointer and return nothing.
    let signature = Signature { params: vec![AbiParam::new(I64)], ..Signature::new(isa.default_call_conv()) };
    let mut function = Function::with_name_signature(UserFuncName::default(), signature.clone());
    let mut context = FunctionBuilderContext::new();
    let mut builder = FunctionBuilder::new(&mut function, &mut context);
    let entry = builder.create_block();
    builder.append_block_params_for_function_params(entry);
    builder.switch_to_block(entry);

    let mut translator = Translator {
        routine,
        imports,
        item: builder.block_params(entry)[0],
        signature: builder.import_signature(signature),
        builder,
        vars: BTreeMap::new(),
        tiles: Tiles::new(routine),
        stages: Vec::new(),
        scratch_bytes: 0,
    };
    translator.sections();
    let Translator { mut builder, scratch_bytes, .. } = translator;
    builder.ins().return_(&[]);
    builder.seal_all_blocks();
    builder.finalize(isa.frontend_config());
    (function, scratch_bytes)
}

/// The state of translating one routine. `tiles` and `calls` add the methods for their statements.
pub(super) struct Translator<'a> {
    pub(super) routine: &'a Routine,
    pub(super) builder: FunctionBuilder<'a>,
    pub(super) imports: &'a mut Vec<Primitive>,
    pub(super) signature: SigRef,
    pub(super) tiles: Tiles,
    /// The function's one argument, which points to the [`WorkItem`].
    item: Value,
    vars: BTreeMap<Var, Value>,
    /// Where each stage starts in the scratch memory.
    stages: Vec<usize>,
    scratch_bytes: usize,
}

impl Translator<'_> {
    fn sections(&mut self) {
        let routine = self.routine;
        for stage in &routine.stages {
            self.add_stage(*stage);
        }
        if !routine.prologue.is_empty() {
            let run_prologue = self.item_field(offset_of!(WorkItem, run_prologue));
            self.branch(run_prologue, &routine.prologue, &[]);
        }
        self.statements(&routine.body);
    }

    fn statements(&mut self, statements: &[Statement]) {
        for statement in statements {
            match statement {
                Statement::Let(var, index) => {
                    let value = self.index(index);
                    self.vars.insert(*var, value);
                }
                Statement::Loop { var, start, end, step, body } => self.counted(*var, start, end, *step, body),
                Statement::Parallel { var, count, body, .. } => self.counted(*var, &Index::ZERO, count, 1, body),
                Statement::IfLess { left, right, then, otherwise } => {
                    let (left, right) = (self.index(left), self.index(right));
                    let is_less = self.builder.ins().icmp(IntCC::SignedLessThan, left, right);
                    self.branch(is_less, then, otherwise);
                }
                Statement::Composite(composite) => self.statements(&composite.parts),
                Statement::Define(tile, op) => self.define(*tile, op),
                Statement::Store(window, tile) => self.store(window, *tile),
                Statement::Dot(dot) => self.dot(dot),
                Statement::DotEncoded(dot) => self.dot_encoded(dot),
                Statement::Pack { numbers, to } => self.convert(Primitive::Pack, numbers, to),
                Statement::Unpack { from, numbers } => self.convert(Primitive::Unpack, numbers, from),
                Statement::RoundToInt8 { numbers, len, to } => self.round_to_int8(numbers, *len, to),
                Statement::DecodeRow { matrix, row, numbers } => self.decode_row(matrix, row, numbers),
                Statement::BestBegin { state } => self.best_begin(*state),
                Statement::BestOffer { state, scores, count, first } => self.best_offer(*state, scores, count, first),
                Statement::BestEnd { state, output } => self.best_end(*state, output),
                Statement::TopK { values, len, k, output } => self.top_k(values, *len, *k, output),
                Statement::Sort { choices, slots, groups, output } => self.sort(choices, slots, *groups, output),
                Statement::AttendBegin { state, queries, rows, position, scale } => {
                    self.attend_begin(*state, queries, rows, position, *scale);
                }
                Statement::AttendTile { state, keys, values, count, position } => {
                    self.attend_tile(*state, keys, values, count, position);
                }
                Statement::AttendNextPart { state } => self.attend_next_part(*state),
                Statement::AttendEnd { state, output } => self.attend_end(*state, output),
            }
        }
    }

    fn counted(&mut self, var: Var, start: &Index, end: &Index, step: usize, body: &[Statement]) {
        let (start, end) = (self.index(start), self.index(end));
        self.repeat(start, end, step, |this, counter| {
            this.vars.insert(var, counter);
            this.statements(body);
        });
    }

    fn branch(&mut self, condition: Value, then: &[Statement], otherwise: &[Statement]) {
        let [then_block, else_block, join] = [(); 3].map(|()| self.builder.create_block());
        self.builder.ins().brif(condition, then_block, &[], else_block, &[]);
        for (block, statements) in [(then_block, then), (else_block, otherwise)] {
            self.builder.switch_to_block(block);
            self.statements(statements);
            self.builder.ins().jump(join, &[]);
        }
        self.builder.switch_to_block(join);
    }

    /// Emits `for counter in (start..end).step_by(step)`.
    pub(super) fn repeat(&mut self, start: Value, end: Value, step: usize, body: impl FnOnce(&mut Self, Value)) {
        let (iteration, exit) = (self.builder.create_block(), self.builder.create_block());
        let counter = self.builder.append_block_param(iteration, I64);
        let test = |this: &mut Self, next: Value| {
            let goes_on = this.builder.ins().icmp(IntCC::SignedLessThan, next, end);
            this.builder.ins().brif(goes_on, iteration, &[next.into()], exit, &[]);
        };
        test(self, start);
        self.builder.switch_to_block(iteration);
        body(self, counter);
        let step = self.word(step);
        let next = self.builder.ins().iadd(counter, step);
        test(self, next);
        self.builder.switch_to_block(exit);
    }

    pub(super) fn index(&mut self, index: &Index) -> Value {
        match index {
            Index::Constant(constant) => self.word(*constant),
            Index::Var(var) => self.vars[var],
            Index::Item(Item::FirstRow) => self.item_field(offset_of!(WorkItem, first_row)),
            Index::Item(Item::Rows) => self.item_field(offset_of!(WorkItem, rows)),
            Index::Item(Item::Group) => self.item_field(offset_of!(WorkItem, group)),
            Index::Item(Item::Tile) => self.item_field(offset_of!(WorkItem, tile)),
            Index::Read(address) => {
                let pointer = self.pointer(address);
                let (ins, flags) = (self.builder.ins(), MemFlagsData::new().with_notrap());
                if address.format == Format::I64 {
                    ins.load(I64, flags, pointer, 0)
                } else {
                    ins.sload32(flags, pointer, 0)
                }
            }
            Index::Binary(operator, operands) => {
                let (left, right) = (self.index(&operands[0]), self.index(&operands[1]));
                let ins = self.builder.ins();
                match operator {
                    Operator::Add => ins.iadd(left, right),
                    Operator::Sub => ins.isub(left, right),
                    Operator::Mul => ins.imul(left, right),
                    Operator::Div => ins.udiv(left, right),
                    Operator::Rem => ins.urem(left, right),
                    Operator::Min => ins.umin(left, right),
                }
            }
        }
    }

    pub(super) fn pointer(&mut self, address: &Address) -> Value {
        let base = match &address.memory {
            Memory::Param(param) => self.argument(*param),
            Memory::Stage(stage) => self.stage(*stage),
            Memory::Stacked(param, entry) => {
                let (table, entry) = (self.argument(*param), self.index(entry));
                let slot = self.advance(table, entry, WORD);
                self.constant_word(slot, 0)
            }
        };
        let offset = self.index(&address.offset);
        self.advance(base, offset, address.format.bytes())
    }

    /// Emits `pointer + count · bytes`.
    pub(super) fn advance(&mut self, pointer: Value, count: Value, bytes: usize) -> Value {
        let bytes = self.word(bytes);
        let distance = self.builder.ins().imul(count, bytes);
        self.builder.ins().iadd(pointer, distance)
    }

    pub(super) fn add_stage(&mut self, stage: Stage) -> StageId {
        let bytes = match stage {
            Stage::Numbers { format, count } => count * format.bytes(),
            Stage::Softmax { queries, key_width, value_width, parts, .. } => {
                attend_state_bytes(queries, key_width, value_width, parts)
            }
            Stage::Best { k } => best_state_bytes(k),
        };
        self.stages.push(self.scratch_bytes);
        self.scratch_bytes += bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        StageId(self.stages.len() - 1)
    }

    pub(super) fn stage(&mut self, stage: StageId) -> Value {
        let (scratch, start) = (self.item_field(offset_of!(WorkItem, scratch)), self.word(self.stages[stage.0]));
        self.builder.ins().iadd(scratch, start)
    }

    fn argument(&mut self, param: usize) -> Value {
        let arguments = self.item_field(offset_of!(WorkItem, arguments));
        self.constant_word(arguments, param * WORD)
    }

    pub(super) fn item_field(&mut self, offset: usize) -> Value {
        self.constant_word(self.item, offset)
    }

    /// Loads a word that does not change while the kernel runs.
    pub(super) fn constant_word(&mut self, pointer: Value, offset: usize) -> Value {
        self.builder.ins().load(I64, MemFlagsData::trusted().with_readonly(), pointer, offset as i32)
    }

    pub(super) fn word(&mut self, constant: usize) -> Value {
        self.builder.ins().iconst(I64, constant as i64)
    }
}
