//! Losses, gradients and updates through the binary, against those of transformers.
