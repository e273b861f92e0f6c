//! Decodes one instruction. Throughout, `None` means that the simulator does not know it.

use super::opcode::Opcode;
use super::{Decoder, float, half, integer};
use crate::lanes::{Compute, binary, quaternary, ternary, unary};
use crate::program::{
    Access, Action, Collective, Input, Instruction, LOCAL_WINDOW, Order, SHARED_WINDOW, Shuffle, Slot, Slots, Tally,
    WarpWide,
};
use crate::ptx::{self, Operand, Space, Type};

/// The modifiers that only steer caches, and so change no result.
const HINTS: &[&str] = &[
    "ca",
    "cg",
    "cs",
    "lu",
    "cv",
    "wb",
    "wt",
    "L1::no_allocate",
    "L1::evict_first",
    "L1::evict_last",
    "L1::evict_normal",
    "L1::evict_unchanged",
    "L2::evict_first",
    "L2::evict_last",
    "L2::evict_normal",
    "L2::64B",
    "L2::128B",
    "L2::256B",
];

impl<'a> Decoder<'a> {
    pub(super) fn instruction(&mut self, instruction: &ptx::Instruction<'a>) -> Option<()> {
        let (start, mut opcode) = (self.program.code.len(), Opcode::new(instruction.opcode));
        // A cache policy is the last operand, and changes no result.
        let operands =
            &instruction.operands[..instruction.operands.len().checked_sub(opcode.take("L2::cache_hint").into())?];
        match (opcode.name, operands) {
            ("bra", &[Operand::Name(label)]) => {
                opcode.take("uni");
                self.labels.push(label);
                self.emit(Action::Branch(self.labels.len() - 1), 0, &[])
            }
            ("ret" | "exit", []) => self.emit(Action::Exit, 0, &[]),
            ("trap", []) => self.emit(Action::Trap, 0, &[]),
            ("fence", []) if opcode.take("proxy") => {
                opcode.take("async").then_some(())?;
                opcode.take("shared::cta");
                self.emit(Action::WarpWide(WarpWide::ProxyFence), 0, &[])
            }
            ("cp", _) => self.copy_async(&mut opcode, operands),
            ("griddepcontrol", []) => match opcode.take_first()? {
                "wait" => self.emit(Action::GridWait, 0, &[]),
                "launch_dependents" => self.emit(Action::GridTrigger, 0, &[]),
                _ => None,
            },
            // A prefetch of one line cannot fault even if its address is bad, so it needs no instruction.
            ("prefetch", [_]) => {
                opcode.take("global");
                opcode.take_any(&["L1", "L2", "L2::evict_last", "L2::evict_normal"]).map(drop)
            }
            ("createpolicy", [_, ..]) => {
                while opcode.take_any(HINTS).is_some() {}
                opcode.take_all(&["fractional"])
            }
            ("activemask", [lanes]) => {
                let lanes = self.names.operand(lanes)?;
                self.emit(Action::ActiveLanes, 1, &[lanes])
            }
            ("ldmatrix" | "stmatrix" | "movmatrix" | "mma" | "wgmma", _) => self.tensor(&mut opcode, operands),
            ("membar" | "fence", []) => match order(&mut opcode) {
                Order::Device { acquires, releases } => self.emit(Action::Fence { acquires, releases }, 0, &[]),
                // Within a block, only barriers are taken to order accesses.
                _ => Some(()),
            },
            ("ld" | "ldu" | "st" | "atom" | "red", _) => self.access(&mut opcode, operands),
            ("bar" | "barrier", _) if !opcode.take("warp") => self.barrier(&mut opcode, operands),
            ("bar" | "shfl" | "vote" | "match" | "redux" | "elect", _) => self.collective(&mut opcode, operands),
            ("mov", [Operand::Vector(parts), whole]) => self.unpack(*opcode.types.first()?, parts, whole),
            ("mov", [whole, Operand::Vector(parts)]) => {
                let slots = self.slots([whole].into_iter().chain(parts))?;
                self.emit(Action::Compute(pack(*opcode.types.first()?, parts.len())?), 1, &slots)
            }
            _ => {
                let slots = self.slots(operands)?;
                let compute = compute(&mut opcode, self.names.is_wide(*slots.first()?), slots.len() - 1)?;
                let is_counted = opcode.name == "fma" && opcode.types == [Type::F32];
                self.emit(if is_counted { Action::MultiplyAdd(compute) } else { Action::Compute(compute) }, 1, &slots)
            }
        }?;
        let guard = match instruction.guard {
            Some((name, wanted)) => Some((self.names.named(name)?, wanted)),
            None => None,
        };
        for decoded in &mut self.program.code[start..] {
            (decoded.guard, decoded.line) = (guard, instruction.line);
        }
        opcode.is_understood().then_some(())
    }

    pub(super) fn emit(&mut self, action: Action, results: usize, used: &[Slot]) -> Option<()> {
        let mut slots = Slots::default();
        slots.get_mut(..used.len())?.copy_from_slice(used);
        let (many_slots, results) = (Vec::new(), results as u8);
        self.program.code.push(Instruction { action, slots, many_slots, results, guard: None, line: 0 });
        Some(())
    }

    pub(super) fn slots<'o>(&mut self, operands: impl IntoIterator<Item = &'o Operand<'a>>) -> Option<Vec<Slot>>
    where
        'a: 'o,
    {
        operands.into_iter().map(|operand| self.names.operand(operand)).collect()
    }

    fn unpack(&mut self, ty: Type, parts: &[Operand<'a>], whole: &Operand<'a>) -> Option<()> {
        let whole = self.names.operand(whole)?;
        for (index, part) in self.slots(parts)?.into_iter().enumerate() {
            let shift = index * 8 * ty.bytes() / parts.len();
            let compute = match ty.bytes() {
                8 => unary(move |a: u64| (a >> shift) as u32),
                _ => unary(move |a: u32| a >> shift),
            };
            self.emit(Action::Compute(compute), 1, &[part, whole])?;
        }
        Some(())
    }

    fn access(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        while opcode.take_any(HINTS).is_some() {}
        let order = order(opcode);
        let space = opcode.take_with(Space::named).unwrap_or(Space::Generic);
        let elements = opcode.take_with(|modifier| modifier.strip_prefix('v')?.parse().ok()).unwrap_or(1);
        let (address, values) = match (opcode.name, operands) {
            ("st" | "red", [address, value]) | ("ld" | "ldu", [value, address]) => match value {
                Operand::Vector(values) => (address, self.slots(values)?),
                value => (address, self.slots([value])?),
            },
            ("atom", [old, address, rest @ ..]) => (address, self.slots([old].into_iter().chain(rest))?),
            _ => return None,
        };
        let (base, offset) = match *address {
            Operand::Name(base) => (base, 0),
            Operand::Offset(base, offset) => (base, offset),
            _ => return None,
        };
        let access = Access { space, ty: *opcode.types.first()?, elements, offset, order };
        if space == Space::Param {
            return (opcode.name == "ld").then(|| self.load_param(access, base, &values))?;
        }
        let base = self.names.named(base)?;
        match opcode.name {
            "st" => self.emit(Action::Store(access), 0, &[&[base], &values[..]].concat()),
            "ld" | "ldu" => {
                self.emit(Action::Load(access), elements, &[&values[..], &[base]].concat())?;
                values.iter().try_for_each(|&value| self.widen(access.ty, value))
            }
            _ if elements == 1 && access.bytes() >= 4 => {
                let action = Action::Atomic(access, integer::update(opcode.take_first()?, access.ty)?);
                match opcode.name {
                    "atom" => self.emit(action, 1, &[&[values[0], base], &values[1..]].concat()),
                    _ => {
                        let unused = self.names.register(access.ty);
                        self.emit(action, 1, &[unused, base, values[0]])
                    }
                }
            }
            _ => None,
        }
    }

    /// Extends a narrow value that was loaded into a 64-bit register.
    fn widen(&mut self, ty: Type, slot: Slot) -> Option<()> {
        if ty.bytes() == 8 || !self.names.is_wide(slot) {
            return Some(());
        }
        self.emit(Action::Compute(unary(move |a: u32| ty.extend(a.into()))), 1, &[slot, slot])
    }

    fn load_param(&mut self, access: Access, param: &str, values: &[Slot]) -> Option<()> {
        let (ty, index) = (access.ty, self.entry.params.iter().position(|known| known.name == param)?);
        for (element, &value) in values.iter().enumerate() {
            let offset = access.offset as usize + element * ty.bytes();
            self.program.param_bytes[index].checked_sub(offset.checked_add(ty.bytes())?)?;
            let input = self.names.input(Input::Param { index, offset });
            self.emit(Action::Compute(unary(move |bits| ty.extend(bits))), 1, &[value, input])?;
        }
        Some(())
    }

    fn barrier(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        opcode.take("cta");
        let is_aligned = opcode.take("aligned") || opcode.name == "bar";
        match (opcode.take_first()?, operands) {
            ("sync", [Operand::Number(0)]) if !is_aligned => self.emit(Action::LooseBarrier, 0, &[]),
            ("sync", [Operand::Number(0)]) => self.emit(Action::Barrier(None), 0, &[]),
            ("red", [result, Operand::Number(0), predicate]) => {
                let tally = match opcode.take_first()? {
                    "popc" => Tally::Count,
                    "and" => Tally::All,
                    "or" => Tally::Any,
                    _ => return None,
                };
                let slots = self.slots([result, predicate])?;
                self.emit(Action::Barrier(Some(tally)), 1, &slots)
            }
            _ => None,
        }
    }

    fn collective(&mut self, opcode: &mut Opcode, operands: &[Operand<'a>]) -> Option<()> {
        opcode.take("sync").then_some(())?;
        let (collective, results) = match (opcode.name, opcode.take_first()) {
            ("bar", None) => (Collective::Barrier, 0),
            ("shfl", Some("up")) => (Collective::Shuffle(Shuffle::Up), 2),
            ("shfl", Some("down")) => (Collective::Shuffle(Shuffle::Down), 2),
            ("shfl", Some("bfly")) => (Collective::Shuffle(Shuffle::Butterfly), 2),
            ("shfl", Some("idx")) => (Collective::Shuffle(Shuffle::Index), 2),
            ("vote", Some("ballot")) => (Collective::Ballot, 1),
            ("vote", Some("all")) => (Collective::Vote(Tally::All), 1),
            ("vote", Some("any")) => (Collective::Vote(Tally::Any), 1),
            ("match", Some("any")) if opcode.types == [Type::U32] => (Collective::Match, 1),
            ("elect", None) => (Collective::Elect, 2),
            ("redux", Some(name)) => (Collective::Reduce(integer::update(name, *opcode.types.first()?)?), 1),
            _ => return None,
        };
        let mut slots = match *operands.first()? {
            Operand::Pair(value, predicate) => vec![self.names.named(value)?, self.names.named(predicate)?],
            ref first if results == 2 => vec![self.names.operand(first)?, self.names.register(Type::Pred)],
            ref first => vec![self.names.operand(first)?],
        };
        slots.extend(self.slots(&operands[1..])?);
        self.emit(Action::Collective(collective, slots.len() - 1), results, &slots)
    }
}

/// Takes the semantics and the scope of an access or a fence.
fn order(opcode: &mut Opcode) -> Order {
    let unstated = match opcode.name {
        "atom" | "red" => "relaxed",
        "membar" | "fence" => "acq_rel",
        "ldu" => "nc",
        _ => "weak",
    };
    let semantics = ["weak", "nc", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"];
    match (opcode.take_any(&semantics).unwrap_or(unstated), opcode.take_any(&["cta", "gpu", "gl", "sys"])) {
        ("weak", _) => Order::Weak,
        ("nc", _) => Order::ReadOnly,
        (_, Some("cta")) => Order::Block,
        (semantics, _) => Order::Device {
            acquires: matches!(semantics, "acquire" | "acq_rel" | "sc"),
            releases: matches!(semantics, "release" | "acq_rel" | "sc"),
        },
    }
}

/// Decodes an instruction from registers to one register, which is `wide` if it has 64 bits.
fn compute(opcode: &mut Opcode, wide: bool, sources: usize) -> Option<Compute> {
    Some(match (opcode.name, &opcode.types[..]) {
        ("mov", _) if wide => unary(|a: u64| a),
        ("mov", _) => unary(|a: u32| a),
        ("selp", _) if wide => ternary(|a: u64, b: u64, first: bool| if first { a } else { b }),
        ("selp", _) => ternary(|a: u32, b: u32, first: bool| if first { a } else { b }),
        ("cvta", [Type::U64]) => {
            let window = match opcode.take_with(Space::named)? {
                Space::Global => 0,
                Space::Shared => SHARED_WINDOW,
                Space::Local => LOCAL_WINDOW,
                Space::Generic | Space::Param => return None,
            };
            let shift = if opcode.take("to") { window.wrapping_neg() } else { window };
            unary(move |address: u64| address.wrapping_add(shift))
        }
        ("cvt", &[to, from]) if wide == (to.bytes() == 8) => float::convert(opcode, to, from)?,
        ("min" | "max", _) if sources != 2 => return None,
        ("dp2a" | "dp4a", &[a, b]) => integer::dot(opcode, a, b)?,
        (_, [Type::F32]) => float::single(opcode)?,
        (_, &[ty @ (Type::Bf16 | Type::Bf16x2 | Type::F16 | Type::F16x2)]) => half::arithmetic(opcode, ty)?,
        (_, [Type::F64]) => float::double(opcode)?,
        (_, &[ty]) => integer::decode(opcode, ty)?,
        _ => return None,
    })
}

fn pack(ty: Type, parts: usize) -> Option<Compute> {
    Some(match (ty.bytes(), parts) {
        (4, 2) => binary(|low: u16, high: u32| high << 16 | u32::from(low)),
        (4, 4) => quaternary(|a: u8, b: u8, c: u8, d: u8| u32::from_le_bytes([a, b, c, d])),
        (8, 2) => binary(|low: u32, high: u32| u64::from(high) << 32 | u64::from(low)),
        (8, 4) => quaternary(|a: u16, b: u16, c: u16, d: u16| {
            u64::from(d) << 48 | u64::from(c) << 32 | u64::from(b) << 16 | u64::from(a)
        }),
        _ => return None,
    })
}
