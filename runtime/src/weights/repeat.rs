//! Maps the same memory over and over into a long range of addresses, so that a huge random table takes little of it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use memmap2::{Mmap, MmapMut, MmapOptions};

/// The unit of a period: a multiple of every system's page size.
const GRAIN: usize = 64 << 10;

const SHORTEST_PERIOD: usize = 64 << 20;

/// The most repeats of one range. Each is a mapping, and a process may have only some tens of thousands.
const MAX_REPEATS: usize = 4096;

/// The number of bytes after which a range of `len` should repeat, if it is long enough to gain by that.
///
/// The period divides no power of two, so an offset that has wrongly lost its upper bits leads to other bytes, and a
/// check notices.
pub(super) fn period(len: usize) -> Option<usize> {
    let period = (SHORTEST_PERIOD.max(len / MAX_REPEATS).div_ceil(GRAIN) | 1) * GRAIN;
    (period < len).then_some(period)
}

/// Maps `len` bytes that cost the memory of one [`period`], whose contents `fill` writes.
pub(super) fn map(len: usize, period: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<Mmap> {
    let file = memory_file()?;
    file.set_len(period as u64)?;
    // SAFETY: the file has no name, so nothing else can change it.
    fill(&mut unsafe { MmapMut::map_mut(&file)? });
    // SAFETY: the file has no name, so nothing else can change it. What lies past its end is replaced before anyone can
    // read it.
    let whole = unsafe { MmapOptions::new().len(len).map(&file)? };
    for start in (period..len).step_by(period) {
        let (address, bytes) = (whole.as_ptr().wrapping_add(start).cast_mut().cast(), period.min(len - start));
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: this replaces only pages of `whole`, which unmaps them with the rest.
        if unsafe { libc::mmap(address, bytes, libc::PROT_READ, flags, file.as_raw_fd(), 0) } == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(whole)
}

#[cfg(target_os = "linux")]
fn memory_file() -> io::Result<File> {
    // glibc has a wrapper for this call only from 2.27 on, and the wheel runs on older ones.
    // SAFETY: the name ends in a zero.
    match unsafe { libc::syscall(libc::SYS_memfd_create, c"dsc-weights".as_ptr(), libc::MFD_CLOEXEC) } as libc::c_int {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and nothing else owns it.
        descriptor => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor) }),
    }
}

#[cfg(not(target_os = "linux"))]
fn memory_file() -> io::Result<File> {
    tempfile::tempfile()
}
