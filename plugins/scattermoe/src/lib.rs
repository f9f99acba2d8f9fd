//! The plugin `training.moe.scattermoe`: a mixture's experts as grouped products over tokens sorted by expert.
//!
//! Linking the crate registers the plugin. [`GroupedExperts`] is what it puts in the experts slot.

mod check;
mod cpu;
mod cuda;
mod plugin;
mod slot;

pub use check::self_test;
pub use slot::GroupedExperts;
