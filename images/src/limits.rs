//! The limits on an image, which bound the memory that decoding it takes.

/// The most pixels of an image. The largest cameras have 200 million.
pub(crate) const MAX_PIXELS: u64 = 1 << 28;

/// The most pixels along a side.
pub const MAX_SIDE: u32 = 1 << 20;

/// The largest file.
pub(crate) const MAX_FILE_MIB: usize = 256;
