//! Flashover plugins that keep frozen weights packed: `bitsandbytes` quantizes them as they load, `auto_gptq` loads a GPTQ
//! checkpoint, and `as_published` an MXFP4 or FP8 one.
//!
//! A weight is unpacked whole for each use, so every slot computes with it as with any other.

mod blockwise;
mod check;
mod gptq;
mod plugins;
mod published;
mod stack;
