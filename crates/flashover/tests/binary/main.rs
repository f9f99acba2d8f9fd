//! End-to-end tests of the binary. They are one program, so that they link once.

mod checkpoints;
mod cli;
#[cfg(unix)]
mod interruptions;
mod parity;
mod sandbox;
mod tensors;
mod trackers;
mod training;
