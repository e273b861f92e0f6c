//! The errors of the compiler's stages.

use dsc_codegen::cuda::NoNvrtc;
use dsc_passes::BadDebugInfo;

/// A program that cannot be compiled.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum CompileError {
    #[error(transparent)]
    #[diagnostic(help("{PLEASE_REPORT}"))]
    Passes(dsc_passes::Error),
    #[error(transparent)]
    #[diagnostic(help("{PLEASE_REPORT}"))]
    Codegen(dsc_codegen::Error),
    #[error(transparent)]
    #[diagnostic(help(
        "install it with `pip install nvidia-cuda-nvrtc==13.0.88`, or for a driver before 580 with `pip install \
         nvidia-cuda-nvrtc-cu12==12.8.93`, or set DSC_NVRTC to the library or its folder; a .dsc file that was compiled \
         elsewhere runs without it"
    ))]
    NoNvrtc(#[from] NoNvrtc),
    #[error("cannot start the compiler's threads: {0}")]
    #[diagnostic(help("raise the limit on processes (`ulimit -u`), or on memory"))]
    ThreadsRefused(String),
    #[error("compiling for {target} has no such stage")]
    #[diagnostic(help("compile with --target {needed}"))]
    OtherTarget { target: String, needed: &'static str },
    #[error(transparent)]
    #[diagnostic(help("compile the model again"))]
    DebugInfo(#[from] BadDebugInfo),
}

const PLEASE_REPORT: &str = "in a .ir file, write that block another way; no other model should cause this, so please report it with its configuration";

impl From<dsc_codegen::Error> for CompileError {
    fn from(error: dsc_codegen::Error) -> Self {
        match error {
            dsc_codegen::Error::NoNvrtc(problem) => Self::NoNvrtc(problem),
            dsc_codegen::Error::ThreadsRefused(cause) => Self::ThreadsRefused(cause),
            other => Self::Codegen(other),
        }
    }
}

impl From<dsc_passes::Error> for CompileError {
    fn from(error: dsc_passes::Error) -> Self {
        match error {
            dsc_passes::Error::ThreadsRefused(cause) => Self::ThreadsRefused(cause),
            other => Self::Passes(other),
        }
    }
}
