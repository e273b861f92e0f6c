//! `dsc chat`: a conversation in the terminal.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Instant;
use std::{env, fs};

use dsc::{Completion, Conversation, Delta, Engine, Error, Event, FinishReason, Message, Options, Request, ToolChoice};
use dsc_driver::load::load_for;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use super::flags::ModelFlags;
use super::interrupt::Interruption;
use super::output::{aside, counted, print, status};
use super::prompt::ThinkingFlags;
use super::run::ReplyFlags;
use super::{Failure, Outcome, drafts};

const HELP: &str = "/clear starts a new conversation, and /exit or Ctrl-D leaves. Ctrl-C stops a reply. \
                    A line that ends with \\ goes on in the next.";

#[derive(clap::Args)]
pub(super) struct Args {
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Neither read nor write the file of earlier input
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    thinking: ThinkingFlags,
    #[command(flatten)]
    reply: ReplyFlags,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Debug, thiserror::Error, miette::Diagnostic)]
#[error("cannot read the input: {0}")]
#[diagnostic(help("type in a terminal, or pipe in UTF-8 text with one message on each line"))]
struct InputError(#[from] ReadlineError);

pub(super) fn main(args: Args) -> Outcome {
    let model = args.model.open_with_prefix_cache(Options::default())?;
    let opening: Vec<Value> = args.system.iter().map(|text| json!({"role": "system", "content": text})).collect();
    let conversation = |messages: &[Value]| {
        let mut conversation = Conversation::from_request(messages.to_vec(), Vec::new())?;
        conversation.set_thinking(args.thinking.thinking());
        Ok::<_, Error>(conversation)
    };
    let probe = conversation(&[&opening[..], &[json!({"role": "user", "content": "Hi"})]].concat())?;
    let mut engine = Engine::from(load_for(&model, &probe)?);
    let (max_context, request) = (engine.max_context(), Request { tool_choice: ToolChoice::None, ..args.reply.into() });
    // Flags that cannot work are refused before anything is typed.
    if request.max_tokens == Some(0) {
        return Err(Failure::Usage("--max-tokens must be at least 1"));
    }
    let trial = engine.submit(&[0], &request)?;
    engine.cancel(trial);

    let mut input = Input::open(!args.no_history)?;
    let mut messages = opening.clone();
    while let Some(line) = input.read()? {
        match line.trim() {
            "" => continue,
            "/exit" | "/quit" => break,
            "/help" => status(HELP),
            "/clear" => messages.clone_from(&opening),
            _ => {
                messages.push(json!({"role": "user", "content": line}));
                let prompt = engine.tokenizer()?.encode_chat(&conversation(&messages)?)?;
                if prompt.len() >= max_context {
                    let tokens = prompt.len();
                    status(format_args!("error: {}", Error::PromptTooLong { tokens, max_context }));
                    status("  help: send a shorter message, or start again with /clear");
                    messages.pop();
                    continue;
                }
                match reply(&mut engine, &prompt, &request)? {
                    // A question that got no answer is forgotten, so that turns still alternate.
                    Message { content, .. } if content.is_empty() => drop(messages.pop()),
                    Message { content, .. } => messages.push(json!({"role": "assistant", "content": content})),
                }
            }
        }
    }
    Ok(())
}

/// Prints a reply as it comes, until it ends or Ctrl-C is pressed.
fn reply(engine: &mut Engine, prompt: &[u32], request: &Request) -> Outcome<Message> {
    let (id, interruption) = (engine.submit(prompt, request)?, Interruption::catch());
    let (mut reply, mut first_token, mut rounds) = (Completion::default(), None, Vec::new());
    while !engine.is_idle() && !interruption.has_come() {
        for (_, event) in engine.step() {
            let event = event.inspect_err(|_| status(""))?;
            if let Event::Updated(update) = &event {
                first_token.get_or_insert_with(Instant::now);
                show(&update.deltas, &reply.message)?;
                rounds.extend(update.round.clone());
            }
            reply.record(&event);
        }
    }
    engine.cancel(id);
    let (tokens, Completion { message, cached_tokens: cached, finish_reason, .. }) = (reply.token_ids.len(), reply);
    if message.content.is_empty() && !message.reasoning.is_empty() {
        aside("\n");
    }
    print("\n")?;
    let rate = first_token.filter(|_| tokens > 1).map(|start| (tokens - 1) as f64 / start.elapsed().as_secs_f64());
    let rate = rate.map(|rate| format!(" at {rate:.1}/s")).unwrap_or_default();
    let remark = match finish_reason {
        None => "; stopped",
        Some(FinishReason::Length) => "; cut off by --max-tokens or a full context",
        Some(_) => "",
    };
    let (prompt, reply) = (counted(prompt.len(), "token"), counted(tokens, "token"));
    let guesses = drafts::statistics(&rounds);
    dimmed(&format!("prompt: {prompt}, {cached} cached; reply: {reply}{rate}{guesses}{remark}\n"));
    Ok(message)
}

fn show(deltas: &[Delta], so_far: &Message) -> Outcome {
    let mut is_in_reasoning = so_far.content.is_empty() && !so_far.reasoning.is_empty();
    for delta in deltas {
        match delta {
            Delta::Reasoning(text) => {
                is_in_reasoning = true;
                dimmed(text);
            }
            Delta::Content(text) => {
                if std::mem::take(&mut is_in_reasoning) {
                    aside("\n\n");
                }
                print(text)?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn dimmed(text: &str) {
    let is_plain = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) || !io::stderr().is_terminal();
    if is_plain { aside(text) } else { aside(&format!("\x1b[2m{text}\x1b[0m")) }
}

/// The user's messages, with editing and history if they come from a terminal.
struct Input {
    editor: DefaultEditor,
    is_typed: bool,
    history: Option<PathBuf>,
}

impl Input {
    fn open(keeps_history: bool) -> Result<Self, InputError> {
        let (mut editor, is_typed) = (DefaultEditor::new()?, io::stdin().is_terminal());
        let folder = dirs::state_dir().or_else(dirs::data_local_dir).filter(|_| keeps_history && is_typed);
        let history = folder.map(|folder| folder.join("dsc/history"));
        if let Some(path) = history.as_ref().filter(|path| path.exists())
            && let Err(cause) = editor.load_history(path)
        {
            status(format_args!("warning: cannot read {}: {cause}", path.display()));
        }
        if is_typed {
            status(HELP);
        }
        Ok(Self { editor, is_typed, history })
    }

    /// The next message, which is empty after Ctrl-C, or nothing at the end of the input.
    fn read(&mut self) -> Result<Option<String>, InputError> {
        let mut message = String::new();
        loop {
            let prompt = if message.is_empty() { "> " } else { ". " };
            let line = match self.editor.readline(if self.is_typed { prompt } else { "" }) {
                Err(ReadlineError::Interrupted) => return Ok(Some(String::new())),
                Err(ReadlineError::Eof) => return Ok(Some(message).filter(|message| !message.is_empty())),
                line => line?,
            };
            let Some(start) = line.strip_suffix('\\') else {
                message += &line;
                break;
            };
            message = message + start + "\n";
        }
        if self.editor.add_history_entry(&message)?
            && let Some(path) = self.history.take()
        {
            let made = path.parent().map_or(Ok(()), fs::create_dir_all);
            match made.map_err(ReadlineError::from).and_then(|()| self.editor.append_history(&path)) {
                Ok(()) => self.history = Some(path),
                Err(cause) => status(format_args!("warning: cannot write {}: {cause}", path.display())),
            }
        }
        Ok(Some(message))
    }
}
