//! What the four APIs say, whole and streamed.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::server::{CHAT, MESSAGES, RESPONSES, Server, TEXT, completion, ids, joined, question, with};

fn streamed(server: &Server, path: &str, request: &Value) -> Vec<Value> {
    server.post(path, &with(request, json!({"stream": true, "stream_options": {"include_usage": true}}))).events()
}

#[test]
fn all_apis_give_the_reply_of_dsc_run_whole_and_streamed() {
    let run = "run v2-lite --exact --prompt Hi --system Be --max-tokens 12 --temperature 0 --ignore-eos --json";
    let expected = Sandbox::with(&["v2-lite"]).dsc(run).json();
    let (text, prompt_tokens) = (&expected["text"], expected["prompt_ids"].as_array().unwrap().len());
    let server = Server::start("v2-lite --exact");
    let parts =
        json!([{"type": "text", "text": ""}, {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]);
    let messages = json!([{"role": "developer", "content": "Be"}, {"role": "user", "content": parts}]);
    let billing = json!({"type": "text", "text": "x-anthropic-billing-header: cch=1;"});
    for (path, fields, [whole, delta, input]) in [
        (
            CHAT,
            json!({"messages": messages}),
            ["/choices/0/message/content", "/choices/0/delta/content", "prompt_tokens"],
        ),
        (TEXT, json!({"prompt": expected["prompt_ids"]}), ["/choices/0/text", "/choices/0/text", "prompt_tokens"]),
        (
            MESSAGES,
            json!({"system": [billing, {"type": "text", "text": "Be"}]}),
            ["/content/0/text", "/delta/text", "input_tokens"],
        ),
        (
            RESPONSES,
            json!({"instructions": "Be", "input": "Hi", "max_output_tokens": 12}),
            ["/output/0/content/0/text", "/delta", "input_tokens"],
        ),
    ] {
        let request = with(&with(&question("Hi"), fields), json!({"model": "any"}));
        let reply = server.post(path, &request).json();
        assert_eq!((reply.pointer(whole), &reply["model"]), (Some(text), &json!("any")), "{path}");
        assert_eq!(reply["usage"][input], prompt_tokens, "{path}");
        assert_eq!(joined(&streamed(&server, path, &request), delta), *text, "{path}");
    }
    let count = server.post("/v1/messages/count_tokens", &with(&question("Hi"), json!({"system": "Be"})));
    assert_eq!(count.json(), json!({"input_tokens": prompt_tokens}));
    assert_eq!(server.get("/v1/models").json()["data"][0]["id"], "v2-lite");
}

#[test]
fn defaults_nulls_and_hints_change_nothing() {
    let server = Server::start("v2-lite");
    let plain = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "seed": 3});
    let reply = |more| server.post(CHAT, &with(&plain, more)).json()["choices"].take();
    let defaults = json!({
        "temperature": 1, "top_p": 1.0, "top_k": -1, "n": 1, "best_of": 1, "stream": false, "stop": [], "logprobs": false,
        "top_logprobs": 0, "presence_penalty": 0, "frequency_penalty": 0.0, "repetition_penalty": 1, "logit_bias": {},
        "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "response_format": {"type": "text"},
        "modalities": ["text"], "functions": [], "max_completion_tokens": 20.0,
    });
    let nulls: Value = defaults.as_object().unwrap().keys().map(|key| (key.clone(), Value::Null)).collect();
    let hints = json!({
        "store": true, "metadata": {"a": "b"}, "user": "u", "service_tier": "auto", "prompt_cache_key": "k",
        "reasoning_effort": "medium", "thinking": {"type": "enabled"}, "not_yet_invented": 1,
    });
    let expected = reply(json!({}));
    [defaults, nulls, hints].into_iter().for_each(|more| assert_eq!(reply(more), expected));
    for more in [
        json!({"seed": 4}),
        json!({"top_k": 1}),
        json!({"max_completion_tokens": 2}),
        json!({"logit_bias": {"50": 100}}),
    ] {
        assert_ne!(reply(more), expected);
    }
    let two = reply(json!({"n": 2}));
    assert_eq!(
        [&two[0]["message"], &two[1]["message"]],
        [&expected[0]["message"], &reply(json!({"seed": 4}))[0]["message"]]
    );
}

#[test]
fn lengths_stops_penalties_and_logprobs() {
    let server = Server::start("v2-lite --max-context 64");
    let clamped = server.post(TEXT, &completion(&ids(0, 50), 1 << 40)).json();
    assert_eq!(
        [&clamped["usage"]["total_tokens"], &clamped["choices"][0]["finish_reason"]],
        [&json!(64), &json!("length")]
    );

    // One token outweighs all others, until it is penalised.
    let token =
        Sandbox::with(&["v2-lite"]).dsc("run v2-lite --raw --prompt x --max-tokens 0 --json").json()["prompt_ids"][1]
            .take();
    let repeating = with(&question("Hi"), json!({"logit_bias": {token.to_string(): 30}, "max_tokens": 30}));
    let content = |more| server.post(CHAT, &with(&repeating, more)).json()["choices"][0]["message"]["content"].take();
    assert_eq!(content(json!({})), "x".repeat(30));
    assert_ne!(content(json!({"frequency_penalty": 2})), "x".repeat(30));
    let stopped = server.post(MESSAGES, &with(&repeating, json!({"stop_sequences": ["y", "xxx"]}))).json();
    assert_eq!([&stopped["stop_reason"], &stopped["stop_sequence"]], ["stop_sequence", "xxx"]);
    assert_eq!([&stopped["content"], &stopped["usage"]["output_tokens"]], [&json!([]), &json!(3)]);

    let scoring = with(&question("Hi"), json!({"logprobs": true, "top_logprobs": 3}));
    let scores = server.post(CHAT, &scoring).json()["choices"][0]["logprobs"]["content"].take();
    let events = streamed(&server, CHAT, &scoring);
    let pieces = events.iter().filter_map(|event| event["choices"][0]["logprobs"]["content"].as_array());
    assert_eq!(pieces.flatten().cloned().collect::<Value>(), scores);
    assert_eq!(
        (scores.as_array().unwrap().len(), &events.last().unwrap()["usage"]["completion_tokens"]),
        (12, &json!(12))
    );
    for score in scores.as_array().unwrap() {
        let top: Vec<f64> = (0..3).map(|rank| score["top_logprobs"][rank]["logprob"].as_f64().unwrap()).collect();
        assert!(score["logprob"] == top[0] && top[0] < 0.0 && top.is_sorted_by(|a, b| a >= b), "{score}");
    }
}

#[test]
fn a_request_gets_the_checkpoints_penalty_and_samples_even_if_that_asks_for_beams() {
    let keys = json!({"repetition_penalty": 0.01, "num_beams": 2});
    let server =
        Server::start_with("llama", |sandbox, _| sandbox.write("llama/generation_config.json", keys.to_string()));
    let request = completion(&[5, 100, 200], 12);
    let text = |more| server.post(TEXT, &with(&request, more)).json()["choices"][0]["text"].take();
    assert_eq!(text(json!({})), text(json!({"repetition_penalty": 0.01})));
    assert_ne!(text(json!({})), text(json!({"repetition_penalty": 1})));
    assert_eq!(text(json!({"temperature": null, "seed": 1})), text(json!({"temperature": 1, "seed": 1})));
}

#[test]
fn the_checkpoints_sampling_settings_hold_without_do_sample() {
    let server =
        Server::start_with("llama", |sandbox, _| sandbox.write("llama/generation_config.json", r#"{"top_k": 1}"#));
    let text = |more| server.post(TEXT, &with(&completion(&[5], 12), more)).json()["choices"][0]["text"].take();
    assert_eq!(text(json!({"temperature": 2})), text(json!({})));
    assert_ne!(text(json!({"temperature": 2, "top_k": 0, "seed": 1})), text(json!({})));
}

#[test]
fn a_final_answer_is_continued_and_spelled_tokens_stay_text() {
    for model in ["llama", "v41-text"] {
        let server = Server::start(model);
        let count = |messages: Value| {
            let counted = server.post("/v1/messages/count_tokens", &json!({"messages": messages})).json();
            counted["input_tokens"].as_u64().unwrap()
        };
        let user = |text| json!({"role": "user", "content": text});
        assert!(count(json!([user("<｜User｜>")])) > count(json!([user("x")])) + 5, "{model}");
        // The prompt ends with the answer's last token, so a longer answer is a longer prompt and nothing more.
        let answering = |text| json!([user("Q"), {"role": "assistant", "content": text, "prefix": true}]);
        assert_eq!(count(answering("1 2")), count(answering("1")) + 2, "{model}");
        let reply = server.post(CHAT, &with(&question(""), json!({"messages": answering("1")}))).json();
        let message = &reply["choices"][0]["message"];
        assert!(message["content"] != "" && message["reasoning_content"].is_null(), "{model}: {message}");
    }
}

/// Has the miniature V4.1 reason for a few tokens and then call a tool, in each API's own words.
#[test]
fn reasoning_and_calls_come_apart_in_every_api() {
    let server = Server::start("v41-text --exact --invariant --max-context 4096");
    let schema = json!({"type": "object", "properties": {"unit": {"enum": ["C"]}, "day": {"const": 7}}, "required": ["unit", "day"]});
    let arguments = r#"{"unit": "C", "day": 7}"#;
    // The bias is for `</think>`.
    let base = with(&question("Hi"), json!({"max_tokens": 400, "temperature": 1, "seed": 1, "logit_bias": {"318": 1}}));

    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": schema}}]);
    let request = with(&base, json!({"tools": tools, "tool_choice": {"type": "function", "function": {"name": "f"}}}));
    let (reply, events) = (server.post(CHAT, &request).json(), streamed(&server, CHAT, &request));
    let (message, reasoning) = (&reply["choices"][0]["message"], joined(&events, "/choices/0/delta/reasoning_content"));
    assert!(
        !reasoning.is_empty() && message["reasoning_content"] == reasoning && message["content"].is_null(),
        "{reply}"
    );
    assert_eq!(message["tool_calls"][0]["function"], json!({"name": "f", "arguments": arguments}));
    assert_eq!(joined(&events, "/choices/0/delta/tool_calls/0/function/arguments"), arguments);
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");
    assert!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"].as_u64() > Some(1));
    let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "9"});
    let next =
        with(&base, json!({"tools": tools, "messages": [base["messages"][0], message, result], "max_tokens": 1}));
    let next_prompt = server.post(CHAT, &next).json()["usage"]["prompt_tokens"].take();

    let base_with_tools =
        with(&base, json!({"tools": [{"name": "f", "input_schema": schema}], "thinking": {"type": "adaptive"}}));
    let request = with(&base_with_tools, json!({"tool_choice": {"type": "tool", "name": "f"}}));
    let (reply, events) = (server.post(MESSAGES, &request).json(), streamed(&server, MESSAGES, &request));
    assert_eq!([&reply["content"][0]["thinking"], &reply["stop_reason"]], [&reasoning, "tool_use"]);
    assert_eq!(reply["content"][1]["input"], json!({"unit": "C", "day": 7}));
    assert_eq!([joined(&events, "/delta/thinking"), joined(&events, "/delta/partial_json")], [&reasoning, arguments]);
    let result = json!([{"type": "tool_result", "tool_use_id": reply["content"][1]["id"], "content": "9"}]);
    let turns = json!([base["messages"][0], {"role": "assistant", "content": reply["content"]}, {"role": "user", "content": result}]);
    let count = server.post("/v1/messages/count_tokens", &with(&base_with_tools, json!({"messages": turns}))).json();
    assert_eq!(count["input_tokens"], next_prompt);

    let tools = json!([{"type": "function", "name": "f", "parameters": schema}, {"type": "web_search"}]);
    let base_with_tools = with(&base, json!({"tools": tools, "input": "Hi", "max_output_tokens": 400}));
    let request = with(&base_with_tools, json!({"tool_choice": {"type": "function", "name": "f"}}));
    let events = streamed(&server, RESPONSES, &request);
    let output = &events.last().unwrap()["response"]["output"];
    assert_eq!([&output[0]["content"][0]["text"], &output[1]["arguments"]], [&reasoning, arguments]);
    assert_eq!(joined(&events, "/delta"), reasoning + arguments);
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
    let result = json!({"type": "function_call_output", "call_id": output[1]["call_id"], "output": "9"});
    let next = json!({"input": [base["messages"][0], output[0], output[1], result], "max_output_tokens": 1});
    assert_eq!(server.post(RESPONSES, &with(&base_with_tools, next)).json()["usage"]["input_tokens"], next_prompt);
}

#[test]
fn a_custom_tool_in_a_namespace_gets_plain_text() {
    let server = Server::start("v2-lite");
    let tools = json!([{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}]);
    let ids =
        Sandbox::with(&["v2-lite"]).dsc("run v2-lite --raw --prompt \" --max-tokens 0 --json").json()["prompt_ids"]
            .take();
    let request = json!({
        "input": "Hi", "tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "seed": 1,
        "logit_bias": {ids[1].to_string(): 4},
    });
    let events = streamed(&server, RESPONSES, &request);
    let call = &events.last().unwrap()["response"]["output"][0];
    assert_eq!([&call["type"], &call["namespace"], &call["name"]], ["custom_tool_call", "files", "patch"]);
    assert!(call["input"] == joined(&events, "/delta") && !joined(&events, "/delta").starts_with("{\"input"), "{call}");
}
