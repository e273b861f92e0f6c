//! The crate's public API.

mod checkpoints;
mod folded;
mod folder;
mod prompts;
mod replies;
mod thinking;
