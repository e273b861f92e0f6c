//! Runs the `dsc` binary as a user would, on the miniature checkpoints in `tests/data`.

mod artifacts;
mod bad_input;
mod bad_v41;
mod cache;
mod cache_command;
mod check;
mod commands;
mod folders;
mod full_size;
mod guide;
mod help;
mod hub;
mod layers;
mod library;
mod mutations;
mod names;
mod odd_checkpoints;
mod quantized;
mod real_check;
mod released;
mod run;
mod sandbox;
mod saved;
mod shell;
mod thinking;
mod tune;
