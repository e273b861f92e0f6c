//! The HTTP protocols of dsc.
