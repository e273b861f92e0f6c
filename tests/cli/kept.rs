//! Files that a release has written, and that every later one has to open. They are never made anew.

use std::fs;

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
fn a_bundle_of_another_version_keeps_its_weights() {
    let sandbox = Sandbox::with(&["llama"]);
    sandbox.dsc("compile llama --weights q4 --max-context 16 --bundle -o old.dsc").succeeded();
    let expected = sandbox.tokens("old.dsc");
    sandbox.write("old.dsc", outdated(sandbox.read("old.dsc")));
    fs::remove_dir_all(sandbox.path("llama")).unwrap();
    assert_eq!(sandbox.tokens("old.dsc"), expected);
    sandbox.dsc("compile old.dsc -o old.dsc").failed(&["only copy of its weights"]);
    sandbox.dsc("compile old.dsc --bundle -o old.dsc").succeeded();
    assert_eq!(sandbox.tokens("old.dsc"), expected);
}
