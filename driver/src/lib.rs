//! The way from a model's name to a running instance.
//!
//! [`Model`] finds a model, resolves the user's [`Options`] to a [`Definition`], and has that [`Compiled`]. The
//! functions of [`load`] give it weights, memory and a tokenizer. This crate generates no tokens.
//!
//! The crate `dsc` re-exports [`Chips`], [`Error`], [`Notice`], [`Notify`], [`Options`], [`Target`], [`TuningStore`]
//! and [`Workload`]. All that is public on those types is therefore stable, and what only other crates of the workspace
//! need of them is a free function.

mod bundle;
pub mod cache;
pub mod compile;
mod compiled;
mod definition;
mod device;
mod digest;
mod error;
mod files;
pub mod load;
mod model;
mod nearest;
mod notice;
mod options;
mod overwrite;
pub mod placement;
mod quantize;
mod sizes;
mod target;
pub mod tuning;

pub use crate::compiled::Compiled;
pub use crate::definition::Definition;
pub use crate::device::{choose_target, is_simulator};
pub use crate::error::{Error, Result};
pub use crate::model::{Model, find_builtin};
pub use crate::nearest::nearest_names;
pub use crate::notice::{Notice, Notify};
pub use crate::options::{Options, TuningStore, Workload, parallel_config};
pub use crate::overwrite::Overwrite;
pub use crate::target::{Chips, Target};
