//! What the compiler and the runtime both know of NVIDIA's platform: which code runs where, what a cubin says of
//! itself, and where the libraries are installed.

mod cubin;
mod places;

use std::fmt;

pub use self::cubin::{Cubin, EntryPoint};
pub use self::places::{installed_libraries, libraries_in, set_package_folders};

/// The first compute capability that has programmatic dependent launch.
pub const FIRST_DEPENDENT_CHIP: u16 = 90;

/// A release of CUDA. It displays as NVIDIA writes it, such as `12.8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// Whether a driver of this release loads cubins from a `compiler` of another. Only major versions count.
    pub fn loads(self, compiler: Self) -> bool {
        compiler.major <= self.major
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Whether a compute capability is that of a Jetson or Drive module: Orin, or Thor under either of its numbers.
pub const fn is_embedded(sm: u16) -> bool {
    matches!(sm, 87 | 101 | 110)
}

/// Whether cubins for the chip `code` run on the chip `device`. They run on later chips of their own generation, but
/// NVIDIA does not promise that for embedded chips, in either direction.
pub fn runs_on(code: u16, device: u16) -> bool {
    code == device || code / 10 == device / 10 && code < device && !is_embedded(code) && !is_embedded(device)
}
