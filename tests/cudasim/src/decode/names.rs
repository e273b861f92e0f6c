//! Gives each register, variable and constant of a kernel a slot of its own.

use std::collections::HashMap;

use crate::program::{Input, Slot};
use crate::ptx::{Operand, Type};

#[derive(Clone, Copy)]
pub(super) enum Content {
    Register(Type),
    Input(Input),
}

#[derive(Default)]
struct Scope<'a> {
    slots: HashMap<&'a str, Slot>,
    /// The type of each family of numbered registers, such as `%r<9>`. Each gets its slot when it is first used.
    families: HashMap<&'a str, Type>,
}

/// The slots of a kernel's names, in nested scopes.
pub(super) struct Names<'a> {
    pub contents: Vec<Content>,
    scopes: Vec<Scope<'a>>,
    inputs: HashMap<Input, Slot>,
}

impl<'a> Names<'a> {
    pub(super) fn new() -> Self {
        let mut names = Self { contents: Vec::new(), scopes: vec![Scope::default()], inputs: HashMap::new() };
        // Slot 0 stands for every absent operand.
        names.input(Input::Constant(0));
        names
    }

    pub(super) fn open_scope(&mut self) {
        self.scopes.push(Scope::default());
    }

    pub(super) fn close_scope(&mut self) {
        self.scopes.pop();
    }

    pub(super) fn declare_registers(&mut self, name: &'a str, numbered: bool, ty: Type) {
        if numbered {
            self.innermost().families.insert(name, ty);
        } else {
            let slot = self.register(ty);
            self.innermost().slots.insert(name, slot);
        }
    }

    pub(super) fn declare_variable(&mut self, name: &'a str, address: u64) {
        let slot = self.input(Input::Constant(address));
        self.innermost().slots.insert(name, slot);
    }

    fn innermost(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("the parser balances braces")
    }

    pub(super) fn register(&mut self, ty: Type) -> Slot {
        self.contents.push(Content::Register(ty));
        self.contents.len() as Slot - 1
    }

    pub(super) fn input(&mut self, input: Input) -> Slot {
        *self.inputs.entry(input).or_insert_with(|| {
            self.contents.push(Content::Input(input));
            self.contents.len() as Slot - 1
        })
    }

    pub(super) fn is_wide(&self, slot: Slot) -> bool {
        matches!(self.contents[slot as usize], Content::Register(ty) if ty.bytes() == 8)
    }

    pub(super) fn is_predicate(&self, slot: Slot) -> bool {
        matches!(self.contents[slot as usize], Content::Register(Type::Pred))
    }

    pub(super) fn operand(&mut self, operand: &Operand<'a>) -> Option<Slot> {
        match *operand {
            Operand::Name(name) => self.named(name),
            Operand::Number(bits) => Some(self.input(Input::Constant(bits))),
            Operand::Offset(name, offset) => {
                let slot = self.named(name)?;
                let Content::Input(Input::Constant(address)) = self.contents[slot as usize] else { return None };
                Some(self.input(Input::Constant(address.wrapping_add(offset))))
            }
            Operand::Vector(_) | Operand::Pair(..) => None,
        }
    }

    pub(super) fn named(&mut self, name: &'a str) -> Option<Slot> {
        let family = name.trim_end_matches(|c: char| c.is_ascii_digit());
        for depth in (0..self.scopes.len()).rev() {
            if let Some(&slot) = self.scopes[depth].slots.get(name) {
                return Some(slot);
            }
            if let Some(&ty) = self.scopes[depth].families.get(family) {
                let slot = self.register(ty);
                self.scopes[depth].slots.insert(name, slot);
                return Some(slot);
            }
        }
        if name == "_" { Some(self.register(Type::U32)) } else { special(name).map(|input| self.input(input)) }
    }
}

fn special(name: &str) -> Option<Input> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis);
    Some(match name {
        "%tid" => Input::Thread(axis?),
        "%ntid" => Input::BlockSize(axis?),
        "%ctaid" => Input::Block(axis?),
        "%nctaid" => Input::GridSize(axis?),
        "%laneid" => Input::Lane,
        "%lanemask_lt" => Input::LowerLanes,
        "%dynamic_smem_size" => Input::DynamicSharedBytes,
        "WARP_SZ" => Input::Constant(32),
        _ => return None,
    })
}
