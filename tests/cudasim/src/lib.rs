//! A stand-in CUDA driver.
