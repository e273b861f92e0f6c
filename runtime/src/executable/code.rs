//! The machine code of an executable, for a CPU or for GPUs.

use serde::{Deserialize, Serialize};

use super::Argument;
use crate::abi::Primitive;

/// The kernels, for one kind of device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    Cpu(CpuCode),
    Cuda(CudaCode),
}

/// Machine code for a CPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuCode {
    /// The instruction set, as `std::env::consts::ARCH` spells it.
    pub architecture: String,
    /// The CPU features that the code needs, as `is_x86_feature_detected!` spells them.
    pub features: Vec<String>,
    /// The table through which the code calls primitives.
    pub imports: Vec<Primitive>,
    /// Whether those have to be the ones whose bits do not depend on what is computed beside them.
    pub invariant: bool,
    /// For each of [`super::Executable::kernels`]. A GPU's host has no code for those that it never runs.
    pub kernels: Vec<CpuKernel>,
}

/// Position-independent code with the signature [`crate::abi::KernelFn`]. It must be loaded at a multiple of 64.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuKernel {
    pub code: Vec<u8>,
    /// Per thread.
    pub scratch_bytes: usize,
}

/// Cubins, and how to launch them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaCode {
    /// In ascending order.
    pub chips: Vec<Chip>,
    pub functions: Vec<CudaFunction>,
    /// For each launch of each plan, but those of the host. One CUDA launch runs all the calls of a plan's launch.
    pub launches: Vec<Vec<CudaLaunch>>,
    /// If any plan has launches for the host.
    pub host: Option<CpuCode>,
    /// The module with the functions that the runtime launches by name, such as the choice of a token.
    pub support_module: usize,
    /// The size of [`Argument::Scratch`].
    pub scratch_bytes: usize,
    /// For each kernel of each plan, at its first call. Nothing that runs depends on them.
    pub estimates: Vec<CudaEstimate>,
}

/// The code for one compute capability.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chip {
    /// 90 for sm_90.
    pub sm: u16,
    /// A cubin for each module. All chips have the same modules.
    pub modules: Vec<Vec<u8>>,
}

/// An entry point. Grids and blocks have one dimension.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaFunction {
    pub name: String,
    pub module: usize,
    pub threads: u32,
    /// Dynamic shared memory, which may be over the 48 KB that need no opting in.
    pub shared_bytes: u32,
}

/// A launch that is the same in every step: the function reads row counts from the device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaLaunch {
    pub function: usize,
    /// For each call, how many blocks of the grid are its own. They come in that order.
    pub blocks: Vec<u32>,
    /// Of 64 bits each. Every weight, constant, pool and table starts at a multiple of 64.
    pub arguments: Vec<Argument>,
}

/// What the compiler expects of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaEstimate {
    pub plan: usize,
    pub kernel: usize,
    pub blocks: u32,
    /// These two are the launch's, and so the most that any of its calls needs.
    pub registers: u32,
    pub shared_bytes: u32,
    /// The least that a typical step reads of weights and caches, and its work on them.
    pub bytes: u64,
    pub multiply_adds: u64,
}
