//! The tools that examine a model: they check, time, tune, count, explain and fit it.
//!
//! Each returns its findings as data, and the command line prints them.

pub mod check;
pub mod count;
mod error;
pub mod explain;
pub mod fit;
pub mod machine;
pub mod measure;
pub mod noise;
pub mod simulator;
pub mod tune;

pub use crate::error::{Error, Result, ensure_single_rank};
