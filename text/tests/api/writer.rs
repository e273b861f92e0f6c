//! Whole replies from made-up logits: where they end, and what a grammar lets through.

use dsc_text::{
    Constraint, FinishReason, Form, Grammar, Message, OutputProcessor, Penalties, ReplyParams, SamplingSettings,
    TokenizerBundle, ToolRule,
};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::folder::{Folder, assert_fails, message_of};
use crate::tools::every_format;

const VOCABULARY: usize = 400;
const CHAT: Form = Form::Message { max_calls: usize::MAX };

fn language(folder: &Folder) -> TokenizerBundle {
    let generation = folder.generation().unwrap();
    let end_tokens = generation.end_tokens().to_vec();
    TokenizerBundle::new(folder.tokenizer(), generation, VOCABULARY, end_tokens)
}

fn params(form: Form, grammar: Option<Grammar>) -> ReplyParams {
    let (sampling, penalties, stop) = (SamplingSettings::GREEDY, Penalties::default(), Vec::new());
    ReplyParams {
        sampling,
        seed: 0,
        penalties,
        max_tokens: 3000,
        stop,
        ignore_eos: false,
        logprobs: None,
        form,
        grammar,
    }
}

/// The reply of a model that would like to write `script`, and after that anything that ends soon.
fn write(
    language: &TokenizerBundle,
    prompt: &str,
    params: ReplyParams,
    script: &str,
    seed: u64,
) -> (Message, FinishReason) {
    let encode = |text| language.tokenizer().encode(text).unwrap();
    let closers: Vec<u32> =
        ["\"", "}", "]", "<", "/", "｜DSML｜", "<｜end▁of▁sentence｜>"].map(|text| encode(text)[0]).into();
    let mut writer = OutputProcessor::new(language, &encode(prompt), params).unwrap();
    let (mut script, mut random, mut message) =
        (encode(script).into_iter(), ChaCha8Rng::seed_from_u64(seed), Message::default());
    loop {
        let mut logits: Vec<f32> = (0..VOCABULARY).map(|_| random.random()).collect();
        logits[closers[random.random_range(0..closers.len())] as usize] = 2.0;
        script.next().into_iter().for_each(|id| logits[id as usize] = 3.0);
        let (_, progress) = writer.advance(&logits).unwrap();
        message.extend(&progress.deltas);
        if let Some(ending) = progress.ending {
            return (message, ending);
        }
    }
}

#[test]
fn a_stop_string_counts_only_in_the_answer() {
    let language = language(&Folder::v41());
    let stopping = |form| ReplyParams { stop: vec!["never".into(), "end".into()], ..params(form, None) };
    let script = "the end</think>no en, the end.";
    let (message, ending) = write(&language, "<think>", stopping(CHAT), script, 0);
    assert_eq!(
        (&*message.reasoning, &*message.content, ending),
        ("the end", "no en, the ", FinishReason::Stop("end".into()))
    );
    assert_eq!(write(&language, "<think>", stopping(Form::Text), script, 0).0.content, "the ");

    let call = "en<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"end\">\n</｜DSML｜ invoke>\n</｜DSML｜ calls><｜end▁of▁sentence｜>";
    let (message, ending) = write(&language, "</think>", stopping(CHAT), call, 0);
    assert_eq!((&*message.content, &*message.tool_calls[0].name, ending), ("en", "end", FinishReason::Complete));
}

#[test]
fn a_reply_ends_at_its_length_or_before_a_call_too_many() {
    let language = language(&Folder::llama());
    let short = ReplyParams { max_tokens: 2, stop: vec!["@x".into()], ..params(CHAT, None) };
    let (message, ending) = write(&language, "Q", short, "~@#$", 0);
    assert_eq!((&*message.content, ending), ("~@", FinishReason::Length));
    let calls = "<tool_call>{\"name\": \"f\"}</tool_call>".repeat(3) + "<｜end▁of▁sentence｜>";
    for max_calls in 0..5 {
        let (message, ending) = write(&language, "Q", params(Form::Message { max_calls }, None), &calls, 0);
        assert_eq!((message.tool_calls.len(), ending), (max_calls.min(3), FinishReason::Complete));
    }
}

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "unit": {"enum": ["C", "Celsius"]},
            "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
            "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2},
            "extra": {"type": "boolean"},
        },
        "required": ["city", "unit", "code", "days"],
        "additionalProperties": false,
        "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
    })
}

#[track_caller]
fn assert_fits_schema(json: &str) {
    let value: Value = serde_json::from_str(json).unwrap_or_else(|_| panic!("{json}"));
    let (code, days) = (value["code"].as_str().unwrap(), value["days"].as_array().unwrap());
    assert!(value["city"].is_string() && (value["unit"] == "C" || value["unit"] == "Celsius"), "{json}");
    assert!(code.len() == 2 && code.bytes().all(|letter| letter.is_ascii_uppercase()), "{json}");
    assert!((1..=2).contains(&days.len()) && days.iter().all(|day| (1..=7).contains(&day.as_u64().unwrap())), "{json}");
    assert_eq!(value.as_object().unwrap().len(), 4 + usize::from(value["extra"].is_boolean()), "{json}");
}

#[test]
fn a_schema_holds_from_the_end_of_the_reasoning() {
    let language = language(&Folder::llama());
    let grammar = Grammar::new(&language, &Constraint { schema: Some(schema()), ..Constraint::default() }).unwrap();
    for seed in 0..30 {
        let (prompt, script, reasoning) = [
            ("<think>", "free</think>\n\nprose", "free"),
            ("Q", "<think>free</think>", "free"),
            ("</think>", "<think>prose", ""),
        ][seed as usize % 3];
        let (message, ending) = write(&language, prompt, params(CHAT, Some(grammar.clone())), script, seed);
        assert_eq!((&*message.reasoning, ending), (reasoning, FinishReason::Complete));
        assert_fits_schema(&message.content);
    }
}

fn tools() -> Vec<ToolRule> {
    ["get", "get_all"].map(|name| ToolRule { name: name.into(), parameters: schema(), strict: true }).into()
}

#[test]
fn a_required_call_fits_its_schema_in_every_format() {
    for (name, folder) in every_format() {
        let language = language(&folder);
        for seed in 0..12 {
            let constraint = Constraint { schema: None, tools: tools(), must_call: true, single_call: seed % 2 == 0 };
            let grammar = Grammar::new(&language, &constraint).unwrap_or_else(|error| panic!("{name}: {error}"));
            let (message, ending) = write(&language, "</think>", params(CHAT, Some(grammar)), "No.", seed);
            assert_eq!((&*message.content, ending), ("", FinishReason::Complete), "{name}");
            assert!(message.tool_calls.len() == 1 || !constraint.single_call && message.tool_calls.len() > 1, "{name}");
            for call in message.tool_calls {
                assert!(call.name == "get" || call.name == "get_all", "{name}: {call:?}");
                assert_fits_schema(&call.arguments);
            }
        }
    }
}

#[test]
fn a_strict_tool_binds_only_once_a_call_begins() {
    for (name, folder) in every_format() {
        let language = language(&folder);
        let grammar = Grammar::new(&language, &Constraint { tools: tools(), ..Constraint::default() }).unwrap();
        let reply = |script: &str| write(&language, "</think>", params(CHAT, Some(grammar.clone())), script, 1).0;
        assert_eq!(reply("a < b<｜end▁of▁sentence｜>"), message_of("", "a < b", "", &[]));
        let opener = match name {
            "V3" => "<｜tool▁calls▁begin｜>",
            "V3.2" | "V4" | "V4.1" => "<｜DSML｜",
            _ => "<tool_call>",
        };
        let message = reply(&format!("Wait.{opener}nonsense"));
        assert_eq!(message.content, "Wait.", "{name}");
        assert_fits_schema(&message.tool_calls[0].arguments);
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_unless_it_was_not_promised() {
    let language = language(&Folder::llama());
    let compile = |constraint| Grammar::new(&language, &constraint).map(drop);
    for (schema, words) in [
        (json!({"type": "wide"}), "wide"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "nsatisfiable"),
        (json!({"$ref": "other.json"}), "other.json"),
    ] {
        assert_fails(compile(Constraint { schema: Some(schema.clone()), ..Constraint::default() }), words);
        let parameters = json!({"properties": {"a": schema}, "required": ["a"]});
        let calling = |strict| {
            let tools = vec![ToolRule { name: "f".into(), parameters: parameters.clone(), strict }];
            compile(Constraint { tools, must_call: true, ..Constraint::default() })
        };
        assert!(calling(true).is_err() && calling(false).is_ok());
    }
}
