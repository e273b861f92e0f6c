//! Calls that a model has not written quite as its format asks.

use dsc_text::{Message, ReplyStream, Tokenizer};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::folder::{Folder, message_of, seeds};
use crate::tools::{cut_anywhere, read};

const CAT: &str = r#"{"word": "cat"}"#;

fn reply(tokenizer: &Tokenizer, prompt: &str, text: &str) -> Message {
    let [prompt, text] = [prompt, text].map(|text| tokenizer.encode(&text.replace('¦', "｜DSML｜")).unwrap());
    read(tokenizer, &prompt, &text)
}

#[test]
fn no_argument_of_a_dsml_call_is_lost() {
    let tokenizer = Folder::v4().tokenizer();
    for (body, expected) in [
        (r#"{"word":"cat"}"#, CAT),
        ("```json\n{\"word\": \"cat\"}\n```", CAT),
        (r#"<¦parameter name="word">cat</¦parameter>"#, CAT),
        (r#"<parameter string=true name='word'>cat</¦parameter>"#, CAT),
        (r#"<¦parameter name="a > b">[1]</¦parameter>"#, r#"{"a > b": [1]}"#),
        (r#"{"a": "<b>"}<¦parameter name="b" string="true"><</</¦parameter>"#, r#"{"a": "<b>", "b": "<</"}"#),
        (
            r#"<parameter name="a" string="true">x</parameter><parameter name="b">1</parameter>"#,
            r#"{"a": "x", "b": 1}"#,
        ),
        (r#"<¦parameter name="a">1</¦parameter><b>x</b><¦c>2</¦c>"#, r#"{"a": 1, "b": "x", "c": 2}"#),
        (r#"<¦param name="word" string="true">cat</¦param>"#, CAT),
        (r#"<arguments>{"word": "cat"}</arguments>"#, CAT),
        (r#"<¦parameters><¦parameter name="word">cat</¦parameter></¦parameters>"#, CAT),
        (r#"<¦parameters><¦a>1</¦a></¦parameters><¦b>2</¦b>"#, r#"{"a": 1, "b": 2}"#),
        ("word = cat", "word = cat"),
        ("", "{}"),
    ] {
        let text = format!("So\n\n<¦tool_calls>\n<¦invoke name=\"f\">\n{body}\n</¦invoke>\n</¦tool_calls>\n");
        assert_eq!(reply(&tokenizer, "</think>", &text), message_of("", "So", "f", &[expected]), "{body}");
    }
}

#[test]
fn dsml_calls_are_found_wherever_they_stand() {
    let call = format!("<¦invoke name=\"f\">{CAT}</¦invoke>");
    let block = format!("<¦function_calls>{call}</¦function_calls>");
    let tokenizer = Folder::v32().tokenizer();
    for (prompt, text, [reasoning, content], calls) in [
        ("<think>", format!("Hm\n\n{block}"), ["Hm", ""], 1),
        ("</think>", format!("A{block}\n{block} B"), ["", "A B"], 2),
        ("</think>", format!("{call}\n{call}"), ["", ""], 2),
        ("</think>", block.replace("</¦invoke>", ""), ["", ""], 1),
        ("</think>", "<¦invoke name=\"f\" word=\"cat\"></¦invoke>".into(), ["", ""], 1),
        ("</think>", block.replace(CAT, "<¦parameter name=\"word\">cat</¦parameter>\nb = 2\n"), ["", "b = 2"], 1),
    ] {
        assert_eq!(reply(&tokenizer, prompt, &text), message_of(reasoning, content, "f", &vec![CAT; calls]), "{text}");
    }
}

#[test]
fn v3_and_v31_read_each_others_calls() {
    for tokenizer in [Folder::v3("").tokenizer(), Folder::v31().tokenizer()] {
        for (head, rest, expected) in [
            ("f", CAT.to_owned(), CAT),
            ("f", format!("\n```json\n{CAT}\n```"), CAT),
            ("function", format!("f\n```json\n{CAT}\n```"), CAT),
            ("function", format!("f{CAT}"), CAT),
            ("function", "f".into(), "{}"),
        ] {
            let text =
                format!("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{head}<｜tool▁sep｜>{rest}<｜tool▁call▁end｜>");
            assert_eq!(reply(&tokenizer, "Q", &text), message_of("", "", "f", &[expected]), "{text}");
        }
    }
}

#[test]
fn a_tagged_call_may_have_its_arguments_under_another_key_or_none() {
    let tokenizer = Folder::llama().tokenizer();
    for (members, expected) in [
        (r#""parameters": {"word": "cat"}"#, CAT),
        (r#""type": "function", "parameters": {"word": "cat"}"#, CAT),
        (r#""type": "tool_use", "id": "1", "input": {"word": "cat"}"#, CAT),
        (r#""id": 1, "input": {}"#, r#"{"id": 1, "input": {}}"#),
        (r#""word": "cat""#, CAT),
        (r#""input": "cat""#, r#"{"input": "cat"}"#),
    ] {
        let text = format!(r#"<tool_call>{{"name": "f", {members}}}</tool_call>"#);
        assert_eq!(reply(&tokenizer, "Q", &text), message_of("", "", "f", &[expected]));
    }
}

/// A form of call: its model, and the markup before and after the arguments of a call of `f`, piece by piece.
struct Form {
    tokenizer: Tokenizer,
    opening: &'static [&'static str],
    closing: &'static [&'static str],
}

impl Form {
    fn all() -> [Self; 5] {
        const SECTIONS_END: [&str; 2] = ["<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"];
        let form = |folder: Folder, opening, closing| Self { tokenizer: folder.tokenizer(), opening, closing };
        [
            form(Folder::v4(), &["<¦tool_calls>\n", "<¦invoke name=\"f\">\n"], &["\n</¦invoke>", "\n</¦tool_calls>"]),
            form(Folder::v41(), &["<¦ calls>\n", "<¦ invoke name=\"f\">\n"], &["\n</¦ invoke>", "\n</¦ calls>"]),
            form(
                Folder::v3(""),
                &["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>", "f\n```json\n"],
                &["\n```", SECTIONS_END[0], SECTIONS_END[1]],
            ),
            form(
                Folder::v31(),
                &["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "f", "<｜tool▁sep｜>"],
                &SECTIONS_END,
            ),
            form(Folder::llama(), &["<tool_call>\n", r#"{"name": "f", "arguments": "#], &["}", "\n</tool_call>"]),
        ]
    }

    fn call(&self, arguments: &str) -> String {
        [self.opening, &[arguments], self.closing].concat().concat()
    }

    fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode(&text.replace('¦', "｜DSML｜")).unwrap()
    }

    /// The message of a reply that the model has ended itself.
    fn read_ids(&self, prompt: &str, ids: &[u32]) -> Message {
        let mut stream = ReplyStream::reading_calls(&self.tokenizer, &self.encode(prompt), &[], true).unwrap();
        let mut message = Message::default();
        ids.iter().for_each(|&id| message.extend(&stream.push(&self.tokenizer, id).unwrap().deltas));
        stream.push_end_token();
        message.extend(&stream.finish(&self.tokenizer).unwrap().deltas);
        message
    }

    #[track_caller]
    fn check(&self, prompt: &str, text: &str, expected: Message) {
        assert_eq!(self.read_ids(prompt, &self.encode(text)), expected, "{text}");
    }
}

#[test]
fn json_that_is_not_quite_that_is_read_alike_in_every_form() {
    for form in Form::all() {
        for (written, meant) in [
            (r#"{"a":1,"b":[2,],}"#, r#"{"a": 1, "b": [2]}"#),
            (r#"{'a': 'it\'s "so"', b: True, "c": None}"#, r#"{"a": "it's \"so\"", "b": true, "c": null}"#),
            ("{\"code\": \"x\n\t\\d+\"}", r#"{"code": "x\n\t\\d+"}"#),
            (r#""{\"word\": \"cat\"}""#, CAT),
            (r#"{"word": "cat"}}"#, CAT),
            (r#"{"word": "cat""#, CAT),
            (
                r#"{"id": 123456789012345678901234567890, "x": 1.10}"#,
                r#"{"id": 123456789012345678901234567890, "x": 1.10}"#,
            ),
            (r#"{"tag": "</think>"}"#, r#"{"tag": "</think>"}"#),
        ] {
            form.check("</think>", &form.call(written), message_of("", "", "f", &[meant]));
        }
    }
}

#[test]
fn markup_may_be_missing_and_prose_may_follow_in_every_form() {
    for form in Form::all() {
        let (call, one) = (form.call(CAT), |reasoning, content| message_of(reasoning, content, "f", &[CAT]));
        form.check("<think>", &format!("Hm\n\n{call}"), one("Hm", ""));
        form.check("</think>", &format!("A\n{call} B"), one("", "A B"));
        for kept in 0..form.closing.len() {
            form.check("</think>", &[form.opening, &[CAT], &form.closing[..kept]].concat().concat(), one("", ""));
        }
        let unclosed = call.strip_suffix(form.closing[form.closing.len() - 1]).unwrap();
        form.check("</think>", &format!("{unclosed}\n{call}"), message_of("", "", "f", &[CAT, CAT]));
        form.check("</think>", &format!("{unclosed}\nDone."), one("", "\nDone."));
    }
}

#[test]
fn a_tagged_call_that_the_reasoning_goes_on_from_is_reasoning() {
    let [.., form] = Form::all();
    for reasoning in [format!("Say\n{}\nor not", form.call(CAT)), form.call(CAT), "A <tool_call> tag".into()] {
        form.check("<think>", &format!("{reasoning}\n</think>No"), message_of(&reasoning, "No", "f", &[]));
    }
    let cut_off = form.call(CAT);
    assert_eq!(reply(&form.tokenizer, "<think>", &cut_off), message_of(&cut_off, "", "f", &[]));
}

#[test]
fn a_dsml_parameter_may_lack_its_end_or_have_the_wrong_kind() {
    let [form, ..] = Form::all();
    let [text, json] = ["true", "false"].map(|flag| format!("<¦parameter name=\"{flag}\" string=\"{flag}\">"));
    for (body, expected) in [
        (format!("{text}a\n{json}True"), r#"{"true": "a", "false": true}"#),
        (format!("{text}a\n</parameter>\n{json}cat</¦parameter>"), r#"{"true": "a\n", "false": "cat"}"#),
        (format!("{text}</parameter>\n</¦parameter>"), r#"{"true": "</parameter>\n"}"#),
    ] {
        form.check("</think>", &form.call(&body), message_of("", "", "f", &[expected]));
    }
}

/// Replies are made of the forms' own markup in any order, so that every state meets every input.
#[test]
fn any_markup_reads_the_same_however_it_is_cut_and_loses_no_prose() {
    let common = [
        "<think>", "</think>", "\n", " ", "<", "</", "{", "}", "[", "]", "\"", "'", "\\", ":", ",", "```", "é", "word",
        CAT,
    ];
    let parameter =
        ["<¦parameter name=\"a\" string=\"true\">", "<¦parameter name=\"b\">", "</¦parameter>", "¦", "<c>", "</c>"];
    for form in Form::all() {
        let pieces = [&common, &parameter[..], form.opening, form.opening, form.closing].concat();
        for seed in seeds(300) {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let text: String = (0..random.random_range(0..30)).map(|_| *pieces.choose(&mut random).unwrap()).collect();
            let (prompt, ids) = (["Q", "<think>", "</think>"].choose(&mut random).unwrap(), form.encode(&text));
            let message = form.read_ids(prompt, &ids);
            assert_eq!(form.read_ids(prompt, &cut_anywhere(&form.tokenizer, &ids, &mut random)), message, "{text}");
            if form.opening[0] == "<tool_call>\n" && message.tool_calls.is_empty() {
                let words = |text: &str| text.matches("word").count();
                assert_eq!(words(&message.reasoning) + words(&message.content), words(&text), "{text}");
            }
        }
    }
}
