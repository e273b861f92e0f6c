//! Holds a conversation whose last answer is JSON: `cargo run --release --example conversation -- [MODEL]`.

use dsc::{Conversation, Model, Options, Request};
use serde_json::json;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).unwrap_or("smollm2-135m".into());
    let mut engine = Model::open(model, Options::default())?.load()?;
    let request = Request { max_tokens: Some(96), ..Request::default() };

    let mut conversation = Conversation::from_prompt(None, "Tell me about the capital of France.");
    let answer = engine.chat(&conversation, &request)?.complete()?.message.content;
    println!("{answer}");

    conversation.push(&json!({"role": "assistant", "content": answer}))?;
    conversation.push(&json!({"role": "user", "content": "Which river runs through it?"}))?;
    let reply = engine.chat(&conversation, &request)?.complete()?;
    println!("{}", reply.message.content);
    println!("{} tokens of the second prompt came from the cache", reply.cached_tokens);

    conversation.push(&json!({"role": "assistant", "content": reply.message.content}))?;
    conversation.push(&json!({"role": "user", "content": "Now give the name of that city, as JSON."}))?;
    let schema = json!({
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": false,
    });
    let reply = engine.chat(&conversation, &Request { schema: Some(schema), ..request })?.complete()?;
    println!("{}", reply.message.content);
    Ok(())
}
