//! End-to-end tests of the binary. They are one program, so that they link once.

mod cli;
mod parity;
mod ranks;
mod sandbox;
