//! The plugins under `training.scans`, for the recurrent layers of hybrid models: the causal convolution, gated DeltaNet
//! and Mamba-2. All take packed sequences, and let nothing cross a boundary.
//!
//! Linking the crate registers the plugins.

mod check;
mod convolution;
mod plugins;
mod scan;

/// For `examples/scan_speed.rs`.
#[doc(hidden)]
pub use scan::ChunkedScan;
