//! Streams a reply: `cargo run --release --example stream -- [MODEL] [PROMPT]`.

use std::io::{self, Write};

use dsc::{Conversation, Model, Options, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let model = args.next().unwrap_or("smollm2-135m".into());
    let question = args.next().unwrap_or("What is the capital of France?".into());

    let mut engine = Model::open(model, Options::default())?.load()?;
    let request = Request { max_tokens: Some(256), ..Request::default() };
    let mut stdout = io::stdout();
    for piece in engine.chat(&Conversation::from_prompt(None, &question), &request)? {
        write!(stdout, "{}", piece?)?;
        stdout.flush()?;
    }
    Ok(writeln!(stdout)?)
}
