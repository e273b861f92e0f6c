//! A crowd of mixed requests leaves nothing behind.

use std::{fs, thread};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::server::{CHAT, MESSAGES, RESPONSES, Server, TEXT, question, with};

const CLIENTS: usize = 32;
const ROUNDS: usize = 4;
const REQUESTS_PER_ROUND: usize = 500;
/// The growth that is put down to the allocator. A leak of 3 kB for each request would exceed it.
const MAX_GROWTH_KB: usize = 4096;

/// Sends the request with this `number`. Of every ten, one is malformed and two are dropped in mid-stream.
fn request(server: &Server, number: usize) {
    let mut random = ChaCha8Rng::seed_from_u64(number as u64);
    let topic = format!("Topic {}. ", random.random_range(0..4)).repeat(random.random_range(1..12));
    let (text, tokens) = (format!("{topic}{number}"), random.random_range(1..30));
    let path = [CHAT, TEXT, MESSAGES, RESPONSES][random.random_range(0..4)];
    let mut body = with(&question(&text), json!({"max_tokens": tokens, "max_output_tokens": tokens, "temperature": 1}));
    body[if path == RESPONSES { "input" } else { "prompt" }] = text.into();
    match number % 10 {
        0 => {
            let spoiled = with(&body, json!({"temperature": "hot"})).to_string();
            let sent = &spoiled.as_bytes()[..if random.random() { spoiled.len() } else { 30 }];
            server.send(&format!("POST {path}"), "", sent).finish().refused(400, &[]);
        }
        1 | 2 => {
            let long = json!({"stream": true, "max_tokens": 1000, "max_output_tokens": 1000});
            let mut call = server.begin(path, &with(&body, long));
            assert!(call.next_event().starts_with("HTTP/1.0 200"));
            (0..random.random_range(0..6)).for_each(|_| drop(call.next_event()));
        }
        3..6 => {
            let events = server.post(path, &with(&body, json!({"stream": true}))).events();
            assert!(events.last().is_some_and(|last| last["error"].is_null() && last["response"]["error"].is_null()));
        }
        6 => drop(server.post(path, &with(&body, json!({"response_format": {"type": "json_object"}}))).json()),
        _ => drop(server.post(path, &body).json()),
    }
}

fn resident_kb(server: &Server) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse().ok()).unwrap()
}

#[test]
fn two_thousand_mixed_requests_leave_every_page_free_and_memory_flat() {
    let server = &Server::start("v41-engram --cache-tokens 1024");
    let run = |round| {
        let numbers = round * REQUESTS_PER_ROUND..(round + 1) * REQUESTS_PER_ROUND;
        thread::scope(|scope| {
            for client in 0..CLIENTS {
                let own = numbers.clone().skip(client).step_by(CLIENTS);
                scope.spawn(move || own.for_each(|number| request(server, number)));
            }
        });
        server.await_all_pages_free();
        resident_kb(server)
    };
    let resident: Vec<usize> = (0..ROUNDS).map(run).collect();
    println!("resident kB after each round: {resident:?}");
    assert!(resident[ROUNDS - 1] <= resident[0] + MAX_GROWTH_KB, "{resident:?}");
    let metrics = server.get("/metrics").body;
    assert!(!metrics.contains("status=\"5") && metrics.contains("status=\"400\"} 200\n"), "{metrics}");
    assert!(server.metric(r#"replies_total{outcome="failed"}"#) == 0.0 && server.metric("cached_tokens_total") > 0.0);
    assert!(server.metric(r#"replies_total{outcome="abandoned"}"#) > 0.0);
}
