//! Definitions that ship with the compiler. Each is an ordinary `model.toml` with a complete `[architecture]`, and
//! lies in the folder of its family.

use super::{Manifest, Source};
use crate::families;
pub use crate::family::Builtin;

/// Every built-in definition, sorted by name.
pub fn all() -> Vec<&'static Builtin> {
    let mut all: Vec<_> = families::ALL.iter().flat_map(|family| family.builtins).collect();
    all.sort_by_key(|builtin| builtin.name);
    all
}

/// The definition with this name, in any letter case.
pub fn find(name: &str) -> Option<&'static Builtin> {
    all().into_iter().find(|builtin| builtin.name.eq_ignore_ascii_case(name))
}

/// The definition that describes this repository and revision. The hub ignores the letter case of an id.
pub fn describing(source: &Source) -> Option<&'static Builtin> {
    let Source::Hub { id, revision } = source else { return None };
    all().into_iter().find(|builtin| {
        matches!(builtin.source(), Source::Hub { id: own, revision: at } if own.eq_ignore_ascii_case(id) && at == *revision)
    })
}

impl Builtin {
    /// The parsed definition.
    pub fn manifest(&self) -> Manifest {
        Manifest::parse(self.text, self.name, None).expect("built-in definitions are valid")
    }

    /// Where its weights and tokenizer come from.
    pub fn source(&self) -> Source {
        self.manifest().source.expect("built-in definitions name a source")
    }
}
