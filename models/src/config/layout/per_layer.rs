//! Turns what transformers 5 writes for each layer, or each type of layer, back into the keys of the releases.
//!
//! A key is removed once it is translated, so one that is left would be ignored unless it were refused.

use serde_json::Value;

use super::{ConfigError, Map, invalid, same, take_table, unite};
use crate::config::keys::Keys;

const KEYS: [&str; 5] = ["layer_types", "mlp_layer_types", "compress_rates", "compress_rate_csa", "compress_rate_hca"];

const WINDOW: &str = "sliding_attention";
const SPARSE: &str = "compressed_sparse_attention";
const HEAVY: &str = "heavily_compressed_attention";

/// A layer of this ratio is sparse, and one of any other is not.
const SPARSE_RATIO: u64 = 4;
const USUAL_HEAVY_RATIO: u64 = 128;
const USUAL_V4_HEAD_DIM: f64 = 512.0;

/// Comes before the styles of `rope_parameters` are unified.
pub(super) fn translate(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    let Some(model_type) = map.get("model_type").and_then(Value::as_str).map(str::to_owned) else { return Ok(()) };
    if model_type.starts_with("deepseek") {
        for alias in ["num_experts", "num_local_experts"] {
            if let Some(count) = take(map, alias) {
                unite(map, "n_routed_experts", count, file)?;
            }
        }
    }
    match model_type.as_str() {
        "deepseek_v4" => {
            compress_ratios(map, file)?;
            leading_layers(map, ["hash_moe", "moe"], "num_hash_layers", file)?;
            two_rotations(map, file)
        }
        "deepseek_v32" => {
            uniform_layers(map, &["indexed_attention", "deepseek_sparse_attention", "full_attention"], file)?;
            leading_layers(map, ["dense", "sparse"], "first_k_dense_replace", file)
        }
        "deepseek_v2" | "deepseek_v3" => {
            uniform_layers(map, &["full_attention"], file)?;
            leading_layers(map, ["dense", "sparse"], "first_k_dense_replace", file)
        }
        "llama" | "qwen2" | "qwen3" => uniform_layers(map, &["full_attention"], file),
        _ => Ok(()),
    }
}

pub(in crate::config) fn refuse_untranslated(keys: &Keys) -> Result<(), ConfigError> {
    let supported = |key| format!("`{key}` only beside a `model_type` that has it, in the same file");
    KEYS.into_iter()
        .find(|key| keys.peek(key).is_some())
        .map_or(Ok(()), |key| Err(keys.unsupported(key, supported(key))))
}

/// V4's `partial_rotary_factor` is `qk_rope_head_dim` as a share of the head. Comes after those styles are unified.
pub(super) fn rotated_width(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    const KEY: &str = "partial_rotary_factor";
    if map.get("model_type").is_none_or(|name| name != "deepseek_v4") {
        return Ok(());
    }
    let Some(share) = take(map, KEY) else { return Ok(()) };
    let head = map.get("head_dim").and_then(Value::as_f64).unwrap_or(USUAL_V4_HEAD_DIM);
    let width = share.as_f64().map(|share| Value::from((head * share).floor()));
    let stated = map.get("qk_rope_head_dim").filter(|stated| !stated.is_null());
    match width.filter(|width| stated.is_none_or(|stated| same(stated, width))) {
        Some(width) => unite(map, "qk_rope_head_dim", width, file),
        None => Err(invalid(KEY, &share, "`qk_rope_head_dim` divided by `head_dim`", file)),
    }
}

fn take(map: &mut Map, key: &str) -> Option<Value> {
    map.remove(key).filter(|value| !value.is_null())
}

/// Each layer's place among `names`, if the list called `key` is there.
fn take_types(map: &mut Map, key: &str, names: &[&str], file: &str) -> Result<Option<Vec<usize>>, ConfigError> {
    let Some(list) = take(map, key) else { return Ok(None) };
    let layers = map.get("num_hidden_layers").and_then(Value::as_f64).unwrap_or(0.0);
    let Some(items) = list.as_array().filter(|items| items.len() as f64 >= layers) else {
        return Err(invalid(key, &list, "a list with a name for each of the `num_hidden_layers`", file));
    };
    let place = |(layer, item): (usize, &Value)| {
        let refusal = || invalid(&format!("{key}[{layer}]"), item, &names.join(" or "), file);
        names.iter().position(|name| item == name).ok_or_else(refusal)
    };
    items.iter().enumerate().map(place).collect::<Result<_, _>>().map(Some)
}

/// All of `names` stand for the family's one kind of attention.
fn uniform_layers(map: &mut Map, names: &[&str], file: &str) -> Result<(), ConfigError> {
    take_types(map, "layer_types", names, file).map(drop)
}

/// Layers of the first of two types come first, and `count_key` says how many they are.
fn leading_layers(map: &mut Map, names: [&str; 2], count_key: &str, file: &str) -> Result<(), ConfigError> {
    const KEY: &str = "mlp_layer_types";
    let Some(types) = take_types(map, KEY, &names, file)? else { return Ok(()) };
    let stated = map.get(count_key).and_then(Value::as_f64);
    let count = stated.map_or_else(|| types.iter().take_while(|&&kind| kind == 0).count(), |count| count as usize);
    if let Some(layer) = (0..types.len()).find(|&layer| (types[layer] == 0) != (layer < count)) {
        let [first, _] = names;
        let expected = format!("{}, as only the first `{count_key}` ({count}) are {first}", names[1 - types[layer]]);
        return Err(invalid(&format!("{KEY}[{layer}]"), &names[types[layer]].into(), &expected, file));
    }
    unite(map, count_key, count.into(), file)
}

fn compress_ratios(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    let mut rates = take_table(map, "compress_rates", file)?.unwrap_or_default();
    for (older, kind) in [("compress_rate_csa", SPARSE), ("compress_rate_hca", HEAVY)] {
        if let Some(rate) = take(map, older) {
            unite(&mut rates, kind, rate, file)?;
        }
    }
    let sparse = take(&mut rates, SPARSE).unwrap_or(SPARSE_RATIO.into());
    let heavy = take(&mut rates, HEAVY).unwrap_or(USUAL_HEAVY_RATIO.into());
    let types = take_types(map, "layer_types", &[WINDOW, SPARSE, HEAVY], file)?;
    let bad_rate = |kind, rate, expected| Err(invalid(&format!("compress_rates.{kind}"), rate, expected, file));
    if !same(&sparse, &SPARSE_RATIO.into()) {
        return bad_rate(SPARSE, &sparse, "4");
    }
    let Some(types) = types else {
        let is_usual = same(&heavy, &USUAL_HEAVY_RATIO.into());
        return if is_usual { Ok(()) } else { bad_rate(HEAVY, &heavy, "128 unless there are `layer_types`") };
    };
    if same(&heavy, &sparse) || same(&heavy, &0.into()) {
        return bad_rate(HEAVY, &heavy, "other than 0 and 4");
    }
    let by_type = [0.into(), sparse, heavy];
    let ratios: Vec<Value> = types.into_iter().map(|kind| by_type[kind].clone()).collect();
    // A release goes on to list its draft layers.
    let agrees = |stated: &Vec<Value>| stated.iter().zip(&ratios).all(|(a, b)| same(a, b));
    if let Some(stated) = take(map, "compress_ratios").filter(|stated| !stated.as_array().is_some_and(agrees)) {
        return Err(invalid("compress_ratios", &stated, "the ratios that `layer_types` names", file));
    }
    unite(map, "compress_ratios", ratios.into(), file)
}

/// `rope_parameters.main` serves the layers that have only a window, and `.compress` the others.
fn two_rotations(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    let Some(mut tables) = take_table(map, "rope_parameters", file)? else { return Ok(()) };
    if !(tables.contains_key("main") && tables.contains_key("compress")) {
        return unite(map, "rope_parameters", tables.into(), file);
    }
    for (key, value) in take_table(&mut tables, "main", file)?.unwrap_or_default() {
        match key.as_str() {
            "rope_theta" | "partial_rotary_factor" => unite(map, &key, value, file)?,
            "rope_type" | "type" if value != "default" => {
                return Err(invalid(&format!("rope_parameters.main.{key}"), &value, "\"default\"", file));
            }
            _ => {}
        }
    }
    let mut compress = take_table(&mut tables, "compress", file)?.unwrap_or_default();
    if let Some(theta) = take(&mut compress, "rope_theta") {
        unite(map, "compress_rope_theta", theta, file)?;
    }
    unite(map, "rope_parameters", compress.into(), file)
}
