//! Clients that wait, leave or do not read, and a server that is told to stop.

use serde_json::{Value, json};

use crate::server::{CHAT, MESSAGES, Server, TEXT, completion, ids, joined, question, signal, with};

/// A request that takes far longer than any test, so that it holds its slot until its client leaves.
fn endless(stream: bool) -> Value {
    with(&completion(&ids(0, 9), 1 << 20), json!({"stream": stream, "logprobs": 20}))
}

const ROOMY: &str = "llama --max-context 131072";

#[test]
fn a_full_queue_says_so_and_those_in_it_are_kept_alive() {
    let server = Server::start(&format!("{ROOMY} --max-batch 1 --max-queue 3 --keep-alive 0.001"));
    let mut running = server.begin(TEXT, &endless(true));
    running.next_event();
    let streaming = with(&question("Hi"), json!({"stream": true}));
    let mut pinged = server.begin(MESSAGES, &streaming);
    assert!(pinged.next_event().ends_with("event: ping\ndata: {\"type\":\"ping\"}\n\n"));
    let [commented, padded] = [&streaming, &question("Hi")].map(|request| server.begin(CHAT, request).accepted());

    let refused = server.post(CHAT, &question("Hi"));
    refused.refused(429, &["queue is full"]);
    assert!(refused.head.contains("retry-after: 1"));

    drop(running);
    assert!(pinged.rest().contains("message_stop"));
    let [commented, padded] = [commented.finish(), padded.finish()];
    assert!(commented.body.starts_with(": keep-alive\n\n") && commented.body.ends_with("data: [DONE]\n\n"));
    assert!(padded.body.starts_with('\n') && padded.json()["usage"]["completion_tokens"] == 12);
}

#[test]
fn the_queue_takes_a_burst_of_thousands_and_is_bounded_by_memory() {
    let server = Server::start("llama");
    let prompts: Vec<_> = (0..3000).map(|nth| ids(nth, 2)).collect();
    let burst = json!({"prompt": prompts, "max_tokens": 1, "ignore_eos": true});
    assert_eq!(server.post(TEXT, &burst).json()["usage"]["completion_tokens"], 3000);

    let server = Server::start(&format!("{ROOMY} --queue-memory 60000"));
    server.post(TEXT, &completion(&ids(0, 9000), 1)).refused(400, &["--queue-memory"]);
    let running = server.begin(TEXT, &endless(true)).accepted();
    server.post(CHAT, &question("Hi")).refused(429, &["queue is full"]);
    drop(running);
    server.await_metric(r#"replies_total{outcome="abandoned"}"#, 1.0);
    assert!((0..10_000).any(|_| server.post(CHAT, &question("Hi")).status == 200));
}

#[test]
fn a_client_that_leaves_frees_its_pages_and_its_place() {
    let server = Server::start(&format!("{ROOMY} --max-batch 2"));
    let calls = [true, false, true, false].map(|stream| server.begin(TEXT, &endless(stream)));
    server.await_metric("requests_waiting", 2.0);
    server.await_metric("requests_running", 2.0);
    drop(calls);
    server.await_all_pages_free();
    server.await_metric(r#"replies_total{outcome="abandoned"}"#, 4.0);
}

#[test]
fn a_client_that_does_not_read_holds_up_neither_others_nor_the_end() {
    let mut server = Server::start("v2-lite --max-queue 200");
    // Some 30 MB, which no socket holds.
    let chatty = json!({"stream": true, "logprobs": true, "top_logprobs": 20, "n": 200, "max_tokens": 100});
    let _deaf = server.begin(CHAT, &with(&question("Hi"), chatty)).accepted();
    server.post(CHAT, &question("Hi")).json();
    server.await_metric(r#"replies_total{outcome="finished"}"#, 201.0);
    signal(&server.process, libc::SIGTERM);
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn sigterm_lets_requests_finish_and_a_second_does_not() {
    let mut server = Server::start(&format!("{ROOMY} --max-batch 1"));
    let mut first = server.begin(TEXT, &endless(true));
    first.next_event();
    let queued = server.begin(TEXT, &with(&completion(&ids(1, 9), 200), json!({"stream": true}))).accepted();
    signal(&server.process, libc::SIGTERM);
    server.logged("stopping");
    drop(first);
    assert_eq!(joined(&queued.finish().events(), "/choices/0/finish_reason"), "length");
    assert!(server.process.wait().unwrap().success());

    let mut server = Server::start(ROOMY);
    let cut_off = server.begin(TEXT, &endless(true)).accepted();
    signal(&server.process, libc::SIGINT);
    server.logged("stopping");
    signal(&server.process, libc::SIGINT);
    assert!(server.process.wait().unwrap().success() && !cut_off.rest().contains("[DONE]"));
}

#[test]
fn weights_that_are_rewritten_under_a_server_give_no_reply_and_renamed_over_change_none() {
    let mut files = Vec::new();
    let servers =
        [(); 2].map(|()| Server::start_with("llama", |sandbox, _| files.push(sandbox.path("llama/model.safetensors"))));
    let [_, before] = servers.each_ref().map(|server| server.post(CHAT, &question("Hi")).json()["choices"].clone());
    let mut other = std::fs::read(&files[0]).unwrap();
    other[100_000..200_000].fill(0);

    std::fs::write(files[1].with_extension("new"), &other).unwrap();
    std::fs::rename(files[1].with_extension("new"), &files[1]).unwrap();
    assert_eq!(servers[1].post(CHAT, &question("Hi")).json()["choices"], before);

    std::fs::write(&files[0], &other).unwrap();
    // The files are looked at ten times a second at least.
    std::thread::sleep(std::time::Duration::from_millis(100));
    let refused = servers[0].post(CHAT, &question("Hi"));
    assert!(refused.body.contains("model.safetensors can no longer be read"), "{}", refused.body);
}
