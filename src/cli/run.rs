//! `dsc run`: streams a reply to one prompt.

use std::mem;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use dsc::{Delta, Engine, FinishReason, Message, Options, Penalties, Reply, Request, SamplingOptions, Sinks, ToolCall};
use dsc_driver::load::{load, load_for};
use dsc_driver::{Compiled, is_simulator};
use serde_json::{Value, json};

use super::flags::ModelFlags;
use super::output::{aside, counted, print, print_json, status};
use super::prompt::{Prompt, PromptFlags};
use super::tensors::TensorFile;
use super::{Failure, Outcome, drafts, replace};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print one JSON object when the reply is whole
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    outputs: OutputFlags,
    #[command(flatten)]
    prompt: PromptFlags,
    #[command(flatten)]
    reply: ReplyFlags,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(clap::Args)]
struct OutputFlags {
    /// Write the logits at every position of the prompt to this safetensors file
    #[arg(long, value_name = "FILE")]
    logits_out: Option<PathBuf>,
    /// Write the residual state after each layer, at every position of the prompt, to this safetensors file
    #[arg(long, value_name = "FILE")]
    layers_out: Option<PathBuf>,
    /// Write the drafter's logits for each guess of each round to this safetensors file
    #[arg(long, value_name = "FILE")]
    draft_logits_out: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reply (sampling defaults come from generation_config.json)")]
pub(super) struct ReplyFlags {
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
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the reply; 1 is off
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// The same seed gives the same reply [default: a new one, which is printed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply before this text in its answer; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Let --stop count in reasoning and tool calls too, as it does when the prompt is not a chat
    #[arg(long)]
    stop_anywhere: bool,
    /// Go on past end tokens
    #[arg(long)]
    ignore_eos: bool,
}

impl From<ReplyFlags> for Request {
    fn from(flags: ReplyFlags) -> Self {
        let ReplyFlags { max_tokens, temperature, top_p, top_k, min_p, seed, stop, stop_anywhere, ignore_eos, .. } =
            flags;
        let penalties = Penalties { repetition: flags.repetition_penalty, ..Penalties::default() };
        let sampling = SamplingOptions { temperature, top_k, top_p, min_p };
        Self { max_tokens, sampling, seed, penalties, stop, stop_anywhere, ignore_eos, ..Self::default() }
    }
}

pub(super) fn main(args: Args) -> Outcome {
    let OutputFlags { logits_out, layers_out, draft_logits_out } = &args.outputs;
    let pairs = [
        (logits_out, layers_out, "--logits-out and --layers-out name the same file"),
        (logits_out, draft_logits_out, "--logits-out and --draft-logits-out name the same file"),
        (layers_out, draft_logits_out, "--layers-out and --draft-logits-out name the same file"),
    ];
    for (one, other, problem) in pairs {
        if one.as_ref().zip(other.as_ref()).is_some_and(|(one, other)| replace::is_same_place(one, other)) {
            return Err(Failure::Usage(problem));
        }
    }
    let all_logits = logits_out.is_some() || layers_out.is_some();
    let model = args.model.open_to_run(Options { all_logits, ..Options::default() })?;
    let prompt = args.prompt.read()?;
    let loaded = match &prompt {
        Prompt::Chat(conversation) => load_for(&model, conversation)?,
        Prompt::Ids(_) | Prompt::Raw(_) | Prompt::Text(_) => load(&model)?,
    };
    if draft_logits_out.is_some() && loaded.instance.drafting.drafter.is_none() {
        return Err(Failure::Usage(
            "--draft-logits-out needs a drafter that has logits: --draft native or --draft-model",
        ));
    }
    let draft_logits = draft_logits_out.as_deref().map(drafts::LogitsFile::create).transpose()?;
    let compiled = loaded.instance.compiled.clone();
    let mut engine = Engine::from(loaded);
    let prompt_ids = prompt.encode(&engine)?;
    let request = match (&prompt, Request { draft_logits: draft_logits.is_some(), ..args.reply.into() }) {
        (Prompt::Chat(conversation), request) => request.with_tools_of(conversation).with_images_of(conversation),
        (Prompt::Text(_), request) if engine.tokenizer()?.has_chat_format() => request,
        (_, request) => Request { stop_anywhere: true, ..request },
    };
    let has_text = engine.tokenizer().is_ok();
    let max_context = engine.max_context();
    let device = engine.device_name();

    let start = Instant::now();
    let mut reply = generate(&mut engine, &compiled, &prompt_ids, &request, &args.outputs)?;
    let prefill = start.elapsed();
    if args.json {
        let text = reply.by_ref().collect::<dsc::Result<String>>()?;
        let message = reply.message();
        print_json(&json!({
            "prompt_ids": prompt_ids,
            "token_ids": reply.token_ids(),
            "text": text,
            "reasoning": message.reasoning,
            "content": message.content,
            "tool_calls": message.tool_calls.iter().map(tool_call_json).collect::<Value>(),
            "finish_reason": reply.finish_reason(),
            "seed": reply.seed(),
            "draft": drafts::as_json(reply.rounds()),
            "device": device,
        }))?;
    } else if has_text {
        stream_message(&mut reply)?;
    } else {
        stream_ids(&mut reply)?;
    }

    let times = (!is_simulator(&device)).then(|| [prefill, start.elapsed() - prefill]);
    draft_logits.map_or(Ok(()), |file| file.write(reply.rounds(), compiled.executable().vocabulary))?;
    status(statistics(prompt_ids.len(), &reply, times));
    let is_cut_off = reply.finish_reason() == Some(FinishReason::Length);
    let Message { reasoning, content, tool_calls, .. } = reply.message();
    if !reasoning.is_empty() && content.is_empty() && tool_calls.is_empty() {
        let advice = if is_cut_off { "; allow it more tokens, or less thinking" } else { "" };
        status(format_args!("note: the reply ended before the model had answered{advice}"));
    }
    if is_cut_off && prompt_ids.len() + reply.token_ids().len() == max_context {
        status(format_args!("note: the context is full; --max-context sets its size, which is {max_context}"));
    }
    Ok(())
}

/// Reads the prompt, and writes the files that `outputs` name.
fn generate<'a>(
    engine: &'a mut Engine,
    compiled: &Compiled,
    prompt: &[u32],
    request: &Request,
    outputs: &OutputFlags,
) -> Outcome<Reply<'a>> {
    let rows = prompt.len();
    let logits =
        outputs.logits_out.as_ref().map(|path| TensorFile::logits(path, rows, compiled.executable().vocabulary));
    let mut logits = logits.transpose()?;
    let layers =
        outputs.layers_out.as_ref().map(|path| TensorFile::layers(path, rows, compiled.definition().layer_shapes()));
    let mut layers = layers.transpose()?;

    let mut add_logits = logits.as_mut().map(|file| |rows: &[f32]| file.append(0, rows));
    let mut add_layer = layers.as_mut().map(|file| |layer, rows: &[f32]| file.append(layer, rows));
    let sinks =
        Sinks { logits: add_logits.as_mut().map(|add| add as _), layers: add_layer.as_mut().map(|add| add as _) };
    let reply = engine.generate_observed(prompt, request, sinks)?;
    logits.into_iter().chain(layers).try_for_each(TensorFile::finish)?;
    Ok(reply)
}

/// Prints the reply as it comes: reasoning to standard error, and content to standard output. Tool calls follow the
/// content, as a line of JSON each.
fn stream_message(reply: &mut Reply) -> Outcome {
    // These say whether each stream is in the middle of a line.
    let (mut in_reasoning, mut in_content) = (false, false);
    while let Some(piece) = reply.next() {
        piece.inspect_err(|_| status(""))?;
        for delta in reply.deltas() {
            match delta {
                Delta::Reasoning(text) => {
                    in_reasoning = !text.ends_with('\n');
                    aside(text);
                }
                Delta::Content(text) => {
                    // On a terminal, an empty line sets the two apart.
                    if mem::take(&mut in_reasoning) {
                        aside("\n\n");
                    }
                    in_content = !text.ends_with('\n');
                    print(text)?;
                }
                _ => {}
            }
        }
    }
    if in_reasoning {
        aside("\n");
    }
    let Message { content, tool_calls, .. } = reply.message();
    if in_content || content.is_empty() && tool_calls.is_empty() {
        print("\n")?;
    }
    tool_calls.iter().try_for_each(|call| print_json(&tool_call_json(call)))
}

/// Prints the reply as it comes, in the form that `--prompt-ids` takes.
fn stream_ids(reply: &mut Reply) -> Outcome {
    let mut printed = 0;
    while let Some(piece) = reply.next() {
        piece.inspect_err(|_| status(""))?;
        if let Some(id) = reply.token_ids().get(printed) {
            print(format_args!("{}{id}", if printed == 0 { "" } else { "," }))?;
            printed += 1;
        }
    }
    print("\n")
}

/// A tool call as JSON, in the form that `--messages` takes.
fn tool_call_json(ToolCall { name, arguments, .. }: &ToolCall) -> Value {
    json!({"type": "function", "function": {"name": name, "arguments": arguments}})
}

/// The line of statistics that follows a reply. `times` are those of prefill and decode, if they mean anything.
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
    line += &drafts::statistics(reply.rounds());
    if let Some(seed) = reply.seed() {
        line += &format!("; seed {seed}");
    }
    line
}
