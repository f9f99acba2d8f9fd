//! The plugin `training.moe.scattermoe`: a mixture's experts as grouped products over tokens sorted by expert.
//!
//! Linking the crate registers the plugin.

mod check;
mod cpu;
mod cuda;
mod plugin;
mod router;
mod slot;

/// For `flashover-burn` and `examples/experts_speed.rs`.
#[doc(hidden)]
pub use {check::self_test, router::TopKRouter, slot::GroupedExperts};
