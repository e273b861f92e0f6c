//! Compiles a model to a file, and runs that: `cargo run --release --example compile_and_run -- [MODEL]`.

use dsc::settings::WeightFormat;
use dsc::{Conversation, Model, Options, Request, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1).unwrap_or("smollm2-135m".into());
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("model.dsc");

    // Compiling needs no weights, so it can be done on another machine.
    let settings = Settings { weights: Some(WeightFormat::Q8), ..Settings::default() };
    Model::open(model, Options { settings, ..Options::default() })?.compile()?.save(&file)?;

    // The file remembers where its weights are. `Options::checkpoint` names another folder.
    let mut engine = Model::open(&file, Options::default())?.load()?;
    let prompt = engine.encode_chat(&Conversation::from_prompt(None, "What is the capital of France?"))?;
    let request = Request { max_tokens: Some(256), ..Request::default() };
    let reply: String = engine.generate(&prompt, &request)?.collect::<dsc::Result<_>>()?;
    println!("{reply}");
    Ok(())
}
