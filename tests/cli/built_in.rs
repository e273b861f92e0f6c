//! Tests definitions that start from a built-in one. The sandbox has no network.

use dsc_models::builtin;

use crate::sandbox::Sandbox;

#[test]
fn each_prints_as_a_model_toml_for_the_same_model() {
    let sandbox = Sandbox::with(&[]);
    for name in builtin::all().into_iter().map(|model| model.name) {
        sandbox.write("model.toml", sandbox.dsc(&format!("models {name}")).succeeded().stdout);
        let [printed, named] =
            ["model.toml", name].map(|it| sandbox.dsc(&format!("compile {it} --emit ir")).succeeded());
        assert!(printed.stdout == named.stdout && printed.stderr.is_empty(), "{name}: {}", printed.stderr);
    }
    let json = sandbox.dsc("models HuggingFaceTB/SmolLM2-135M-Instruct --json").json();
    assert_eq!(json["model_toml"], sandbox.dsc("models smollm2-135m").stdout);
    sandbox.dsc("models granite-3.1").failed(&["not a built-in model", "did you mean `granite-3.1-1b-a400m`?"]);
}

#[test]
fn a_source_that_names_one_needs_no_network() {
    let sandbox = Sandbox::with(&[]);
    let write = |model: &str| {
        let rest = "[architecture]\nnum_hidden_layers = 1\n[limits]\nprefill_chunk = 1";
        sandbox.write("model.toml", format!("[model]\n{model}\n{rest}"));
    };
    for source in ["smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", "hf.co/huggingfacetb/smollm2-135m-instruct"] {
        write(&format!("source = '{source}'"));
        // These are the embedding, the final norm and one layer, in BF16.
        assert_eq!(sandbox.dsc("plan model.toml --json").json()["weight_bytes"], 2 * (49152 * 576 + 576 + 3_540_096));
        assert_eq!(sandbox.dsc("compile model.toml").succeeded().stderr.matches("warning").count(), 0);
    }
    // A definition describes only the main branch.
    write("source = 'smollm2-135m'\nrevision = 'v2'");
    sandbox.dsc("plan model.toml").failed(&["config.json", "HF_HUB_OFFLINE"]);
}
