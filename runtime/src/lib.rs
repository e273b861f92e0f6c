//! Loads and executes dsc artifacts.
//!
//! An [`Artifact`] is a file that holds an [`Executable`](dsc_abi::executable::Executable). A [`Session`] joins that
//! with [`Weights`], sets aside all the memory and threads that it will need, and then runs steps over ragged batches
//! of sequences. Nothing here knows a model, the IR or a code generator.

mod artifact;
mod backend;
mod backends;
mod buffers;
mod comm;
mod cpu;
pub mod cuda;
mod error;
mod experts;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixtures;
mod footprint;
mod host;
mod images;
mod kv;
mod options;
mod ranks;
mod region;
mod sampling;
mod session;
mod tables;
mod threads;
mod topology;
mod weights;

pub use crate::artifact::{Artifact, Bundled, partial};
pub use crate::buffers::Memory;
pub use crate::comm::Launch;
pub use crate::cpu::least_resident_bytes;
pub use crate::error::{Error, Result};
pub use crate::experts::{Arrival, Directory, ExpertStatistics, LayerShape, PoolStatistics};
pub use crate::footprint::Footprint;
pub use crate::host::{available_memory, cpu_name, release_free_heap, with_thread_pool};
pub use crate::images::{Embeddings, Pixels, Span};
pub use crate::kv::{Segment, SequenceId};
pub use crate::options::Options;
pub use crate::ranks::{Lead, Member, World, ensure_ranks, follow};
pub use crate::sampling::{Adjustment, Logprobs, MAX_TOP_LOGPROBS, NonFinite, Sample, Sampler, Sampling, TokenLogprob};
pub use crate::session::{Hit, Session, Snapshot};
pub use crate::topology::Topology;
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
                       postcard rayon serde tempfile thiserror";
        assert_eq!(found.join(" "), allowed);
        assert!(!manifest.contains_key("target") && !manifest.contains_key("build-dependencies"));
    }

    #[test]
    fn imports_run_one_way() {
        const LAYERS: &str = "topology threads footprint error host region fixtures artifact weights experts images \
                              kv options tables buffers sampling comm backend cpu cuda backends ranks session";
        let layers: Vec<&str> = LAYERS.split_whitespace().collect();
        let source = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        for (height, layer) in layers.iter().enumerate() {
            let files: Vec<_> = match std::fs::read_dir(source.join(layer)) {
                Ok(entries) => entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file()).collect(),
                Err(_) => vec![source.join(layer).with_extension("rs")],
            };
            for file in files {
                let text = std::fs::read_to_string(&file).unwrap();
                for import in
                    text.lines().filter_map(|line| line.trim_start_matches("pub ").strip_prefix("use crate::"))
                {
                    let modules = import.split("::").next().unwrap().split(|letter: char| !letter.is_alphabetic());
                    for module in modules.filter(|module| !module.is_empty()) {
                        assert!(layers[..=height].contains(&module), "{} imports {module}", file.display());
                    }
                }
            }
        }
    }
}
