//! Loads and executes dsc artifacts.
