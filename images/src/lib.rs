//! Image preprocessing: decodes an image's file, and resizes it to the pixels that a vision tower reads.
//!
//! An [`Image`] is a file whose header has been checked. A [`Sizing`] says how large a [`Canvas`] it gets, and draws it
//! there. This crate knows nothing of tensors or prompts. The crate `dsc` re-exports [`Image`], so all that is public
//! on it is stable.

mod error;
mod file;
mod limits;
mod resize;
mod sizing;

pub use error::{Error, Problem};
pub use file::{Image, bytes_of, from_base64, from_data_url, name_of, verify};
pub use limits::MAX_SIDE;
pub use sizing::{Canvas, Sizing};
