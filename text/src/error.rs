//! The crate's one error type.

use std::io;
use std::path::PathBuf;

use miette::Diagnostic;

/// A problem with a file, a conversation, a schema or a sampling setting.
#[derive(Debug, thiserror::Error, Diagnostic)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    #[diagnostic(help("check that the path names a file that you may read"))]
    Read { path: PathBuf, cause: io::Error },

    #[error("{} is larger than the limit of {limit_mib} MiB", path.display())]
    #[diagnostic(help("check that this is the file that you meant"))]
    TooLarge { path: PathBuf, limit_mib: u64 },

    #[error("{} is not UTF-8 or UTF-16 text: {problem}", path.display())]
    #[diagnostic(help("save the file as UTF-8"))]
    Encoding { path: PathBuf, problem: String },

    #[error("{} is a Git LFS pointer, not the file itself", path.display())]
    #[diagnostic(help("run `git lfs pull` in its folder"))]
    LfsPointer { path: PathBuf },

    #[error("{} is not valid JSON: {cause}", path.display())]
    #[diagnostic(help("correct the file at that place; JSON allows no comments and no trailing commas"))]
    Json { path: PathBuf, cause: serde_json::Error },

    #[error("{}: {field} is {found}", path.display())]
    #[diagnostic(help("it must be {expected}"))]
    Field { path: PathBuf, field: String, found: String, expected: &'static str },

    #[error("{} has no tokenizer.json or tiktoken.model", dir.display())]
    #[diagnostic(help("copy the model's tokenizer files there, or give token ids with --prompt-ids"))]
    NoTokenizer { dir: PathBuf },

    #[error("{} is not a usable tokenizer: {problem}", path.display())]
    #[diagnostic(help("the file may be damaged; fetch it again"))]
    Tokenizer { path: PathBuf, problem: String },

    #[error("{}: `{key}` is {found}, which dsc does not know", path.display())]
    #[diagnostic(help("a guess could cut text into the wrong tokens; dsc knows {known}"))]
    UnknownGgufTokenizer { path: PathBuf, key: &'static str, found: String, known: String },

    #[error("{} needs a split pattern that dsc does not know: the tokenizer's class is {class}", path.display())]
    #[diagnostic(help(
        "dsc knows the TikTokenTokenizer of Kimi-K2 and Moonlight, if tokenizer_config.json names it; \
         for another class, put a tokenizer.json beside this file"
    ))]
    UnknownTiktokenClass { path: PathBuf, class: String },

    #[error(
        "{} has {ranks} tokens, but the added_tokens_decoder of tokenizer_config.json starts at id {first_added}",
        path.display()
    )]
    #[diagnostic(help("the file may be cut off, or be another model's; fetch both files again"))]
    TiktokenLength { path: PathBuf, ranks: u32, first_added: u32 },

    #[error("the checkpoint in {} has no chat template", dir.display())]
    #[diagnostic(help("give plain text with --prompt, or put a chat_template.jinja in that folder"))]
    NoChatTemplate { dir: PathBuf },

    #[error("the chat template in {} failed: {problem}", path.display())]
    #[diagnostic(help("correct the template, or write the whole prompt yourself and pass --raw"))]
    Template { path: PathBuf, problem: String },

    #[error("the chat template in {} refuses this conversation: {reason}", path.display())]
    #[diagnostic(help("change the messages to what the template asks for"))]
    ConversationRefused { path: PathBuf, reason: String },

    #[error("the conversation's {field} is {found}")]
    #[diagnostic(help("it must be {expected}"))]
    ConversationField { field: String, found: String, expected: String },

    #[error(transparent)]
    #[diagnostic(transparent)]
    Image(#[from] dsc_images::Error),

    #[error("{image} is an image, and the model has no vision tower")]
    #[diagnostic(help("take the image out, or use a model that has a tower and was not compiled without it"))]
    NoVision { image: String },

    #[error("the chat template in {} has no way to turn thinking {}", path.display(), if *on { "on" } else { "off" })]
    #[diagnostic(help("leave out {}", if *on { "--thinking" } else { "--no-thinking" }))]
    NoThinkingSwitch { path: PathBuf, on: bool },

    #[error("the chat template in {} has no reasoning effort to set", path.display())]
    #[diagnostic(help("leave out --reasoning-effort"))]
    NoEffort { path: PathBuf },

    #[error("this model has no reasoning effort to set")]
    #[diagnostic(help("pass --thinking in place of --reasoning-effort"))]
    NoEffortLevels,

    #[error("this model has no way to turn thinking {}", if *on { "on" } else { "off" })]
    #[diagnostic(help("leave out {}", if *on { "--thinking" } else { "--no-thinking" }))]
    FixedThinking { on: bool },

    #[error("the chat template in {} does not write the message that is to be continued", path.display())]
    #[diagnostic(help("end the conversation with a user's message"))]
    CannotContinue { path: PathBuf },

    #[error("the message that is to be continued has reasoning, but thinking is off or this model has none")]
    #[diagnostic(help("turn thinking on, or take the reasoning out"))]
    CannotContinueReasoning,

    #[error("the conversation has every character of Unicode's private plane 15")]
    #[diagnostic(help("take two of them out"))]
    PrivateLetters,

    #[error("the schema cannot be enforced: {problem}")]
    #[diagnostic(help("correct or simplify it"))]
    Grammar { problem: String },

    #[error("this model has no reasoning effort of {score}")]
    #[diagnostic(help("it takes only low, high or max"))]
    NumericEffort { score: u8 },

    #[error("the prompt is empty")]
    #[diagnostic(help("give the model some text to continue or answer"))]
    EmptyPrompt,

    #[error("a stop string is empty")]
    #[diagnostic(help("it would end every reply at once; leave it out or give it some text"))]
    EmptyStop,

    #[error("{name} is {found}")]
    #[diagnostic(help("it must be {expected}"))]
    Setting { name: &'static str, found: f32, expected: &'static str },
}
