//! The file names and the size limit that safetensors checkpoints follow.

/// The name of a checkpoint that is one file.
pub const SINGLE_FILE: &str = "model.safetensors";

/// The name of the file that lists a sharded checkpoint's tensors.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The most bytes in a header or an index. The safetensors format sets this limit for headers.
pub(crate) const JSON_LIMIT: u64 = 100_000_000;
