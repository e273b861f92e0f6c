//! Loads and executes dsc artifacts.

pub mod abi;
pub mod executable;
pub mod primitives;
