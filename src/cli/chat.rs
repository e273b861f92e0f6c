//! `dsc chat`: a conversation in the terminal.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use dsc::{
    Completion, Conversation, Delta, Engine, Error, Event, FinishReason, Image, Message, Options, Request, RequestId,
    ToolChoice,
};
use dsc_driver::load::load_for;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::json;

use super::flags::ModelFlags;
use super::interrupt::Interruption;
use super::output::{aside, complain, counted, print, status};
use super::prompt::ThinkingFlags;
use super::run::ReplyFlags;
use super::{Failure, Outcome, drafts};

const HELP: &str = "/image FILE adds an image to the next message, /clear starts a new conversation, and /exit or \
                    Ctrl-D leaves. Ctrl-C stops a reply. A line that ends with \\ goes on in the next.";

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
    let mut probe = Conversation::from_prompt(args.system.as_deref(), "Hi");
    probe.set_thinking(args.thinking.thinking());
    let mut engine = Engine::from(load_for(&model, &probe)?);
    let (max_context, request) = (engine.max_context(), Request { tool_choice: ToolChoice::None, ..args.reply.into() });
    // Flags that cannot work are refused before anything is typed.
    if request.max_tokens == Some(0) {
        return Err(Failure::Usage("--max-tokens must be at least 1"));
    }
    let trial = engine.submit(&[0], &request)?;
    engine.cancel(trial);

    let mut input = Input::open(!args.no_history)?;
    // The conversation holds only the questions that have been answered, so that turns alternate.
    let (mut so_far, mut images) = (None::<Conversation>, Vec::new());
    while let Some(line) = input.read()? {
        match line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), "")) {
            ("", _) => continue,
            ("/exit" | "/quit", "") => break,
            ("/help", "") => status(HELP),
            ("/clear", "") => (so_far, images) = (None, Vec::new()),
            ("/image", "") => status("error: /image needs a file"),
            ("/image", file) => match open_image(&engine, file.trim()) {
                Ok(image) => images.push(image),
                Err(error) => complain(&error),
            },
            _ => {
                let mut conversation = Conversation::from_prompt(args.system.as_deref(), &line);
                if let Some(earlier) = &so_far {
                    conversation.clone_from(earlier);
                    conversation.push(&json!({"role": "user", "content": line}))?;
                }
                conversation.set_thinking(args.thinking.thinking());
                images.iter().for_each(|image| conversation.attach(image.clone()));
                let (id, tokens) = match submit(&mut engine, &conversation, &request) {
                    Err(Error::PromptTooLong { tokens, .. } | Error::PromptFarTooLong { tokens, .. }) => {
                        status(format_args!("error: {}", Error::PromptTooLong { tokens, max_context }));
                        status("  help: send a shorter message, or start again with /clear");
                        continue;
                    }
                    Err(error @ (Error::Text(dsc_text::Error::Image(_)) | Error::Request(_))) => {
                        complain(&error);
                        status("  help: /clear drops the images, and starts again");
                        continue;
                    }
                    submitted => submitted?,
                };
                images.clear();
                let Message { content, .. } = reply(&mut engine, id, tokens)?;
                if !content.is_empty() {
                    conversation.push(&json!({"role": "assistant", "content": content}))?;
                    so_far = Some(conversation);
                }
            }
        }
    }
    Ok(())
}

/// Opens the `file` that follows `/image`. A terminal quotes or escapes the name of a file that is dropped on it.
fn open_image(engine: &Engine, file: &str) -> dsc::Result<Image> {
    if !engine.sees_images() {
        return Err(dsc_text::Error::NoVision { image: file.to_owned() }.into());
    }
    let name = match shlex::split(file).as_deref() {
        Some([unquoted]) if !Path::new(file).exists() => unquoted.clone(),
        _ => file.to_owned(),
    };
    let in_home = name.strip_prefix("~/").zip(dirs::home_dir()).map(|(rest, home)| home.join(rest));
    let image = Image::open(in_home.unwrap_or(name.into()))?;
    dsc_images::verify(&image)?;
    Ok(image)
}

/// Asks for the next message of `conversation`. Returns the request's id, and the number of tokens in its prompt.
fn submit(engine: &mut Engine, conversation: &Conversation, request: &Request) -> dsc::Result<(RequestId, usize)> {
    let (prompt, max_context) = (engine.encode_chat(conversation)?, engine.max_context());
    if prompt.len() >= max_context {
        return Err(Error::PromptTooLong { tokens: prompt.len(), max_context });
    }
    Ok((engine.submit(&prompt, &request.clone().with_images_of(conversation))?, prompt.len()))
}

/// Prints a reply as it comes, until it ends or Ctrl-C is pressed.
fn reply(engine: &mut Engine, id: RequestId, prompt_tokens: usize) -> Outcome<Message> {
    let interruption = Interruption::catch();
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
    let (prompt, reply) = (counted(prompt_tokens, "token"), counted(tokens, "token"));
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

    /// Reads the next message, which is empty after Ctrl-C. Returns `None` at the end of the input.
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
