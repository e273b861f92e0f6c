//! Loads kernels' machine code into executable memory. It has no relocations, so loading is a copy.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::{env, process};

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

    /// Adds the kernels' `names` to the map in which `perf` looks up code that no file backs, if `DSC_PERF_MAP` is set.
    pub(crate) fn tell_profiler(&self, kernels: &[CpuKernel], names: &[String]) -> Result<()> {
        if env::var_os("DSC_PERF_MAP").is_none() {
            return Ok(());
        }
        let line = |((kernel, name), offset): ((&CpuKernel, &String), &usize)| {
            format!("{:x} {:x} {}\n", self.mapping.as_ptr().addr() + offset, kernel.code.len(), name.escape_debug())
        };
        let lines: String = kernels.iter().zip(names).zip(&self.offsets).map(line).collect();
        // Anyone can make files in that folder, so a link there is not followed.
        let path = PathBuf::from(format!("/tmp/perf-{}.map", process::id()));
        let file = File::options().create(true).append(true).custom_flags(libc::O_NOFOLLOW).open(&path);
        file.and_then(|mut file| file.write_all(lines.as_bytes())).map_err(|cause| Error::Unwritable { path, cause })
    }

    /// The entry of a kernel, which can be called for as long as `self` lives.
    pub(crate) fn entry(&self, kernel: usize) -> KernelFn {
        let start = self.mapping[self.offsets[kernel]..].as_ptr();
        // SAFETY: the address is not null, and an executable promises that each kernel's code has this signature.
        unsafe { std::mem::transmute::<*const u8, KernelFn>(start) }
    }
}

/// Does nothing, since x86 keeps its instruction cache coherent by itself.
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
