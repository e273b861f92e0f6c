//! `dsc serve`, `dsc batch` and `dsc chat`, through the binary, on the miniature checkpoints. Servers listen only on
//! loopback.

mod access;
mod agents;
mod batch;
mod batching;
mod chat;
mod crowding;
mod images;
mod lifetime;
mod log;
mod metrics;
mod prompts;
mod protocols;
mod refusals;
mod sameness;
mod scoring;
mod server;
mod soak;

#[path = "../cli/sandbox.rs"]
#[expect(dead_code, reason = "the tests of the command line use the rest")]
mod sandbox;
#[path = "../cuda/simulator.rs"]
#[expect(dead_code, reason = "the tests of CUDA use the rest")]
mod simulator;
