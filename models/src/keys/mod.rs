//! The keys of `config.json`: their styles, their kinds of value, and the checked reading of them.
//!
//! Families and shared blocks read their keys through this module, so it knows no family.

mod error;
pub(crate) mod foreign;
pub(crate) mod kinds;
pub(crate) mod known;
mod overrides;
pub(crate) mod per_layer;
pub(crate) mod quantization;
mod reader;
pub(crate) mod rope;
pub(crate) mod styles;

pub use error::ConfigError;
pub(crate) use error::shown;
pub use overrides::Overrides;
pub use quantization::Quantization;
pub(crate) use reader::Keys;
pub use rope::Rope;

pub(crate) type Map = serde_json::Map<String, serde_json::Value>;
