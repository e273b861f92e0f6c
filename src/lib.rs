//! A compiler and runtime for DeepSeek models.
