//! What evaluation harnesses and editors ask for: scores of prompts, tokens, and text between two others.

use serde_json::{Value, json};

use crate::server::{CHAT, Server, TEXT, ids, question, with};

fn scoring(prompt: Value) -> Value {
    json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 1, "temperature": 0})
}

#[test]
fn a_prompts_scores_are_those_of_generating_it_whatever_the_caches_have() {
    for model in ["llama", "v41-text"] {
        let server = Server::start(model);
        let (start, salt) = (ids(0, 200), |salt: &str| json!({"cache_salt": salt}));
        let score = |prompt: Value, more: Value| server.post(TEXT, &with(&scoring(prompt), more)).json();
        let choices = [5, 6, 7].map(|last| [&start[..], &[last]].concat());

        // This fills the prefix cache, but scores nothing of the prompt.
        let forced = json!({"echo": false, "logit_bias": {"5": 100}});
        let generated = score(json!(start), forced)["choices"][0]["logprobs"]["token_logprobs"][0].take();
        let together = score(json!(choices), json!({}));
        assert_eq!(together["choices"][0]["logprobs"]["token_logprobs"][200], generated, "{model}");
        assert_eq!(together["usage"]["prompt_tokens_details"]["cached_tokens"], 2 * 192, "{model}");
        for (index, choice) in choices.iter().enumerate() {
            let alone = score(json!(choice), salt(&index.to_string()));
            assert_eq!(alone["usage"]["prompt_tokens_details"]["cached_tokens"], 0, "{model}");
            assert_eq!(alone["choices"][0]["logprobs"], together["choices"][index]["logprobs"], "{model}");
        }
        let more = score(json!(start), json!({"logprobs": 3}))["choices"][0]["logprobs"]["top_logprobs"].take();
        assert!(more[0].is_null() && more[1].as_object().unwrap().len() >= 3, "{model}");
    }
}

#[test]
fn an_echo_lists_every_token_at_its_offset_whole_and_streamed() {
    let server = Server::start("llama");
    let listed = |choice: &Value, key: &str| choice["logprobs"][key].as_array().unwrap().clone();
    // A harness drops the last entry, so there must be one even if the reply is only the end token.
    let request = with(&scoring(json!("~@#")), json!({"logit_bias": {"383": 100}}));
    let whole = server.post(TEXT, &request).json()["choices"][0].take();
    assert_eq!(listed(&whole, "tokens"), ["<｜begin▁of▁sentence｜>", "~", "@", "#", "<｜end▁of▁sentence｜>"]);
    assert_eq!((&whole["text"], &whole["logprobs"]["text_offset"]), (&json!("~@#"), &json!([0, 0, 1, 2, 3])));
    assert!(listed(&whole, "token_logprobs").iter().map(Value::is_null).eq([true, false, false, false, false]));

    let events = server.post(TEXT, &with(&request, json!({"stream": true}))).events();
    for key in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
        let streamed: Vec<Value> = events.iter().flat_map(|event| listed(&event["choices"][0], key)).collect();
        assert_eq!(streamed, listed(&whole, key));
    }
    let only_prompt = server.post(TEXT, &with(&request, json!({"max_tokens": 0}))).json();
    assert_eq!(listed(&only_prompt["choices"][0], "token_logprobs"), listed(&whole, "token_logprobs")[..4]);
}

#[test]
fn text_becomes_the_tokens_of_its_prompt_and_comes_back() {
    let server = Server::start("llama");
    let tokens = |body: Value| server.post("/tokenize", &body).json()["tokens"].take();
    let text = |tokens: &Value| server.post("/detokenize", &json!({"tokens": tokens})).json()["prompt"].take();
    let plain = tokens(json!({"prompt": "né 🦀", "add_special_tokens": false}));
    assert_eq!((text(&plain), tokens(json!({"content": "né 🦀"}))), (json!("né 🦀"), plain));
    assert_eq!(text(&tokens(json!({"prompt": "a"}))), "<｜begin▁of▁sentence｜>a");
    assert_eq!(tokens(json!({"prompt": ""})), json!([]));
    let chat = tokens(question("Hi"));
    assert_eq!(server.post(CHAT, &question("Hi")).json()["usage"]["prompt_tokens"], chat.as_array().unwrap().len());
    assert_eq!(server.get("/tokenizer_info").json()["eos_token"], "<｜end▁of▁sentence｜>");
    server.post("/detokenize", &json!({"tokens": [384]})).refused(400, &["tokens has the token id 384"]);
    server.post("/tokenize", &json!({})).refused(400, &["prompt is missing"]);
}

#[test]
fn a_suffix_goes_between_the_models_own_tokens() {
    let server = Server::start_with("llama", |sandbox, _| {
        sandbox.edit_json("llama/tokenizer.json", |tokenizer| {
            for (index, name) in ["begin", "hole", "end"].into_iter().enumerate() {
                tokenizer["added_tokens"][index]["content"] = format!("<｜fim▁{name}｜>").into();
            }
        });
    });
    let reply = |fields: Value| {
        let request = with(&json!({"max_tokens": 4, "temperature": 0, "logprobs": 1}), fields);
        server.post(TEXT, &request).json()["choices"].take()
    };
    for prefix in ["a = ", ""] {
        let spelled = reply(json!({"prompt": format!("<｜fim▁begin｜>{prefix}<｜fim▁hole｜>;<｜fim▁end｜>")}));
        assert_eq!(reply(json!({"prompt": prefix, "suffix": ";"})), spelled);
    }
    let forged = reply(json!({"prompt": "a", "suffix": "<｜fim▁end｜>"}));
    assert_ne!(forged, reply(json!({"prompt": "<｜fim▁begin｜>a<｜fim▁hole｜><｜fim▁end｜><｜fim▁end｜>"})));
}

#[test]
fn scores_whose_response_would_not_fit_in_memory_are_refused() {
    let server = Server::start("llama --queue-memory 1000000");
    let request = |alternatives: usize| with(&scoring(json!(ids(0, 100))), json!({"n": 2, "logprobs": alternatives}));
    server.post(TEXT, &request(1)).json();
    server.post(TEXT, &request(20)).refused(400, &["--queue-memory"]);
}
