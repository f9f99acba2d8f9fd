//! Flashover plugin: CPU offloading. What does not fit the GPU lies in the host's memory, and streams through the card.
//!
//! This crate is internal: linking it registers the plugin.

mod ladder;

use std::sync::Arc;

use anyhow::Result;
use flashover_backend::Device;
use flashover_core::{AccelerationPlugin, KeyType, PluginKey, Registration, Setup, register_plugin};
use flashover_files::refuse;
use serde::{Deserialize, Serialize};

use crate::ladder::{Everything, Ladder};

const MODE: &str = "offload";
const LIMIT: &str = "host_memory_limit_gib";
const KEYS: &[PluginKey] = &[
    PluginKey::new::<Mode>(
        MODE,
        "What lies in the host's memory (`training.memory.offload`): as much as a job needs that would otherwise be \
         refused, nothing, or all that can. On the CPU it changes nothing.",
    )
    .defaulting_to("auto"),
    PluginKey::new::<f64>(
        LIMIT,
        "The memory of each machine that offloading and the copies of checkpoints may take, in GiB. Unset, it is nine tenths \
         of the free memory.",
    ),
];

register_plugin!(
    Registration::new::<Offload>("offload")
        .described_as("weights, gradients and optimizer state in the host's memory, if the GPU lacks room")
        .any_of(&["training.memory.offload"])
        .with_keys(KEYS)
        .on_by_default("{}")
        .implied_by(|job| job.is_given(MODE) || job.is_changed(MODE) || job.is_changed(LIMIT))
        .not_acceleration()
);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    #[default]
    Auto,
    #[serde(alias = "false")]
    None,
    All,
}

impl KeyType for Mode {
    fn describe() -> String {
        "auto, none, all".to_owned()
    }
}

/// The job's keys of the same names go before these.
#[derive(Deserialize)]
struct Offload {
    #[serde(default)]
    offload: Mode,
    host_memory_limit_gib: Option<f64>,
    /// Runs the whole schedule on the CPU, where it saves no memory, so that it can be tested without a GPU.
    #[serde(default)]
    rehearse_on_cpu: bool,
}

impl AccelerationPlugin for Offload {
    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        let job = &setup.job;
        let limit = job.plugin_key(LIMIT).or(self.host_memory_limit_gib);
        if let Some(gib) = limit.filter(|gib| !(gib.is_finite() && *gib >= 0.0)) {
            refuse!("{LIMIT} is {gib}, and must be a number of GiB that is not negative");
        }
        setup.host_memory_limit = limit.map(|gib| (gib * (1u64 << 30) as f64) as usize);
        let has_two_memories = match setup.device {
            Device::Cuda(gpu) => !gpu.is_integrated(),
            Device::Cpu => setup.is_for_a_gpu() || self.rehearse_on_cpu,
        };
        match job.plugin_key(MODE).filter(|_| job.is_given(MODE) || job.is_changed(MODE)).unwrap_or(self.offload) {
            Mode::Auto if has_two_memories => setup.offloading = Some(Arc::new(Ladder)),
            Mode::All if has_two_memories => setup.offloading = Some(Arc::new(Everything)),
            _ => {}
        }
        Ok(())
    }
}
