//! From an image's file to the pixels that a vision tower reads.
//!
//! An [`Image`] is a file whose header has been checked. A [`Sizing`] says how large a [`Canvas`] it gets, and draws it
//! there. This crate knows nothing of tensors or prompts. The crate `dsc` re-exports [`Image`], so all that is public on it
//! is stable.

mod error;
mod file;
mod resize;
mod sizing;

pub use error::{Error, Problem};
pub use file::{Image, MAX_FILE_MIB, MAX_PIXELS, MAX_SIDE, bytes_of, from_base64, from_data_url, name_of, verify};
pub use sizing::{Canvas, Sizing};
