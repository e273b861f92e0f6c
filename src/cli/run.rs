//! `dsc run`: streams a reply to one prompt.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use dsc::{Engine, FinishReason, Options, Reply, Request, SamplingOptions, is_simulator};
use serde_json::json;

use super::Outcome;
use super::flags::ModelFlags;
use super::logits::LogitsFile;
use super::output::{counted, print, print_json, status};
use super::prompt::PromptFlags;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print one JSON object when the reply is whole
    #[arg(long)]
    json: bool,
    /// Write the logits at every position of the prompt to this safetensors file
    #[arg(long, value_name = "FILE")]
    logits_out: Option<PathBuf>,
    #[command(flatten)]
    prompt: PromptFlags,
    #[command(flatten)]
    reply: ReplyFlags,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reply (sampling defaults come from generation_config.json)")]
struct ReplyFlags {
    /// The most tokens to generate [default: the rest of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep the likeliest tokens whose probabilities add up to this
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Keep this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the tokens that are at least this fraction as likely as the likeliest
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// The same seed gives the same reply [default: a new one, which is printed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Go on past end tokens
    #[arg(long)]
    ignore_eos: bool,
}

impl From<ReplyFlags> for Request {
    fn from(flags: ReplyFlags) -> Self {
        let ReplyFlags { max_tokens, temperature, top_p, top_k, min_p, seed, stop, ignore_eos } = flags;
        Self { max_tokens, sampling: SamplingOptions { temperature, top_k, top_p, min_p }, seed, stop, ignore_eos }
    }
}

pub(super) fn main(args: Args) -> Outcome {
    let model = args.model.open(Options { all_logits: args.logits_out.is_some(), ..Options::default() })?;
    let prompt = args.prompt.read()?;
    let mut engine = model.load()?;
    let prompt_ids = prompt.encode(&engine)?;
    let request = Request::from(args.reply);
    let has_text = engine.tokenizer().is_ok();
    let max_context = engine.compiled().limits().max_context;
    let device = engine.device_name();

    let start = Instant::now();
    let mut reply = match &args.logits_out {
        Some(path) => generate_with_logits(&mut engine, &prompt_ids, &request, path)?,
        None => engine.generate(&prompt_ids, &request)?,
    };
    let prefill = start.elapsed();
    if args.json {
        let text = reply.by_ref().collect::<dsc::Result<String>>()?;
        print_json(&json!({
            "prompt_ids": prompt_ids,
            "token_ids": reply.token_ids(),
            "text": text,
            "finish_reason": reply.finish_reason(),
            "seed": reply.seed(),
            "device": device,
        }))?;
    } else {
        stream(&mut reply, has_text)?;
    }

    let times = (!is_simulator(&device)).then(|| [prefill, start.elapsed() - prefill]);
    status(statistics(prompt_ids.len(), &reply, times));
    if reply.finish_reason() == Some(FinishReason::Length) && prompt_ids.len() + reply.token_ids().len() == max_context
    {
        status(format_args!("note: the context is full; --max-context sets its size, which is {max_context}"));
    }
    Ok(())
}

fn generate_with_logits<'a>(
    engine: &'a mut Engine,
    prompt: &[u32],
    request: &Request,
    path: &Path,
) -> dsc::Result<Reply<'a>> {
    let mut file = LogitsFile::create(path, prompt.len(), engine.compiled().executable().vocabulary)?;
    let reply = engine.generate_observed(prompt, request, Some(&mut |rows| file.append(rows)))?;
    file.finish()?;
    Ok(reply)
}

/// Prints the reply as it comes: as text or, with no tokenizer, as ids in the form that `--prompt-ids` takes.
fn stream(reply: &mut Reply, has_text: bool) -> Outcome {
    let mut ends_a_line = false;
    let mut printed_ids = 0;
    while let Some(piece) = reply.next() {
        let mut piece = piece.inspect_err(|_| status(""))?;
        if !has_text && let Some(id) = reply.token_ids().get(printed_ids) {
            piece = format!("{}{id}", if printed_ids == 0 { "" } else { "," });
            printed_ids += 1;
        }
        if !piece.is_empty() {
            ends_a_line = piece.ends_with('\n');
            print(piece)?;
        }
    }
    if ends_a_line { Ok(()) } else { print("\n") }
}

/// `times` are those of prefill and decode, if they mean anything.
fn statistics(prompt_tokens: usize, reply: &Reply, times: Option<[Duration; 2]>) -> String {
    let (prefill, decode) = times.map(<(_, _)>::from).unzip();
    let rate = |tokens: usize, time: Option<Duration>| {
        time.map(|time| format!(" at {:.1}/s", tokens as f64 / time.as_secs_f64())).unwrap_or_default()
    };
    let tokens = reply.token_ids().len();
    let mut line = format!("prompt: {}{}", counted(prompt_tokens, "token"), rate(prompt_tokens, prefill));
    line += &format!("; reply: {}", counted(tokens, "token"));
    // The first token came with the prompt.
    if tokens > 1 {
        line += &rate(tokens - 1, decode);
    }
    if let Some(seed) = reply.seed() {
        line += &format!("; seed {seed}");
    }
    line
}
