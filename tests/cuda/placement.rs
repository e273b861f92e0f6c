//! Tests models that are spread over GPUs and their host, by caching experts or by splitting layers.

use dsc::settings::{Count, Device, Draft, ExpertPlacement, WeightFormat};
use dsc::{Options, Settings, Workload};
use dsc_driver::{Model, load};
use dsc_runtime::{PoolStatistics, Segment};

use crate::gguf::file::Gguf;
use crate::sandbox::{SHORT, Sandbox};
use crate::simulator::{isolated, isolated_with};

const EXACT: &str = "--exact --target cuda --max-context 320 --prefill-chunk 16 --draft none";
const TWO: (&str, &str) = ("DSC_CUDASIM", "2xsm_90");

#[test]
fn any_share_of_the_experts_may_be_cached() {
    for case in ["v2-lite", "v41-engram"] {
        let sandbox = Sandbox::with(&[case]);
        sandbox.simulate(&format!("compile {case} {EXACT} --all-logits --experts host"), &[]).succeeded();
        for (size, said) in [("0", "(0%)"), ("0.4", "fixed for this run"), ("1", "(100%)")] {
            let run = |reply: &str| sandbox.simulate(&format!("run {case}.dsc --expert-cache {size} {reply}"), &[]);
            sandbox.assert_conforms(case, 3, |reply| run(reply).said(&["experts are on the host", said]));
        }
        assert_eq!(
            sandbox.dsc("cache list --json").json()["entries"].to_string().matches("uses of experts").count(),
            1
        );
    }
}

#[test]
fn layers_may_be_split_between_the_host_and_two_gpus() {
    for (case, split) in [("v2-lite", "1,1,1"), ("v41-engram", "2,2,2")] {
        let (sandbox, flags) = (Sandbox::with(&[case]), format!("{case} {EXACT} --split {split} --expert-cache 0.4"));
        sandbox.assert_conforms(case, 3, |reply| sandbox.simulate(&format!("run {flags} {reply}"), &[TWO]));
        sandbox.simulate(&format!("run {flags} {SHORT}"), &[]).failed(&["split over 2 GPUs", "has 1"]);
    }
}

#[test]
fn an_artifact_with_experts_on_the_host_can_be_made_anew_for_any_host() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let flags = "--target cuda --weights q4 --experts host --max-context 64 --prefill-chunk 16 --draft none";
    sandbox.simulate(&format!("compile v2-lite {flags} -o usual.dsc"), &[]).succeeded();
    sandbox.simulate("compile usual.dsc --isa portable -o renewed.dsc", &[]).succeeded();
    // Only the definition of another format version is read, so the number alone makes the file an old one.
    let mut old = sandbox.read("usual.dsc");
    old[8..12].copy_from_slice(&1_u32.to_le_bytes());
    sandbox.write("old.dsc", old);
    let tokens = |model: &str| {
        sandbox.simulate(&format!("run {model} {SHORT} --isa portable"), &[]).succeeded().json()["token_ids"].take()
    };
    let expected = tokens(&format!("v2-lite {flags}"));
    assert_eq!([tokens("renewed.dsc"), tokens("old.dsc")], [expected.clone(), expected]);
}

/// The bits of the logits for a prompt in steps of `chunk`, and what the cache has done by then.
fn logits(
    sandbox: &Sandbox,
    (name, weights, longest): (&str, WeightFormat, usize),
    cache: &str,
    chunk: usize,
) -> (Vec<u32>, PoolStatistics) {
    let settings = Settings {
        device: Some(Device::Cuda(Vec::new())),
        weights: Some(weights),
        experts: Some(ExpertPlacement::Host),
        expert_cache: Some(cache.parse().unwrap()),
        // Streaming and the mover then have to find experts on disk too.
        resident_experts: "0.6".parse().ok().filter(|_| name == "v2-lite"),
        max_context: Count::try_from(64).ok(),
        prefill_chunk: Count::try_from(longest).ok(),
        draft: Some(Draft::None),
        ..Settings::default()
    };
    let model = Model::open(sandbox.path(name), Options { settings, all_logits: true, ..Options::default() }).unwrap();
    let mut session = load::start(&model).unwrap().session;
    let (sequence, prompt) = (session.open().unwrap(), Vec::from_iter((0..32).map(|nth| 20 + nth * nth % 97)));
    let mut bits = Vec::new();
    for tokens in prompt.chunks(chunk) {
        let logits = session.step(&[Segment { sequence, tokens, outputs: tokens.len() }]).unwrap();
        bits.extend(logits.iter().map(|logit| logit.to_bits()));
    }
    (bits, session.expert_statistics().cached.unwrap())
}

#[test]
fn quantised_experts_give_the_same_bits_wherever_they_run() {
    isolated("placement::quantised_experts_give_the_same_bits_wherever_they_run", || {
        let sandbox = Sandbox::with(&["v2-lite", "granite-moe", "v41-text"]);
        // SAFETY: this process runs only this test, which has started no thread yet.
        unsafe { std::env::set_var("DSC_CACHE_DIR", sandbox.path("cache")) };
        sandbox.write("experts.gguf", Gguf::with_experts_of_every_encoding().bytes());
        for model in [
            ("v2-lite", WeightFormat::Q4, 32),
            ("granite-moe", WeightFormat::Q8, 1),
            ("v41-text", WeightFormat::Native, 1),
            ("experts.gguf", WeightFormat::Native, 1),
        ] {
            // The first run has no counts to start from, so its cache has the most to change.
            let [(changing, moved), (on_host, _), (on_gpu, all)] =
                ["0.4", "0", "1"].map(|cache| logits(&sandbox, model, cache, 1));
            assert!(changing == on_host && on_gpu == on_host, "{model:?}");
            assert!(moved.moved_bytes > 0 && (1..moved.choices).contains(&moved.hits), "{model:?}: {moved:?}");
            assert_eq!(all.hits, all.choices);
            if model.2 > 1 {
                let (streamed, moved) = logits(&sandbox, model, "0", model.2);
                assert!(streamed == on_host && moved.moved_bytes > 0, "{moved:?}");
                assert!(logits(&sandbox, model, "0.7", 16).0 == on_host);
            }
        }
    });
}

#[test]
fn a_small_gpu_gets_what_fits_with_no_flags_and_a_cache_that_does_not_is_refused() {
    let sandbox = Sandbox::with(&["v2-lite"]);
    let model = "v2-lite --target cuda --exact --max-context 64 --prefill-chunk 1 --draft none";
    let total = |flags: &str| {
        sandbox.simulate(&format!("plan {model} {flags} --json"), &[]).json()["total_bytes"].as_u64().unwrap()
    };
    let (whole, dense) = (total(""), total("--experts host"));
    let run = |flags: &str, memory: u64| {
        sandbox.simulate(&format!("run {model} {SHORT} {flags}"), &[("DSC_CUDASIM_MEMORY", &memory.to_string())])
    };
    let expected = sandbox.tokens("v2-lite --exact");
    assert_eq!(run("", dense.midpoint(whole)).said(&["experts are on the host"]).json()["token_ids"], expected);
    assert_eq!(run("", dense - 20_000).said(&["layers are on the host"]).json()["token_ids"], expected);
    assert_eq!(run("", whole + 1000).said(&["experts are on the host"]).json()["token_ids"], expected);
    run("--experts device", dense).failed(&["too large"]);

    let refusal = run("--experts host --expert-cache 1", dense.midpoint(whole));
    let advice =
        refusal.stderr.split_once("help: ").and_then(|(_, help)| help.split_once(" is the largest")).unwrap().0;
    run(&format!("--experts host {advice}"), dense.midpoint(whole)).succeeded();
}

#[test]
fn a_server_is_placed_as_a_run_is() {
    isolated_with(&[("DSC_CUDASIM_MEMORY", "2400000")], "placement::a_server_is_placed_as_a_run_is", || {
        let sandbox = Sandbox::with(&["v2-lite"]);
        // SAFETY: this process runs only this test, which has started no thread yet.
        unsafe { std::env::set_var("DSC_CACHE_DIR", sandbox.path("cache")) };
        let [run, server] = [Workload::Interactive, Workload::Server { cache_tokens: None }].map(|workload| {
            let one = Count::try_from(1).ok();
            let settings =
                Settings { prefill_chunk: one, max_batch: one, draft: Some(Draft::None), ..Settings::default() };
            let model = Model::open(sandbox.path("v2-lite"), Options { settings, workload, ..Options::default() });
            load::start(&model.unwrap()).unwrap().compiled.definition().split()
        });
        assert!(run.is_some() && run == server, "{run:?} and {server:?}");
    });
}
