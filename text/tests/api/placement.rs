//! In every format, each message reaches the model, and in its place.

use dsc_text::{Thinking, Tokenizer};
use serde_json::{Value, json};

use crate::folder::{Folder, conversation_with};
use crate::tools::{every_format, with_tool};

/// Like the template of the R1 distills, this keeps only the last system message.
const LAST_SYSTEM: &str = "{% set all = messages | selectattr('role', 'eq', 'system') | list %}{{ all[-1].content }}\
    {% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}";

fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn render(tokenizer: &Tokenizer, messages: &[Value], thinking: Thinking) -> String {
    tokenizer.render_chat(&conversation_with(&with_tool(messages), thinking)).unwrap()
}

fn formats() -> impl Iterator<Item = (&'static str, Tokenizer)> {
    let distill = ("a distill", Folder::llama().with("chat_template.jinja", LAST_SYSTEM));
    every_format().into_iter().chain([distill]).map(|(name, folder)| (name, folder.tokenizer()))
}

/// The numbers that follow each `#` in the prompt.
fn marks(prompt: &str) -> Vec<u32> {
    prompt.split('#').filter_map(|rest| rest.chars().next()?.to_digit(10)).collect()
}

fn calling(ids: &[&str]) -> Value {
    let call = |(index, id)| json!({"id": id, "function": {"name": "f", "arguments": {"a": format!("#{index}")}}});
    let calls: Value = ids.iter().enumerate().map(call).collect();
    json!({"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": calls})
}

fn result(id: &str, content: &str) -> Value {
    json!({"role": "tool", "tool_call_id": id, "content": content})
}

#[test]
fn calls_keep_their_order_and_results_follow_it() {
    let chat = [say("user", "Q"), calling(&["z", "a", "m"]), result("m", "#5"), result("z", "#3"), result("a", "#4")];
    let unmatched = [say("user", "Q"), calling(&["z", "a"]), result("y", "#2"), result("b", "#3")];
    for (name, tokenizer) in formats() {
        assert_eq!(marks(&render(&tokenizer, &chat, Thinking::Usual)), [0, 1, 2, 3, 4, 5], "{name}");
        assert_eq!(marks(&render(&tokenizer, &unmatched, Thinking::Usual)), [0, 1, 2, 3], "{name}");
    }
}

#[test]
fn no_system_message_is_lost_or_moved() {
    let roles = ["developer", "system", "user", "system", "assistant", "developer", "user", "system"];
    let chat: Vec<_> = roles.iter().enumerate().map(|(index, role)| say(role, &format!("#{index}"))).collect();
    for (name, tokenizer) in formats() {
        let [earlier, whole] = [&chat[..4], &chat].map(|messages| render(&tokenizer, messages, Thinking::Usual));
        assert_eq!(marks(&whole), [0, 1, 2, 3, 4, 5, 6, 7], "{name}");
        assert!(whole.contains(r#""name": "f""#), "{name}: {whole}");
        assert!(whole.starts_with(&earlier[..earlier.find("#3").unwrap()]), "{name}: {whole}");
    }
}

#[test]
fn a_template_that_writes_system_messages_in_place_gets_them_as_they_are() {
    let template = "{# tools #}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let tokenizer = Folder::llama().with("chat_template.jinja", template).tokenizer();
    let chat = [say("system", "S"), say("developer", "D"), say("user", "Q"), say("system", "T")];
    assert_eq!(render(&tokenizer, &chat, Thinking::Usual), "[system]S[system]D[user]Q[system]T");
}

#[test]
fn a_system_message_amid_calls_does_not_cost_v32_its_reasoning() {
    let chat = [say("user", "Q"), calling(&["a"]), say("system", "#2"), result("a", "#1")];
    let prompt = render(&Folder::v32().tokenizer(), &chat, Thinking::On);
    assert_eq!(marks(&prompt), [0, 1, 2]);
    assert!(prompt.contains("<think>Hm</think>"), "{prompt}");
}

#[test]
fn a_call_with_no_result_does_not_take_that_of_the_next() {
    let chat = [say("user", "Q"), calling(&["a", "b"]), result("b", "#2"), calling(&["c"]), result("c", "#3")];
    for (name, tokenizer) in formats() {
        let prompt = render(&tokenizer, &chat, Thinking::Usual).replace("[no result]", "#9");
        assert_eq!(marks(&prompt), [0, 1, 9, 2, 0, 3], "{name}");
    }
}

#[test]
fn a_stray_result_swaps_no_others_and_calls_may_be_spread_over_messages() {
    let stray = [say("user", "Q"), calling(&["a", "b"]), result("b", "#3"), result("x", "#4"), result("a", "#2")];
    let spread = [say("user", "Q"), calling(&["a"]), calling(&["b"]), result("b", "#3"), result("a", "#2")];
    let remarked = [say("user", "Q"), calling(&["a"]), say("assistant", "#1"), result("a", "#2")];
    for (name, tokenizer) in formats() {
        let marks = |chat: &[Value]| marks(&render(&tokenizer, chat, Thinking::Usual).replace("[no result]", "#9"));
        assert_eq!(marks(&stray), [0, 1, 2, 3, 4], "{name}");
        assert_eq!(marks(&spread), [0, 0, 2, 3], "{name}");
        assert_eq!(marks(&remarked), [1, 0, 2], "{name}");
    }
}

#[test]
fn a_result_that_comes_after_a_further_answer_is_not_taken_for_another() {
    let chat = [say("user", "Q"), calling(&["a"]), say("user", "#1"), calling(&["b"]), result("a", "#2")];
    for (name, tokenizer) in formats() {
        let prompt = render(&tokenizer, &chat, Thinking::Usual).replace("[no result]", "#9");
        assert_eq!(marks(&prompt), [0, 9, 1, 0, 9, 2], "{name}");
        assert!(prompt.contains("[result of an earlier call of f]\n#2"), "{name}: {prompt}");
    }
}
