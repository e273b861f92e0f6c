//! The errors of the tools.

use std::path::PathBuf;

use dsc_abi::ParallelConfig;
use dsc_driver::compile::CompileError;
use dsc_driver::{Model, nearest_names};
use dsc_passes::Planned;

use crate::check::CheckError;

/// A result whose error is [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of a tool, or of the model that it was given.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum Error {
    #[error("{what} works on a single rank, and the model is for {layout}")]
    #[diagnostic(help("use --tp 1 --dp 1 --ep 1; a model.toml with fewer layers has the same kernels, and may fit"))]
    SingleRankOnly { what: &'static str, layout: ParallelConfig },

    #[error("a model for the CPU cannot be fitted to GPUs")]
    #[diagnostic(help("use --target cuda, or describe a machine without GPUs, as in --fit cpu+64GB"))]
    FitNeedsCuda,

    #[error("a model for GPUs cannot be fitted to a machine that has none")]
    #[diagnostic(help("use --target cpu, or name the GPUs, as in --fit 1x24GB+64GB"))]
    FitNeedsCpu,

    #[error("the model has no kernel `{name}`")]
    #[diagnostic(help("{nearest}; `dsc plan` with the same flags lists them all"))]
    NoSuchKernel { name: String, nearest: String },

    #[error("the model has no block `{name}`")]
    #[diagnostic(help("{nearest}; `dsc compile --emit ir` shows them all"))]
    NoSuchBlock { name: String, nearest: String },

    #[error("neither decode nor a whole chunk of prefill runs the kernel `{name}`")]
    #[diagnostic(help("choose --batch or --prefill-chunk so that one does, or tune it with --grid"))]
    NotTuned { name: String },

    #[error("the kernel `{name}` exists only where its block is cut up or skips rows, so it cannot run alone")]
    #[diagnostic(help("name its block instead, or use --no-skip and --experts device"))]
    NotAlone { name: String },

    #[error("a step of {tokens} tokens does not run `{name}`")]
    #[diagnostic(help("the plans that do are for up to {sizes} tokens"))]
    NotInStep { name: String, tokens: usize, sizes: String },

    #[error("a step of {rows} tokens is over the limit of {limit}")]
    #[diagnostic(help("raise --prefill-chunk"))]
    TooWide { rows: usize, limit: usize },

    #[error("its weights have {bytes} bytes, and an export may have {limit}")]
    #[diagnostic(help("make the block smaller with --set"))]
    TooLargeToExport { bytes: u64, limit: u64 },

    #[error("{place}: {problem}")]
    #[diagnostic(help("docs/tuning.md has the keys of a grid"))]
    BadGrid { place: String, problem: String },

    #[error("{} is not a sweep: {problem}", path.display())]
    #[diagnostic(help("name a CSV file as `dsc tune` writes it, with commas between its columns"))]
    BadSweep { path: PathBuf, problem: String },

    #[error("{} exists and is not a sweep with these columns", path.display())]
    #[diagnostic(help("name another file, or remove this one first"))]
    OtherSweep { path: PathBuf },

    #[error("a step of {tokens} after {depth} cached tokens does not fit a context of {context}")]
    #[diagnostic(help("lower --depth, or raise --max-context"))]
    TooDeep { depth: usize, tokens: usize, context: usize },

    #[error("{} exists and is not a tuning store", path.display())]
    #[diagnostic(help("name another file, or remove this one first"))]
    NotATuningStore { path: PathBuf },

    #[error(transparent)]
    #[diagnostic(transparent)]
    Check(#[from] CheckError),

    #[error(transparent)]
    #[diagnostic(transparent)]
    Driver(#[from] dsc_driver::Error),
}

impl Error {
    pub(crate) fn no_such_kernel(name: &str, planned: &Planned) -> Self {
        let nearest = nearest_names(name, planned.kernels.iter().map(|kernel| &kernel.name));
        Self::NoSuchKernel { name: name.to_owned(), nearest }
    }
}

impl From<CompileError> for Error {
    fn from(error: CompileError) -> Self {
        Self::Driver(error.into())
    }
}

impl From<dsc_runtime::Error> for Error {
    fn from(error: dsc_runtime::Error) -> Self {
        Self::Driver(error.into())
    }
}

/// Refuses to do `what` if `model` is for several ranks.
pub fn ensure_single_rank(model: &Model, what: &'static str) -> Result<()> {
    match model.layout()? {
        ParallelConfig::SINGLE => Ok(()),
        layout => Err(Error::SingleRankOnly { what, layout }),
    }
}
