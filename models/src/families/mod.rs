//! The registry of model families. `docs/adding-a-model.md` shows how to add one.

use crate::family::{Family, ModelType};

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
