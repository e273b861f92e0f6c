//! Software prefetching, which brings the next operands from memory while the current ones are multiplied.

use super::matrix::{Format, Matrix};

/// The bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// The prefetch distance in bytes for a loop that is bound by memory. A shorter one leaves bandwidth unused.
pub(crate) const DISTANCE: usize = 8 << 10;

/// The prefetch distance for a single stream, which needs as many lines in flight as several streams have together.
/// `prefetch` is the kernel's own distance.
#[cfg(target_arch = "x86_64")]
pub(crate) fn one_stream_lead(prefetch: usize) -> usize {
    3 * prefetch.min(DISTANCE)
}

/// Prefetches the line at `address`, which need not be mapped, into the second-level cache.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Like [`prefetch`], but into the first-level cache.
#[inline(always)]
pub(crate) fn prefetch_near(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Like [`prefetch_near`], for a stream that is read out of order, where the hardware's prefetcher does not make up for
/// a dropped prefetch. Each line is prefetched three times, a page apart. On Zen 5 that reads up to a quarter faster
/// than prefetching it once.
#[inline(always)]
pub(crate) fn prefetch_insistently(address: *const u8) {
    const PAGE: usize = 4 << 10;
    for pages in [2, 1, 0] {
        prefetch_near(address.wrapping_add(pages * PAGE));
    }
}

/// The distance in bytes from the end of what is being read to the last prefetch of [`prefetch_insistently`].
pub(crate) fn insistent_lead(prefetch: usize) -> usize {
    prefetch.min(DISTANCE) / 4
}

/// A prefetcher for a block of a matrix, which issues a few lines on each *tick*. One burst of prefetches would stall
/// the loop that issues them.
pub(crate) struct Prefetcher {
    row: *const u8,
    offset: usize,
    width: usize,
    row_bytes: usize,
    rows_left: usize,
    lines_per_tick: usize,
}

impl Prefetcher {
    /// Spreads `rows` by `columns` elements over about `ticks` calls of [`Self::tick`].
    pub(crate) fn new<F: Format>(block: Matrix<F>, rows: usize, columns: usize, ticks: usize) -> Self {
        let (row, row_bytes) = (block.address(0, 0).cast_const(), block.row_bytes());
        let width = columns * F::BYTES + row.addr() % LINE;
        let lines_per_tick = (rows * width.div_ceil(LINE)).div_ceil(ticks.max(1));
        Self { row, offset: 0, width, row_bytes, rows_left: rows, lines_per_tick }
    }

    #[inline(always)]
    pub(crate) fn tick(&mut self) {
        for _ in 0..self.lines_per_tick {
            if self.rows_left == 0 {
                return;
            }
            prefetch(self.row.wrapping_add(self.offset));
            self.offset += LINE;
            if self.offset >= self.width {
                self.row = self.row.wrapping_add(self.row_bytes);
                self.offset = 0;
                self.rows_left -= 1;
            }
        }
    }
}
