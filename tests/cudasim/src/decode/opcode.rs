//! Splits an opcode into its name, types and modifiers. Decoding takes the modifiers that it honours, and any that are
//! left make the instruction unknown.

use crate::ptx::Type;

pub(super) struct Opcode<'a> {
    pub name: &'a str,
    pub types: Vec<Type>,
    modifiers: Vec<&'a str>,
}

impl<'a> Opcode<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        let (name, rest) = text.split_once('.').unwrap_or((text, ""));
        let types = rest.split_terminator('.').filter_map(Type::named).collect();
        let modifiers = rest.split_terminator('.').filter(|part| Type::named(part).is_none()).collect();
        Self { name, types, modifiers }
    }

    /// Removes the first modifier for which `meaning` gives a value, and returns that value.
    pub(super) fn take_with<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let index = self.modifiers.iter().position(|modifier| meaning(modifier).is_some())?;
        meaning(self.modifiers.remove(index))
    }

    pub(super) fn take(&mut self, name: &str) -> bool {
        self.take_any(&[name]).is_some()
    }

    pub(super) fn take_any(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take_with(|modifier| names.contains(&modifier).then_some(modifier))
    }

    pub(super) fn take_all(&mut self, names: &[&str]) -> Option<()> {
        names.iter().all(|name| self.take(name)).then_some(())
    }

    pub(super) fn take_first(&mut self) -> Option<&'a str> {
        self.take_with(Some)
    }

    pub(super) fn is_understood(&self) -> bool {
        self.modifiers.is_empty()
    }
}
