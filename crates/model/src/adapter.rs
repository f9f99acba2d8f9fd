//! LoRA adapters.

/// Which weights have low-rank factors.
#[derive(Debug)]
pub struct Adapter;
