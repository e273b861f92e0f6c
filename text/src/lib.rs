//! Everything between text and token ids: tokenizers, chat formats, sampling and streamed replies.
//!
//! A request passes through in this order:
//!
//! 1. [`Tokenizer`] turns plain text or a [`Conversation`] into ids.
//! 2. [`GenerationConfig`] gives the checkpoint's end tokens, and merges its sampling defaults with the user's.
//! 3. [`Sampler`] picks each next id from a row of logits.
//! 4. [`ReplyStream`] turns those ids back into text, watches for stop strings, and sets reasoning and calls apart.
//!
//! An [`OutputProcessor`] does the last two for a server, with penalties, log-probabilities and grammars.
//!
//! This crate knows nothing of tensors.

mod confine;
mod conversation;
mod error;
mod files;
mod generation;
mod recipe;
mod reply;
mod sampler;
mod template;
mod thinking;
mod tokenizer;
mod tools;
mod writer;

pub use conversation::Conversation;
pub use error::Error;
pub use files::{excerpt, read_text, read_text_file};
pub use generation::{GenerationConfig, SamplingOptions};
pub use reply::{Delta, Message, Piece, ReplyStream, ToolCall};
pub use sampler::{Sampler, SamplingSettings};
pub use thinking::{Effort, ParseEffortError, Thinking};
pub use tokenizer::Tokenizer;
pub use writer::{
    Constraint, FinishReason, Form, Grammar, OutputProcessor, Penalties, Progress, ReplyParams, Scored, TokenScore,
    TokenizerBundle, ToolRule,
};
