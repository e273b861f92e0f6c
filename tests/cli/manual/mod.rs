//! Holds the README, `ARCHITECTURE.md` and the pages in `docs/` to the product: their commands run, their excerpts are
//! real, and their links lead somewhere.
//!
//! The IR and the grid that pages quote are tested in `written.rs` and `workbench.rs`, and `docs/python.md` in
//! `python/tests`.

mod commands;
mod excerpts;
mod links;
mod page;
