//! Files that a release has written, and that every later one has to open. They are never made anew.

use std::fs;

use dsc::Definition;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, data};

/// The format version follows the magic number.
const VERSION_AT: usize = 8;

/// The file as a release would see it whose own format is another.
fn outdated(mut artifact: Vec<u8>) -> Vec<u8> {
    artifact[VERSION_AT] = 0;
    artifact
}

#[test]
fn an_artifact_of_version_1_runs_with_its_own_code_or_from_its_definition() {
    let (sandbox, artifact) = (Sandbox::with(&["llama"]), fs::read(data("kept/llama-1.dsc")).unwrap());
    sandbox.write("old.dsc", outdated(artifact.clone()));
    sandbox.write("kept.dsc", artifact);
    let own_code = cfg!(target_arch = "x86_64").then_some("kept.dsc");
    for file in own_code.into_iter().chain(["old.dsc"]) {
        sandbox.assert_conforms("llama", 8, |reply| sandbox.dsc(&format!("run {file} --checkpoint llama {reply}")));
    }
    sandbox.dsc("compile old.dsc -o new.dsc").succeeded().said(&["old.dsc has format version 0"]);
    let plan = sandbox.dsc("plan new.dsc --json");
    assert_eq!(plan.stderr, "");
    assert_eq!(plan.json()["max_context"], 256);
}

#[test]
fn a_tuned_bundle_of_version_1_keeps_its_quantised_weights() {
    let (sandbox, bundle) = (Sandbox::with(&[]), fs::read(data("kept/bundle-1.dsc")).unwrap());
    // What the miniature Llama said in q4, from its checkpoint.
    let expected = json!([194, 249, 223, 127, 369, 249]);
    sandbox.write("old.dsc", outdated(bundle.clone()));
    sandbox.write("kept.dsc", bundle);
    if cfg!(target_arch = "x86_64") {
        assert_eq!(sandbox.tokens("kept.dsc"), expected);
    }
    assert_eq!(sandbox.tokens("old.dsc"), expected);
    sandbox.dsc("compile old.dsc -o old.dsc").failed(&["only copy of its weights"]);
    sandbox.dsc("compile old.dsc --bundle -o old.dsc").succeeded();
    assert_eq!(sandbox.tokens("old.dsc"), expected);
}

fn kept_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(data("kept").join(name)).unwrap()).unwrap()
}

/// It spells the values that the kept artifacts do not.
#[test]
fn a_definition_of_version_1_is_read_whole() {
    let kept = kept_json("definition-1.json");
    let definition: Definition = serde_json::from_value(kept.clone()).unwrap();
    assert_eq!(serde_json::to_value(definition).unwrap(), kept);
}

#[test]
fn a_tuning_store_of_version_1_loses_nothing_when_it_is_added_to() {
    let (sandbox, kept) = (Sandbox::with(&["llama"]), kept_json("tuning-1.json"));
    sandbox.write("store.json", kept.to_string());
    sandbox.dsc("tune llama --max-context 64 --prefill-chunk 1 --budget 0 --tuning store.json").succeeded();
    let store: Value = serde_json::from_slice(&sandbox.read("store.json")).unwrap();
    let (device, results) = kept["devices"].as_object().unwrap().iter().next().unwrap();
    assert_eq!((&store["devices"][device], store["devices"].as_object().unwrap().len()), (results, 2));
}
