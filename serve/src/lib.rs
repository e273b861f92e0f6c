//! The HTTP protocols of dsc: OpenAI's chat completions, completions and responses, and Anthropic's messages.
//!
//! Each protocol reads its request into an `Ask`, and writes its reply from a `Transcript`. In between, a request is
//! one [`Job`] for each choice. Whoever runs the model takes jobs from the [`Server`] and feeds them rows of logits, so
//! nothing here knows how a step is computed.

mod ask;
mod chat;
mod completions;
mod error;
mod field;
mod job;
mod messages;
mod metrics;
mod openai;
mod prepare;
mod respond;
mod responses;
mod routes;
mod server;
mod transcript;

pub use crate::job::Job;
pub use crate::metrics::Load;
pub use crate::server::{Error, Listener, Model, Server, Settings};
