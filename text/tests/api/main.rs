//! The crate's public API.

mod checkpoints;
mod fidelity;
mod folded;
mod folder;
mod gguf;
mod grammars;
mod placement;
mod prompts;
mod published;
mod replies;
mod slips;
mod thinking;
mod tiktoken;
mod tools;
