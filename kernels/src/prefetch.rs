//! Hints that bring the next operands from memory while the current ones are multiplied.

use super::matrix::{Format, Matrix};

/// Bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// Bytes to ask for ahead of a loop that memory limits. Less leaves bandwidth unused.
pub(crate) const DISTANCE: usize = 8 << 10;

/// The bytes to ask for ahead of a single stream, which needs as many lines on their way as several have together.
/// `prefetch` is the kernel's own distance.
#[cfg(target_arch = "x86_64")]
pub(crate) fn one_stream_lead(prefetch: usize) -> usize {
    3 * prefetch.min(DISTANCE)
}

/// Asks for the line at `address`, which need not be mapped.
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

/// Like [`prefetch_near`], for a stream that is read out of order, so that the hardware does not make up for a lost hint.
/// Each line is asked for three times, a page apart. On Zen 5 that reads up to a quarter faster than one hint does.
#[inline(always)]
pub(crate) fn prefetch_insistently(address: *const u8) {
    const PAGE: usize = 4 << 10;
    for pages in [2, 1, 0] {
        prefetch_near(address.wrapping_add(pages * PAGE));
    }
}

/// The bytes between the last hint of [`prefetch_insistently`] and the end of what is being read.
pub(crate) fn insistent_lead(prefetch: usize) -> usize {
    prefetch.min(DISTANCE) / 4
}

/// Walks over a block of a matrix a few lines at a time. A burst of hints would stall the loop that gives them.
pub(crate) struct Prefetcher {
    row: *const u8,
    offset: usize,
    width: usize,
    row_bytes: usize,
    rows_left: usize,
    lines_per_turn: usize,
}

impl Prefetcher {
    /// Spreads `rows` by `columns` elements over about `turns` calls of [`Self::turn`].
    pub(crate) fn new<F: Format>(block: Matrix<F>, rows: usize, columns: usize, turns: usize) -> Self {
        let (row, row_bytes) = (block.address(0, 0).cast_const(), block.row_bytes());
        let width = columns * F::BYTES + row.addr() % LINE;
        let lines_per_turn = (rows * width.div_ceil(LINE)).div_ceil(turns.max(1));
        Self { row, offset: 0, width, row_bytes, rows_left: rows, lines_per_turn }
    }

    #[inline(always)]
    pub(crate) fn turn(&mut self) {
        for _ in 0..self.lines_per_turn {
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
