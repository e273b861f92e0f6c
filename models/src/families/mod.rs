//! The registry of model families. `docs/adding-a-model.md` shows how to add one.

use crate::family::{Family, ModelType};
use crate::gguf::Restate;
use crate::keys::known::KnownKeys;
use crate::keys::{ConfigError, Map};

/// Declares each folder as a module, and lists the `FAMILY` that it defines.
///
/// `cargo fmt` does not look into macros, so format these folders with `rustfmt models/src/families/*/mod.rs`.
macro_rules! families {
    ($($folder:ident,)+) => {
        $(pub mod $folder;)+
        pub(crate) const ALL: &[&Family] = &[$(&$folder::FAMILY),+];
    };
}

families! {
    deepseek_v3,
    deepseek_v4,
    deepseek_v41,
    granite_moe,
    llama,
}

/// Every supported `model_type`, with its family.
pub(crate) fn model_types() -> impl Iterator<Item = (&'static Family, &'static ModelType)> {
    ALL.iter().flat_map(|&family| family.model_types.iter().map(move |model_type| (family, model_type)))
}

/// The keys that any family knows.
pub(crate) fn known_keys() -> KnownKeys {
    KnownKeys::with(ALL.iter().flat_map(|family| family.keys).copied())
}

/// Every supported value of GGUF's `general.architecture`, with the function that restates its metadata.
pub(crate) fn gguf_architectures() -> Vec<(&'static str, Restate)> {
    ALL.iter().flat_map(|family| family.gguf.architectures).copied().collect()
}

/// Gives `model_type` its usual spelling and applies that type's [`ModelType::translate`], if the type is supported.
pub(crate) fn translate(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    let stated = map.get("model_type").and_then(|name| name.as_str()).unwrap_or_default();
    let Some((_, model_type)) = model_types().find(|(_, it)| it.names.contains(&stated)) else { return Ok(()) };
    map.insert("model_type".to_owned(), model_type.names[0].into());
    (model_type.translate)(map, file)
}
