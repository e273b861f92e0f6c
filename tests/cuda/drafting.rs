//! Compares the drafts of checkpoints' drafters with those of other implementations.

use crate::drafts::DRAFTING_CASES;
use crate::sandbox::{SHORT, Sandbox};

/// Asserts that the drafts of a case are as expected. The longest go through the whole reply, and shorter ones through
/// its start.
fn conforms((name, length): (&str, usize)) {
    let sandbox = Sandbox::with(&[name]);
    sandbox
        .simulate(&format!("compile {name} --exact --target cuda --max-context 128 --prefill-chunk 16"), &[])
        .succeeded();
    for guesses in 1..=length {
        let tokens = if guesses == length { 48 } else { 12 };
        sandbox.assert_drafts_conform(name, [guesses, tokens], |reply| {
            sandbox.simulate(&format!("run {name}.dsc {reply}"), &[])
        });
    }
}

#[test]
fn mtp_conforms() {
    conforms(DRAFTING_CASES[0]);
}

#[test]
fn dspark_conforms() {
    conforms(DRAFTING_CASES[1]);
}

#[test]
fn a_gpu_with_no_room_for_the_drafter_runs_without_it() {
    let (sandbox, model) = (Sandbox::with(&["v3-mtp"]), "v3-mtp --target cuda --max-context 16384 --prefill-chunk 2");
    let plan = sandbox.simulate(&format!("plan {model} --json"), &[]).json();
    let memory = (plan["total_bytes"].as_u64().unwrap() - plan["drafter_bytes"].as_u64().unwrap() / 2).to_string();
    let run = sandbox.simulate(&format!("run {model} {SHORT}"), &[("DSC_CUDASIM_MEMORY", &memory)]);
    run.said(&["leaving the checkpoint's drafter out, as memory is short"]).succeeded();
}
