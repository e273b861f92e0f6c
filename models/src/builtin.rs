//! Definitions that ship with the compiler. Each is an ordinary `model.toml` with a complete `[architecture]`.

use crate::manifest::{Manifest, Source};

/// Every built-in definition, in the order in which they are listed.
pub const ALL: &[Builtin] = &[
    Builtin {
        name: "deepseek-v2-lite",
        description: "DeepSeek-V2-Lite, base model: 15.7B weights, 2.4B used per token, 31 GB",
        text: include_str!("../builtin/deepseek-v2-lite.toml"),
    },
    Builtin {
        name: "deepseek-v2-lite-chat",
        description: "DeepSeek-V2-Lite, tuned for chat: 15.7B weights, 2.4B used per token, 31 GB",
        text: include_str!("../builtin/deepseek-v2-lite-chat.toml"),
    },
    Builtin {
        name: "deepseek-v4.1-flash",
        description: "DeepSeek-V4.1-Flash, text only: FP8 and FP4 weights, 13 GB read per token, 510 GB",
        text: include_str!("../builtin/deepseek-v4.1-flash.toml"),
    },
    Builtin {
        name: "smollm2-135m",
        description: "SmolLM2, a small Llama tuned for chat: 135M weights, 269 MB",
        text: include_str!("../builtin/smollm2-135m.toml"),
    },
];

/// The definition with this name, in any letter case.
pub fn find(name: &str) -> Option<&'static Builtin> {
    ALL.iter().find(|builtin| builtin.name.eq_ignore_ascii_case(name))
}

/// A named `model.toml` inside the program.
#[derive(Debug)]
pub struct Builtin {
    /// What users give as MODEL.
    pub name: &'static str,
    /// One line for listings.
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
