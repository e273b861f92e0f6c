//! Turns the keys that transformers 5 saves for V4 back into those of the release.

use serde_json::Value;

use super::INDEXED_RATIO;
use crate::blocks::unify_expert_count;
use crate::keys::per_layer::{leading_layers, take_types};
use crate::keys::styles::{invalid, same, take, take_table, unify_rope, unite};
use crate::keys::{ConfigError, Map};

/// The keys of transformers 5 that [`translate`] removes.
pub(super) const KEYS: &str = "compress_rates compress_rate_csa compress_rate_hca";

const WINDOW: &str = "sliding_attention";
const SPARSE: &str = "compressed_sparse_attention";
const HEAVY: &str = "heavily_compressed_attention";

const USUAL_HEAVY_RATIO: u64 = 128;
const USUAL_HEAD_DIM: f64 = 512.0;

pub(super) fn translate(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    unify_expert_count(map, file)?;
    compress_ratios(map, file)?;
    leading_layers(map, ["hash_moe", "moe"], "num_hash_layers", file)?;
    two_rotations(map, file)?;
    // This brings `partial_rotary_factor` to the top level.
    unify_rope(map, file)?;
    rotated_width(map, file)
}

fn compress_ratios(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    let mut rates = take_table(map, "compress_rates", file)?.unwrap_or_default();
    for (older, kind) in [("compress_rate_csa", SPARSE), ("compress_rate_hca", HEAVY)] {
        if let Some(rate) = take(map, older) {
            unite(&mut rates, kind, rate, file)?;
        }
    }
    let sparse = take(&mut rates, SPARSE).unwrap_or(INDEXED_RATIO.into());
    let heavy = take(&mut rates, HEAVY).unwrap_or(USUAL_HEAVY_RATIO.into());
    let types = take_types(map, "layer_types", &[WINDOW, SPARSE, HEAVY], file)?;
    let bad_rate = |kind, rate, expected| Err(invalid(&format!("compress_rates.{kind}"), rate, expected, file));
    if !same(&sparse, &INDEXED_RATIO.into()) {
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

/// Translates `rope_parameters.main`, which serves the layers that have only a window, and `.compress`, which serves
/// the others.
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

/// Translates `partial_rotary_factor`, which states `qk_rope_head_dim` as a share of the head.
fn rotated_width(map: &mut Map, file: &str) -> Result<(), ConfigError> {
    const KEY: &str = "partial_rotary_factor";
    let Some(share) = take(map, KEY) else { return Ok(()) };
    let head = map.get("head_dim").and_then(Value::as_f64).unwrap_or(USUAL_HEAD_DIM);
    let width = share.as_f64().map(|share| Value::from((head * share).floor()));
    let stated = map.get("qk_rope_head_dim").filter(|stated| !stated.is_null());
    match width.filter(|width| stated.is_none_or(|stated| same(stated, width))) {
        Some(width) => unite(map, "qk_rope_head_dim", width, file),
        None => Err(invalid(KEY, &share, "`qk_rope_head_dim` divided by `head_dim`", file)),
    }
}
