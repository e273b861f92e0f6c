//! Detects whether AMX can be used, which needs both the CPU's support and the operating system's permission.

use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::sync::LazyLock;

/// Whether the CPU has tiles, with products of both bf16 and bytes.
pub(super) fn is_present() -> bool {
    const BF16_TILE_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    // The answer is cached, since CPUID takes microseconds in a virtual machine.
    static IS_PRESENT: LazyLock<bool> =
        LazyLock::new(|| __cpuid(0).eax >= 7 && __cpuid_count(7, 0).edx & BF16_TILE_INT8 == BF16_TILE_INT8);
    *IS_PRESENT
}

/// Whether the system lets this process use the tiles. Linux has to be asked first, as they enlarge each signal's
/// frame.
pub(super) fn is_allowed() -> bool {
    #[cfg(target_os = "linux")]
    fn ask() -> bool {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: this request passes no memory.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }
    #[cfg(not(target_os = "linux"))]
    fn ask() -> bool {
        false
    }
    static IS_ALLOWED: LazyLock<bool> = LazyLock::new(|| is_present() && ask());
    *IS_ALLOWED
}
