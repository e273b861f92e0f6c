//! Makes kernels callable. They have no relocations, so loading is a copy.

use dsc_abi::cpu::KernelFn;
use dsc_abi::executable::CpuKernel;
use memmap2::Mmap;

use crate::error::{Error, Result};
use crate::region;

const KERNEL_ALIGNMENT: usize = 64;

/// An executable's kernels in one mapping, which is never writable and executable at once.
pub(crate) struct Code {
    mapping: Mmap,
    offsets: Vec<usize>,
}

impl Code {
    pub(crate) fn load(kernels: &[CpuKernel]) -> Result<Self> {
        let mut offsets = Vec::with_capacity(kernels.len());
        let mut bytes = 0;
        for kernel in kernels {
            offsets.push(bytes);
            bytes += kernel.code.len().next_multiple_of(KERNEL_ALIGNMENT);
        }
        let mut mapping = region::map(bytes, "code")?;
        for (kernel, &offset) in kernels.iter().zip(&offsets) {
            mapping[offset..][..kernel.code.len()].copy_from_slice(&kernel.code);
        }
        let mapping = mapping.make_exec().map_err(|cause| Error::ExecutionRefused { cause })?;
        flush_instruction_cache(&mapping);
        Ok(Self { mapping, offsets })
    }

    /// The entry of a kernel, which can be called for as long as `self` lives.
    pub(crate) fn entry(&self, kernel: usize) -> KernelFn {
        let start = self.mapping[self.offsets[kernel]..].as_ptr();
        // SAFETY: the address is not null, and an executable promises that each kernel's code has this signature.
        unsafe { std::mem::transmute::<*const u8, KernelFn>(start) }
    }
}

/// x86 keeps its instruction cache coherent by itself.
#[cfg(target_arch = "x86_64")]
fn flush_instruction_cache(_: &[u8]) {}

#[cfg(not(target_arch = "x86_64"))]
fn flush_instruction_cache(code: &[u8]) {
    unsafe extern "C" {
        #[cfg(target_vendor = "apple")]
        fn sys_icache_invalidate(start: *const u8, len: usize);
        #[cfg(not(target_vendor = "apple"))]
        fn __clear_cache(start: *const u8, end: *const u8);
    }
    // SAFETY: the range is mapped and readable.
    unsafe {
        #[cfg(target_vendor = "apple")]
        sys_icache_invalidate(code.as_ptr(), code.len());
        #[cfg(not(target_vendor = "apple"))]
        __clear_cache(code.as_ptr(), code.as_ptr_range().end);
    }
}
