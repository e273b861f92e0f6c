//! Sessions on the simulated GPU.

mod bench;
mod choice;
mod rings;
mod steps;
