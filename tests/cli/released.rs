//! The built-in definitions, against their descriptions and the tensors of their releases.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use dsc_abi::Packing;
use dsc_abi::executable::Weight;
use dsc_models::{Config, Formats, builtin};
use serde_json::Value;

fn weights(name: &str) -> Vec<Weight> {
    let config = Config::from_overrides(&builtin::find(name).unwrap().manifest().overrides).unwrap();
    dsc_codegen::weight_table(&dsc_models::build(config.architecture(), Formats::EXACT, &|_| None))
}

fn public(name: &str) -> Option<String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/public").join(name);
    fs::read_to_string(&path).inspect_err(|_| println!("skipped: {} is absent", path.display())).ok()
}

#[test]
fn each_description_ends_with_the_size_of_the_weights() {
    for model in builtin::all() {
        let bytes = weights(model.name).iter().map(Weight::stored_bytes).sum::<usize>() as f64;
        let size = match bytes {
            ..1e9 => format!(", {:.0} MB", bytes / 1e6),
            ..1e10 => format!(", {:.1} GB", bytes / 1e9),
            _ => format!(", {:.0} GB", bytes / 1e9),
        };
        assert!(model.description.ends_with(&size), "{}{size}", model.name);
    }
}

#[test]
fn v2_lite_reads_all_that_its_index_lists() {
    let Some(index) = public("DeepSeek-V2-Lite/model.safetensors.index.json") else { return };
    let (index, table) = (serde_json::from_str::<Value>(&index).unwrap(), weights("deepseek-v2-lite"));
    let listed: BTreeSet<_> = index["weight_map"].as_object().unwrap().keys().collect();
    assert!(listed == table.iter().map(|weight| &weight.name).collect());
    assert_eq!(index["metadata"]["total_size"], table.iter().map(Weight::stored_bytes).sum::<usize>());
}

/// The listing has layers 0, 2 and 3 and expert 0 of a copy that keeps 160 of the 256 experts.
#[test]
fn v4_reads_the_released_names_types_and_shapes() {
    let Some(listing) = public("DeepSeek-V4-Flash/tensors-pruned-0731.tsv") else { return };
    let is_listed = |Weight { name, .. }: &Weight| {
        let has = |list: &str, items: &[&str]| {
            !name.contains(list) || items.iter().any(|item| name.contains(&format!("{list}{item}.")))
        };
        has("layers.", &["0", "2", "3"]) && has(".experts.", &["0"])
    };
    let row = |weight: Weight| {
        let (element, mut shape, name) =
            (weight.dtypes().remove(0), weight.tensor_shape(Packing::AsStored), weight.name);
        if name.ends_with("ffn.gate.weight") || name.ends_with("ffn.gate.bias") {
            assert_eq!(std::mem::replace(&mut shape[0], 160), 256);
        }
        format!("{name}\t{element}\t{shape:?}")
    };
    let ours: BTreeSet<String> = weights("deepseek-v4-flash").into_iter().filter(is_listed).map(row).collect();
    let theirs = listing.lines().map(str::to_owned).collect();
    assert_eq!(ours.symmetric_difference(&theirs).collect::<Vec<_>>(), [""; 0]);
}
