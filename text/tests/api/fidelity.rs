//! Random conversations in every format: all that they say reaches the model in its place, the prompt ends where the
//! model is to speak, and a further turn leaves the prompt before it as it was.

use std::fs;

use dsc_text::{Conversation, Error, Thinking, Tokenizer};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::folder::{Folder, seeds};
use crate::tools::every_format;

/// Templates with the habits of common ones.
const HABITS: [(&str, &str); 5] = [
    (
        "keeps the last system message and cuts reasoning, as the R1 distills' does",
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}\
         {% for m in messages %}{% if m.role == 'user' %}<｜User｜>{{ m.content }}{% elif m.role == 'assistant' %}\
         <｜Assistant｜>{{ m.content.split('</think>') | last }}{{ eos_token }}{% endif %}{% endfor %}\
         {{ '<｜Assistant｜><think>\n' if add_generation_prompt }}",
    ),
    (
        "writes any role, lists tools and writes no calls, as SmolLM3's does",
        "{{ tools | tojson }}{# <tool_call> #}{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}\n{% endfor %}\
         {{ '[assistant]' if add_generation_prompt }}",
    ),
    (
        "writes calls and has a switch, as Qwen3's does",
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}\
         <tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}\n{% endfor %}\
         {% if add_generation_prompt %}[assistant]{{ '<think></think>' if enable_thinking is false }}{% endif %}",
    ),
    (
        "has no system role and wants turns to alternate, as Gemma's does",
        "{% for m in messages %}{% if m.role == 'system' or loop.previtem and loop.previtem.role == m.role %}\
         {{ raise_exception('Alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}\n{% endfor %}\
         {{ '[assistant]' if add_generation_prompt }}",
    ),
    (
        "opens an answer only after a question, as V3.1's does",
        "{% for m in messages %}{{ '<｜Assistant｜></think>' if m.role == 'assistant' else '<｜User｜>' }}{{ m.content }}\
         {% endfor %}{% if add_generation_prompt and messages[-1].role == 'user' %}\
         <｜Assistant｜>{{ '<think>' if thinking else '</think>' }}{% endif %}",
    ),
];

fn with_template(template: &str) -> Folder {
    Folder::v3("").with("chat_template.jinja", template)
}

/// The built-in formats, and a template for each of the [`HABITS`].
fn own_formats() -> Vec<(&'static str, Folder)> {
    let mut all: Vec<_> = every_format().into_iter().filter(|(name, _)| *name != "V3").collect();
    // The shared template for V3 writes no turns, so the distills' template stands in, with V3's tokens for tools.
    all.push(("V3", Folder::v3(HABITS[0].1)));
    all.extend(HABITS.map(|(name, template)| (name, with_template(template))));
    all
}

/// Writes a conversation whose texts are `§0§`, `§1§` and so on, in the order in which a prompt must have them.
struct Author {
    random: ChaCha8Rng,
    messages: Vec<Value>,
    marks: usize,
    has_tools: bool,
}

impl Author {
    fn mark(&mut self) -> String {
        self.marks += 1;
        format!("§{}§", self.marks - 1)
    }

    fn say(&mut self, roles: &[&str]) {
        let message = json!({"role": roles.choose(&mut self.random), "content": self.mark()});
        self.messages.push(message);
    }

    /// Adds what a client might send between two replies: perhaps the last of them, results, and further messages.
    fn add_turn(&mut self) {
        if self.messages.is_empty() {
            (0..self.random.random_range(0..3)).for_each(|_| self.say(&["system", "developer"]));
            self.say(&["user"]);
        } else if self.has_tools && self.random.random() {
            self.call_tools();
        } else {
            // An answer that comes with reasoning of its own may mention the tag that ends that.
            let content = format!("{}</think>{}", self.mark(), self.mark());
            self.messages.push(json!({"role": "assistant", "reasoning_content": "Hm", "content": content}));
        }
        (0..self.random.random_range(0..3)).for_each(|_| self.say(&["user", "user", "system", "developer"]));
    }

    fn call_tools(&mut self) {
        let content = if self.random.random() { self.mark().into() } else { Value::Null };
        let mut calls = Vec::new();
        for _ in 0..self.random.random_range(1..4) {
            let arguments = json!({"a": format!("{}</think>", self.mark())});
            let arguments = if self.random.random() { arguments.to_string().into() } else { arguments };
            let id = format!("{:09}", self.random.random_range(0..1_000_000_000));
            calls.push(json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}));
        }
        let result = |call: &Value| json!({"role": "tool", "tool_call_id": call["id"], "content": self.mark()});
        let mut results: Vec<Value> = calls.iter().map(result).collect();
        results.shuffle(&mut self.random);
        self.messages.push(json!({"role": "assistant", "content": content, "tool_calls": calls}));
        self.messages.extend(results);
    }

    fn conversation(&self, last: Option<Value>, thinking: Thinking) -> Conversation {
        let function =
            json!({"name": "f", "description": "THE TOOL", "parameters": {"type": "object", "properties": {}}});
        let tools = Vec::from_iter(self.has_tools.then(|| json!({"type": "function", "function": function})));
        let mut conversation =
            Conversation::from_request(self.messages.iter().cloned().chain(last).collect(), tools).unwrap();
        conversation.set_thinking(thinking);
        conversation.open_answer();
        conversation
    }
}

fn marks(prompt: &str) -> Vec<usize> {
    prompt.split('§').skip(1).step_by(2).map(|number| number.parse().unwrap()).collect()
}

/// What follows the last mark.
fn ending(prompt: &str) -> &str {
    prompt.rsplit('§').next().unwrap()
}

fn check(name: &str, tokenizer: &Tokenizer, seed: u64) {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let has_tools = random.random_bool(0.7) && tokenizer.reads_tool_calls();
    let mut author = Author { random, messages: Vec::new(), marks: 0, has_tools };
    // A wish that the format heeds for a plain question must hold for any conversation.
    let plain = |thinking| {
        let mut question = Conversation::from_prompt(None, "§");
        question.set_thinking(thinking);
        tokenizer.render_chat(&question).map(|prompt| (thinking, prompt))
    };
    let wish = [Thinking::Usual, Thinking::On, Thinking::Off][seed as usize % 3];
    let (thinking, plain) = plain(wish).or_else(|_| plain(Thinking::Usual)).unwrap();
    // Some of the small templates that other tests share write no header.
    let header = ["<｜Assistant｜>", "[assistant]", "Assistant:", "assistant"]
        .iter()
        .find_map(|start| ending(&plain).rfind(start));
    let header = header.map_or("", |start| &ending(&plain)[start..]);

    let mut earlier = String::new();
    for _ in 0..4 {
        let before = author.messages.len();
        author.add_turn();
        let context = format!("{name}, seed {seed}: {}", Value::from(author.messages.clone()));
        let prompt = tokenizer.render_chat(&author.conversation(None, thinking)).expect(&context);
        let context = format!("{context}\n{prompt}");
        assert_eq!(marks(&prompt), Vec::from_iter(0..author.marks), "{context}");
        assert_eq!(prompt.contains("THE TOOL"), has_tools, "{context}");
        // After results, some formats have the model go on with the same turn.
        if author.messages.last().unwrap()["role"] != "tool" {
            assert!(ending(&prompt).ends_with(header), "{context}");
        }
        // V3.2 drops the reasoning before a new question, as it was trained to, and Qwen3's own template drops even
        // more.
        let asks = author.messages[before..].iter().any(|message| message["role"] == "user");
        let kept = &earlier[..earlier.rfind('§').map_or(0, |last| last + '§'.len_utf8())];
        let without_reasoning =
            |text: &str| text.replace("Hm", "").replace("<think>", "").replace("</think>", "").replace('\n', "");
        let may_drop = asks && name == "V3.2" || name.contains("qwen3");
        assert!(
            prompt.starts_with(kept) || may_drop && without_reasoning(&prompt).starts_with(&without_reasoning(kept)),
            "{context}"
        );
        earlier = prompt;
    }

    author.say(&["user"]);
    for (reasoning, content) in [("", "ANSWER "), ("THOUGHT", ""), ("THOUGHT", "ANSWER ")] {
        let last = json!({"role": "assistant", "reasoning_content": reasoning, "content": content, "prefix": true});
        match tokenizer.render_chat(&author.conversation(Some(last), thinking)) {
            Err(Error::CannotContinueReasoning) if !reasoning.is_empty() => {
                assert!(thinking != Thinking::On, "{name}, seed {seed}");
            }
            prompt => {
                let prompt = prompt.expect(name);
                let end = ending(&prompt).replace('\n', "");
                let expected = match (reasoning, content) {
                    ("", _) => content.into(),
                    (_, "") => format!("<think>{reasoning}"),
                    _ if thinking == Thinking::Off => content.into(),
                    _ => format!("<think>{reasoning}</think>{content}"),
                };
                assert!(
                    end.ends_with(&expected) && marks(&prompt).len() == author.marks,
                    "{name}, seed {seed}: {prompt}"
                );
            }
        }
    }
}

fn check_random_conversations(name: &str, tokenizer: &Tokenizer) {
    seeds(18).for_each(|seed| check(name, tokenizer, seed));
}

fn check_response_schema(name: &str, tokenizer: &Tokenizer) {
    let mut conversation = Conversation::from_prompt(Some("§0§"), "§2§");
    conversation.set_response_schema(json!({"title": "§1§"}));
    let prompt = tokenizer.render_chat(&conversation).unwrap();
    let words = "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n{\"title\"";
    assert!(marks(&prompt) == [0, 1, 2] && prompt.contains(words), "{name}: {prompt}");
}

#[test]
fn every_format_keeps_all_of_a_random_conversation_and_its_prefix() {
    own_formats().iter().for_each(|(name, folder)| check_random_conversations(name, &folder.tokenizer()));
}

#[test]
fn every_format_shows_the_response_schema_before_the_turns() {
    own_formats().iter().for_each(|(name, folder)| check_response_schema(name, &folder.tokenizer()));
}

/// `DSC_TEST_TEMPLATES` may name a folder of further templates to check.
#[test]
#[ignore = "needs DSC_TEST_PUBLIC"]
fn public_templates_keep_all_of_a_conversation_and_show_the_response_schema() {
    let models = ["DeepSeek-V2-Lite", "DeepSeek-V3", "DeepSeek-R1", "DeepSeek-R1-Distill-Llama-8B"];
    let mut all = Vec::from(models.map(|model| (model.to_owned(), Folder::llama().with_config_of(model))));
    for file in std::env::var_os("DSC_TEST_TEMPLATES").into_iter().flat_map(|dir| fs::read_dir(dir).unwrap()) {
        let path = file.unwrap().path();
        all.push((path.display().to_string(), with_template(&fs::read_to_string(path).unwrap())));
    }
    for (name, folder) in all {
        let tokenizer = folder.tokenizer();
        check_random_conversations(&name, &tokenizer);
        check_response_schema(&name, &tokenizer);
    }
}
