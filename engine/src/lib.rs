//! The generation loop, which every command, the server and the library share.
//!
//! An [`InputProcessor`] turns a prompt and a [`Request`] into a [`Generation`], on any thread. An [`Engine`] runs many
//! of those on one session, a step at a time, and reports what each step adds to them as [`Event`]s.

mod draft;
mod drafter;
mod engine;
mod error;
mod event;
mod generation;
mod images;
mod input;
mod observe;
mod output;
mod penalties;
mod request;
mod scheduler;
#[cfg(test)]
mod tests;

pub use dsc_abi::PAGE_POSITIONS;
pub use dsc_runtime::{Logprobs, MAX_TOP_LOGPROBS, TokenLogprob};

pub use crate::draft::{DraftModel, Drafting, native_drafter};
pub use crate::drafter::{Draft, DraftRequest, Drafter};
pub use crate::engine::Engine;
pub use crate::error::{Error, Result};
pub use crate::event::{Completion, Event, FinishReason, RequestId, Round, Update};
pub use crate::generation::Generation;
pub use crate::images::{DecodedImage, ImageFormat};
pub use crate::input::InputProcessor;
pub use crate::observe::Observer;
pub use crate::penalties::Penalties;
pub use crate::request::{Request, ToolChoice};
pub use crate::scheduler::Load;
