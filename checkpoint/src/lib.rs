//! Mapped safetensors checkpoints for dsc.
