//! Tests what the commands do with drafting, and what they refuse.

use serde_json::{Value, json};

use crate::drafts::DRAFTING_CASES;
use crate::sandbox::{SHORT, Sandbox};

const SMALL: &str = "--max-context 128 --prefill-chunk 16 --threads 1";

/// The flags that ask for the greedy reply of `v3-mtp`, and that reply.
fn fitted(sandbox: &Sandbox) -> (String, Vec<Value>) {
    let case: Value = serde_json::from_slice(&sandbox.read("v3-mtp/case.json")).unwrap();
    let prompt = case["prompt_ids"].to_string().replace(['[', ']'], "");
    let flags = format!("{SMALL} --exact --temperature 0 --json --draft-tokens 3 --prompt-ids {prompt}");
    (flags, case["greedy_ids"].as_array().unwrap().clone())
}

#[test]
fn guesses_stop_at_the_token_limit_the_context_and_an_end_token() {
    let sandbox = Sandbox::with(&["v3-mtp"]);
    let (flags, greedy) = fitted(&sandbox);
    sandbox.dsc(&format!("compile v3-mtp {SMALL} --exact")).succeeded();
    // Left alone, the rounds accept 2, 0 and 3 guesses.
    let limited = sandbox.dsc(&format!("run v3-mtp.dsc {flags} --max-tokens 7"));
    let limited = limited.said(&["guesses: 3 of 6 accepted, 2.00 tokens a step"]).json();
    assert_eq!(limited["draft"], json!({"proposed": [3, 2, 1], "accepted": [2, 0, 1]}));
    let full = sandbox.dsc(&format!("run v3-mtp.dsc {}", flags.replace("128", "74"))).json();
    for reply in [limited, full] {
        assert_eq!((&reply["token_ids"], &reply["finish_reason"]), (&json!(greedy[..7]), &json!("length")));
    }
    sandbox.edit_json("v3-mtp/generation_config.json", |config| config["eos_token_id"] = greedy[6].clone());
    let ended = sandbox.dsc(&format!("run v3-mtp.dsc {flags}")).json();
    assert_eq!((&ended["token_ids"], &ended["draft"]["proposed"][2]), (&json!(greedy[..6]), &json!(1)));
}

#[test]
fn a_checkpoint_without_a_whole_drafter_is_refused_only_if_that_is_asked_for() {
    let sandbox = Sandbox::with(&["v3-mtp", "llama"]);
    let run = |flags: &str| sandbox.dsc(&format!("run v3-mtp {SMALL} {SHORT} {flags}"));
    let expected = run("").json()["token_ids"].take();
    sandbox.edit_tensors("v3-mtp", |all| all.retain(|name, _| !name.ends_with("hnorm.weight")));
    run("--draft native").failed(&["hnorm.weight"]);
    assert_eq!(run("").said(&["leaving the checkpoint's drafter out", "hnorm.weight"]).json()["token_ids"], expected);

    // The configuration still has `num_nextn_predict_layers`.
    sandbox.edit_tensors("v3-mtp", |all| all.retain(|name, _| !name.starts_with("model.layers.3.")));
    run("--draft native").failed(&["no drafter", "eh_proj.weight", "--draft lookup"]);
    sandbox.dsc("plan v3-mtp --draft native").failed(&["no drafter", "eh_proj.weight"]);
    run("--draft-logits-out out").said(&["needs a drafter that has logits"]);
    let looked_up = run("--draft-tokens 2");
    assert!(!looked_up.stderr.contains("warning"), "{}", looked_up.stderr);
    assert_eq!(looked_up.json()["token_ids"], expected);
    sandbox.dsc("plan llama --draft native").failed(&["llama has no drafter", "family"]);
}

#[test]
fn a_draft_model_needs_the_same_vocabulary() {
    let sandbox = Sandbox::with(&["llama", "v3-mtp"]);
    sandbox.copy("llama", "twin");
    let run = |flags: &str| sandbox.dsc(&format!("run llama {SMALL} {SHORT} {flags}"));
    let reply = run("--draft-model twin --draft-tokens 2").json();
    assert_eq!((&reply["token_ids"], &reply["draft"]["proposed"][0]), (&run("").json()["token_ids"], &json!(2)));
    assert!(sandbox.dsc("plan llama --draft-model twin --json").json()["draft_model_bytes"].as_u64() > Some(0));
    run("--draft-model v3-mtp").failed(&["another vocabulary", "is another token"]);
    run("--draft-model smollm2-135m").failed(&["another vocabulary", "49152 tokens, not 384"]);
    run("--draft-model twin --draft lookup").failed(&["cannot be used with --draft lookup"]);
    for count in [0, 9] {
        assert_eq!(run(&format!("--draft-tokens {count}")).said(&["from 1 to 8"]).status, Some(2));
    }
}

#[test]
fn an_artifact_drafts_only_as_far_as_it_was_compiled_to() {
    let sandbox = Sandbox::with(&["v3-mtp"]);
    let run = |flags: &str| sandbox.dsc(&format!("run v3-mtp.dsc {SHORT} {flags}"));
    sandbox.dsc(&format!("compile v3-mtp {SMALL} --draft none")).succeeded();
    assert_eq!(run("").json()["draft"], json!({"proposed": [], "accepted": []}));
    run("--draft-tokens 2").failed(&["--draft-tokens 2 conflicts", "--draft none"]);
    sandbox.dsc("compile v3-mtp.dsc --draft lookup -o v3-mtp.dsc").succeeded();
    assert_eq!(run("--draft-tokens 2").json()["draft"]["proposed"][0], 0);
    run("--draft native").failed(&["--draft native conflicts", "no drafter"]);
    sandbox.dsc("compile v3-mtp.dsc --draft native -o other.dsc").failed(&["no drafter"]);
}

#[test]
fn a_drafter_is_planned_explained_and_checked() {
    for ((name, _), kind) in DRAFTING_CASES.into_iter().zip(["MTP", "DSpark"]) {
        let sandbox = Sandbox::with(&[name]);
        let [with, without] =
            ["auto", "lookup"].map(|it| sandbox.dsc(&format!("plan {name} {SMALL} --draft {it} --json")).json());
        let bytes = |plan: &Value, key: &str| plan[key].as_u64().unwrap();
        assert_eq!((&with["drafter"], &without["drafter"]), (&json!(kind), &Value::Null));
        assert_eq!(bytes(&with, "drafter_bytes"), bytes(&with, "total_bytes") - bytes(&without, "total_bytes"));
        assert!(bytes(&with, "weight_bytes") > bytes(&without, "weight_bytes"));
        assert!(sandbox.dsc(&format!("plan {name} {SMALL}")).succeeded().stdout.contains("of which the drafter"));

        let text = sandbox.dsc(&format!("compile {name} {SMALL} --emit ir")).succeeded().stdout;
        let program: dsc_ir::Program = text.parse().unwrap();
        assert!(program.drafter.is_some() && program.to_string() == text);
        sandbox.dsc(&format!("explain {name} {SMALL}")).succeeded();
        assert!(String::from_utf8(sandbox.read("report.html")).unwrap().contains(r#""entry":"draft""#));
        // The check fails unless it has compared every kernel.
        for how in ["", "--repeat 2"] {
            assert_eq!(sandbox.dsc(&format!("check {name} {SMALL} --max-batch 2 {how} --json")).json()["passed"], true);
        }
    }
}

#[test]
fn a_drafter_is_left_out_where_only_the_model_fits() {
    let sandbox = Sandbox::with(&["v3-mtp"]);
    let plan = |flags: &str| sandbox.dsc(&format!("plan v3-mtp {SMALL} --experts device --json {flags}"));
    let [whole, alone] = ["auto", "lookup"].map(|it| plan(&format!("--target cuda:sm_90 --draft {it}")).json());
    let between = whole["total_bytes"].as_f64().unwrap().midpoint(alone["total_bytes"].as_f64().unwrap());
    // An eighth of a small GPU is kept back.
    let fit = format!("--target cuda:sm_90 --weights native --fit 1x{}MB", between * 8.0 / 7.0 / 1e6);
    assert_eq!(plan(&fit).json()["recommended"]["has_drafter"], false);
    assert_eq!(plan(&format!("{fit} --draft native")).json()["fits"], false);
}

#[test]
fn bench_drafts_only_if_asked_to() {
    let sandbox = Sandbox::with(&["v3-mtp"]);
    let bench = |flags: &str| {
        sandbox.dsc(&format!("bench v3-mtp {SMALL} --prompt-tokens 0 --gen-tokens 12 --repeat 1 --json {flags}"))
    };
    assert_eq!(bench("").json()["draft"], Value::Null);
    let round = bench("--draft-tokens 2").json()["draft"].take();
    assert!(round["proposed"].as_f64() > Some(1.0) && round["draft_seconds"].as_f64() > Some(0.0), "{round}");
}

#[test]
fn quantising_a_drafter_reuses_the_file_of_the_model() {
    let sandbox = Sandbox::with(&["v3-mtp"]);
    let run = |flags: &str| sandbox.dsc(&format!("run v3-mtp {SMALL} {SHORT} --weights q8 {flags}")).json();
    let files = || sandbox.list("cache/weights").iter().filter(|name| name.ends_with(".safetensors")).count();
    let (plain, before) = (run("--draft none"), files());
    let drafted = run("--draft native --draft-tokens 2");
    assert_eq!((&drafted["token_ids"], &drafted["draft"]["proposed"][0]), (&plain["token_ids"], &json!(2)));
    assert_eq!([before, files()], [1, 2]);
}

#[test]
fn a_drafter_is_tuned() {
    let (sandbox, model) = (Sandbox::with(&["v3-mtp"]), "v3-mtp --max-context 32 --prefill-chunk 2 --threads 1");
    let plan = sandbox.dsc(&format!("plan {model}")).succeeded().stdout;
    let kernel = plan.split_whitespace().find(|word| word.starts_with("mtp_input")).unwrap();
    let report = sandbox.dsc(&format!("tune {model} --depth 4 --budget 1000 --kernel {kernel} --json")).json();
    assert!(report["phases"][0]["phase"] == "draft" && report["candidates"].as_u64() > Some(0), "{report}");
}
