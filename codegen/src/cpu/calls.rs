//! Statements that are calls to the runtime's primitives.

use std::mem::offset_of;

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, StackSlotData, StackSlotKind, Value};
use dsc_ir::{Code, Format, Real, Scale, Scaled, intern};
use dsc_runtime::abi::{self, Primitive, PrimitiveFn, WorkItem};

use super::storage;
use super::translate::Translator;
use crate::kernel::{Address, Dot, DotScaled, Index, Packed, StageId, Strided};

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
            Format::Bf16 => (Primitive::DotBf16, weights.strides[0]),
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

    pub(super) fn dot_scaled(&mut self, dot: &DotScaled) {
        let DotScaled { input, matrix, first_row, first_column, is_transposed, output, rows } = dot;
        if matrix.format.is_quantized() || input.first.address.format.is_packed() {
            return self.dot_blocks(dot);
        }
        let primitive = match input.first.address.format {
            _ if *is_transposed => Primitive::DotScaledTransposed,
            Format::Bf16 => Primitive::DotScaledBf16,
            _ => Primitive::DotScaled,
        };
        call!(
            self,
            primitive(scaled(matrix.format)),
            DotScaled {
                input: self.pointer(&input.first.address),
                input_stride: self.word(input.row_stride),
                codes: self.pointer(&matrix.codes),
                scales: self.pointer(&matrix.scales),
                row_len: self.word(matrix.len),
                block_rows: self.word(matrix.format.rows),
                block_columns: self.word(matrix.format.columns),
                first_row: self.index(first_row),
                first_column: self.index(first_column),
                output: self.pointer(&output.first.address),
                output_stride: self.word(output.row_stride),
                rows: self.index(rows),
                columns: self.word(output.first.shape[0]),
                depth: self.word(input.first.shape[0]),
                workspace: self.item_field(offset_of!(WorkItem, workspace)),
            }
        );
    }

    fn dot_blocks(&mut self, DotScaled { input, matrix, first_row, output, rows, .. }: &DotScaled) {
        let primitive = match input.first.address.format {
            Format::Scaled(weights) => Primitive::DotBytes(integers(weights)),
            Format::Bf16 => Primitive::DotQuantizedBf16(quantized(matrix.format)),
            _ => Primitive::DotQuantized(quantized(matrix.format)),
        };
        call!(
            self,
            primitive,
            DotBlocks {
                input: self.pointer(&input.first.address),
                input_stride: self.word(input.row_stride),
                codes: self.pointer(&matrix.codes),
                scales: self.pointer(&matrix.scales),
                first_row: self.index(first_row),
                output: self.pointer(&output.first.address),
                output_stride: self.word(output.row_stride),
                rows: self.index(rows),
                columns: self.word(output.first.shape[0]),
                depth: self.word(matrix.len),
                prefetch: self.word(self.routine.prefetch),
                workspace: self.item_field(offset_of!(WorkItem, workspace)),
            }
        );
    }

    pub(super) fn round_to_bytes(&mut self, numbers: &Address, len: usize, to: &Address) {
        let Format::Scaled(weights) = to.format else { unreachable!("bytes have the format of their weights") };
        call!(
            self,
            Primitive::RoundToBytes(integers(weights)),
            RoundToBytes { numbers: self.pointer(numbers), len: self.word(len), output: self.pointer(to) }
        );
    }

    pub(super) fn unpack_row(&mut self, matrix: &Packed, row: &Index, numbers: &Address) {
        call!(
            self,
            Primitive::UnpackRow(quantized(matrix.format)),
            UnpackRow {
                codes: self.pointer(&matrix.codes),
                scales: self.pointer(&matrix.scales),
                row: self.index(row),
                len: self.word(matrix.len),
                numbers: self.pointer(numbers),
            }
        );
    }

    /// Packs or unpacks, as `direction` says.
    pub(super) fn convert(&mut self, direction: fn(abi::Scaled) -> Primitive, numbers: &Address, packed: &Packed) {
        call!(
            self,
            direction(scaled(packed.format)),
            Packed {
                numbers: self.pointer(numbers),
                codes: self.pointer(&packed.codes),
                scales: self.pointer(&packed.scales),
                len: self.word(packed.len),
                block: self.word(packed.format.columns),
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
            Primitive::AttendBegin,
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
        call!(
            self,
            Primitive::AttendTile(storage(keys.first.address.format)),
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

    /// Applies `function` to `len` numbers where they lie.
    pub(super) fn apply(&mut self, function: abi::Function, numbers: &Address, len: usize) {
        let numbers = self.pointer(numbers);
        call!(self, Primitive::Apply(function), Apply { input: numbers, output: numbers, len: self.word(len) });
    }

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

fn quantized(format: Scaled) -> abi::Quantized {
    if format == Scaled::Q8 { abi::Quantized::Q8 } else { abi::Quantized::Q4 }
}

fn integers(format: Scaled) -> abi::Integers {
    if format.is_quantized() { abi::Integers::Quantized(quantized(format)) } else { abi::Integers::Fp4 }
}

fn scaled(format: Scaled) -> abi::Scaled {
    abi::Scaled {
        code: match format.code {
            Code::E4M3 => abi::Code::E4M3,
            Code::E2M1 => abi::Code::E2M1,
            Code::I8 | Code::L4 => unreachable!("integers have primitives of their own"),
        },
        scale: match format.scale {
            Scale::E8M0 => abi::Scale::E8M0,
            Scale::E4M3 => abi::Scale::E4M3,
            Scale::F32 => abi::Scale::F32,
            Scale::Bf16 => unreachable!("only integers have such scales"),
        },
    }
}
