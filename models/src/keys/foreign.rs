//! Recognises the keys with which other tools mark a quantisation that dsc does not read, and refuses it by name.

use serde_json::Value;

use super::{ConfigError, Keys};

const METHOD: &str = "quantization_config.quant_method";

/// Keys whose value names the scheme. NVIDIA's ModelOpt writes the first three, sometimes beside `quant_method = fp8`.
const NAMING_KEYS: [&str; 7] = [
    "quantization_config.moe_quant_algo",
    "quantization_config.quant_algo",
    "quantization.quant_algo",
    "moe_quant_algo",
    "quant_algo",
    METHOD,
    "quantization",
];

/// Keys that only one tool writes, for checkpoints in which no key names the scheme.
const TELLING_KEYS: [(&str, &str); 6] = [
    ("compression_config", "compressed-tensors"),
    ("quantization", "MLX"),
    ("quantization_config.load_in_4bit", "bitsandbytes"),
    ("quantization_config.load_in_8bit", "bitsandbytes"),
    ("quantization_config.config_groups", "compressed-tensors"),
    ("quantization_config.bits", "MLX"),
];

pub(crate) fn refuse(keys: &Keys) -> Result<(), ConfigError> {
    let named = NAMING_KEYS.into_iter().find_map(|key| Some((key, scheme(keys, key, keys.get(key)?.as_str()?)?)));
    // Beside a method that dsc reads, the other keys of its table say nothing about the tool.
    let has_method = keys.get(METHOD).is_some();
    let is_telling = |key: &str| {
        keys.get(key).is_some_and(|value| value != false) && !(has_method && key.starts_with("quantization_config."))
    };
    let told = || TELLING_KEYS.into_iter().find(|(key, _)| is_telling(key)).map(|(key, tool)| (key, tool.to_owned()));
    let Some((key, scheme)) = named.or_else(told) else { return Ok(()) };
    let (place, found) = (keys.place_of_any(&[key]), keys.found(key));
    Err(ConfigError::ForeignQuantization { place, key: key.to_owned(), found, scheme })
}

/// The name for messages of the scheme that `key` states, or `None` for FP8 with block scales, which dsc reads.
fn scheme(keys: &Keys, key: &str, name: &str) -> Option<String> {
    if (key == METHOD && name == "fp8") || name == "FP8_BLOCK_SCALES" {
        return None;
    }
    let (name, format) = (name.escape_debug(), keys.get("quantization_config.format").and_then(Value::as_str));
    Some(match format {
        // compressed-tensors is a container for several formats, of which NVFP4 is one.
        Some(format) if key == METHOD => format!("{name} ({})", format.escape_debug()),
        _ => name.to_string(),
    })
}
