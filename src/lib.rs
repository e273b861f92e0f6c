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
//! An [`Error`] displays its cause, and [`Diagnostic::help`] says what to do about it. What is only worth a remark is a
//! [`Notice`], which goes to standard error unless [`Options::notify`] says otherwise. The methods of [`Conversation`],
//! [`Tokenizer`] and [`World`] fail with internal types, which `?` turns into an [`Error`].
//!
//! The cargo feature `mpi` lets `mpirun` start the ranks of a model. It needs an MPI library and libclang to build.
//!
//! # Stability
//!
//! What this reference shows follows semantic versioning. Structs that you fill in will gain fields, so end each with
//! `..Default::default()`. Items that
//! are hidden from the reference, and the `dsc-*` crates, are internal: they serve the command line and the tests, and
//! may change in any release.

#![warn(missing_docs)]

mod compiled;
mod definition;
mod engine;
mod error;
mod layers;
mod model;
mod notice;
mod options;
mod quantize;
mod reply;
mod sequence;
mod sizes;
mod target;

/// The values of the fields of [`Settings`].
pub mod settings {
    pub use dsc_models::manifest::{
        Activations, CacheFormat, Count, CudaChip, Device, ExpertPlacement, ValueError, WeightFormat,
    };
}

pub use dsc_kernels::Isa;
pub use dsc_models::Settings;
pub use dsc_runtime::World;
pub use dsc_text::{Conversation, Delta, Effort, Message, SamplingOptions, Thinking, Tokenizer, ToolCall};
pub use miette::Diagnostic;

pub use crate::compiled::Compiled;
pub use crate::engine::{Engine, LayerSink, LogitsSink, Request, Sinks};
pub use crate::error::{Error, Result};
pub use crate::model::Model;
pub use crate::notice::{Notice, Notify};
pub use crate::options::Options;
pub use crate::reply::{FinishReason, Reply};
pub use crate::target::{Chips, Target};
pub use crate::tune::store::TuningStore;

// The rest is internal.
#[doc(hidden)]
pub mod cache;
#[doc(hidden)]
pub mod check;
#[doc(hidden)]
pub mod compile;
#[doc(hidden)]
pub mod count;
#[doc(hidden)]
pub mod explain;
#[doc(hidden)]
pub mod measure;
#[doc(hidden)]
pub mod perplexity;
#[doc(hidden)]
pub mod tune;

#[doc(hidden)]
pub use dsc_runtime::Launch;

#[doc(hidden)]
pub use crate::{
    definition::Definition,
    model::{Instance, find_builtin, fit},
    options::{Sharing, Workload},
    target::is_simulator,
};
