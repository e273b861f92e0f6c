//! Loads and executes dsc artifacts.
//!
//! An [`Artifact`] is a file that holds an [`Executable`](dsc_abi::executable::Executable). A [`Session`] joins that
//! with [`Weights`], sets aside all the memory and threads that it will need, and then runs steps over ragged batches
//! of sequences. A [`Scheduler`] shares one among many requests. Nothing here knows a model, the IR or a code
//! generator.

mod artifact;
mod code;
pub mod cuda;
mod error;
#[cfg(test)]
mod fixtures;
mod footprint;
mod host;
mod ranks;
mod region;
mod scheduler;
mod session;
mod threads;
mod weights;

pub use crate::artifact::{Artifact, Bundled};
pub use crate::error::{Error, Result};
pub use crate::footprint::Footprint;
pub use crate::host::{available_memory, cpu_name};
pub use crate::ranks::{Launch, Member, World, ensure_ranks};
pub use crate::scheduler::{Client, Load, Scheduler};
pub use crate::session::{Memory, Options, Sampling, Segment, SequenceId, Session};
pub use crate::weights::{Random, Weights};

#[cfg(test)]
mod tests {
    /// A program that only runs artifacts must not have to build the IR, egg, Cranelift or a model.
    #[test]
    fn the_runtime_depends_on_no_part_of_the_compiler() {
        let manifest: toml::Table = include_str!("../Cargo.toml").parse().unwrap();
        let mut found: Vec<_> = manifest["dependencies"].as_table().unwrap().keys().map(String::as_str).collect();
        found.sort_unstable();
        let allowed = "blake3 cudarc dsc-abi dsc-checkpoint dsc-kernels half indicatif libc libloading memmap2 miette mpi \
                       postcard serde tempfile thiserror";
        assert_eq!(found.join(" "), allowed);
        assert!(!manifest.contains_key("target") && !manifest.contains_key("build-dependencies"));
    }
}
