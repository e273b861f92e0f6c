//! Tests that files which a release has written still open. Those files are never regenerated.

use std::fs;

use dsc::settings::WeightFormat;
use dsc::{Isa, Options, Settings, TuningStore};
use dsc_driver::compile::plan;
use dsc_driver::{Definition, Model};
use dsc_passes::Tuning;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, data};

#[test]
fn an_artifact_of_version_1_runs_from_its_definition() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.write("old.dsc", fs::read(data("kept/llama-1.dsc")).unwrap());
    sandbox.assert_conforms("llama", 8, |reply| sandbox.dsc(&format!("run old.dsc --checkpoint llama {reply}")));
    sandbox.dsc("check old.dsc --checkpoint llama").succeeded();
    sandbox.dsc("compile old.dsc -o new.dsc").succeeded().said(&["old.dsc has format version 1"]);
    let plan = sandbox.dsc("plan new.dsc --json");
    assert_eq!(plan.stderr, "");
    assert_eq!(plan.json()["max_context"], 256);
}

#[test]
fn a_tuned_bundle_of_version_1_keeps_its_quantised_weights() {
    let sandbox = Sandbox::with(&[]);
    sandbox.write("old.dsc", fs::read(data("kept/bundle-1.dsc")).unwrap());
    // The miniature Llama said this in q4, from its checkpoint.
    let expected = json!([194, 249, 223, 127, 369, 249]);
    for isa in Isa::supported() {
        assert_eq!(sandbox.tokens(&format!("old.dsc --isa {isa}")), expected, "{isa}");
    }
    sandbox.dsc("compile old.dsc -o old.dsc").failed(&["only copy of its weights"]);
    sandbox.dsc("compile old.dsc --bundle -o old.dsc").succeeded();
    assert_eq!(sandbox.tokens("old.dsc"), expected);
}

fn kept_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(data("kept").join(name)).unwrap()).unwrap()
}

/// The stored definition spells the values that the kept artifacts do not.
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

/// A key is a hash of the IR's text, so it is lost if that text changes.
#[test]
fn the_keys_of_version_1_still_name_what_they_were_measured_for() {
    for (case, weights) in [("v2-lite", WeightFormat::Q8), ("v41-engram", WeightFormat::Q4)] {
        let store = kept_json(&format!("tuning-{case}-{weights}-1.json"));
        let results = store["devices"].as_object().unwrap().values().next().unwrap();
        let winners: Tuning = serde_json::from_value(results["winners"].clone()).unwrap();

        let [max_context, prefill_chunk] = ["256", "64"].map(|count| count.parse().ok());
        let device = "cpu".parse().ok();
        // These were measured for plans that are free to choose a form of attention.
        let (weights_format, invariant) = (Some(weights), Some(false));
        let settings =
            Settings { device, weights: weights_format, invariant, max_context, prefill_chunk, ..Settings::default() };
        // A model that sees has another router, and the release ran none.
        let settings = Settings { vision: Some(false), ..settings };
        let options = Options { settings, isa: Some(Isa::Portable), tuning: TuningStore::None, ..Options::default() };
        let definition = Model::open(data(case), options).unwrap().define().unwrap();
        let [untuned, tuned] = [Tuning::NONE, &winners].map(|tuning| {
            let planned = plan(&definition.program(), definition.compile_options().tuned(tuning)).unwrap();
            let calls = planned.plans.iter().flat_map(|plan| &plan.launches).flatten();
            calls.map(|call| [&call.keys.block, &call.keys.kernel].map(|key| key.to_string())).collect::<Vec<_>>()
        });
        for key in results["tried"].as_object().unwrap().keys() {
            assert!(untuned.iter().chain(&tuned).flatten().any(|known| known == key), "{case} has no {key}");
        }
        assert!(!winners.forms.is_empty());
        for key in winners.forms.keys() {
            let [before, after] =
                [&untuned, &tuned].map(|calls| calls.iter().filter(|[block, _]| block == key).collect::<Vec<_>>());
            assert_ne!(before, after, "the form of {key} is not taken");
        }
    }
}
