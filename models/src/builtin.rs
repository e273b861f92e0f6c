//! Definitions that ship with the compiler. Each is an ordinary `model.toml` with a complete `[architecture]`.

use crate::manifest::{Manifest, Source};

macro_rules! builtin {
    ($name:literal, $description:literal) => {
        Builtin { name: $name, description: $description, text: include_str!(concat!("../builtin/", $name, ".toml")) }
    };
}

/// Every built-in definition, in the order in which they are listed.
pub const ALL: &[Builtin] = &[
    builtin!("deepseek-r1", "DeepSeek-R1, V3 trained to reason: 671B weights in FP8, 37B used per token, 673 GB"),
    builtin!("deepseek-r1-distill-llama-8b", "A Llama trained on R1's reasoning: 8.0B weights, 16 GB"),
    builtin!("deepseek-r1-distill-qwen-1.5b", "A Qwen2 trained on R1's reasoning: 1.8B weights, 3.6 GB"),
    builtin!("deepseek-v2", "DeepSeek-V2, base model: 236B weights, 21B used per token, 471 GB"),
    builtin!("deepseek-v2-lite", "DeepSeek-V2-Lite, base model: 15.7B weights, 2.4B used per token, 31 GB"),
    builtin!("deepseek-v2-lite-chat", "DeepSeek-V2-Lite, tuned for chat: 15.7B weights, 2.4B used per token, 31 GB"),
    builtin!("deepseek-v3", "DeepSeek-V3: 671B weights in FP8, 37B used per token, 673 GB"),
    builtin!("deepseek-v3.2", "DeepSeek-V3.2, V3 with sparse attention: 672B weights in FP8, 674 GB"),
    builtin!("deepseek-v4-flash", "DeepSeek-V4-Flash: 284B weights in FP8 and FP4, 13B used per token, 156 GB"),
    builtin!(
        "deepseek-v4.1-flash",
        "DeepSeek-V4.1-Flash, text only: FP8 and FP4 weights, 13 GB read per token, 501 GB"
    ),
    builtin!("qwen3-8b", "Qwen3-8B, the base of a later R1 distill: 8.2B weights, 16 GB"),
    builtin!("smollm2-135m", "SmolLM2, a small Llama tuned for chat: 135M weights, 269 MB"),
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
    /// One line for listings. It ends with the size of the weights that are used, so without any draft layers.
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
