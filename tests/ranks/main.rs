//! Tests several ranks under `mpirun`. Each test has the machine to itself, as ranks that wait for a core hold all
//! others up.

mod commands;
mod conformance;
mod failures;
mod launcher;
mod steps;

#[path = "../cli/cases.rs"]
mod cases;
#[path = "../cli/drafts.rs"]
mod drafts;
#[path = "../cli/pictures.rs"]
mod pictures;
#[path = "../cli/sandbox.rs"]
#[expect(dead_code, reason = "the tests of the command line use the rest")]
mod sandbox;
#[path = "../serve/server.rs"]
#[expect(dead_code, reason = "the tests of the server use the rest")]
mod server;
#[path = "../cuda/simulator.rs"]
#[expect(dead_code, reason = "the tests of CUDA use the rest")]
mod simulator;
