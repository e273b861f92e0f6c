//! Tokenizers, chat formats and sampling for dsc.
