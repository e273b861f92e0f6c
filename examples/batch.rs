//! Answers several questions at once: `cargo run --release --example batch -- [MODEL]`.

use dsc::{Conversation, Model, Options, Request, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).unwrap_or("smollm2-135m".into());
    let countries = ["France", "Japan", "Peru", "Kenya"];
    let settings = Settings { max_batch: Some(countries.len().try_into()?), ..Settings::default() };
    let mut engine = Model::open(model, Options { settings, ..Options::default() })?.load()?;

    let ask =
        |country| engine.encode_chat(&Conversation::from_prompt(None, &format!("What is the capital of {country}?")));
    let prompts = countries.into_iter().map(ask).collect::<dsc::Result<Vec<_>>>()?;
    let request = Request { max_tokens: Some(32), logprobs: Some(0), ..Request::default() };
    for reply in engine.generate_batch(prompts.iter().map(|prompt| (&prompt[..], &request))) {
        let reply = reply?;
        let logprob: f32 = reply.logprobs.iter().map(|token| token.chosen.logprob).sum();
        println!("{logprob:7.2}  {}", reply.message.content);
    }
    Ok(())
}
