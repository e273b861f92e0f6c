//! The kernel IR of dsc, and its back ends.
