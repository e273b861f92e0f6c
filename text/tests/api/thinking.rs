//! Thinking, for models with a chat template.

use dsc_text::{Error, Thinking};
use serde_json::json;

use crate::folder::{Folder, assert_fails, conversation_with, effort};

fn render(template: &str, thinking: Thinking) -> Result<String, Error> {
    let conversation = conversation_with(&json!([{"role": "latest_reminder", "content": "Hi"}]), thinking);
    Folder::llama().with("chat_template.jinja", template).tokenizer().render_chat(&conversation)
}

#[test]
fn a_template_gets_only_the_variables_that_were_asked_for() {
    let template = "{{ messages[0].role }} {{ thinking }} {{ enable_thinking }} {{ reasoning_effort | default('-') }}";
    for (thinking, expected) in [
        (Thinking::Usual, "system   -"),
        (Thinking::On, "system True True -"),
        (Thinking::Off, "system False False -"),
        (effort("low"), "system True True low"),
        (effort("64"), "system True True 64"),
    ] {
        assert_eq!(render(template, thinking).unwrap(), expected);
    }
}

#[test]
fn a_wish_that_the_template_would_ignore_is_refused() {
    let (never, always) = ("Answer:", "Answer:<think>\n\n");
    assert_eq!(render(never, Thinking::Off).unwrap(), "Answer:");
    assert_eq!(render(always, Thinking::On).unwrap(), "Answer:<think>\n");
    assert_fails(render(never, Thinking::On), "no way to turn thinking on");
    assert_fails(render(always, Thinking::Off), "no way to turn thinking off");
    assert_fails(render("{{ thinking }}", effort("max")), "no reasoning effort to set");
}
