//! The crate's public API.

mod checkpoints;
mod folded;
mod folder;
mod grammars;
mod prompts;
mod published;
mod replies;
mod thinking;
mod tiktoken;
mod tools;
