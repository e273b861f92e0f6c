//! Compares the built-in definitions with their descriptions, and with the tensors of their releases.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use dsc_abi::Packing;
use dsc_abi::executable::{Role, Weight};
use dsc_checkpoint::Checkpoint;
use dsc_models::{Config, Formats, builtin};
use serde_json::Value;

use crate::sandbox::data;

/// A path within the files of released models, which are not ours to keep in the repository. `DSC_TEST_PUBLIC` names
/// their folder, and a test that needs them is ignored unless it is asked for.
pub(crate) fn public(path: &str) -> PathBuf {
    let folder = std::env::var_os("DSC_TEST_PUBLIC").expect("DSC_TEST_PUBLIC names the folder of the released files");
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).join(path);
    assert!(path.exists(), "{} is absent", path.display());
    path
}

fn weights(name: &str) -> Vec<Weight> {
    let config = Config::from_overrides(&builtin::find(name).unwrap().manifest().overrides).unwrap();
    dsc_codegen::weight_table(&dsc_models::build(config.architecture(), Formats::EXACT, &|_| None))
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
fn each_family_reads_the_names_and_shapes_of_its_miniature() {
    for case in ["v2-lite", "v4"] {
        let config = Config::load(&data(case).join("config.json"), &Default::default()).unwrap();
        let table = dsc_codegen::weight_table(&dsc_models::build(config.architecture(), Formats::EXACT, &|_| None));
        let read = table.iter().filter(|weight| weight.role != Role::Supplied);
        let ours: BTreeSet<_> = read.map(|it| (&*it.name, it.tensor_shape(Packing::AsStored))).collect();
        let checkpoint = Checkpoint::open(&data(case)).unwrap();
        let stored = checkpoint.tensors().filter(|tensor| !tensor.name.starts_with("mtp."));
        let theirs = stored.map(|tensor| (tensor.name, tensor.shape.to_vec())).collect();
        assert_eq!(ours.symmetric_difference(&theirs).next(), None, "{case}");
    }
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_v2_lite_reads_all_that_its_index_lists() {
    let index = fs::read_to_string(public("DeepSeek-V2-Lite/model.safetensors.index.json")).unwrap();
    let (index, table) = (serde_json::from_str::<Value>(&index).unwrap(), weights("deepseek-v2-lite"));
    let listed: BTreeSet<_> = index["weight_map"].as_object().unwrap().keys().collect();
    assert!(listed == table.iter().map(|weight| &weight.name).collect());
    assert_eq!(index["metadata"]["total_size"], table.iter().map(Weight::stored_bytes).sum::<usize>());
}

/// The listing has layers 0, 2 and 3 and expert 0 of a copy that keeps 160 of the 256 experts.
#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_v4_reads_the_released_names_types_and_shapes() {
    let listing = fs::read_to_string(public("DeepSeek-V4-Flash/tensors-pruned-0731.tsv")).unwrap();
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
