//! NCCL's result codes, with explanations.

use std::ffi::CStr;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// The values of `ncclResult_t` that the simulator returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[must_use]
pub enum NcclStatus {
    Success = 0,
    UnhandledCudaError = 1,
    SystemError = 2,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

#[derive(Clone, Debug)]
pub(crate) struct Error {
    pub status: NcclStatus,
    pub cause: String,
}

impl NcclStatus {
    pub(crate) fn because(self, cause: impl Into<String>) -> Error {
        Error { status: self, cause: cause.into() }
    }
}

impl From<crate::error::Error> for Error {
    fn from(error: crate::error::Error) -> Self {
        NcclStatus::UnhandledCudaError.because(error.cause)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        NcclStatus::SystemError.because(format!("ranks cannot meet in {}: {error}", std::env::temp_dir().display()))
    }
}

pub(crate) fn describe(code: u32) -> &'static CStr {
    match code {
        0 => c"no error",
        1 => c"unhandled cuda error",
        2 => c"unhandled system error",
        3 => c"internal error",
        4 => c"invalid argument",
        5 => c"invalid usage",
        6 => c"remote process exited or there was a network error",
        7 => c"NCCL operation in progress",
        _ => c"unknown result code",
    }
}
