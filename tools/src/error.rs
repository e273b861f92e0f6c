//! Why a tool could not do its work.

use std::path::PathBuf;

use dsc_abi::ParallelConfig;
use dsc_driver::Model;
use dsc_driver::compile::CompileError;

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

    #[error("neither decode nor a whole chunk of prefill runs a kernel called `{name}`")]
    #[diagnostic(help("`dsc bench --profile` with the same flags lists the kernels"))]
    NoSuchKernel { name: String },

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
