//! Anonymous memory at a fixed address, which generated code can hold a pointer to.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;

use memmap2::{MmapMut, MmapRaw};

use crate::error::{Error, Result};

/// An anonymous mapping: zeroed, page-aligned, never moved, and free of cost until it is touched.
///
/// Kernels may write through [`Region::address`] while nothing borrows the contents.
pub(crate) struct Region<T> {
    mapping: MmapRaw,
    element: PhantomData<T>,
}

/// A type for which every pattern of bits is a value.
pub(crate) trait Plain {}
impl Plain for u8 {}
impl Plain for u32 {}
impl Plain for i32 {}
impl Plain for f32 {}

/// The size of memory page to ask the system for.
#[derive(Clone, Copy)]
pub(crate) enum Paging {
    /// Small pages suit memory that fills slowly, where clearing a huge page at each first touch would delay the first
    /// token.
    Small,
    /// Huge pages suit memory that every step ranges over.
    Huge,
}

impl<T: Plain> Region<T> {
    pub(crate) fn new(len: usize, paging: Paging, purpose: &'static str) -> Result<Self> {
        let mapping = MmapRaw::from(map(len.saturating_mul(size_of::<T>()), purpose)?);
        advise(&mapping, paging);
        Ok(Self { mapping, element: PhantomData })
    }

    pub(crate) fn address(&self) -> Address {
        Address(self.mapping.as_mut_ptr())
    }
}

impl Region<u8> {
    /// Makes the region resident, by writing to every page without changing its contents.
    pub(crate) fn touch(&mut self) {
        const SMALLEST_PAGE_BYTES: usize = 4096;
        advise(&self.mapping, Paging::Huge);
        self.iter_mut().step_by(SMALLEST_PAGE_BYTES).for_each(|byte| *byte = std::hint::black_box(*byte));
    }
}

impl<T: Plain> Deref for Region<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is ours, aligned and initialised, and any bits are a `T`.
        unsafe { slice::from_raw_parts(self.mapping.as_ptr().cast(), self.mapping.len() / size_of::<T>()) }
    }
}

impl<T: Plain> DerefMut for Region<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the memory is valid for the reasons in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.mapping.as_mut_ptr().cast(), self.mapping.len() / size_of::<T>()) }
    }
}

pub(crate) fn map(bytes: usize, purpose: &'static str) -> Result<MmapMut> {
    let mapping = MmapMut::map_anon(bytes).map_err(|cause| Error::MappingRefused { purpose, bytes, cause })?;
    // A child process has no use for the mapping, and after each fork every page that a step writes would fault.
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::DontFork);
    Ok(mapping)
}

#[cfg(target_os = "linux")]
fn advise(mapping: &MmapRaw, paging: Paging) {
    // A kernel without huge pages refuses the advice, which changes only speed.
    let _ = mapping.advise(match paging {
        Paging::Small => memmap2::Advice::NoHugePage,
        Paging::Huge => memmap2::Advice::HugePage,
    });
}

#[cfg(not(target_os = "linux"))]
fn advise(_: &MmapRaw, _: Paging) {}

/// A pointer for kernels, which any thread may hold.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Address(pub(crate) *mut u8);

// SAFETY: an address gives no access by itself; whoever reads or writes through it answers for that.
unsafe impl Send for Address {}
// SAFETY: the reason for `Send` holds for several threads at once too.
unsafe impl Sync for Address {}

impl Address {
    /// The start of memory that kernels only read.
    pub(crate) fn of<T>(slice: &[T]) -> Self {
        Self(slice.as_ptr().cast_mut().cast())
    }

    pub(crate) fn plus(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}
