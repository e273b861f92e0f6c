//! Model definitions for dsc.
