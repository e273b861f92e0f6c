//! The machine code of an executable, for a CPU or for GPUs.

use serde::{Deserialize, Serialize};

use super::Argument;
use crate::cpu::Primitive;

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
    /// The code for each of [`super::Executable::kernels`]. A GPU's host has no code for the kernels that it never
    /// runs.
    pub kernels: Vec<CpuKernel>,
}

/// Position-independent code with the signature [`crate::cpu::KernelFn`]. It must be loaded at a multiple of 64.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuKernel {
    pub code: Vec<u8>,
    /// The scratch memory that each thread needs for the kernel's stages.
    pub scratch_bytes: usize,
}

/// Cubins, and how to launch them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaCode {
    /// The code for each compute capability, in ascending order.
    pub chips: Vec<Chip>,
    pub functions: Vec<CudaFunction>,
    /// The CUDA launches of each plan: one for each of the plan's launches that does not run on the host. One CUDA
    /// launch runs all the calls of a plan's launch.
    pub launches: Vec<Vec<CudaLaunch>>,
    /// The CPU code of the host, if any plan has launches for it.
    pub host: Option<CpuCode>,
    /// The module with the functions that the runtime launches by name, such as the sampling of a token.
    pub support_module: usize,
    /// The size of [`Argument::Scratch`].
    pub scratch_bytes: usize,
    /// An estimate for each kernel of each plan, made at its first call. Nothing that runs depends on them.
    pub estimates: Vec<CudaEstimate>,
}

/// The code for one compute capability.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chip {
    /// The compute capability, such as 90 for sm_90.
    pub sm: u16,
    /// A cubin for each module. All chips have the same modules.
    pub modules: Vec<Vec<u8>>,
}

/// A `__global__` function, with the resources that it is launched with. Grids and blocks have one dimension.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaFunction {
    pub name: String,
    pub module: usize,
    pub threads: u32,
    /// The size of its dynamic shared memory, which may be over the 48 KB that need no opting in.
    pub shared_bytes: u32,
    /// Whether the function itself waits for the previous launch, so that it can use programmatic dependent launch on
    /// the chips that have it.
    pub is_dependent: bool,
}

/// A launch that is the same in every step: the function reads row counts from the device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaLaunch {
    pub function: usize,
    /// The number of the grid's thread blocks that each call takes. The blocks are in the order of the calls.
    pub blocks: Vec<u32>,
    /// The function's arguments, of 64 bits each. Every weight, constant, pool and table starts at a multiple of 64.
    pub arguments: Vec<Argument>,
}

/// The resources that the compiler expects a call to take on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaEstimate {
    pub plan: usize,
    pub kernel: usize,
    pub blocks: u32,
    /// The registers of each thread. This and `shared_bytes` describe the whole launch, so they are the most that any
    /// of its calls needs.
    pub registers: u32,
    pub shared_bytes: u32,
}
