//! Everything between text and token ids: tokenizers, chat formats, grammars and streamed replies.
//!
//! A request passes through in this order:
//!
//! 1. [`Tokenizer`] turns plain text or a [`Conversation`] into ids.
//! 2. [`GenerationConfig`] gives the checkpoint's end tokens, and merges its sampling defaults with the user's.
//! 3. A [`Grammar`] says which ids may come next, if the reply is constrained.
//! 4. [`ReplyStream`] turns those ids back into text, watches for stop strings, and sets reasoning and calls apart.
//!
//! This crate knows nothing of tensors. The crate `dsc` re-exports [`Tokenizer`], so all that is public on it is
//! stable, and what only other crates of the workspace need of it is a free function.

mod builtin;
mod confine;
mod conversation;
mod error;
mod files;
mod generation;
mod grammar;
mod jinja;
mod markup;
mod matcher;
mod mismatch;
mod reply;
mod surrogates;
mod template;
mod thinking;
mod tokenizer;
mod tools;
mod typed_messages;

pub use builtin::FORMAT_FILES;
pub use confine::{become_worker, set_worker_command};
pub use conversation::{Conversation, GAP, ToolRule, conversation_with};
pub use error::Error;
pub use files::{TextFiles, excerpt, read_text, read_text_file};
pub use generation::{Bans, GenerationConfig, SamplingOptions, SamplingSettings};
pub use grammar::{Constraint, Grammar, GrammarCompiler};
pub use mismatch::{Mismatch, deserialize};
pub use reply::{Delta, Message, Phase, Piece, ReplyStream, ToolCall};
pub use surrogates::replace_lone_surrogates;
pub use thinking::{Effort, ParseEffortError, Thinking};
pub use tokenizer::{
    LONG_TEXT_BYTES, Tokenizer, check_gguf_tokenizer, decode_all, encode_chat_with, encode_infill, files_of_gguf,
    folded_ids, medium_effort, named_tokens, open_tokenizer_for, tokens_beyond,
};
pub use tools::announce_tools;
