//! Decodes the instructions of tensor cores, and the copies that feed them.

use super::Decoder;
use super::opcode::Opcode;
use crate::program::{Access, Action, Queue, Slot, Together};
use crate::ptx::Operand::{self, Number, Vector};
use crate::ptx::{Space, Type};

impl<'a> Decoder<'a> {
    pub(super) fn copy_async(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        opcode.take("async").then_some(())?;
        let [to, from, Number(bytes @ (4 | 8 | 16)), filled] = operands else {
            return self.group_control(Queue::Copies, opcode, operands);
        };
        // Only a copy of 16 bytes may pass by the nearest cache.
        opcode.take_any(if *bytes == 16 { &["ca", "cg"] } else { &["ca"] })?;
        opcode.take_any(&["L2::128B", "L2::256B"]);
        let mut side = |operand, space| {
            (opcode.take_with(Space::named)? == space).then_some(())?;
            let (base, offset) = self.address(operand)?;
            Some((base, Access { space, ty: Type::U32, elements: *bytes as usize / 4, offset }))
        };
        let ((target, to), (source, from)) = (side(to, Space::Shared)?, side(from, Space::Global)?);
        let filled = self.names.operand(filled)?;
        self.emit(Action::CopyAsync { to, from }, 0, &[target, source, filled])
    }

    pub(super) fn tensor(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        (opcode.take("sync") && opcode.take("aligned")).then_some(())?;
        let types = opcode.types.clone();
        let (action, results, slots) = match (opcode.name, &types[..], operands) {
            ("ldmatrix", [Type::U16], [Vector(results), address]) if results.len() == 4 => {
                ["m8n8", "x4", "shared"].into_iter().all(|modifier| opcode.take(modifier)).then_some(())?;
                let (base, offset) = self.address(address)?;
                let rows = Access { space: Space::Shared, ty: Type::U32, elements: 4, offset };
                let action = Together::LoadMatrices { rows, is_transposed: opcode.take("trans") };
                (action, 4, [self.slots(results)?, vec![base]].concat())
            }
            ("mma", &[Type::F32, a, b, Type::F32], [Vector(sums), Vector(left), Vector(right), Vector(before)])
                if a == b && matches!(a, Type::Bf16 | Type::F16) =>
            {
                ["m16n8k16", "row", "col"].into_iter().all(|modifier| opcode.take(modifier)).then_some(())?;
                ([sums, left, right, before].map(Vec::len) == [4, 4, 2, 4]).then_some(())?;
                (Together::Multiply(a), 4, self.slots([sums, left, right, before].into_iter().flatten())?)
            }
            (
                "wgmma",
                [Type::F32, Type::Bf16, Type::Bf16],
                [Vector(sums), Vector(left), descriptor, adds, Number(1), Number(1), Number(0)],
            ) if (sums.len(), left.len()) == (32, 4) => {
                (opcode.take("mma_async") && opcode.take("m64n64k16")).then_some(())?;
                // The sums are read as well, so none counts as a result.
                (Together::MultiplyAsync, 0, self.slots(sums.iter().chain(left).chain([descriptor, adds]))?)
            }
            ("wgmma", [], []) if opcode.take("fence") => (Together::RegisterFence, 0, Vec::new()),
            ("wgmma", [], _) => return self.group_control(Queue::Products, opcode, operands),
            _ => return None,
        };
        self.emit(Action::Together(action), results, &[])?;
        self.program.code.last_mut()?.many_slots = slots;
        Some(())
    }

    fn group_control(&mut self, queue: Queue, opcode: &mut Opcode, operands: &[Operand]) -> Option<()> {
        let action = match (opcode.take_first()?, operands) {
            ("commit_group", []) => Together::Commit(queue),
            ("wait_group", &[Number(left)]) => Together::Wait(queue, left),
            _ => return None,
        };
        self.emit(Action::Together(action), 0, &[])
    }

    fn address(&mut self, operand: &Operand<'a>) -> Option<(Slot, u64)> {
        match *operand {
            Operand::Name(base) => Some((self.names.named(base)?, 0)),
            Operand::Offset(base, offset) => Some((self.names.named(base)?, offset)),
            _ => None,
        }
    }
}
