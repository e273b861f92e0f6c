//! Definitions that ship with the compiler. Each is an ordinary `model.toml` with a complete `[architecture]`, and
//! lies in the folder of its family.

use crate::families;
use crate::manifest::{Manifest, Source};

/// The definition in `NAME.toml`, beside the source file that calls this.
macro_rules! builtin {
    ($name:literal, $description:literal) => {
        $crate::builtin::Builtin { name: $name, description: $description, text: include_str!(concat!($name, ".toml")) }
    };
}
pub(crate) use builtin;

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

/// A named `model.toml` inside the program.
#[derive(Debug)]
pub struct Builtin {
    /// The name that users give as MODEL.
    pub name: &'static str,
    /// One line for listings. It ends with the size of the weights that are used, which leaves out any draft layers.
    pub description: &'static str,
    /// The `model.toml` itself.
    pub text: &'static str,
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
