//! Tests the CUDA back end on the simulator, with real cubins and the real host code.

mod bad_input;
mod commands;
mod conformance;
mod counts;
mod decode;
mod drafting;
mod export;
mod gguf;
mod gpu_check;
mod images;
mod launches;
mod machines;
mod placement;
mod primitives;
mod random_graphs;
mod resources;
mod sample;
mod scaling;
mod simulator;
mod splits;
mod switches;
mod tuned;

#[path = "../cli/cases.rs"]
mod cases;
#[path = "../cli/drafts.rs"]
mod drafts;
#[path = "../compiler/generate/mod.rs"]
mod generate;
#[path = "../cli/pictures.rs"]
mod pictures;
#[path = "../compiler/ragged.rs"]
mod ragged;
#[path = "../compiler/rollback.rs"]
mod rollback;
#[path = "../cli/sandbox.rs"]
#[expect(dead_code, reason = "the tests of the command line use the rest")]
mod sandbox;
#[path = "../compiler/support.rs"]
mod support;
#[path = "../compiler/tower.rs"]
mod tower;
#[path = "../compiler/variations.rs"]
mod variations;
