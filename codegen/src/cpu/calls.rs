//! Translates the statements that call the runtime's primitives, each with its struct of arguments.

use std::mem::offset_of;

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, StackSlotData, StackSlotKind, Value};
use dsc_abi::cpu::{self as abi, EncodedDot, Primitive, PrimitiveFn, WorkItem};
use dsc_ir::{BlockFloat, Format, Products, Real, intern};

use super::storage;
use super::translate::Translator;
use crate::kernel::{Address, Dot, DotEncoded, Encoded, Index, StageId, Strided};

/// Calls a primitive with its argument struct. Leaving a field out does not compile.
macro_rules! call {
    ($translator:ident, $primitive:expr, $arguments:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        let _ = |abi::$arguments { $($field: _),* }: abi::$arguments| ();
        let fields = [$((offset_of!(abi::$arguments, $field), $value)),*];
        $translator.call($primitive, size_of::<abi::$arguments>(), &fields)
    }};
}

impl Translator<'_> {
    pub(super) fn dot(&mut self, Dot { input, weights, output, rows }: &Dot) {
        let stored = storage(weights.address.format);
        let (primitive, weight_stride) = match input.first.address.format {
            Format::Bf16 if weights.is_adjacent(1) => (Primitive::DotBf16, weights.strides[0]),
            Format::Bf16 => (Primitive::DotBf16Transposed, weights.strides[1]),
            _ if weights.is_adjacent(1) => (Primitive::Dot(stored), weights.strides[0]),
            _ => (Primitive::DotTransposed(stored), weights.strides[1]),
        };
        call!(
            self,
            primitive,
            Dot {
                input: self.pointer(&input.first.address),
                input_stride: self.word(input.row_stride),
                weights: self.pointer(&weights.address),
                weight_stride: self.word(weight_stride),
                output: self.pointer(&output.first.address),
                output_stride: self.word(output.row_stride),
                rows: self.index(rows),
                columns: self.word(weights.shape[0]),
                depth: self.word(weights.shape[1]),
                prefetch: self.word(self.routine.prefetch),
                workspace: self.item_field(offset_of!(WorkItem, workspace)),
            }
        );
    }

    pub(super) fn dot_encoded(&mut self, dot: &DotEncoded) {
        let DotEncoded { input, matrix, first_row, first_column, is_transposed, output, rows } = dot;
        let (kind, depth) = match input.first.address.format {
            _ if *is_transposed => (EncodedDot::Transposed, input.first.shape[0]),
            Format::Encoded(_) => (EncodedDot::Int8, matrix.len),
            Format::Bf16 => (EncodedDot::Bf16, input.first.shape[0]),
            _ => (EncodedDot::F32, input.first.shape[0]),
        };
        let geometry = matrix.format.geometry();
        call!(
            self,
            Primitive::DotEncoded(matrix.format, kind),
            DotEncoded {
                input: self.pointer(&input.first.address),
                input_stride: self.word(input.row_stride),
                codes: self.pointer(&matrix.codes),
                scales: self.pointer(&matrix.scales),
                row_len: self.word(matrix.len),
                block_rows: self.word(geometry.block_rows),
                block_columns: self.word(geometry.block_columns),
                first_row: self.index(first_row),
                first_column: self.index(first_column),
                output: self.pointer(&output.first.address),
                output_stride: self.word(output.row_stride),
                rows: self.index(rows),
                columns: self.word(output.first.shape[0]),
                depth: self.word(depth),
                prefetch: self.word(self.routine.prefetch),
                workspace: self.item_field(offset_of!(WorkItem, workspace)),
            }
        );
    }

    pub(super) fn round_to_int8(&mut self, numbers: &Address, len: usize, to: &Address) {
        let Format::Encoded(weights) = to.format else { unreachable!("int8 has the format of its weights") };
        call!(
            self,
            Primitive::RoundToInt8(weights),
            RoundToInt8 { numbers: self.pointer(numbers), len: self.word(len), output: self.pointer(to) }
        );
    }

    pub(super) fn decode_row(&mut self, matrix: &Encoded, row: &Index, numbers: &Address) {
        let geometry = matrix.format.geometry();
        call!(
            self,
            Primitive::DecodeRow(matrix.format),
            DecodeRow {
                codes: self.pointer(&matrix.codes),
                scales: self.pointer(&matrix.scales),
                row: self.index(row),
                row_len: self.word(matrix.len),
                block_rows: self.word(geometry.block_rows),
                block_columns: self.word(geometry.block_columns),
                numbers: self.pointer(numbers),
            }
        );
    }

    /// Encodes or decodes a row of block floats. `direction` is [`Primitive::Pack`] or [`Primitive::Unpack`].
    pub(super) fn convert(&mut self, direction: fn(BlockFloat) -> Primitive, numbers: &Address, packed: &Encoded) {
        call!(
            self,
            direction(packed.block_float()),
            Packed {
                numbers: self.pointer(numbers),
                codes: self.pointer(&packed.codes),
                scales: self.pointer(&packed.scales),
                len: self.word(packed.len),
                block: self.word(packed.block_float().columns),
            }
        );
    }

    pub(super) fn best_begin(&mut self, state: StageId) {
        let k = self.routine.kept_entries(state);
        call!(self, Primitive::BestBegin, BestBegin { state: self.stage(state), k: self.word(k) });
    }

    pub(super) fn best_offer(&mut self, state: StageId, scores: &Address, count: &Index, first: &Index) {
        call!(
            self,
            Primitive::BestOffer,
            BestOffer {
                state: self.stage(state),
                scores: self.pointer(scores),
                count: self.index(count),
                first: self.index(first),
            }
        );
    }

    pub(super) fn best_end(&mut self, state: StageId, output: &Address) {
        call!(self, Primitive::BestEnd, BestEnd { state: self.stage(state), output: self.pointer(output) });
    }

    pub(super) fn attend_begin(
        &mut self,
        state: StageId,
        queries: &Strided,
        rows: &Index,
        position: &Index,
        scale: Real,
    ) {
        call!(
            self,
            if self.routine.products(state) == Products::Int16 {
                Primitive::AttendBeginInt16
            } else {
                Primitive::AttendBegin
            },
            AttendBegin {
                state: self.stage(state),
                queries: self.pointer(&queries.first.address),
                row_stride: self.word(queries.row_stride),
                head_stride: self.word(queries.first.strides[0]),
                rows: self.index(rows),
                heads: self.word(queries.first.shape[0]),
                key_width: self.word(queries.first.shape[1]),
                value_width: self.word(self.routine.value_width(state)),
                position: self.index(position),
                scale_bits: self.word(scale.get().to_bits() as usize),
            }
        );
    }

    pub(super) fn attend_tile(
        &mut self,
        state: StageId,
        keys: &Strided,
        values: &Strided,
        count: &Index,
        position: &Index,
    ) {
        let is_int16 = self.routine.products(state) == Products::Int16;
        let primitive = if is_int16 { Primitive::AttendTileInt16 } else { Primitive::AttendTile };
        call!(
            self,
            primitive(storage(keys.first.address.format)),
            AttendTile {
                state: self.stage(state),
                keys: self.pointer(&keys.first.address),
                key_stride: self.word(keys.row_stride),
                values: self.pointer(&values.first.address),
                value_stride: self.word(values.row_stride),
                count: self.index(count),
                position: self.index(position),
                workspace: self.item_field(offset_of!(WorkItem, workspace)),
            }
        );
    }

    pub(super) fn attend_next_part(&mut self, state: StageId) {
        call!(self, Primitive::AttendNextPart, AttendNextPart { state: self.stage(state) });
    }

    pub(super) fn attend_end(&mut self, state: StageId, output: &Strided) {
        call!(
            self,
            Primitive::AttendEnd,
            AttendEnd {
                state: self.stage(state),
                output: self.pointer(&output.first.address),
                row_stride: self.word(output.row_stride),
                head_stride: self.word(output.first.strides[0]),
                with_log_sum: self.word(output.first.shape[1] - self.routine.value_width(state)),
            }
        );
    }

    pub(super) fn top_k(&mut self, values: &Address, len: usize, k: usize, output: &Address) {
        call!(
            self,
            Primitive::TopK,
            TopK { values: self.pointer(values), len: self.word(len), k: self.word(k), output: self.pointer(output) }
        );
    }

    pub(super) fn sort(&mut self, choices: &Address, slots: &Index, groups: usize, output: &Address) {
        call!(
            self,
            Primitive::SortGroups,
            SortGroups {
                choices: self.pointer(choices),
                slots: self.index(slots),
                groups: self.word(groups),
                output: self.pointer(output),
            }
        );
    }

    /// Applies `function` in place to `len` numbers.
    pub(super) fn apply(&mut self, function: abi::Function, numbers: &Address, len: usize) {
        let numbers = self.pointer(numbers);
        call!(self, Primitive::Apply(function), Apply { input: numbers, output: numbers, len: self.word(len) });
    }

    /// Fills a struct of `bytes` on the stack with `fields`, each at its offset, and calls `primitive` with it.
    fn call(&mut self, primitive: Primitive, bytes: usize, fields: &[(usize, Value)]) {
        let slot = StackSlotData::new(StackSlotKind::ExplicitSlot, bytes as u32, align_of::<u64>().ilog2() as u8);
        let slot = self.builder.create_sized_stack_slot(slot);
        let arguments = self.builder.ins().stack_addr(I64, slot, 0);
        for &(offset, value) in fields {
            self.builder.ins().store(MemFlagsData::trusted(), value, arguments, offset as i32);
        }
        let (table, import) = (self.item_field(offset_of!(WorkItem, primitives)), intern(self.imports, primitive));
        let callee = self.constant_word(table, import * size_of::<PrimitiveFn>());
        self.builder.ins().call_indirect(self.signature, callee, &[arguments]);
    }
}
