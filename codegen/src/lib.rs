//! Code generation, which takes fused kernels to machine code for a CPU or a CUDA GPU.
//!
//! [`lower()`] turns a fused kernel into the tile-level [`kernel`] IR, which knows no device. A back end translates
//! that IR statement by statement, and [`link()`] gathers the code and the plans into an executable. This crate knows
//! no model.

pub mod cpu;
pub mod cuda;
mod globals;
pub mod kernel;
mod link;
mod lower;

pub use globals::weight_table;
pub use link::link;
pub use lower::lower;

/// Why a kernel has no code.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The IR is valid, but this back end cannot carry it out.
    #[error("the kernel `{kernel}` is not supported: {reason}")]
    Unsupported { kernel: String, reason: &'static str },
    #[error("there is no CPU back end for this machine: {0}")]
    Architecture(String),
    /// Cranelift refused a kernel, which is a bug in dsc or in Cranelift.
    #[error("Cranelift could not compile the kernel `{kernel}`: {reason}")]
    Cranelift { kernel: String, reason: String },
    #[error(transparent)]
    NoNvrtc(#[from] cuda::NoNvrtc),
    #[error("there is no CUDA back end for sm_{0}")]
    UnknownChip(u16),
    /// NVRTC refused the generated code, which is a bug in dsc, or `DSC_CUDA_STRICT` is set and the code would be slow.
    #[error("NVRTC could not compile the kernels for sm_{sm}: {log}")]
    Nvrtc { sm: u16, log: String },
    #[error("cannot start the threads that run NVRTC: {0}")]
    ThreadsRefused(String),
}
