//! Flashover plugin: context parallelism, in which several ranks share each sequence.
//!
//! This crate is internal: linking it registers the plugin.

use anyhow::Result;
use flashover_core::{AccelerationPlugin, PluginKey, Registration, Setup, register_plugin};
use flashover_files::refuse;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

const PATH: &str = "training.mamba.cp";
const KEYS: &[PluginKey] = &[PluginKey::new::<usize>(
    "context_parallel_size",
    "So many ranks share each sequence (`training.mamba.cp`), and count as one in the size of a step.",
)
.sets(PATH, |size| Ok(json!({"degree": size})))];

register_plugin!(
    Registration::new::<ContextParallel>("context_parallel")
        .described_as("several ranks share each sequence, in attention and in recurrent layers")
        .any_of(&[PATH])
        .with_keys(KEYS)
        .not_acceleration()
        .changing_results()
);

#[derive(Deserialize)]
struct ContextParallel {
    degree: usize,
    /// In fms-acceleration, these choose how the scan's state travels and what is kept. Neither changes the result.
    #[serde(default, rename = "mamba_impl")]
    _implementation: IgnoredAny,
    #[serde(default, rename = "mamba_recompute")]
    _recomputes: IgnoredAny,
}

impl AccelerationPlugin for ContextParallel {
    fn check(&self, setup: &Setup) -> Result<()> {
        if self.degree == 0 {
            refuse!("context_parallel_size is 0; with 1, each rank has sequences of its own");
        }
        setup.config.check_context_size(self.degree)
    }

    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.context_size = self.degree;
        Ok(())
    }
}
