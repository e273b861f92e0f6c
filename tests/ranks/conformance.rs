//! Compares the logits and greedy tokens of several ranks with those of an independent implementation, or of one rank.

use crate::cases::assert_close;
use crate::drafts::DRAFTING_CASES;
use crate::launcher::alone;
use crate::pictures::VISION;
use crate::sandbox::{Done, Sandbox};
use crate::simulator::equip;

#[test]
fn each_generation_conforms_on_cpu_ranks() {
    let _alone = alone();
    for (name, [tp, dp, ep]) in [
        ("v2-lite", [2, 1, 1]),
        ("v2-lite", [4, 2, 8]),
        ("v3-fp8", [2, 2, 4]),
        ("v41-text", [2, 2, 4]),
        // Five experts leave three ranks with none.
        ("v41-engram", [4, 2, 8]),
        ("v41-engram", [3, 1, 3]),
        ("v2", [1, 3, 3]),
        ("v32", [2, 1, 2]),
        ("v4", [2, 1, 1]),
        ("llama", [2, 1, 1]),
        ("qwen2", [2, 1, 1]),
        ("granite-moe", [2, 1, 1]),
        ("granite-moe", [2, 1, 2]),
    ] {
        let sandbox = Sandbox::with(&[name]);
        let flags = format!("--exact --prefill-chunk 16 --tp {tp} --dp {dp} --ep {ep}");
        sandbox.assert_conforms(name, 4, |reply| sandbox.ranks(tp * dp, &format!("run {name} {flags} {reply}")));
    }
}

#[test]
fn images_are_seen_on_cpu_ranks() {
    let _alone = alone();
    for (chat, [tp, dp, ep]) in [(1, [2, 1, 1]), (2, [2, 2, 4])] {
        let sandbox = Sandbox::with(&[VISION]);
        let flags = format!("--exact --max-context 128 --prefill-chunk 16 --tp {tp} --dp {dp} --ep {ep}");
        sandbox.assert_sees(chat, 4, |reply| sandbox.ranks(tp * dp, &format!("run {VISION} {flags} {reply}")));
    }
}

#[test]
fn gguf_files_conform_on_cpu_ranks() {
    let _alone = alone();
    for (name, [tp, dp, ep]) in [("v32", [2, 1, 1]), ("v41-engram", [2, 1, 2]), ("granite-moe", [2, 1, 1])] {
        let sandbox = Sandbox::with(&[name, "gguf"]);
        let flags = format!("--exact --prefill-chunk 16 --tp {tp} --dp {dp} --ep {ep}");
        sandbox
            .assert_conforms(name, 4, |reply| sandbox.ranks(tp * dp, &format!("run gguf/{name}.gguf {flags} {reply}")));
    }
}

#[test]
fn drafters_conform_on_cpu_ranks() {
    let _alone = alone();
    for ((name, guesses), [tp, dp, ep]) in DRAFTING_CASES.into_iter().zip([[2, 1, 1], [2, 1, 2]]) {
        let sandbox = Sandbox::with(&[name]);
        let flags = format!("--exact --max-context 128 --prefill-chunk 16 --tp {tp} --dp {dp} --ep {ep}");
        sandbox.assert_drafts_conform(name, [guesses, 14], |reply| {
            sandbox.ranks(tp * dp, &format!("run {name} {flags} {reply}"))
        });
    }
}

#[test]
fn processes_with_a_gpu_each_conform_from_an_artifact_and_without_nvrtc() {
    let (_alone, sandbox) = (alone(), Sandbox::with(&["v2-lite"]));
    let flags =
        "--exact --target cuda:sm_90 --max-context 128 --prefill-chunk 16 --all-logits --tp 2 --ep 2 --experts host";
    sandbox.simulate(&format!("compile v2-lite {flags}"), &[]).succeeded();
    sandbox.assert_conforms("v2-lite", 4, |reply| {
        let mut command = sandbox.launch(2, &format!("run v2-lite.dsc {reply}"));
        Done::of(equip(&mut command).env("DSC_CUDASIM", "2xsm_90").env("DSC_NVRTC", "absent"))
    });
    let crowded = Done::of(equip(&mut sandbox.launch(2, "run v2-lite.dsc --prompt-ids 5")));
    crowded.failed(&["2 ranks and 1 GPU", "--target cpu", "--tp 1 --dp 1"]);
}

#[test]
fn quantised_matrices_are_cut_along_both_axes() {
    let (_alone, sandbox) = (alone(), Sandbox::with(&[]));
    let sizes = "vocab_size = 256\nhidden_size = 128\nintermediate_size = 192\nnum_hidden_layers = 2\n\
                 num_attention_heads = 4\nnum_key_value_heads = 2\ntie_word_embeddings = true";
    sandbox.write("model.toml", format!("[architecture]\nmodel_type = 'llama'\n{sizes}"));
    for weights in ["q8", "q4"] {
        let flags = format!("--random-weights --weights {weights} --max-context 16");
        assert_eq!(sandbox.dsc(&format!("plan {flags} --tp 2 --json")).json()["replicated_bytes"], 0);
        let run = format!("run {flags} --exact --prompt-ids 5,100,200,255,0 --max-tokens 1 --logits-out");
        sandbox.dsc(&format!("{run} one")).succeeded();
        sandbox.ranks(2, &format!("{run} two --tp 2")).succeeded();
        assert_close(&sandbox.logits("two"), &sandbox.logits("one"), 1e-3, weights);
        assert_eq!(sandbox.ranks(2, &format!("check {flags} --tp 2 --json")).json()["passed"], true);
    }
}
