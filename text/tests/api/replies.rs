//! Splitting replies into reasoning, content and tool calls.

use dsc_text::{Delta, Message, ReplyStream, Thinking, Tokenizer};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::folder::{Folder, conversation_with, message_of};

fn read_ids(tokenizer: &Tokenizer, prompt: &[u32], reply: &[u32], stops: &[String]) -> (String, Message) {
    let mut stream = ReplyStream::new(tokenizer, prompt, stops).unwrap();
    let mut pieces: Vec<_> = reply.iter().map(|&id| stream.push(tokenizer, id).unwrap()).collect();
    pieces.push(stream.finish(tokenizer).unwrap());
    let mut message = Message::default();
    message.extend(pieces.iter().flat_map(|piece| &piece.deltas));
    (pieces.into_iter().map(|piece| piece.text).collect(), message)
}

/// The reasoning and the content.
pub(crate) fn split(tokenizer: &Tokenizer, prompt: &str, reply: &str) -> [String; 2] {
    let [prompt, reply] = [prompt, reply].map(|text| tokenizer.encode(text).unwrap());
    let (text, message) = read_ids(tokenizer, &prompt, &reply, &[]);
    assert_eq!(text, tokenizer.decode(&reply).unwrap());
    [message.reasoning, message.content]
}

#[test]
fn the_prompt_says_where_a_reply_starts() {
    let tokenizer = Folder::v41().tokenizer();
    for (prompt, reply, expected) in [
        ("Q<think>", "\nSo 🦀\n</think>\n\nYes\n", ["So 🦀", "Yes\n"]),
        ("Q<think>", "Cut off", ["Cut off", ""]),
        ("Q<think>So", "\nthen</think>Yes", ["\nthen", "Yes"]),
        ("Q</think>", "Yes <", ["", "Yes <"]),
        ("Q<think>So</think>Y", "\nes", ["", "\nes"]),
        ("Q", "<think>So</think>Yes", ["So", "Yes"]),
        ("Q", "\nA <think>tag</think>", ["", "\nA <think>tag</think>"]),
    ] {
        assert_eq!(split(&tokenizer, prompt, reply), expected);
    }
}

#[test]
fn with_a_template_only_a_final_marker_counts() {
    let tokenizer = Folder::v41().set("config.json", "model_type", json!("deepseek_v3")).tokenizer();
    assert_eq!(split(&tokenizer, "Q<think>\n", "So</think>Yes"), ["So", "Yes"]);
    assert_eq!(split(&tokenizer, "What is <think>?<｜Assistant｜>", "A tag"), ["", "A tag"]);
    assert_eq!(split(&tokenizer, "Explain <think><｜end▁of▁sentence｜>", "A tag"), ["", "A tag"]);
    // Qwen3 opens its own reasoning, unless its template has closed that already.
    assert_eq!(split(&tokenizer, "assistant\n", "<think>\nSo\n</think>\n\nYes"), ["So", "Yes"]);
    assert_eq!(split(&tokenizer, "assistant\n<think>\n\n</think>\n\n", "Yes"), ["", "Yes"]);
}

#[test]
fn markers_count_even_if_special_but_not_if_spelled_out() {
    let folder = Folder::v41();
    let tokenizer = folder.tokenizer();
    let encode = |text| tokenizer.encode(text).unwrap();
    let reply = ["Is </", "think> a tag?</think>Yes"].map(encode).concat();
    let (_, message) = read_ids(&tokenizer, &encode("<think>"), &reply, &[]);
    assert_eq!([message.reasoning, message.content], ["Is </think> a tag?", "Yes"]);

    let file = std::fs::read_to_string(folder.path().join("tokenizer.json")).unwrap();
    let mut added = serde_json::from_str::<Value>(&file).unwrap()["added_tokens"].take();
    added.as_array_mut().unwrap().iter_mut().for_each(|token| token["special"] = true.into());
    let tokenizer = folder.set("tokenizer.json", "added_tokens", added).tokenizer();
    assert_eq!(split(&tokenizer, "<think>", "So</think>Yes"), ["So", "Yes"]);
}

#[test]
fn each_token_is_given_out_as_it_comes() {
    let tokenizer = Folder::v41().tokenizer();
    let mut stream = ReplyStream::new(&tokenizer, &tokenizer.encode("<think>").unwrap(), &[]).unwrap();
    let ids = tokenizer.encode("R</think>A").unwrap();
    let deltas: Vec<_> = ids.into_iter().map(|id| stream.push(&tokenizer, id).unwrap().deltas).collect();
    assert_eq!(deltas, [vec![Delta::Reasoning("R".into())], vec![], vec![Delta::Content("A".into())]]);
}

#[test]
fn a_stop_string_counts_only_in_the_answer_and_cuts_the_text_there_too() {
    let tokenizer = Folder::v41().tokenizer();
    let [prompt, reply] = ["<think>", "in the</think>on the end"].map(|text| tokenizer.encode(text).unwrap());
    for (stop, expected) in [
        ("he", "on t"),
        ("</think>", "on the end"),
        ("ink>o", "on the end"),
        ("e e", "on th"),
        ("end of", "on the end"),
    ] {
        let (text, message) = read_ids(&tokenizer, &prompt, &reply, &[stop.into()]);
        assert_eq!(
            [text, message.reasoning, message.content],
            [&format!("in the</think>{expected}"), "in the", expected]
        );
    }
}

#[test]
fn an_answer_reads_back_as_the_message_that_wrote_it() {
    let arguments = [r#"{"city": "Zürich \"old\"\n", "note": "", "days": [1, {"a": null}]}"#, "{}"];
    let calls = arguments.map(|json| json!({"function": {"name": "look_up", "arguments": json}}));
    let question = json!({"role": "user", "content": "Q"});
    let answer = json!({"role": "assistant", "reasoning": "R", "content": "a < b", "tool_calls": calls});
    for tokenizer in [Folder::v41().tokenizer(), Folder::v4().tokenizer()] {
        for (thinking, reasoning) in [(Thinking::On, "R"), (Thinking::Off, "")] {
            let [prompt, whole] = [json!([question]), json!([question, answer])].map(|messages| {
                let root = json!({"messages": messages, "tools": [{"function": {"name": "look_up"}}]});
                tokenizer.encode_chat(&conversation_with(&root, thinking)).unwrap()
            });
            let (_, message) = read_ids(&tokenizer, &prompt, whole.strip_prefix(&prompt[..]).unwrap(), &[]);
            assert_eq!(message, message_of(reasoning, "a < b", "look_up", &arguments));
        }
    }
}

/// Random ids are full of broken characters. With no DSML token, only `</think>` and line feeds may go missing.
#[test]
fn random_replies_lose_no_text() {
    let tokenizer = Folder::v41().tokenizer();
    let [think, end_think, dsml] = ["<think>", "</think>", "｜DSML｜"].map(|text| tokenizer.encode(text).unwrap()[0]);
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..500 {
        let mut reply: Vec<u32> = (0..rng.random_range(0..40)).map(|_| rng.random_range(0..340)).collect();
        reply.retain(|&id| id != dsml);
        reply.insert(rng.random_range(0..=reply.len()), end_think);
        let (text, message) = read_ids(&tokenizer, &[think], &reply, &["a".into(), "e\u{FFFD}".into()]);
        let (reasoning, content) = text.split_once("</think>").unwrap_or((&text, ""));
        let found = [message.reasoning, message.content].map(|text| text.replace('\n', ""));
        assert_eq!(found, [reasoning, content].map(|text| text.replace("</think>", "").replace('\n', "")), "{reply:?}");
    }
}

#[test]
fn a_stop_string_can_count_anywhere() {
    let tokenizer = Folder::v41().tokenizer();
    let [prompt, reply] = ["<think>", "in the</think>on the end"].map(|text| tokenizer.encode(text).unwrap());
    for (stop, expected) in [
        ("he", ["in t", "in t", ""]),
        ("</think>", ["in the", "in the", ""]),
        ("e e", ["in the</think>on th", "in the", "on th"]),
        ("</think>x", ["in the</think>on the end", "in the", "on the end"]),
        ("end of", ["in the</think>on the end", "in the", "on the end"]),
    ] {
        let mut stream = ReplyStream::new(&tokenizer, &prompt, &[stop.into()]).unwrap().stopping_anywhere();
        let mut pieces: Vec<_> = reply.iter().map(|&id| stream.push(&tokenizer, id).unwrap()).collect();
        pieces.push(stream.finish(&tokenizer).unwrap());
        let mut message = Message::default();
        message.extend(pieces.iter().flat_map(|piece| &piece.deltas));
        let text: String = pieces.into_iter().map(|piece| piece.text).collect();
        assert_eq!([text, message.reasoning, message.content], expected, "{stop}");
    }
}
