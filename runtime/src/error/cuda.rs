//! The errors of a GPU or its driver.

use cudarc::driver::sys::CUresult;
use dsc_abi::cuda::Version;

use super::{layouts_for, size};
use crate::footprint::Footprint;

/// Why CUDA cannot be used, or has stopped working.
#[derive(Debug, thiserror::Error, miette::Diagnostic)]
#[diagnostic(code(dsc::runtime))]
#[non_exhaustive]
pub enum CudaError {
    #[error("no CUDA driver was found: libcuda.so.1 cannot be loaded")]
    #[diagnostic(help("{INSTALL_DRIVER}, or name its library in DSC_CUDA_DRIVER, or use `target = cpu`"))]
    NoDriver,

    #[error("cannot use {path}, which DSC_CUDA_DRIVER names, as the CUDA driver: {cause}")]
    #[diagnostic(help("name a CUDA driver library, or unset DSC_CUDA_DRIVER to use the system's"))]
    NamedDriver { path: String, cause: String },

    #[error("the CUDA driver is too old: it supports CUDA {version}, and dsc needs {OLDEST_VERSION} or later")]
    #[diagnostic(help("{INSTALL_DRIVER}, or use `target = cpu`"))]
    OldDriver { version: Version },

    #[error(
        "the CUDA driver supports CUDA {driver}, and code from NVRTC {compiler} needs {}.0 or later", compiler.major
    )]
    #[diagnostic(help(
        "compile the model with NVRTC {0}, as from `pip install nvidia-cuda-nvrtc{1}`, or install {2}",
        driver.major,
        if driver.major == 12 { "-cu12==12.8.93".to_owned() } else { format!("=={}.*", driver.major) },
        if compiler.major == 13 { "NVIDIA driver 580 or later" } else { "a newer NVIDIA driver" }
    ))]
    NewCode { driver: Version, compiler: Version },

    #[error("the CUDA driver has no function {symbol}")]
    #[diagnostic(help("{INSTALL_DRIVER}, and check DSC_CUDA_DRIVER if it is set"))]
    MissingSymbol { symbol: &'static str },

    #[error("the CUDA driver finds no GPU")]
    #[diagnostic(help("check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use `target = cpu`"))]
    NoDevice,

    #[error("{device} is sm_{sm}, and dsc needs sm_{OLDEST_CHIP} or later")]
    #[diagnostic(help("choose another GPU with CUDA_VISIBLE_DEVICES, or use `target = cpu`"))]
    OldChip { device: String, sm: u16 },

    #[error("the model was compiled for {compiled}, and {device} is sm_{sm}")]
    #[diagnostic(help("compile again on this machine with `target = cuda`, or use `target = cpu`"))]
    WrongChip { compiled: String, device: String, sm: u16 },

    #[error(
        "the model needs {} of device memory (weights {}, caches {}, arena {}, scratch and tables {}), and {device} \
         has {} free{}, so it is {} too large",
        size(needed.total()), size(needed.weight_bytes), size(needed.cache_bytes), size(needed.arena_bytes),
        size(needed.thread_bytes), size(*free),
        if *for_nccl > 0 { format!(", of which NCCL is left {}", size(*for_nccl)) } else { String::new() },
        size(*excess)
    )]
    #[diagnostic(help("{}", how_to_fit(*fitting_context)))]
    DoesNotFit {
        needed: Box<Footprint>,
        device: String,
        free: u64,
        for_nccl: u64,
        excess: u64,
        fitting_context: Option<usize>,
    },

    #[error("an expert cache of {} does not fit {device}, which has {} left", size(*asked), size(*left))]
    #[diagnostic(help("`expert_cache = {}kB` is the largest that fits", largest / 1000))]
    CacheDoesNotFit { asked: u64, device: String, left: u64, largest: u64 },

    #[error("the layers are split over {wanted} GPUs, and this machine has {devices}")]
    #[diagnostic(help("give `split` a count for the host and for each GPU, or leave it out"))]
    TooFewForSplit { wanted: usize, devices: usize },

    #[error("only CUDA code on the simulator can be run for a sample of its blocks")]
    #[diagnostic(help("use `target = cuda` and name the simulator in DSC_CUDA_DRIVER, or check whole kernels"))]
    CannotSample,

    #[error("only the simulator counts what kernels do, and only for CUDA code")]
    #[diagnostic(help(
        "in a checkout, `cargo build --release --workspace` builds it as libdsc_cudasim.so; \
         name that in DSC_CUDA_DRIVER, and use `target = cuda`"
    ))]
    CannotCount,

    #[error("this machine has {ranks} ranks and {devices} GPU{}", if *devices == 1 { "" } else { "s" })]
    #[diagnostic(help(
        "pass `target = cpu`, or start a rank for each GPU; on this machine alone, {}", layouts_for(*devices)
    ))]
    TooFewDevices { ranks: usize, devices: usize },

    #[error("several GPUs need NCCL, which cannot be loaded: {cause}")]
    #[diagnostic(help(
        "install it with `pip install nvidia-nccl-cu13`, or nvidia-nccl-cu12 for a driver before 580, or name \
         libnccl.so.2 in DSC_NCCL"
    ))]
    NoNccl { cause: String },

    #[error("the NCCL call {call} failed: {cause}")]
    #[diagnostic(help("start dsc again with NCCL_DEBUG=WARN to learn more"))]
    Nccl { call: &'static str, cause: String },

    #[error("the CUDA call {call} failed: {cause}")]
    #[diagnostic(help("{remedy}"))]
    Call { call: &'static str, cause: String, remedy: &'static str },
}

/// The oldest CUDA version that the driver may have. Cubins need a driver of the major version of the NVRTC that made
/// them, and no NVRTC before 12 is accepted.
pub(crate) const OLDEST_VERSION: Version = Version::new(12, 0);

/// The oldest supported chip: Ampere, the first with bf16 arithmetic.
pub(crate) const OLDEST_CHIP: u16 = 80;

const INSTALL_DRIVER: &str = "install NVIDIA driver 525 or later";

fn how_to_fit(context: Option<usize>) -> String {
    match context {
        Some(context) => format!("`max_context = {context}` would fit"),
        None => {
            "no `max_context` would fit; `dsc plan --fit` looks for a layout that does, or use `target = cpu`".into()
        }
    }
}

/// Advice for the user about a driver call that gave this `result`.
pub(crate) fn remedy(result: CUresult) -> &'static str {
    use CUresult::*;
    match result {
        CUDA_ERROR_OUT_OF_MEMORY => {
            "lower `max_context` or `max_batch`, or stop other programs that use the GPU; `nvidia-smi` lists them"
        }
        CUDA_ERROR_NO_BINARY_FOR_GPU | CUDA_ERROR_INVALID_IMAGE | CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            "compile again on this machine, with an NVRTC that is no newer than the driver"
        }
        CUDA_ERROR_STUB_LIBRARY => "take the toolkit's `stubs` folder out of LD_LIBRARY_PATH, or install a driver",
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH | CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "the driver's library and its kernel module differ; restart the machine, or install the driver again"
        }
        CUDA_ERROR_DEVICE_UNAVAILABLE => "another program has the GPU; choose a free one with CUDA_VISIBLE_DEVICES",
        CUDA_ERROR_LAUNCH_TIMEOUT => "lower `prefill_chunk`, or choose a GPU that drives no display",
        CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES => {
            "start dsc again; if the fault returns, run `dsc check` on the model and report what it prints"
        }
        _ => "check the GPU with `nvidia-smi` and `dsc doctor`, then start dsc again",
    }
}
