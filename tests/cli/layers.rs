//! Tests `dsc run --layers-out`, which saves the residual stream after each layer.

use dsc_ir::Format;
use safetensors::SafeTensors;
use serde_json::Value;

use crate::sandbox::{SHORT, Sandbox};

/// The largest difference between the tensor `name` of two files, over the first rows, which both have.
fn difference(ours: &SafeTensors, theirs: &SafeTensors, name: &str) -> f64 {
    let [ours, theirs] = [ours, theirs].map(|file| file.tensor(name).unwrap());
    assert_eq!((ours.dtype(), &ours.shape()[1..]), (theirs.dtype(), &theirs.shape()[1..]), "{name}");
    let [ours, theirs] = [ours, theirs].map(|tensor| Format::F32.decode(tensor.data()));
    assert!(ours.iter().all(|number| number.is_finite()));
    ours.iter().zip(&theirs).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}

#[test]
fn every_layer_is_as_expected_however_the_steps_fall() {
    for case in ["v41-text", "v41-engram", "llama"] {
        let sandbox = Sandbox::with(&[case]);
        let facts: Value = serde_json::from_slice(&sandbox.read(&format!("{case}/case.json"))).unwrap();
        let (ids, tolerance) = (&facts["prompt_ids"], facts["tolerance"].as_f64().unwrap());
        let expected = sandbox.read(&format!("{case}/expected.safetensors"));
        let expected = SafeTensors::deserialize(&expected).unwrap();
        let mut names: Vec<_> = expected.names().into_iter().filter(|name| name.starts_with("layer.")).collect();
        names.sort();

        // An artifact plans for one row of logits, and skips rows where it can.
        sandbox.dsc(&format!("compile {case} --exact -o model.dsc")).succeeded();
        for model in [case.to_owned(), format!("{case} --prefill-chunk 7 --logits-out logits"), "model.dsc".to_owned()]
        {
            let run = format!(
                "run {model} --exact --prompt-ids {ids} --temperature 0 --max-tokens 4 --ignore-eos --json --layers-out layers"
            );
            let reply = sandbox.dsc(&run).json();
            assert_eq!(reply["token_ids"].as_array().unwrap()[..], facts["greedy_ids"].as_array().unwrap()[..4]);
            let layers = sandbox.read("layers");
            let layers = SafeTensors::deserialize(&layers).unwrap();
            assert_eq!(layers.len(), names.len());
            for name in &names {
                assert_eq!(layers.tensor(name).unwrap().shape()[0], ids.as_array().unwrap().len());
                let error = difference(&layers, &expected, name);
                assert!(error <= tolerance, "{model}: {name} is off by {error}");
            }
        }
        let logits = sandbox.read("logits");
        assert!(difference(&SafeTensors::deserialize(&logits).unwrap(), &expected, "logits") <= tolerance, "{case}");
    }
}

#[test]
fn layers_replace_nothing_but_layers() {
    let sandbox = Sandbox::with(&["llama"]);
    let run = |flags: &str| sandbox.dsc(&format!("run llama {SHORT} {flags}"));
    run("--logits-out logits --layers-out layers").succeeded();
    for file in ["llama/model.safetensors", "llama/expected.safetensors", "llama/config.json", "logits"] {
        let before = sandbox.read(file);
        run(&format!("--layers-out {file}")).failed(&[file, "not a file of layers"]);
        assert_eq!(sandbox.read(file), before);
    }
    run("--logits-out layers").failed(&["not a file of logits"]);
    run("--logits-out other --layers-out nowhere/layers").failed(&["nowhere/layers"]);
    assert_eq!(run("--logits-out both --layers-out llama/../both").said(&["the same file"]).status, Some(2));
    assert_eq!(sandbox.list(""), ["cache", "layers", "llama", "logits"]);
}
