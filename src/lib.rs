//! A compiler and runtime for DeepSeek models.
//!
//! ```no_run
//! use dsc::{Conversation, Model, Options, Request};
//!
//! let mut engine = Model::open("smollm2-135m", Options::default())?.load()?;
//! let conversation = Conversation::from_prompt(None, "What is the capital of France?");
//! for piece in engine.chat(&conversation, &Request::default())? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), dsc::Error>(())
//! ```
//!
//! | type | comes from | needs | for |
//! |---|---|---|---|
//! | [`Model`] | [`Model::open`] | a name or a path | finding a model, and choosing how to run it |
//! | [`Compiled`] | [`Model::compile`] | the configuration | writing a `.dsc` file |
//! | [`Engine`] | [`Model::load`] | the weights and the tokenizer | turning text into prompts, and those into replies |
//! | [`Reply`] | [`Engine::chat`] or [`Engine::generate`] | a conversation or a prompt, and a [`Request`] | reading text, reasoning and tool calls |
//! | [`Completion`] | [`Engine::generate_batch`] | prompts, each with a [`Request`] | many whole replies at once, with their log-probabilities |
//! | [`Event`] | [`Engine::step`] | requests from [`Engine::submit`] | streaming and cancelling many replies at once |
//! | [`SharedEngine`] | [`Engine::into_shared`] | a thread of its own | taking requests from several threads, and running them together |
//!
//! [`Options`] and its [`Settings`] hold what the command line's flags do. Compiling ahead of time gives a file, which
//! opens like any other model:
//!
//! ```no_run
//! use dsc::settings::WeightFormat;
//! use dsc::{Model, Options, Settings};
//!
//! let settings = Settings { weights: Some(WeightFormat::Q4), ..Settings::default() };
//! let model = Model::open("deepseek-v2-lite", Options { settings, ..Options::default() })?;
//! model.compile()?.save("lite.dsc")?;
//!
//! let options = Options { checkpoint: Some("models/lite".into()), ..Options::default() };
//! let engine = Model::open("lite.dsc", options)?.load()?;
//! # Ok::<(), dsc::Error>(())
//! ```
//!
//! An [`Error`] displays its cause, and [`Diagnostic::help`] says what to do about it. A note or a warning is a
//! [`Notice`], which goes to standard error unless [`Options::notify`] says otherwise. The methods of [`Conversation`],
//! [`Image`], [`Tokenizer`] and [`World`] fail with internal types, which `?` turns into an [`Error`].
//!
//! Weights are mapped. If their file is cut short or unplugged within a step, the process ends with status 1 and a message
//! that names it. A handler for SIGBUS sees to that, and passes any other SIGBUS on to the handler that it replaced.
//!
//! The cargo feature `mpi` lets `mpirun` start the ranks of a model. It needs an MPI library and libclang to build.
//!
//! # Stability
//!
//! What this reference shows follows semantic versioning. Structs that you fill in will gain fields, so end each with
//! `..Default::default()`. The `dsc-*` crates are internal, and so are conversions from their types: they serve the
//! command line and the tests, and may change in any release.

#![warn(missing_docs)]

// The command line is written as any other user of the library would be.
extern crate self as dsc;

mod cli;
#[doc(hidden)]
pub mod embed;
mod engine;
mod frontend;
mod model;
mod observe;
mod reply;
mod shared;

/// The values of the fields of [`Settings`].
pub mod settings {
    pub use dsc_abi::{ExpertBudget, Split};
    pub use dsc_models::manifest::{
        Activations, CacheFormat, Count, CudaChip, Device, Draft, DraftTokens, ExpertPlacement, ValueError,
        WeightFormat,
    };
}

pub use dsc_driver::{Chips, Error, Notice, Notify, Options, Result, Target, TuningStore, Workload};
pub use dsc_engine::{
    Completion, Event, FinishReason, Logprobs, Penalties, Request, RequestId, Round, TokenLogprob, ToolChoice, Update,
};
pub use dsc_images::Image;
pub use dsc_kernels::Isa;
pub use dsc_models::Settings;
pub use dsc_runtime::World;
pub use dsc_text::{Conversation, Delta, Effort, Message, SamplingOptions, Thinking, Tokenizer, ToolCall, ToolRule};
pub use miette::Diagnostic;

pub use crate::engine::Engine;
pub use crate::model::{Compiled, Model};
pub use crate::observe::{LayerSink, LogitsSink, Sinks};
pub use crate::reply::Reply;
pub use crate::shared::{Prepared, Replies, SharedEngine};
