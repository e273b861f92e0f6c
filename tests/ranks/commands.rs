//! Tests the commands other than `run` on several ranks.

use serde_json::Value;

use crate::cases::assert_close;
use crate::launcher::alone;
use crate::sandbox::{Done, Sandbox};
use crate::server::{Server, TEXT, completion, ids, signal};

const LAYOUT: &str = "--tp 2 --dp 2 --ep 4";

#[test]
fn only_the_first_rank_prints() {
    let (_alone, sandbox) = (alone(), Sandbox::with(&["v2-lite"]));
    let flags = format!("v2-lite {LAYOUT} --max-context 256 --prefill-chunk 40 --json");
    let bench =
        sandbox.ranks(4, &format!("bench {flags} --batch 2 --prompt-tokens 50 --gen-tokens 2 --repeat 1")).json();
    assert!(bench["ranks"] == 4 && bench["decode_tokens_per_s"].as_f64() > Some(0.0), "{bench}");
    let check = sandbox.ranks(4, &format!("check {flags}")).json();
    let kernels = check["kernels"].as_array().unwrap();
    assert!(kernels.iter().any(|report| report["kernel"].as_str().unwrap().contains("_grouped_")), "{check}");
    assert_eq!(sandbox.ranks(4, &format!("plan {flags}")).json()["layout"]["ep"], 4);
    assert_eq!(sandbox.ranks(4, "run --no-such-flag").stderr.matches("unexpected argument").count(), 1);
    let apart = Done::of(sandbox.launch(2, "--version").env("DSC_ALONE", "1")).succeeded();
    assert_eq!(apart.stdout.lines().count(), 2, "{}", apart.stdout);
}

#[test]
fn a_server_fills_both_groups_and_finds_prefixes_in_either() {
    let _alone = alone();
    let flags = "v41-text --exact --max-context 512 --prefill-chunk 64 --max-batch 1";
    let requests = [1, 2].map(|seed| completion(&ids(seed, 200), 12));
    let scores = |reply: &Value| -> Vec<f64> {
        serde_json::from_value(reply["choices"][0]["logprobs"]["token_logprobs"].clone()).unwrap()
    };
    let single = Server::start(flags);
    let expected = requests.each_ref().map(|request| scores(&single.post(TEXT, request).json()));

    let sandbox = Sandbox::with(&["v41-text"]);
    let mut server =
        Server::spawn(&mut sandbox.launch(4, &format!("serve --port 0 --cache-tokens 512 {flags} {LAYOUT}")), sandbox);
    assert!(server.greeting.contains("2 requests at a time"), "{}", server.greeting);
    // The first keeps its group's only slot, so the second has to take the other group.
    let long = crate::server::with(&completion(&ids(1, 200), 300), serde_json::json!({"stream": true}));
    let occupant = server.begin(TEXT, &long).accepted();
    assert_close(&scores(&server.post(TEXT, &requests[1]).json()), &expected[1], 1e-3, "beside another");
    server.await_metric("requests_running", 1.0);
    drop(occupant);
    server.await_all_pages_free();
    for (request, expected) in requests.iter().zip(&expected) {
        let reply = server.post(TEXT, request).json();
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 192);
        assert_close(&scores(&reply), expected, 1e-3, "after a hit");
    }
    // A group's cache holds only one of these, though no two of them run at once.
    let cached = [3, 4, 3, 4].map(|seed| {
        server.post(TEXT, &completion(&ids(seed, 400), 1)).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            .take()
    });
    assert_eq!(cached, [0, 0, 384, 384]);
    // Killing the launcher would leave its ranks to find out for themselves.
    signal(&server.process, libc::SIGTERM);
    server.process.wait().unwrap();
}

#[test]
fn both_groups_draft_and_the_metrics_count_their_guesses() {
    let _alone = alone();
    // These are the guesses that stand in the first 12 tokens of each case.
    for (name, guesses, accepted) in [("v3-mtp", 3, 6.0), ("v41-dspark", 5, 8.0)] {
        let sandbox = Sandbox::with(&[name]);
        let case: Value = serde_json::from_slice(&sandbox.read(&format!("{name}/case.json"))).unwrap();
        let flags = format!("--exact --max-context 128 --prefill-chunk 16 --max-batch 1 --draft-tokens {guesses}");
        let server =
            Server::spawn(&mut sandbox.launch(2, &format!("serve {name} --port 0 {flags} --dp 2 --ep 2")), sandbox);
        let both = serde_json::json!({"prompt": [case["prompt_ids"], case["prompt_ids"]]});
        server.post(TEXT, &crate::server::with(&completion(&[], 12), both)).json();
        server.await_metric("draft_tokens_accepted_total", 2.0 * accepted);
        assert!(server.metric("draft_tokens_proposed_total") > 2.0 * accepted);
    }
}
