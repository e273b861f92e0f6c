//! The module `dsc._native`, which binds the facade for the Python package in `../dsc`.
//!
//! The Python code checks the types of arguments and gives results their classes. This crate converts values, releases the
//! GIL, looks out for Ctrl-C, and turns errors and panics into exceptions. `_native.pyi` documents what it exports.

mod calls;
mod engine;
mod replies;
mod request;

use std::ffi::OsString;
use std::panic;
use std::path::PathBuf;

use dsc::embed;
use pyo3::prelude::*;

/// The status with which a Rust program ends if it panics.
const PANICKED: u8 = 101;

#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| panic::catch_unwind(|| embed::run_command(arguments)).unwrap_or(PANICKED))
}

#[pyfunction]
fn set_package_folders(folders: Vec<PathBuf>) {
    embed::set_package_folders(folders);
}

#[pyfunction]
fn set_worker_command(program: OsString, arguments: Vec<OsString>) {
    embed::set_worker_command(program, arguments);
}

#[pyfunction]
fn become_worker() {
    embed::become_worker();
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        become_worker, engine::Engine, replies::Replies, run_command, set_package_folders, set_worker_command,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
