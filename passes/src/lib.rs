//! Fusion, scheduling and memory planning for dsc.
