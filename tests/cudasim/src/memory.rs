//! A device's address space, with its allocations and the tensors that have been declared in them.
//!
//! Device memory is stored with every bit flipped. A page that was never touched costs nothing and is zero to the
//! operating system, so it reads as all ones: poison, for free, however large the allocation.

use std::collections::BTreeMap;

use crate::error::{Result, Status};

/// The addresses of device memory. They lie above every host address, and their bits 32 to 47 make no likely float, so
/// that data is not mistaken for a pointer.
const DEVICE_ADDRESSES: std::ops::Range<u64> = 0xfc10_0000_0000..1 << 48;
/// The unmapped space between allocations, and their alignment.
const GAP: u64 = 2 << 20;

/// A range of addresses and the host memory behind it.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub start: u64,
    pub bytes: u64,
    pub host: *mut u8,
    /// The mask that each stored byte is XORed with: all ones for device memory, and zero for the host's.
    pub flip: u8,
}

impl Extent {
    pub(crate) const EMPTY: Self = Self { start: 0, bytes: 0, host: std::ptr::null_mut(), flip: 0 };

    /// The part of this that starts at `address`, which is within it, and has at most `bytes`.
    fn part(self, address: u64, bytes: u64) -> Self {
        let offset = address - self.start;
        Self {
            start: address,
            bytes: bytes.min(self.bytes - offset),
            host: self.host.wrapping_add(offset as usize),
            ..self
        }
    }

    /// Ordinary host memory, which a copy may reach but a kernel may not.
    pub(crate) fn pageable(host: *const u8, bytes: usize) -> Self {
        Self { start: host as u64, bytes: bytes as u64, host: host.cast_mut(), flip: 0 }
    }

    /// Copies the bytes of `source` here, and flips them if only one of the two is stored flipped.
    ///
    /// # Safety
    /// Both extents are still mapped, and equally long.
    pub(crate) unsafe fn copy_from(self, source: Self) {
        if self.bytes == 0 {
            return;
        }
        // SAFETY: the caller promises that both extents are mapped and have this length.
        let bytes = unsafe {
            self.host.copy_from(source.host, self.bytes as usize);
            std::slice::from_raw_parts_mut(self.host, self.bytes as usize)
        };
        if self.flip != source.flip {
            bytes.iter_mut().for_each(|byte| *byte = !*byte);
        }
    }
}

/// Pages that are zero until touched.
struct Mapping(Extent);

// SAFETY: the pages belong to the process, not to a thread.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(bytes: u64) -> Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let host = unsafe { libc::mmap(std::ptr::null_mut(), bytes as usize, protection, flags, -1, 0) };
        if host == libc::MAP_FAILED {
            return Err(Status::OutOfMemory.because(format!("the host cannot map {bytes} bytes")));
        }
        Ok(Self(Extent::pageable(host.cast(), bytes as usize)))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: these are the pages that `new` mapped, and the driver finishes all work before it frees any.
        unsafe { libc::munmap(self.0.host.cast(), self.0.bytes as usize) };
    }
}

pub(crate) struct Memory {
    pub capacity: u64,
    /// Device and pinned host allocations, by address.
    allocations: BTreeMap<u64, Mapping>,
    /// The bytes of each declared tensor, by address.
    tensors: BTreeMap<u64, u64>,
    /// The next address to allocate. Addresses are not reused until they run out, so that a use after free is found.
    next: u64,
}

impl Memory {
    pub(crate) fn new(capacity: u64) -> Self {
        Self { capacity, allocations: BTreeMap::new(), tensors: BTreeMap::new(), next: DEVICE_ADDRESSES.start }
    }

    pub(crate) fn is_device_address(address: u64) -> bool {
        DEVICE_ADDRESSES.contains(&address)
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        self.capacity - self.allocations.range(DEVICE_ADDRESSES).map(|(_, mapping)| mapping.0.bytes).sum::<u64>()
    }

    pub(crate) fn allocate(&mut self, bytes: u64) -> Result<Extent> {
        let free = self.free_bytes();
        if bytes > free {
            return Err(Status::OutOfMemory.because(format!("{bytes} bytes were asked for and {free} are free")));
        }
        let after = |start: u64, bytes: u64| start.saturating_add(bytes.next_multiple_of(GAP) + GAP);
        if after(self.next, bytes) > DEVICE_ADDRESSES.end {
            let last = self.allocations.range(DEVICE_ADDRESSES).next_back();
            self.next = last.map_or(DEVICE_ADDRESSES.start, |(&start, mapping)| after(start, mapping.0.bytes));
        }
        if after(self.next, bytes) > DEVICE_ADDRESSES.end {
            return Err(Status::OutOfMemory.because("the simulator has run out of addresses"));
        }
        let mut mapping = Mapping::new(bytes)?;
        (mapping.0.start, mapping.0.flip) = (self.next, !0);
        self.next = after(self.next, bytes);
        Ok(self.allocations.entry(mapping.0.start).or_insert(mapping).0)
    }

    pub(crate) fn allocate_pinned(&mut self, bytes: u64) -> Result<Extent> {
        let mapping = Mapping::new(bytes)?;
        // SAFETY: the mapping has that many bytes.
        unsafe { mapping.0.host.write_bytes(!0, bytes as usize) };
        Ok(self.allocations.entry(mapping.0.start).or_insert(mapping).0)
    }

    pub(crate) fn free(&mut self, address: u64) -> Result<()> {
        let unknown = || Status::InvalidValue.because(format!("no allocation starts at {address:#x}"));
        let bytes = self.allocations.remove(&address).ok_or_else(unknown)?.0.bytes;
        self.tensors.retain(|start, _| !(address..address + bytes).contains(start));
        Ok(())
    }

    pub(crate) fn declare_tensor(&mut self, address: u64, bytes: u64) {
        // The memory may have held other tensors before.
        self.tensors.extract_if(address..address + bytes, |_, _| true).for_each(drop);
        self.tensors.insert(address, bytes);
    }

    pub(crate) fn allocation_at(&self, address: u64) -> Option<Extent> {
        let (_, Mapping(extent)) = self.allocations.range(..=address).next_back()?;
        (address - extent.start < extent.bytes).then_some(*extent)
    }

    pub(crate) fn tensor_at(&self, address: u64) -> Option<Extent> {
        let (&start, &bytes) = self.tensors.range(..=address).next_back()?;
        (address - start < bytes).then(|| self.up_to(start, bytes))
    }

    /// As much of a range as lies in the allocation where it starts.
    pub(crate) fn up_to(&self, address: u64, bytes: u64) -> Extent {
        self.allocation_at(address).map_or(Extent { start: address, ..Extent::EMPTY }, |all| all.part(address, bytes))
    }

    pub(crate) fn read(&self, address: u64, bytes: usize) -> Result<Vec<u8>> {
        let source = self.exactly(address, bytes)?;
        let mut contents = vec![0; bytes];
        // SAFETY: the source was just found in a live allocation, and the vector is as long.
        unsafe { Extent::pageable(contents.as_mut_ptr(), bytes).copy_from(source) };
        Ok(contents)
    }

    pub(crate) fn write(&self, address: u64, contents: &[u8]) -> Result<()> {
        let target = self.exactly(address, contents.len())?;
        // SAFETY: the target was just found in a live allocation, and is as long as the slice, which is only read.
        unsafe { target.copy_from(Extent::pageable(contents.as_ptr(), contents.len())) };
        Ok(())
    }

    /// The extent of a range, which has to lie within one allocation.
    pub(crate) fn exactly(&self, address: u64, bytes: usize) -> Result<Extent> {
        let extent = self.up_to(address, bytes as u64);
        if extent.bytes != bytes as u64 {
            return Err(
                Status::InvalidValue.because(format!("the {bytes} bytes at {address:#x} are not in one allocation"))
            );
        }
        Ok(extent)
    }
}
