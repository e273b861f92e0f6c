//! The HTTP protocols of dsc: OpenAI's chat completions, completions and responses, and Anthropic's messages.
//!
//! Each protocol reads its request into an `ApiRequest`, and writes its reply from a `Transcript`. In between, a
//! request is one job for each choice, which the [`Server`] gives to an engine. Nothing here knows how a step is
//! computed. A [`Batch`] answers the same requests from a file.

mod access;
mod batch;
mod body;
mod capacity;
mod chat;
mod completions;
mod connections;
mod endpoints;
mod error;
mod job;
mod json;
mod log;
mod messages;
mod metrics;
mod openai;
mod page;
mod prepare;
mod queue;
mod request;
mod respond;
mod responses;
mod routes;
mod scores;
mod server;
mod settings;
mod tokens;
mod transcript;

pub use crate::access::{Access, HostName, Origin};
pub use crate::batch::{Batch, BatchError};
pub use crate::server::{Error, Listener, Server};
pub use crate::settings::{Model, Settings};
