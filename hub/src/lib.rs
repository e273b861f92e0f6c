//! Hugging Face Hub downloads for dsc.
