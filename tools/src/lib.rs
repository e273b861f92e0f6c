//! The tools that examine a model: they check, time, tune, count, explain, export and fit it.
//!
//! Each returns its findings as data, and the command line prints them.

pub mod check;
pub mod count;
mod error;
pub mod explain;
pub mod export;
pub mod figures;
pub mod fit;
pub mod grid;
pub mod machine;
pub mod measure;
pub mod noise;
pub mod profile;
pub mod simulator;
pub mod sweep_file;
pub mod tune;
pub mod workbench;

pub use crate::error::{Error, Result, ensure_single_rank};
