//! Runs the `dsc` binary as a user would, on the miniature checkpoints in `tests/data`.

mod artifacts;
mod bad_input;
mod cache;
mod commands;
mod folders;
mod full_size;
mod hub;
mod library;
mod names;
mod run;
mod sandbox;
mod saved;
mod thinking;
