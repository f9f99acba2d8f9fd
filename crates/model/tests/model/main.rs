//! The model crate through its public interface, against what transformers computed for `tests/fixtures`.

mod checkpoints;
mod configs;
mod fixture;
mod generation;
mod offloading;
mod passes;
mod saving;
