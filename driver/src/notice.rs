//! Notes and warnings: what the user should hear of although nothing has failed.

use std::fmt;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use indicatif::DecimalBytes;

/// The receiver of each [`Notice`]. The default [prints](Notice::print) it.
#[derive(Clone)]
pub struct Notify(Arc<dyn Fn(Notice) + Send + Sync>);

impl Notify {
    /// Makes a receiver that calls `receive` on whichever thread sends a notice.
    pub fn new(receive: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        Self(Arc::new(receive))
    }

    pub(crate) fn send(&self, notice: Notice) {
        self.0(notice);
    }
}

impl Default for Notify {
    fn default() -> Self {
        Self::new(Notice::print)
    }
}

impl fmt::Debug for Notify {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Notify").finish_non_exhaustive()
    }
}

/// A note or a warning, passed to [`Options::notify`](crate::Options::notify). It displays as one line.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice {
    /// No model was named, so this one is used.
    DefaultModel(&'static str),
    /// No target was named, and the GPU has this problem.
    UnusableGpu(String),
    /// The CUDA code is correct, but NVIDIA's assembler gave these signs that it is slower than it should be.
    SlowKernels(Vec<String>),
    /// Weights are about to be fetched. The model takes `needed` bytes of memory, weights included.
    #[non_exhaustive]
    Download { source: String, bytes: u64, needed: u64, available: Option<u64> },
    /// The configuration leaves these keys out. Each is given with the value that it took.
    DefaultedKeys(Vec<String>),
    /// The configuration has these keys, which the model's family does not know.
    UnknownKeys(Vec<String>),
    /// The `config.json` of the checkpoint that was given differs from a built-in model's, and is used.
    #[non_exhaustive]
    UnlikeBuiltin { file: PathBuf, key: String, found: String, builtin: &'static str, assumed: String },
    /// The `config.json` of the checkpoint that was given differs from `[architecture]`, which is used.
    #[non_exhaustive]
    Overridden { file: PathBuf, key: String, found: String, used: String },
    /// The configuration ties these two tensors, but they differ, so both are used.
    #[non_exhaustive]
    UntiedHead { embedding: String, head: String },
    /// The weights at hand could not be run. Compiling does not need them.
    UnusableWeights(String),
    /// The checkpoint's drafter has this problem, so the model runs without it.
    UnusableDrafter(String),
    /// The checkpoint's vision tower has this problem, so the model runs without it.
    UnusableTower(String),
    /// Memory is short, so the model runs without the checkpoint's drafter, or with no drafting at all.
    #[non_exhaustive]
    LessDrafting { has_lookup: bool },
    /// The checkpoint has these tensors, which its configuration gives no use.
    UnreadTensors(Vec<String>),
    /// The context is longer than the one that the model was trained for.
    #[non_exhaustive]
    LongContext { max_context: usize, trained: usize },
    /// This many `weights`, of this many `bytes` in all, do not divide among `tp` ranks and are replicated. `example`
    /// is the largest.
    #[non_exhaustive]
    Replicated { tp: usize, weights: usize, example: String, bytes: u64 },
    /// The model is not wholly on one device. The text says where its parts are.
    Placed(String),
    /// The mapped weights cannot all stay in memory.
    #[non_exhaustive]
    Paging { needed: u64, available: u64 },
    /// The code in this file is of another format version, so the model is compiled from the file's definition.
    #[non_exhaustive]
    Rebuilding { artifact: PathBuf, version: u32 },
    /// An entry of the compile cache could not be used.
    DamagedCacheEntry(String),
    /// The compiled model could not be kept for next time.
    CacheNotWritten(String),
    /// Weights are about to be quantised, to a file of this size.
    #[non_exhaustive]
    Quantizing { bytes: u64, path: PathBuf },
    /// This many `bytes` of a checkpoint or a file are about to be read, to identify or verify them.
    #[non_exhaustive]
    Hashing { bytes: u64, path: PathBuf },
    /// This name is taken for a built-in model or a hub id, although a file has it too.
    FilePassedOver(String),
    /// The cached file of quantised weights has this problem.
    DamagedWeights(String),
    /// A store of tuning results is not used, and may have been renamed.
    #[non_exhaustive]
    UnusableTuning { path: PathBuf, problem: String, moved_to: Option<PathBuf> },
    /// Tuning drops the candidates of one trial, as a kernel has this problem.
    WrongCandidate(String),
    /// A key of this `generation_config.json` asks for something that is not implemented.
    #[non_exhaustive]
    IgnoredSamplingKey { file: PathBuf, key: &'static str },
}

impl Notice {
    /// Writes the notice to standard error, if that is open.
    pub fn print(self) {
        let kind = match self {
            Self::DefaultModel(_) | Self::Download { .. } | Self::Quantizing { .. } | Self::Rebuilding { .. } => "note",
            Self::UnlikeBuiltin { .. } | Self::Overridden { .. } | Self::Hashing { .. } => "note",
            Self::LessDrafting { .. } | Self::Placed(_) => "note",
            _ => "warning",
        };
        let _ = writeln!(io::stderr(), "{kind}: {self}");
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::DefaultModel(name) => write!(f, "no model was named, so using {name}"),
            Self::UnusableGpu(ref problem) => write!(f, "using the CPU, not the GPU: {problem}; see `dsc doctor`"),
            Self::SlowKernels(ref signs) => {
                let (shown, others) = signs.split_at(signs.len().min(3));
                write!(f, "this NVRTC made code that is correct but slow: {}", shown.join("; "))?;
                if others.is_empty() { Ok(()) } else { write!(f, "; and {} more", others.len()) }
            }
            Self::Download { ref source, bytes, needed, available } => {
                write!(
                    f,
                    "downloading {} of {source}; it needs {} of memory",
                    DecimalBytes(bytes),
                    DecimalBytes(needed)
                )?;
                match available.map(DecimalBytes) {
                    Some(free) if needed <= free.0 => write!(f, " and fits in the {free} available"),
                    Some(free) => write!(f, " and does not fit in the {free} available"),
                    None => Ok(()),
                }
            }
            Self::DefaultedKeys(ref keys) => {
                write!(f, "the configuration leaves keys out, so taking the defaults {}", keys.join(", "))
            }
            Self::UnknownKeys(ref keys) => {
                let keys: Vec<_> = keys.iter().map(|key| format!("`{}`", key.escape_debug())).collect();
                write!(
                    f,
                    "ignoring keys of the configuration that this `model_type` does not have: {}",
                    keys.join(", ")
                )
            }
            Self::UnlikeBuiltin { ref file, ref key, ref found, builtin, ref assumed } => {
                write!(f, "using {}, which differs from {builtin}: `{key}` is {found}, not {assumed}", file.display())
            }
            Self::Overridden { ref file, ref key, ref found, ref used } => {
                write!(f, "[architecture] overrides {}: `{key}` is {used}, not {found}", file.display())
            }
            Self::UntiedHead { ref embedding, ref head } => {
                write!(f, "`tie_word_embeddings` is true, but `{head}` differs from `{embedding}`, so using both")
            }
            Self::UnusableWeights(ref problem) => write!(f, "the model will not run with these weights: {problem}"),
            Self::UnusableDrafter(ref problem) => write!(f, "leaving the checkpoint's drafter out: {problem}"),
            Self::UnusableTower(ref problem) => write!(f, "leaving the checkpoint's vision tower out: {problem}"),
            Self::LessDrafting { has_lookup: true } => {
                write!(f, "leaving the checkpoint's drafter out, as memory is short")
            }
            Self::LessDrafting { has_lookup: false } => write!(f, "not drafting, as memory is short"),
            Self::UnreadTensors(ref names) => write!(
                f,
                "the configuration has no use for {} of the checkpoint's tensors, such as `{}`",
                names.len(),
                names.first().map_or("", String::as_str)
            ),
            Self::LongContext { max_context, trained } => {
                write!(f, "max_context is {max_context}, but the model was trained for {trained} positions")
            }
            Self::Replicated { tp, weights, ref example, bytes } => write!(
                f,
                "--tp {tp} does not divide the heads, groups or blocks of {weights} of the weights, such as `{example}`; \
                 each rank holds and reads all {} of them, not {}",
                DecimalBytes(bytes),
                DecimalBytes(bytes / tp as u64)
            ),
            Self::Placed(ref places) => f.write_str(places),
            Self::Paging { needed, available } => write!(
                f,
                "the model needs {} of memory and {} is available, so it will be slow, rereading weights from disk",
                DecimalBytes(needed),
                DecimalBytes(available)
            ),
            Self::Rebuilding { ref artifact, version } => write!(
                f,
                "{} has format version {version}, so using code made from its definition; `dsc compile` renews it",
                artifact.display()
            ),
            Self::DamagedCacheEntry(ref problem) => write!(f, "compiling again, as the cache is damaged: {problem}"),
            Self::CacheNotWritten(ref problem) => {
                write!(f, "the compiled model was not cached: {problem}; set DSC_CACHE_DIR to a writable folder")
            }
            Self::Quantizing { bytes, ref path } => {
                write!(f, "quantising once, to {} in {}", DecimalBytes(bytes), path.display())
            }
            Self::Hashing { bytes, ref path } => {
                write!(f, "reading {} of {} once, for their checksum", DecimalBytes(bytes), path.display())
            }
            Self::FilePassedOver(ref name) => {
                write!(f, "ignoring the file `{name}`; if it is an artifact that you trust, name it as ./{name}")
            }
            Self::DamagedWeights(ref problem) => write!(f, "quantising again, as the cache is damaged: {problem}"),
            Self::UnusableTuning { ref path, ref problem, ref moved_to } => {
                write!(f, "setting aside the tuning store {}, as {problem}", path.display())?;
                moved_to.as_ref().map_or(Ok(()), |aside| write!(f, "; it is now {}", aside.display()))
            }
            Self::WrongCandidate(ref problem) => write!(f, "dropping a trial, as {problem}; please report this"),
            Self::IgnoredSamplingKey { ref file, key } => {
                write!(f, "`{key}` in {} is not implemented and has no effect", file.display())
            }
        }
    }
}
