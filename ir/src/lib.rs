//! The tensor IR of dsc, and its reference interpreter.
