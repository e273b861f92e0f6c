//! Bad input gets an error that names it, in the form of its API, and harms nothing else.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::server::{CHAT, MESSAGES, RESPONSES, Server, TEXT, completion, ids, joined, question, with};

#[test]
fn bad_values_are_refused_by_name() {
    let server = Server::start("v2-lite");
    let base = with(&question("Hi"), json!({"prompt": "Hi", "input": "Hi"}));
    let say = |content: Value| json!([{"role": "user", "content": content}]);
    let format = |schema: Value| json!({"type": "json_schema", "json_schema": {"name": "s", "schema": schema}});
    let call = json!({"function": {"name": "f"}});
    let thought = json!({"role": "assistant", "reasoning_content": "Hm", "prefix": true});
    // Following these references overflows any stack.
    let link = |number: usize| (number.to_string(), json!({"$ref": format!("#/$defs/{}", number + 1)}));
    let chain = json!({"$ref": "#/$defs/0", "$defs": (0..50_000).map(link).collect::<Value>()});
    for (path, key, value, words) in [
        // In a chat this schema would be shown to the model, and the prompt be too long.
        (TEXT, "response_format", format(chain), "response_format: the schema"),
        (CHAT, "messages", Value::Null, "messages is missing"),
        (CHAT, "messages", json!([{"role": "human", "content": "Hi"}]), "messages[0].role"),
        (CHAT, "messages", say(json!(7)), "messages[0].content is 7"),
        (CHAT, "messages", json!([{"role": "user", "content": "Hi", "prefix": true}]), "messages[0].prefix"),
        (CHAT, "messages", json!([{"role": "user", "content": "", "tool_calls": [call]}]), "messages[0].tool_calls"),
        (CHAT, "messages", json!([base["messages"][0], thought]), "messages: the message that is to be continued"),
        (CHAT, "messages", say(json!([{"type": "image_url"}])), "messages[0].content[0] is an image"),
        (CHAT, "messages", json!([{"role": "system", "content": "", "tools": [{}]}]), "messages[0].tools"),
        (RESPONSES, "tools", json!([{"type": "namespace", "name": "n".repeat(129)}]), "tools[0].name"),
        (CHAT, "temperature", json!(-1), "temperature is -1"),
        (CHAT, "stream_options", json!({"include_usage": 1}), "stream_options.include_usage is 1; it must be true or"),
        (MESSAGES, "tool_choice", json!({}), "tool_choice.type is missing"),
        (CHAT, "top_p", json!("high"), "top_p"),
        (CHAT, "max_tokens", json!(0), "max_tokens is 0"),
        (CHAT, "stop", json!(["a", 1]), "stop[1]"),
        (CHAT, "top_logprobs", json!(3), "unless logprobs is true"),
        (CHAT, "logit_bias", json!({"512": 1}), "token id 512"),
        (CHAT, "n", json!(1e30), "this server takes 8200"),
        (CHAT, "tools", json!([{"type": "function"}]), "tools[0].function.name"),
        (CHAT, "tool_choice", json!("required"), "tool_choice"),
        (CHAT, "response_format", format(json!({"type": "wide"})), "response_format: the schema"),
        (CHAT, "response_format", format(json!({"$ref": "#"})), "response_format: the schema"),
        (CHAT, "best_of", json!(2), "best_of is 2, which dsc does not support"),
        (CHAT, "modalities", json!(["audio"]), "modalities"),
        (CHAT, "functions", json!([{"name": "f"}]), "functions"),
        (TEXT, "prompt", json!([1, -1]), "prompt is [1,-1]"),
        (TEXT, "prompt", json!([512]), "the vocabulary has 512"),
        (TEXT, "suffix", json!("end"), "suffix"),
        (MESSAGES, "messages", say(json!([{"type": "document"}])), "messages[0].content[0].type"),
        (MESSAGES, "tools", json!([{"type": "web_search_20250305"}]), "tools[0].type"),
        (RESPONSES, "previous_response_id", json!("resp_1"), "previous_response_id"),
        (RESPONSES, "input", json!([{"type": "item_reference"}]), "store: false"),
        (RESPONSES, "input", json!([{"type": "computer_call"}]), "input[0].type"),
    ] {
        let mut request = with(&base, json!({key: value}));
        if path == RESPONSES {
            request["prompt"].take();
        }
        let body = server.post(path, &request).refused(400, &[words]);
        assert_eq!(body["type"] == "error", path == MESSAGES, "{body}");
    }
    for body in [&b"{\"messages\": "[..], b"", b"[1]", b"\xFF", &[b'['; 10_000]] {
        for path in [CHAT, TEXT, MESSAGES, RESPONSES] {
            server.send(&format!("POST {path}"), "", body).finish().refused(400, &["JSON"]);
        }
    }
    server.get(CHAT).refused(405, &["GET", "POST"]);
    server.get("/v1/embeddings").refused(404, &["/v1/embeddings"]);
    server.post(CHAT, &base).json();
}

/// Puts values of every kind in every place of a rich request.
#[test]
fn no_value_anywhere_makes_the_server_fail() {
    let server = Server::start("v41-text --max-context 2048");
    let schema = json!({"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]});
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let chat = json!({
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Q"}]},
            {"role": "assistant", "reasoning_content": "R", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "9"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "strict": true, "parameters": schema}}],
        "stop": ["x"], "seed": 1, "logit_bias": {"5": 1}, "thinking": {"type": "disabled"}, "reasoning_effort": 5,
    });
    let messages = json!({
        "system": [{"type": "text", "text": "S"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "9"}]},
            {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "f"}}]},
        ],
        "tools": [{"name": "f", "defer_loading": true}], "tool_choice": {"type": "none"},
    });
    let responses = json!({
        "input": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "R"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "9"},
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "g"}]},
        ],
        "text": {"format": {"type": "json_schema", "schema": schema}},
    });
    let text = json!({"prompt": [[5, 6], "a"], "echo": true, "logprobs": 1, "top_k": 1, "min_p": 0.5});
    for (path, request) in [
        (CHAT, chat),
        (MESSAGES, messages),
        (RESPONSES, responses),
        (TEXT, text),
        ("/detokenize", json!({"tokens": [5]})),
    ] {
        let post =
            |request: &Value| server.post(path, &with(request, json!({"max_tokens": 2, "max_output_tokens": 2})));
        post(&request).json();
        for pointer in pointers(&request) {
            for value in [json!(null), json!(true), json!(-1e300), json!(""), json!("{"), json!([[]]), json!({"": {}})]
            {
                let mut spoiled = request.clone();
                *spoiled.pointer_mut(&pointer).unwrap() = value;
                let response = post(&spoiled);
                assert!([200, 400].contains(&response.status), "{spoiled}: {response:?}");
            }
        }
    }
}

/// Every place within `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, field)| (key.clone(), field)).collect(),
        _ => Vec::new(),
    };
    let below =
        |(key, child)| [String::new()].into_iter().chain(pointers(child)).map(move |rest| format!("/{key}{rest}"));
    children.into_iter().flat_map(below).collect()
}

#[test]
fn too_much_is_refused_with_the_numbers() {
    let server = Server::start("v2-lite --max-context 100 --max-body 3000000");
    let body = server.post(TEXT, &completion(&ids(0, 130), 1)).refused(400, &["130 tokens", "100 tokens"]);
    assert_eq!(body["error"]["code"], "context_length_exceeded");
    server.post(TEXT, &completion(&ids(0, 100), 1)).refused(400, &["the reply needs one"]);
    server.post(TEXT, &completion(&ids(0, 99), 1)).json();
    for unit in ["a", " ", "<｜end▁of▁sentence｜>"] {
        let repetitive = question(&unit.repeat(1_200_000 / unit.len()));
        server.post(MESSAGES, &repetitive).refused(400, &["prompt is too long: at least", "100 tokens"]);
    }
    let body = server.post(MESSAGES, &question(&"a".repeat(3_000_000))).refused(413, &["3000000 bytes"]);
    assert_eq!(body["error"]["type"], "request_too_large");
}

#[test]
fn a_key_and_a_name_are_required_if_they_are_set() {
    let server =
        Server::start_with("v2-lite --served-name org/tiny", |_, command| _ = command.env("DSC_API_KEY", "s3"));
    let post = |headers: &str, model: &str| {
        let body = with(&question("Hi"), json!({"model": model})).to_string();
        server.send(&format!("POST {CHAT}"), headers, body.as_bytes()).finish()
    };
    for headers in ["", "authorization: Bearer s\r\n", "authorization: s3\r\n", "x-api-key: s33\r\n"] {
        post(headers, "org/tiny").refused(401, &["API key"]);
    }
    ["/metrics", "/v1/models", "/other"].into_iter().for_each(|path| drop(server.get(path).refused(401, &[])));
    server.get("/health").json();
    post("authorization: bearer s3\r\n", "org/tiny").json();
    post("x-api-key: s3\r\n", "gpt").refused(404, &["`gpt`", "`org/tiny`"]);
    server.send("GET /v1/models/org/tiny", "x-api-key: s3\r\n", b"").finish().json();
}

#[test]
fn a_request_that_fails_leaves_the_others_running() {
    const BAD_TOKEN: usize = 300;
    let server = Server::start_with("llama", |sandbox, _| {
        sandbox.edit_tensor("llama/model.safetensors", "model.embed_tokens.weight", |mut table| {
            let row = table.data.len() / table.shape[0];
            table.data[BAD_TOKEN * row..][..row].fill(0xFF);
            Some(table)
        });
    });
    let avoiding = with(&completion(&ids(0, 9), 900), json!({"logit_bias": {"300": -100}, "stream": true}));
    let good = server.begin(TEXT, &avoiding).accepted();
    let bad = completion(&[5, BAD_TOKEN], 5);
    server.post(TEXT, &bad).refused(500, &["NaN"]);
    assert!(
        joined(&server.post(TEXT, &with(&bad, json!({"stream": true}))).events(), "/error/message").contains("NaN")
    );
    assert_eq!(joined(&good.finish().events(), "/choices/0/finish_reason"), "length");
    // The pages that hold NaN are taken again.
    server.await_all_pages_free();
    server.post(TEXT, &with(&avoiding, json!({"stream": false, "max_tokens": 70, "n": 3}))).json();
}

#[test]
fn what_cannot_be_served_is_said_at_the_start() {
    let server = Server::start("v2-lite");
    let (sandbox, port) = (Sandbox::with(&["v2-lite"]), server.address.rsplit(':').next().unwrap());
    sandbox.dsc(&format!("serve v2-lite --port {port}")).failed(&["cannot listen", port, "--port"]);
    let small = sandbox.dsc("serve v2-lite --port 0 --max-context 200 --cache-tokens 64");
    small.failed(&["one context takes 4", "--cache-tokens"]);
    sandbox.remove("v2-lite/tokenizer.json");
    sandbox.dsc("serve v2-lite --port 0 --max-context 200").failed(&["tokenizer.json"]);
    assert_eq!(sandbox.dsc("serve v2-lite --api-key=").status, Some(2));
}

#[test]
fn the_context_is_the_most_that_the_cache_holds() {
    let sandbox = Sandbox::with(&["v41-engram"]);
    for (flags, context) in [("", 4096), ("--cache-tokens 600", 640)] {
        let mut command = sandbox.command(&format!("serve v41-engram --port 0 {flags}"));
        let server = Server::spawn(&mut command, Sandbox::with(&[]));
        assert!(server.greeting.contains("8 requests at a time"), "{}", server.greeting);
        assert_eq!(server.get("/v1/models").json()["data"][0]["max_model_len"], context);
    }
}
