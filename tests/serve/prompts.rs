//! The prompt that each API's fields and items lead to.

use serde_json::{Value, json};

use crate::server::{CHAT, MESSAGES, RESPONSES, Server, question, with};

const SETTINGS: &str = "v41-text --max-context 4096";

fn say(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

/// The text of the prompt for a chat completion.
fn prompt(server: &Server, chat: &Value) -> String {
    let tokens = server.post("/tokenize", chat).json();
    server.post("/detokenize", &tokens).json()["prompt"].as_str().unwrap().into()
}

/// Asserts that `request` has the prompt of `chat`, by the reply, which any change of a token would change.
#[track_caller]
fn assert_same(server: &Server, path: &str, request: Value, chat: Value) {
    let settings = json!({"max_tokens": 8, "max_output_tokens": 8, "seed": 1, "ignore_eos": true, "thinking": {"type": "disabled"}});
    let [reply, expected] =
        [(path, request), (CHAT, chat)].map(|(path, body)| server.post(path, &with(&settings, body)).json());
    let text = reply.pointer(if path == MESSAGES { "/content/0/text" } else { "/output/0/content/0/text" });
    let usage = |key: &str| reply["usage"][key].as_u64().unwrap_or(0);
    assert_eq!(usage("input_tokens") + usage("cache_read_input_tokens"), expected["usage"]["prompt_tokens"]);
    assert_eq!(text.unwrap(), &expected["choices"][0]["message"]["content"]);
}

fn function(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": {}}})
}

fn calling(name: &str, arguments: Value) -> Value {
    json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]})
}

const ADDED: &str = "\n\n### Updated Tool Schemas\n\n{\"name\": \"late\", \"parameters\": {}}";

#[test]
fn a_final_answer_is_continued_only_where_the_api_says_so() {
    let server = Server::start(SETTINGS);
    let parts = json!([{"type": "text", "text": "Q"}, {"type": "text", "text": "R"}]);
    let plain = json!({"messages": [say("user", parts), say("assistant", "A")], "reasoning_effort": "none"});
    let start = "<｜begin▁of▁sentence｜><｜User｜>Q\n\nR<｜Assistant｜></think>A";
    assert_eq!(prompt(&server, &plain), format!("{start}<｜end▁of▁sentence｜><｜Assistant｜></think>"));
    let continued = with(&plain, json!({"continue_final_message": true, "add_generation_prompt": false}));
    assert_eq!(prompt(&server, &continued), start);
    assert_same(&server, MESSAGES, json!({"messages": plain["messages"]}), continued);
    let history = |answer: Value| prompt(&server, &json!({"messages": [say("user", "Q"), answer, say("user", "R")]}));
    assert_eq!(history(with(&say("assistant", "A"), json!({"prefix": true}))), history(say("assistant", "A")));
    assert_same(&server, RESPONSES, json!({"input": plain["messages"]}), plain);
    assert!(prompt(&server, &question("")).ends_with("<｜User｜><｜Assistant｜><think>"));
    assert!(prompt(&server, &with(&question("Q"), json!({"reasoning_effort": "ultra"}))).contains("Effort: 100"));
}

#[test]
fn a_deferred_tool_is_announced_where_it_is_found_and_a_failure_is_marked() {
    let server = Server::start(SETTINGS);
    let tools =
        json!([{"name": "find", "input_schema": {}}, {"name": "late", "input_schema": {}, "defer_loading": true}]);
    let used = say("assistant", json!([{"type": "tool_use", "id": "1", "name": "find", "input": {"a": 1}}]));
    let result = |more: Value| say("user", json!([with(&json!({"type": "tool_result", "tool_use_id": "1"}), more)]));
    let added = say("system", json!([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}}]));
    for (last, expected) in [
        (vec![result(json!({"content": [{"type": "tool_reference", "tool_name": "late"}]}))], "late"),
        (vec![result(json!({"content": "No", "is_error": true})), added], "Error: No"),
    ] {
        let messages = [vec![say("user", "Q"), used.clone()], last].concat();
        let chat = [say("user", "Q"), calling("find", json!({"a": 1})), say("tool", expected), say("system", ADDED)];
        let chat = json!({"messages": chat, "tools": [function("find")]});
        assert_same(&server, MESSAGES, json!({"messages": messages, "tools": tools}), chat);
    }
}

#[test]
fn tools_may_come_as_items_and_be_found_by_a_search_that_the_client_runs() {
    let server = Server::start(SETTINGS);
    let late = json!({"type": "function", "name": "late", "parameters": {}, "defer_loading": true});
    let search = json!({"type": "tool_search", "execution": "client", "parameters": {}});
    let mut input =
        vec![json!({"type": "additional_tools", "role": "developer", "tools": [search, late]}), say("user", "Q")];
    let forced = json!({"input": input, "tool_choice": "required", "parallel_tool_calls": false, "reasoning": {"effort": "none"}, "seed": 1});
    let call = server.post(RESPONSES, &forced).json()["output"][0].take();
    assert_eq!([&call["type"], &call["execution"]], ["tool_search_call", "client"]);

    let found = json!({"type": "tool_search_output", "call_id": call["call_id"], "tools": [late]});
    let chat = [
        say("user", "Q"),
        calling("tool_search", call["arguments"].clone()),
        say("tool", "late"),
        say("system", ADDED),
    ];
    input.extend([json!({"type": "web_search_call"}), call, found]);
    assert_same(
        &server,
        RESPONSES,
        json!({"input": input}),
        json!({"messages": chat, "tools": [function("tool_search")]}),
    );
}

#[test]
fn only_allowed_tools_are_offered_and_a_schema_is_shown_and_strict_only_if_it_says_so() {
    let server = Server::start(SETTINGS);
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [function("b")]}});
    let request = with(&question("Q"), json!({"tools": [function("a"), function("b")], "tool_choice": allowed}));
    assert_eq!(prompt(&server, &request), prompt(&server, &with(&question("Q"), json!({"tools": [function("b")]}))));

    let schema = json!({"type": "object", "propertyNames": {"type": "string"}});
    let format = |strict: bool| json!({"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}});
    let request = |strict| {
        with(&question("Q"), json!({"response_format": format(strict), "reasoning_effort": "none", "stop": ""}))
    };
    assert!(prompt(&server, &request(false)).contains("to reply:\n{\"type\": \"object\", \"propertyNames\""));
    let reply = server.post(CHAT, &request(false)).json();
    assert!(reply["choices"][0]["message"]["content"].as_str().unwrap().starts_with('{'), "{reply}");
    server.post(CHAT, &request(true)).refused(400, &["propertyNames"]);
}

#[test]
fn truncation_leaves_out_the_oldest_turns_and_a_full_context_is_named() {
    let server = Server::start("llama --max-context 64");
    let turns = ["~".repeat(60), "A".into(), "Q".into(), "B".into(), "R".into()];
    let input: Vec<_> =
        turns.into_iter().zip(["user", "assistant"].repeat(3)).map(|(text, role)| say(role, text)).collect();
    let request = json!({"instructions": "S", "input": input});
    server.post(RESPONSES, &request).refused(400, &["prompt is too long"]);
    let kept = [&[say("system", "S")], &input[2..]].concat();
    assert_same(&server, RESPONSES, with(&request, json!({"truncation": "auto"})), json!({"messages": kept}));
    for (max_tokens, reason) in [(2, "max_tokens"), (99, "model_context_window_exceeded")] {
        let reply = server.post(MESSAGES, &with(&question("Q"), json!({"max_tokens": max_tokens}))).json();
        assert_eq!(reply["stop_reason"], reason);
    }
}

#[test]
fn a_system_message_may_set_the_effort_and_be_cleared() {
    let server = Server::start(SETTINGS);
    let fleeting = |text: &str| with(&say("system", text), json!({"clear_at": "next_user_message"}));
    let [question, answer] = [say("user", "Q"), say("assistant", "A")];
    let messages = json!([question, fleeting("Old"), answer, question, fleeting("New")]);
    let chat = json!({"messages": [question, answer, question, say("system", "New")]});
    assert_same(&server, MESSAGES, json!({"messages": messages}), chat);

    // V4.1 states the effort as a number, and the highest has one digit more.
    let length = |messages: Value, effort: &str| {
        let body = json!({"messages": messages, "thinking": {"type": "adaptive"}, "output_config": {"effort": effort}});
        server.post("/v1/messages/count_tokens", &body).json()["input_tokens"].take()
    };
    let restated = length(json!([question, {"role": "system", "output_config": {"effort": "max"}}]), "low");
    assert_eq!(restated, length(json!([question]), "max"));
    assert_ne!(restated, length(json!([question]), "low"));
}

#[test]
fn a_namespace_is_part_of_its_tools_names_and_its_description_is_kept() {
    let server = Server::start(SETTINGS);
    let group = |name: &str, about: &str| {
        let tools = json!([{"type": "function", "name": "f", "parameters": {}}]);
        json!({"type": "namespace", "name": name, "description": about, "tools": tools})
    };
    let described = json!({"name": "clock__f", "description": "About all tools of `clock`: Time.", "parameters": {}});
    let chat = json!({"messages": [say("user", "Q")], "tools": [function("f"), {"function": described}]});
    let request = json!({"input": "Q", "tools": [group("functions", ""), group("clock", "Time.")]});
    assert_same(&server, RESPONSES, request, chat);
}

#[test]
fn documents_in_a_result_and_a_tools_examples_reach_the_model() {
    let server = Server::start(SETTINGS);
    let text = |text: &str| json!([{"type": "text", "text": text}]);
    let found = json!([
        {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}},
        {"type": "document", "context": "C", "source": {"type": "content", "content": text("D")}},
        {"type": "search_result", "title": "E", "source": "F", "content": text("G")},
        {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
    ]);
    let used = say("assistant", json!([{"type": "tool_use", "id": "1", "name": "f", "input": {}}]));
    let result = say("user", json!([{"type": "tool_result", "tool_use_id": "1", "content": found}]));
    let tool = json!({"name": "f", "description": "Finds.", "input_schema": {}, "input_examples": [{"a": 1}]});

    let all = "A\n\nB\n\nC\n\nD\n\nE\n\nF\n\nG\n\n[document left out: this model cannot read it]";
    let chat = [say("user", "Q"), calling("f", json!({})), say("tool", json!([{"type": "input_text", "text": all}]))];
    let described = json!({"name": "f", "description": "Finds.\n\nExample input: {\"a\":1}", "parameters": {}});
    let chat = json!({"messages": chat, "tools": [{"function": described}]});
    assert_same(&server, MESSAGES, json!({"messages": [say("user", "Q"), used, result], "tools": [tool]}), chat);
}

#[test]
fn references_cannot_copy_a_tool_without_end() {
    let tools = json!([{"name": "f", "description": "x".repeat(1 << 20)}]);
    let added = json!({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}});
    let request = json!({"messages": [say("user", "Q"), say("system", vec![added; 99])], "tools": tools});
    Server::start("llama").post(MESSAGES, &request).refused(400, &["messages[1].content[15].tool.name", "16 MiB"]);
}

#[test]
fn the_description_of_a_response_format_reaches_the_model() {
    let server = Server::start(SETTINGS);
    for (own, shown) in [(Value::Null, "A"), ("A".into(), "A"), ("B".into(), r"A\n\nB")] {
        let stated = json!({"description": "A", "schema": {"description": own}});
        let request = with(&question("Q"), json!({"response_format": {"type": "json_schema", "json_schema": stated}}));
        assert!(prompt(&server, &request).contains(&format!("to reply:\n{{\"description\": \"{shown}\"}}")), "{own}");
    }
    let format = json!({"type": "json_schema", "description": "A", "schema": {"type": "string"}});
    let chat = with(&question("Q"), json!({"response_format": {"type": "json_schema", "json_schema": format}}));
    let request = json!({"input": "Q", "text": {"format": format}, "max_output_tokens": 1});
    assert_eq!(
        server.post(RESPONSES, &request).json()["usage"]["input_tokens"],
        server.post("/tokenize", &chat).json()["count"]
    );
}
