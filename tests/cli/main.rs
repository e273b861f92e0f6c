//! Runs the `dsc` binary as a user would, on the miniature checkpoints in `tests/data`.

mod artifacts;
mod bad_input;
mod bad_v41;
mod built_in;
mod cache;
mod cache_command;
mod cases;
mod check;
mod commands;
mod decoding;
mod disk;
mod drafting;
mod drafts;
mod explain;
mod folders;
mod foreign;
mod full_size;
mod gguf;
mod held;
mod help;
mod hub;
mod images;
mod integrity;
mod kept;
mod layers;
mod layouts;
mod library;
mod manual;
mod mutations;
mod names;
mod odd_checkpoints;
mod outputs;
mod pictures;
mod quantized;
mod real_check;
mod released;
mod run;
mod sandbox;
mod saved;
mod shell;
mod thinking;
mod tiktoken;
mod tune;
mod workbench;
mod written;

#[path = "../cuda/simulator.rs"]
#[expect(dead_code, reason = "the tests of the CUDA back end use the rest")]
mod simulator;
