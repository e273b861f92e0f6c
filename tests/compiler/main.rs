//! Tests the compiler and the runtime together, without the command line.

mod artifact;
mod check;
mod conformance;
mod formats;
mod generate;
mod guesses;
mod memory;
mod ragged;
mod random_graphs;
mod rollback;
mod schedules;
mod sharding;
mod state;
mod streams;
mod structure;
mod support;
mod tower;
mod tuned;
mod variations;
