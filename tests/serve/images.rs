//! Images in the three APIs, in `dsc batch` and in `dsc chat`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::sandbox::{Done, Sandbox, data};
use crate::server::{CHAT, MESSAGES, RESPONSES, Server, TEXT, question, with};

const VISION: &str = "v41-vision";
const GREEDY: &str = "--no-thinking --temperature 0 --ignore-eos --max-tokens 12";

/// Two different images of the same size.
const PAIR: [&str; 2] = ["images/baseline.jpg", "images/turned-3.png"];

fn base64(file: &str) -> String {
    BASE64_STANDARD.encode(std::fs::read(data(file)).unwrap())
}

fn url(file: &str) -> String {
    format!("data:image/png;base64,{}", base64(file))
}

fn part(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn block(file: &str) -> Value {
    json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64(file)}})
}

fn asking(parts: Value) -> Value {
    with(&question(""), json!({"messages": [{"role": "user", "content": parts}], "thinking": {"type": "disabled"}}))
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn content(reply: &Value) -> &Value {
    &reply["choices"][0]["message"]["content"]
}

fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn every_way_in_gives_the_reply_of_the_command() {
    let (sandbox, file) = (Sandbox::with(&[VISION]), "v41-vision/large.png");
    let model = "v41-vision --max-context 1024";
    let expected =
        sandbox.dsc(&format!("run {model} {GREEDY} --json --prompt Hi --image {file}")).json()["content"].take();

    let (server, chat) = (Server::start(VISION), asking(json!([text("Hi"), part(&url(file))])));
    assert_eq!(server.get("/v1/models").json()["data"][0]["input_modalities"], json!(["text", "image"]));
    assert_eq!(content(&server.post(CHAT, &chat).json()), &expected);
    assert_eq!(server.post(MESSAGES, &asking(json!([text("Hi"), block(file)]))).json()["content"][0]["text"], expected);
    let parts = json!([{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": url(file)}]);
    let body = json!({"input": [{"role": "user", "content": parts}], "reasoning": {"effort": "none"},
                      "max_output_tokens": 12, "temperature": 0, "ignore_eos": true});
    assert_eq!(server.post(RESPONSES, &body).json()["output"][0]["content"][0]["text"], expected);

    sandbox.write("in.jsonl", chat.to_string());
    sandbox.dsc(&format!("batch {model} --input in.jsonl --output out.jsonl")).succeeded();
    let result: Value = serde_json::from_slice(&sandbox.read("out.jsonl")).unwrap();
    assert_eq!(content(&result["response"]["body"]), &expected);

    let typed = format!("/image absent.png\n/image '{file}'\n/image cut.png\n{}\nHi\n", "1,".repeat(600));
    sandbox.write("cut.png", &sandbox.read(file)[..5000]);
    let done = Done::fed(&mut sandbox.command(&format!("chat {model} {GREEDY}")), typed.as_bytes());
    assert_eq!(
        done.succeeded().said(&["absent.png cannot be read", "cut.png cannot be decoded", "shorter message"]).stdout,
        format!("{}\n", expected.as_str().unwrap())
    );
}

#[test]
fn the_cache_knows_an_image_by_its_contents() {
    let long = "1,2,3,4,5,".repeat(15);
    let [first, second] =
        PAIR.map(|file| with(&asking(json!([part(&url(file)), text(&long)])), json!({"logprobs": true})));
    let cold = Server::start(VISION).post(CHAT, &second).json();

    let server = Server::start(VISION);
    let (one, other) = (server.post(CHAT, &first).json(), server.post(CHAT, &second).json());
    assert!(other["choices"] == cold["choices"] && other["choices"] != one["choices"]);
    assert_eq!((cached(&other), server.metric("images_encoded_total")), (0, 2.0));

    let mut next = first.clone();
    let turns = [one["choices"][0]["message"].clone(), json!({"role": "user", "content": "And?"})];
    next["messages"].as_array_mut().unwrap().extend(turns);
    assert!(cached(&server.post(CHAT, &next).json()) >= 128);
    // This prompt shares no page with those, and still the tower need not run.
    server.post(CHAT, &asking(json!([text("Look"), part(&url(PAIR[0]))]))).json();
    assert_eq!(server.metric("images_encoded_total"), 2.0);

    // Another salt shares nothing, as the time of a reply would tell what others have sent.
    assert_eq!(cached(&server.post(CHAT, &with(&first, json!({"cache_salt": "mine"}))).json()), 0);
    assert_eq!(server.metric("images_encoded_total"), 3.0);
    server.await_all_pages_free();
}

#[test]
fn requests_in_one_batch_get_the_replies_that_they_get_alone() {
    let files = ["wide", "tall", "large", "small", "alpha"].map(|name| format!("v41-vision/{name}.png"));
    let mut requests =
        Vec::from_iter(files.windows(2).map(|two| asking(json!([part(&url(&two[0])), part(&url(&two[1]))]))));
    requests.insert(1, question("No image"));
    let line = "v41-vision --max-batch 3 --prefill-chunk 16";
    let (alone, together) = (Server::start(line), Server::start(&format!("{line} --draft lookup")));
    let calls = Vec::from_iter(requests.iter().map(|request| together.begin(CHAT, request)));
    for (request, call) in requests.iter().zip(calls) {
        assert_eq!(call.finish().json()["choices"], alone.post(CHAT, request).json()["choices"]);
    }
}

#[test]
fn a_tool_result_may_hold_an_image() {
    let server = Server::start(VISION);
    let reply = |file| {
        let call = json!({"type": "tool_use", "id": "1", "name": "screenshot", "input": {}});
        let result = json!({"type": "tool_result", "tool_use_id": "1", "content": [block(file)]});
        let messages = json!([{"role": "user", "content": "Look"}, {"role": "assistant", "content": [call]},
                              {"role": "user", "content": [result]}]);
        let anthropic = server.post(MESSAGES, &with(&asking(Value::Null), json!({"messages": messages}))).json();

        let call = json!({"id": "1", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}});
        let messages = json!([{"role": "user", "content": "Look"}, {"role": "assistant", "tool_calls": [call]},
                              {"role": "tool", "tool_call_id": "1", "content": [part(&url(file))]}]);
        let openai = server.post(CHAT, &with(&asking(Value::Null), json!({"messages": messages}))).json();
        assert_eq!(&anthropic["content"][0]["text"], content(&openai));

        let input = json!([{"role": "user", "content": "Look"},
                           {"type": "function_call", "call_id": "1", "name": "screenshot", "arguments": "{}"},
                           {"type": "function_call_output", "call_id": "1",
                            "output": [{"type": "input_image", "image_url": url(file)}]}]);
        let body = json!({"input": input, "reasoning": {"effort": "none"}, "max_output_tokens": 12, "temperature": 0,
                          "ignore_eos": true});
        assert_eq!(&server.post(RESPONSES, &body).json()["output"][0]["content"][0]["text"], content(&openai));
        content(&openai).clone()
    };
    assert_ne!(reply(PAIR[0]), reply(PAIR[1]));
    // A file of another type would stay in the history, so it does not end the conversation.
    assert!(reply("v41-vision/config.json").is_string());
}

#[test]
fn a_bad_image_is_named_by_its_place_and_nothing_is_fetched_or_opened() {
    let (server, good) = (Server::start(VISION), url(PAIR[0]));
    let cut = &url("v41-vision/large.png")[.."data:image/png;base64,".len() + 4000];
    for (bad, fault) in [
        (format!("http://{}/health", server.address).as_str(), "none is fetched"),
        (data("v41-vision/plain.png").to_str().unwrap(), "no path is opened"),
        ("data:image/png;base64,AAAA", "is not a PNG"),
        ("data:image/png;base64,!", "base64"),
        (cut, "cannot be decoded"),
    ] {
        server.post(CHAT, &asking(json!([part(&good), part(bad)]))).refused(400, &["messages[0].content[1]", fault]);
    }
    server.post(CHAT, &asking(vec![part(&good); 1001].into())).refused(400, &["1001 images", "1000"]);
    server.post(CHAT, &asking(vec![part(&good); 200].into())).refused(400, &["1024"]);
    let mixed = json!({"type": "text", "text": "Hi", "image_url": {"url": good}});
    server.post(CHAT, &asking(json!([mixed]))).refused(400, &["messages[0].content[0].type"]);
    server.post(TEXT, &json!({"prompt": [327, 327, 327, 327]})).refused(400, &["image token", "parts of a chat"]);
    assert_eq!(server.metric("images_encoded_total"), 0.0);

    let blind = Server::start("v41-vision --no-vision");
    blind.post(CHAT, &asking(json!([part(&good)]))).refused(400, &["messages[0].content[0]", "no vision tower"]);
}
