//! What a grammar lets through of the wishes of a made-up model.

use dsc_text::{Constraint, Grammar, GrammarCompiler, Message, Phase, ReplyStream, Tokenizer, ToolRule};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::folder::{Folder, assert_fails, message_of};
use crate::tools::every_format;

const VOCABULARY: usize = 400;

struct Model {
    tokenizer: Tokenizer,
    end_tokens: Vec<u32>,
    compiler: GrammarCompiler,
}

impl Model {
    fn new(folder: &Folder) -> Self {
        let (tokenizer, end_tokens) = (folder.tokenizer(), folder.generation().unwrap().end_tokens().to_vec());
        Self { compiler: GrammarCompiler::new(&tokenizer, VOCABULARY, &end_tokens).unwrap(), tokenizer, end_tokens }
    }

    fn compile(&self, constraint: &Constraint) -> Result<Grammar, dsc_text::Error> {
        self.compiler.compile(&self.tokenizer, constraint)
    }

    /// The reply of a model that would like to write `script`, and after that anything that ends soon.
    fn write(&self, prompt: &str, mut grammar: Grammar, script: &str, seed: u64) -> Message {
        let (tokenizer, encode) = (&self.tokenizer, |text| self.tokenizer.encode(text).unwrap());
        let closers = ["\"", "}", "]", "<", "/", "｜DSML｜", "<｜end▁of▁sentence｜>"].map(|text| encode(text)[0]);
        let mut stream = ReplyStream::reading_calls(tokenizer, &encode(prompt), &[], true).unwrap();
        let (mut script, mut random) = (encode(script).into_iter(), ChaCha8Rng::seed_from_u64(seed));
        let mut message = Message::default();
        for _ in 0..3000 {
            let mut logits: Vec<f32> = (0..VOCABULARY).map(|_| random.random()).collect();
            logits[closers[random.random_range(0..closers.len())] as usize] = 2.0;
            script.next().into_iter().for_each(|id| logits[id as usize] = 3.0);
            let (before, mask) = (stream.phase(), grammar.mask(stream.phase()).unwrap());
            let allowed = (0..VOCABULARY).filter(|id| mask[id / 32] >> (id % 32) & 1 == 1);
            let token = allowed.max_by(|&one, &other| logits[one].total_cmp(&logits[other])).unwrap() as u32;
            let is_over = self.end_tokens.contains(&token) || {
                message.extend(&stream.push(tokenizer, token).unwrap().deltas);
                ![before, stream.phase()].contains(&Phase::Reasoning) && grammar.accept(token).unwrap()
            };
            if is_over {
                message.extend(&stream.finish(tokenizer).unwrap().deltas);
                return message;
            }
        }
        panic!("the reply does not end: {message:?}");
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
    let model = Model::new(&Folder::llama());
    let grammar = model.compile(&Constraint { schema: Some(schema()), ..Constraint::default() }).unwrap();
    for seed in 0..30 {
        let (prompt, script, reasoning) = [
            ("<think>", "free</think>\n\nprose", "free"),
            ("Q", "<think>free</think>", "free"),
            ("</think>", "<think>prose", ""),
        ][seed as usize % 3];
        let message = model.write(prompt, grammar.clone(), script, seed);
        assert_eq!(message.reasoning, reasoning);
        assert_fits_schema(&message.content);
    }
}

fn tools() -> Vec<ToolRule> {
    ["get", "get_all"].map(|name| ToolRule { name: name.into(), parameters: schema(), strict: true }).into()
}

#[test]
fn a_required_call_fits_its_schema_in_every_format() {
    for (name, folder) in every_format() {
        let model = Model::new(&folder);
        for seed in 0..12 {
            let constraint =
                Constraint { tools: tools(), must_call: true, single_call: seed % 2 == 0, ..Constraint::default() };
            let grammar = model.compile(&constraint).unwrap_or_else(|error| panic!("{name}: {error}"));
            let message = model.write("</think>", grammar, "No.", seed);
            assert_eq!(message.content, "", "{name}");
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
        let model = Model::new(&folder);
        let grammar = model.compile(&Constraint { tools: tools(), ..Constraint::default() }).unwrap();
        let reply = |script: &str| model.write("</think>", grammar.clone(), script, 1);
        assert_eq!(reply("a < b<｜end▁of▁sentence｜>"), message_of("", "a < b", "", &[]));
        let opener = match name {
            "V3" | "V3.1" => "<｜tool▁calls▁begin｜>",
            "V3.2" | "V4" | "V4.1" | "DSML by a template" => "<｜DSML｜",
            _ => "<tool_call>",
        };
        let message = reply(&format!("Wait.{opener}nonsense"));
        assert_eq!(message.content, "Wait.", "{name}");
        assert_fits_schema(&message.tool_calls[0].arguments);
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_unless_it_was_not_promised() {
    let model = Model::new(&Folder::llama());
    let compile = |constraint| model.compile(&constraint).map(drop);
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
