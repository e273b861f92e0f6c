//! Sessions on the simulated GPU.

mod bench;
mod rings;
mod sampling;
mod steps;
