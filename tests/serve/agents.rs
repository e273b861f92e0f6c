//! What coding agents send, and wait for.

use serde_json::{Value, json};

use crate::server::{CHAT, MESSAGES, Server, TEXT, completion, ids, question, with};

#[test]
fn odd_tools_and_results_do_not_end_a_conversation() {
    let server = Server::start("v41-text --no-vision --max-context 4096");
    let tools = ["image_generation", "tool_search", "local_shell"].map(|kind| json!({"type": kind}));
    server.post("/v1/responses", &json!({"input": "Hi", "tools": tools, "max_output_tokens": 1})).json();

    let call = json!({"type": "tool_use", "id": "a", "name": "read", "input": {}});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": {}}]});
    let turns = [("user", json!("Hi")), ("assistant", json!([call])), ("user", json!([result]))];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    server.post(MESSAGES, &json!({"messages": messages, "max_tokens": 1})).json();

    let joint = json!({"name": "f", "strict": true, "parameters": {"anyOf": [{"required": ["city"]}]}});
    let request = with(&question("Hi"), json!({"tools": [{"type": "function", "function": joint}]}));
    server.post(CHAT, &request).refused(400, &["anyOf"]);

    let length =
        |more: Value| server.post(CHAT, &with(&question("Hi"), more)).json()["usage"]["prompt_tokens"].as_u64();
    let plain = length(json!({"reasoning_effort": "none"}));
    assert_eq!(length(json!({"reasoning": {"effort": "none"}})), plain);
    assert_eq!(length(json!({"chat_template_kwargs": {"reasoning_effort": "none"}})), plain);
    assert_ne!(length(json!({})), plain);
}

#[test]
fn a_response_that_waits_is_kept_alive_by_events() {
    let server = Server::start("llama --max-context 131072 --max-batch 1 --keep-alive 0.001");
    let mut running = server.begin(TEXT, &with(&completion(&ids(0, 9), 1 << 20), json!({"stream": true})));
    running.next_event();
    let mut waiting = server.begin("/v1/responses", &json!({"input": "Hi", "max_output_tokens": 2, "stream": true}));
    assert!(waiting.next_event().contains("event: response.created"));
    assert!(waiting.next_event().contains("event: response.in_progress"));
    drop(running);
    assert!(!waiting.rest().contains("event: response.created"));
}

#[test]
fn a_keep_alive_repeats_all_that_has_been_streamed_and_the_role_waits_for_a_token() {
    let server = Server::start("llama --max-context 8192 --keep-alive 0.001");
    let mut chat = server.begin(CHAT, &with(&question(&"~".repeat(2000)), json!({"stream": true})));
    assert!(chat.next_event().contains("\"role\"") && server.metric("generated_tokens_total") > 0.0);

    let request = json!({"input": "Hi", "max_output_tokens": 8000, "stream": true, "ignore_eos": true, "seed": 1});
    let mut call = server.begin("/v1/responses", &request);
    let (mut text, mut prompt) = (String::new(), None);
    loop {
        let event: Value = serde_json::from_str(call.next_event().rsplit_once("data: ").unwrap().1.trim()).unwrap();
        text += event["delta"].as_str().unwrap_or_default();
        if event["type"] == "response.in_progress" && !text.is_empty() {
            return assert_eq!(event["response"]["output"][0]["content"][0]["text"], text);
        }
        // Steps that compute a long prompt too are slower than the keep-alive.
        if !text.is_empty() {
            prompt.get_or_insert_with(|| server.begin(TEXT, &completion(&ids(0, 8000), 1)));
        }
    }
}

#[test]
fn half_a_surrogate_pair_is_a_replacement_character() {
    let server = Server::start("llama");
    let reply = |escape: &str| {
        let body = with(&question("Cut: HERE"), json!({"logprobs": true})).to_string().replace("HERE", escape);
        server.send(&format!("POST {CHAT}"), "", body.as_bytes()).finish().json()["choices"].take()
    };
    assert_eq!(reply(r"\ud83d"), reply("\u{FFFD}"));
    assert_eq!(reply(r"\ud83d\ude00"), reply("😀"));
    assert_ne!(reply(r"\ud83d"), reply("😀"));
}

#[test]
fn a_seed_of_minus_one_is_a_new_one_each_time() {
    let server = Server::start("llama");
    let text = |seed: i64| {
        let request = with(&completion(&ids(0, 3), 40), json!({"temperature": 2, "seed": seed}));
        server.post(TEXT, &request).json()["choices"][0]["text"].take()
    };
    assert_ne!(text(-1), text(-1));
    assert_eq!(text(-2), text(-2));
}
