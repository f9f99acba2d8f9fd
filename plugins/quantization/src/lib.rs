//! Flashover plugins that keep frozen weights in four bits: `bitsandbytes` quantizes them as they load, and `auto_gptq`
//! loads a GPTQ checkpoint.
//!
//! A weight is unpacked whole for each use, so every slot computes with it as with any other.

mod blockwise;
mod check;
mod gptq;
mod plugins;
mod stack;
