//! What the binary and the Python package need beyond the library's reference. None of it is stable.

pub use dsc_abi::cuda::set_package_folders;
pub use dsc_text::{become_worker, set_worker_command};

pub use crate::cli::keywords::options_from_keywords;
pub use crate::cli::main as run_command;
