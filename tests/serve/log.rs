//! The line that each request gets on standard error.

use serde_json::json;

use crate::server::{CHAT, MESSAGES, RESPONSES, Server, TEXT, completion, ids, question, with};

#[test]
fn a_line_has_the_figures_and_the_reason_and_never_a_prompt_or_a_key() {
    let template = "{{ raise_exception(messages[0].content) if messages[1] else messages[0].content }}";
    let mut server = Server::start_with("llama --api-key SECRET --max-context 131072", |sandbox, _| {
        sandbox.write("llama/chat_template.jinja", template);
    });
    let key = "x-api-key: SECRET\r\n";
    let text = "SECRET words. ".repeat(9);
    let answered = json!([{"role": "user", "content": text}, {"role": "assistant", "content": "A"}]);
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"type": "SECRET"}}});
    for (path, headers, more, words) in [
        (
            CHAT,
            key,
            json!({}),
            &["INFO", "status=200", "cached_tokens=0", "generated_tokens=12", "first_token_ms="][..],
        ),
        (MESSAGES, key, json!({"stream": true}), &["status=200", "cached_tokens=64", "tokens_per_s="]),
        (CHAT, "x-api-key: SECRETS\r\n", json!({}), &["WARN", "status=401", "key is missing or wrong"]),
        (CHAT, key, json!({"messages": [{"role": text}]}), &["status=400", "messages[0].role is a string; it must be"]),
        (CHAT, key, json!({"messages": [{"role": "tool", "content": 4711}]}), &["content is a number; it must be"]),
        (CHAT, key, json!({"chat_template_kwargs": {"x".repeat(9999): 1}}), &["status=400", "xxx...\""]),
        (CHAT, key, json!({"messages": answered}), &["status=400", "messages: the chat template refuses"]),
        (CHAT, key, json!({"response_format": format}), &["status=400", "response_format: the schema cannot"]),
        (RESPONSES, key, json!({"input": [{"type": "new\nkind"}]}), &["input[0].type is", "nkind", "does not support"]),
    ] {
        let body = with(&question(&text), more).to_string();
        server.send(&format!("POST {path}?key=SECRET"), headers, body.as_bytes()).finish();
        let line = server.logged(path);
        assert!(words.iter().all(|word| line.contains(word)) && !line.contains("SECRET"), "{line}");
    }
    server.get("/health").json();
    let endless = with(&completion(&ids(0, 9), 1 << 20), json!({"stream": true})).to_string();
    server.send(&format!("POST {TEXT}"), key, endless.as_bytes()).next_event();
    let next = server.logged("");
    assert!(next.contains("prompt_tokens=9") && next.contains("the client has left"), "{next}");
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_request() {
    let server = Server::start("llama");
    // These lines fill any pipe many times over.
    let path = format!("/{}", "x".repeat(400));
    (0..600).for_each(|_| assert_eq!(server.get(&path).status, 404));
    server.post(CHAT, &question("Hi")).json();
}
