//! System calls that change which physical pages are behind some addresses, and never their contents.
//!
//! A refusal changes only speed, so none is reported. Systems other than Linux refuse everything.

use std::ffi::c_int;
use std::ops::Range;

/// A piece of advice for `madvise`, by Linux's number. The `libc` crate lacks some of these for some C libraries.
#[derive(Clone, Copy)]
pub(super) enum Advice {
    /// Use huge pages for whatever is paged in from now on. A file is then read in huge pages too.
    HugePage = 14,
    /// Age these pages. A huge page or large folio that reaches beyond them is split first, and no other call does that
    /// to a file's pages.
    Cold = 20,
    /// Join small pages into huge ones now. For a file, the result stays in the page cache for later processes.
    Collapse = 25,
}

pub(super) fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

pub(super) fn page_bytes() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).expect("every system has a page size")
}

/// Gives `advice` on whole pages, and returns whether it was taken.
pub(super) fn advise(addresses: Range<usize>, advice: Advice) -> bool {
    // SAFETY: on Linux, no `Advice` changes what memory holds or who may access it, at any address.
    cfg!(target_os = "linux") && unsafe { libc::madvise(addresses.start as _, addresses.len(), advice as c_int) } == 0
}

/// Filters the addresses of `pages` down to those that are mapped and lie outside `node`.
pub(super) fn outside(node: usize, pages: impl Iterator<Item = usize>) -> Vec<usize> {
    let pages: Vec<usize> = pages.collect();
    let homes = move_pages(&pages, None).unwrap_or_default();
    let is_elsewhere = |home: c_int| usize::try_from(home).is_ok_and(|home| home != node);
    pages.into_iter().zip(homes).filter_map(|(page, home)| is_elsewhere(home).then_some(page)).collect()
}

/// Moves pages to `node`, except those that another process maps too.
///
/// `mbind` would not do: a shared mapping of a file ignores its policy, and each range would cost the process one of its
/// few tens of thousands of mappings.
pub(super) fn move_to(node: usize, pages: &[usize]) {
    if !pages.is_empty() {
        move_pages(pages, Some(node));
    }
}

/// Moves pages to the `target` node, or only queries them if there is none. Returns each page's node, or a negative
/// error number.
#[cfg(target_os = "linux")]
fn move_pages(pages: &[usize], target: Option<usize>) -> Option<Vec<c_int>> {
    const MPOL_MF_MOVE: c_int = 1 << 1;
    let (targets, mut status) = (target.map(|node| vec![node as c_int; pages.len()]), vec![-1; pages.len()]);
    let targets = targets.as_ref().map_or(std::ptr::null(), Vec::as_ptr);
    // SAFETY: each array has an entry for each page, or is null where that is allowed. A page keeps its contents and its
    // address when it moves.
    let result = unsafe {
        libc::syscall(libc::SYS_move_pages, 0, pages.len(), pages.as_ptr(), targets, status.as_mut_ptr(), MPOL_MF_MOVE)
    };
    (result >= 0).then_some(status)
}

#[cfg(not(target_os = "linux"))]
fn move_pages(_: &[usize], _: Option<usize>) -> Option<Vec<c_int>> {
    None
}

/// Whether the user has said where memory goes, as with `numactl --interleave`.
#[cfg(target_os = "linux")]
pub(super) fn has_memory_policy() -> bool {
    const MPOL_DEFAULT: c_int = 0;
    let (mut mode, none) = (MPOL_DEFAULT, 0_usize);
    // SAFETY: with no mask, address or flags, the call writes only the mode.
    unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, none, none, none, none) };
    mode != MPOL_DEFAULT
}

#[cfg(not(target_os = "linux"))]
pub(super) fn has_memory_policy() -> bool {
    false
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::region;

    #[test]
    fn only_mapped_pages_of_other_nodes_are_outside() {
        let mut memory = region::map(3 * page_bytes(), "a test").unwrap();
        let _ = memory.advise(memmap2::Advice::NoHugePage);
        memory[page_bytes()] = 7;
        let pages = [0, 1, 2].map(|page| memory.as_ptr().addr() + page * page_bytes());
        // A container may forbid the call.
        let Some(homes) = move_pages(&pages, None) else { return assert!(outside(1, pages.into_iter()).is_empty()) };
        let home = usize::try_from(homes[1]).unwrap();
        assert_eq!(outside(home + 1, pages.into_iter()), [pages[1]]);
        assert_eq!(move_pages(&pages[1..2], Some(home)), Some(vec![homes[1]]));
        assert!(outside(home, pages.into_iter()).is_empty() && memory[page_bytes()] == 7);
    }
}
