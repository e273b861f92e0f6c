//! The errors for an image that cannot be used.

use std::io;

use miette::Diagnostic;

use crate::limits::{MAX_FILE_MIB, MAX_PIXELS, MAX_SIDE};

/// A problem with one image.
#[derive(Debug, thiserror::Error, Diagnostic)]
#[error("the image {image} {problem}")]
#[diagnostic(forward(problem))]
pub struct Error {
    /// The image's file, or its place in a conversation.
    pub image: String,
    pub problem: Problem,
}

/// What is wrong with an image. Each message completes a sentence that starts with the image's name.
#[derive(Debug, thiserror::Error, Diagnostic)]
#[non_exhaustive]
pub enum Problem {
    #[error("cannot be read: {0}")]
    #[diagnostic(help("check that the path names a file that you may read"))]
    Unreadable(io::Error),

    #[error("is a URL, and none is fetched")]
    #[diagnostic(help("download the file, and give that"))]
    Url,

    #[error("is not a `data:` URL, and no path is opened")]
    #[diagnostic(help("send the file's bytes, as in `data:image/png;base64,...`"))]
    NotData,

    #[error("is not valid base64: {0}")]
    #[diagnostic(help("encode the whole file, with the standard alphabet"))]
    NotBase64(String),

    #[error("is not a PNG, JPEG, WebP or GIF file")]
    #[diagnostic(help("convert it to one of those"))]
    Unsupported,

    #[error("cannot be decoded: {0}")]
    #[diagnostic(help("the file may be damaged or cut off; save it again"))]
    Damaged(String),

    #[error("is larger than the limit of {MAX_FILE_MIB} MiB")]
    #[diagnostic(help("scale it down"))]
    TooManyBytes,

    #[error("has {width} x {height} pixels; the limits are {MAX_PIXELS} in all and {MAX_SIDE} along a side")]
    #[diagnostic(help("scale it down"))]
    TooManyPixels { width: u32, height: u32 },
}

impl Problem {
    pub(crate) fn of(self, image: &str) -> Error {
        Error { image: image.to_owned(), problem: self }
    }
}

impl From<image::ImageError> for Problem {
    fn from(cause: image::ImageError) -> Self {
        Self::Damaged(cause.to_string().trim_end().to_owned())
    }
}
