//! Decodes the instructions of tensor cores, and the copies that feed them.

use super::Decoder;
use super::opcode::Opcode;
use crate::lanes::unary;
use crate::program::{Access, Action, Input, Queue, Slot, WarpWide, Wgmma};
use crate::ptx::Operand::{self, Number, Vector};
use crate::ptx::{Space, Type};

impl<'a> Decoder<'a> {
    pub(super) fn copy_async(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        opcode.take("async").then_some(())?;
        if opcode.take("bulk") {
            let [from, bytes] = operands else { return None };
            opcode.take_all(&["prefetch", "L2", "global"])?;
            let ((base, offset), bytes) = (self.address(from)?, self.names.operand(bytes)?);
            return self.emit(Action::Prefetch(Access::words(Space::Global, 4, offset)), 0, &[base, bytes]);
        }
        let (to, from, bytes, filled) = match operands {
            [to, from, filled @ Number(bytes @ (4 | 8 | 16))] | [to, from, Number(bytes @ (4 | 8 | 16)), filled] => {
                (to, from, *bytes, filled)
            }
            _ => return self.group_control(Queue::Copies, opcode, operands),
        };
        // Only a copy of 16 bytes may bypass the L1 cache.
        opcode.take_any(if bytes == 16 { &["ca", "cg"] } else { &["ca"] })?;
        opcode.take_any(&["L2::64B", "L2::128B", "L2::256B"]);
        let mut side = |operand, space| {
            (opcode.take_with(Space::named)? == space).then_some(())?;
            let (base, offset) = self.address(operand)?;
            Some((base, Access::words(space, bytes as usize / 4, offset)))
        };
        let ((target, to), (source, from)) = (side(to, Space::Shared)?, side(from, Space::Global)?);
        let mut filled = self.names.operand(filled)?;
        if self.names.is_predicate(filled) {
            let ignored = std::mem::replace(&mut filled, self.names.register(Type::U32));
            let size = unary(move |is_ignored: bool| if is_ignored { 0 } else { bytes as u32 });
            self.emit(Action::Compute(size), 1, &[filled, ignored])?;
        }
        self.emit(Action::CopyAsync { to, from }, 0, &[target, source, filled])
    }

    pub(super) fn tensor(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        opcode.take_all(&["sync", "aligned"])?;
        let types = opcode.types.clone();
        let (action, results, slots) = match (opcode.name, &types[..], operands) {
            ("ldmatrix", [Type::U16], [Vector(matrices), address])
            | ("stmatrix", [Type::U16], [address, Vector(matrices)]) => {
                let (count, is_transposed) = (matrices.len(), opcode.take("trans"));
                opcode.take_all(&["m8n8", ["x1", "x2", "", "x4"].get(count.checked_sub(1)?)?])?;
                let (base, offset) = self.address(address)?;
                let rows = Access::words(opcode.take_with(Space::named).unwrap_or(Space::Generic), 4, offset);
                let slots = [self.slots(matrices)?, vec![base]].concat();
                match opcode.name {
                    "ldmatrix" => (WarpWide::LoadMatrices { rows, count, is_transposed }, count, slots),
                    _ => (WarpWide::StoreMatrices { rows, count, is_transposed }, 0, slots),
                }
            }
            ("movmatrix", [Type::U16], [_, _]) => {
                opcode.take_all(&["m8n8", "trans"])?;
                (WarpWide::Transpose, 1, self.slots(operands)?)
            }
            (
                "mma",
                &[Type::F32, ty @ (Type::Bf16 | Type::F16), other, Type::F32],
                [Vector(sums), Vector(left), Vector(right), Vector(before)],
            ) if ty == other => {
                let depth = 8 * right.len();
                opcode.take_all(&[&format!("m16n8k{depth}"), "row", "col"])?;
                (depth <= 16 && [sums, left, before].map(Vec::len) == [4, depth / 4, 4]).then_some(())?;
                let (zero, mut slots) = (self.names.input(Input::Constant(0)), Vec::new());
                for (matrix, end) in [(sums, 4), (left, 8), (right, 10), (before, 14)] {
                    slots.extend(self.slots(matrix)?);
                    slots.resize(end, zero);
                }
                (WarpWide::Multiply { ty, depth: depth as u64 }, 4, slots)
            }
            (
                "wgmma",
                &[Type::F32, ty @ (Type::Bf16 | Type::F16), other],
                [Vector(sums), left, right, adds, Number(left_sign), Number(right_sign), transposes @ ..],
            ) if ty == other && sums.len() <= 128 && sums.len() % 4 == 0 => {
                let columns = 2 * sums.len();
                opcode.take_all(&["mma_async", &format!("m64n{columns}k16")])?;
                let (left, is_transposed) = match (left, transposes) {
                    (Vector(left), [Number(right)]) if left.len() == 4 => (&left[..], [false, *right != 0]),
                    (_, [Number(a), Number(b)]) => (std::slice::from_ref(left), [*a != 0, *b != 0]),
                    _ => return None,
                };
                let form = Wgmma { ty, columns, is_negated: left_sign != right_sign, is_transposed };
                // The sums are read as well, so none counts as a result.
                (WarpWide::MultiplyAsync(form), 0, self.slots(sums.iter().chain(left).chain([right, adds]))?)
            }
            ("wgmma", [], []) if opcode.take("fence") => (WarpWide::RegisterFence, 0, Vec::new()),
            ("wgmma", [], _) => return self.group_control(Queue::Products, opcode, operands),
            _ => return None,
        };
        self.emit(Action::WarpWide(action), results, &[])?;
        self.program.code.last_mut()?.many_slots = slots;
        Some(())
    }

    fn group_control(&mut self, queue: Queue, opcode: &mut Opcode, operands: &[Operand]) -> Option<()> {
        let action = match (opcode.take_first()?, operands) {
            ("commit_group", []) => WarpWide::Commit(queue),
            ("wait_all", []) => {
                self.emit(Action::WarpWide(WarpWide::Commit(queue)), 0, &[])?;
                WarpWide::Wait(queue, 0)
            }
            ("wait_group", &[Number(left)]) => WarpWide::Wait(queue, left),
            _ => return None,
        };
        self.emit(Action::WarpWide(action), 0, &[])
    }

    fn address(&mut self, operand: &Operand<'a>) -> Option<(Slot, u64)> {
        match *operand {
            Operand::Name(base) => Some((self.names.named(base)?, 0)),
            Operand::Offset(base, offset) => Some((self.names.named(base)?, offset)),
            _ => None,
        }
    }
}
