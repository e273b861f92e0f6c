//! The driver's result codes, and the explanations that a real driver does not give.

use std::ffi::CStr;

pub(crate) type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub status: Status,
    pub cause: String,
}

impl Status {
    pub(crate) fn because(self, cause: impl Into<String>) -> Error {
        Error { status: self, cause: cause.into() }
    }
}

macro_rules! statuses {
    ($($variant:ident = $code:literal, $text:literal;)*) => {
        /// The values of `CUresult` that the simulator returns.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        #[must_use]
        pub enum Status {
            $($variant = $code,)*
        }

        /// The description of a result code.
        pub(crate) fn describe(code: u32) -> Option<&'static CStr> {
            match code {
                $($code => Some($text),)*
                _ => None,
            }
        }
    };
}

statuses! {
    Success = 0, c"no error";
    InvalidValue = 1, c"invalid argument";
    OutOfMemory = 2, c"out of memory";
    NotInitialized = 3, c"initialization error";
    NoDevice = 100, c"no CUDA-capable device is detected";
    InvalidDevice = 101, c"invalid device ordinal";
    InvalidImage = 200, c"device kernel image is invalid";
    InvalidContext = 201, c"invalid device context";
    NoBinaryForGpu = 209, c"no kernel image is available for execution on the device";
    InvalidPtx = 218, c"the PTX could not be compiled";
    InvalidHandle = 400, c"invalid resource handle";
    IllegalState = 401, c"the operation cannot be performed in the present state";
    NotFound = 500, c"named symbol not found";
    NotReady = 600, c"device not ready";
    IllegalAddress = 700, c"an illegal memory access was encountered";
    MisalignedAddress = 716, c"misaligned address";
    LaunchFailed = 719, c"unspecified launch failure";
    NotSupported = 801, c"operation not supported";
    CaptureUnsupported = 900, c"operation not permitted during capture";
    CaptureInvalidated = 901, c"an earlier error invalidated the capture";
    CaptureIsolation = 905, c"dependency created on uncaptured work";
    CaptureImplicit = 906, c"the legacy stream would depend on a capture";
    CapturedEvent = 907, c"the event was last recorded in a capturing stream";
    CaptureWrongThread = 908, c"the capture began on another thread";
}
