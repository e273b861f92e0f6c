//! A compiler and runtime for DeepSeek models.
//!
//! ```no_run
//! use dsc::{Conversation, Model, Options, Request};
//!
//! let mut engine = Model::open("smollm2-135m", Options::default())?.load()?;
//! let prompt = engine.encode_chat(&Conversation::from_prompt(None, "What is the capital of France?"))?;
//! for piece in engine.generate(&prompt, &Request::default())? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), dsc::Error>(())
//! ```
//!
//! A [`Model`] can be taken as far as a task needs, and each stage includes those before it:
//!
//! | method | gives | needs |
//! |---|---|---|
//! | [`Model::define`] | a [`Definition`]: all that the compiler is told | the configuration |
//! | [`Model::compile`] | a [`Compiled`] model, from the cache if it is there | |
//! | [`Model::start`] | an [`Instance`], which turns token ids into logits | the weights |
//! | [`Model::load`] | an [`Engine`], which turns prompts into replies | the tokenizer |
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
//! model.compile()?.save("lite.dsc".as_ref())?;
//!
//! let options = Options { checkpoint: Some("models/lite".into()), ..Options::default() };
//! let engine = Model::open("lite.dsc", options)?.load()?;
//! # Ok::<(), dsc::Error>(())
//! ```
//!
//! An [`Error`] displays its cause, and [`Diagnostic::help`] says what to do about it. What is only worth a remark is a
//! [`Notice`], which goes to standard error unless [`Options::notify`] says otherwise.
//!
//! The cargo feature `mpi` lets `mpirun` start the ranks of a model. It needs an MPI library and libclang to build.

pub mod cache;
pub mod check;
pub mod compile;
pub mod count;
pub mod explain;
pub mod measure;
pub mod perplexity;
pub mod tune;

/// The values of the fields of [`Settings`].
pub mod settings {
    pub use dsc_models::manifest::{Activations, CacheFormat, Count, CudaChip, Device, ExpertPlacement, WeightFormat};
}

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
mod target;

pub use dsc_models::Settings;
pub use dsc_runtime::executable::Layout;
pub use dsc_runtime::primitives::Isa;
pub use dsc_runtime::{Launch, World};
pub use dsc_text::{Conversation, Delta, Effort, Message, SamplingOptions, Thinking, Tokenizer, ToolCall};
pub use miette::Diagnostic;

pub use crate::compiled::Compiled;
pub use crate::definition::Definition;
pub use crate::engine::{Engine, LayerSink, LogitsSink, Request, Sinks};
pub use crate::error::{Error, Result};
pub use crate::model::{Instance, Model, fit};
pub use crate::notice::Notice;
pub use crate::options::{Options, Sharing, Workload};
pub use crate::reply::{FinishReason, Reply};
pub use crate::target::{Chips, Target, is_simulator};
