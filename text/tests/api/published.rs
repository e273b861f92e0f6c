//! The tokenizers and chat templates of released models.

use dsc_text::{Conversation, Thinking};
use serde_json::json;

use crate::checkpoints::{check_random_streams, stream};
use crate::folder::{Folder, assert_fails, conversation, conversation_with, public, read_json};
use crate::replies::split;

const BOS: &str = "<｜begin▁of▁sentence｜>";
const EOS: &str = "<｜end▁of▁sentence｜>";

/// A model's template over the miniature's vocabulary, which has the same control tokens.
fn with_template_of(model: &str) -> Folder {
    Folder::llama().with_config_of(model)
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_tokenizers_reproduce_their_test_strings_both_ways() {
    for (model, chat) in [
        ("DeepSeek-V2-Lite", Some(&[100000, 5726, 25, 11598, 185, 185, 77398, 25][..])),
        ("DeepSeek-V3", Some(&[0, 128803, 23166, 128804])),
        ("DeepSeek-V4-Flash", None),
    ] {
        let dir = public(model);
        let tokenizer = Folder::published(model).tokenizer();
        for case in read_json(&dir.join("tokenizer_tests.json")).as_array().unwrap() {
            let text = case["text"].as_str().unwrap();
            let ids = tokenizer.encode(text).unwrap();
            assert_eq!(json!(ids), case["ids"]);
            // Decoding leaves out special tokens.
            let visible = text.replace(BOS, "").replace(EOS, "");
            assert_eq!(tokenizer.decode(&ids).unwrap(), visible);
            assert_eq!(stream(&tokenizer, &ids).concat(), visible);
        }
        assert_eq!(tokenizer.encode_chat(&Conversation::from_prompt(None, "Hi")).ok().as_deref(), chat);
        check_random_streams(&tokenizer, 2000);
    }
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_templates_render_their_formats() {
    let say = |role, content| json!({"role": role, "content": content});
    let chat = json!([say("system", "S"), say("user", "Q"), say("assistant", "R</think>A"), say("user", "é")]);
    let marked = |reply| format!("{BOS}S<｜User｜>Q<｜Assistant｜>{reply}{EOS}<｜User｜>é<｜Assistant｜>");
    for (model, expected) in [
        ("DeepSeek-V2-Lite", format!("{BOS}S\n\nUser: Q\n\nAssistant: R</think>A{EOS}User: é\n\nAssistant:")),
        ("DeepSeek-V3", marked("R</think>A")),
        ("DeepSeek-R1", marked("A")),
        ("DeepSeek-R1-Distill-Llama-8B", marked("A") + "<think>\n"),
    ] {
        let folder = with_template_of(model);
        assert_eq!(folder.tokenizer().render_chat(&conversation(&chat)).unwrap(), expected, "{model}");
    }
    let scattered = conversation(&json!([say("system", "S"), say("user", "Q"), say("system", "T")]));
    for folder in ["DeepSeek-V3", "DeepSeek-R1", "DeepSeek-R1-Distill-Llama-8B"].map(with_template_of) {
        assert_eq!(
            folder.tokenizer().render_chat(&scattered).unwrap().trim_end_matches("<think>\n"),
            format!("{BOS}S<｜User｜>Q\n\n<system-reminder>\nT\n</system-reminder><｜Assistant｜>")
        );
    }
}

#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_templates_set_reasoning_apart_whoever_opens_it() {
    let hi = json!([{"role": "user", "content": "Hi"}]);
    for (model, reply) in
        [("DeepSeek-R1", "<think>\nSo\n</think>\n\nYes"), ("DeepSeek-R1-Distill-Llama-8B", "So\n</think>\n\nYes")]
    {
        let folder = with_template_of(model);
        let tokenizer = folder.tokenizer();
        let prompt = tokenizer.render_chat(&conversation_with(&hi, Thinking::On)).unwrap();
        assert_eq!(prompt, tokenizer.render_chat(&conversation(&hi)).unwrap());
        assert_eq!(split(&tokenizer, &prompt, reply), ["So", "Yes"], "{model}");
        assert_fails(tokenizer.render_chat(&conversation_with(&hi, Thinking::Off)), "no way to turn thinking off");
    }
}
