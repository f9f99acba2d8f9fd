//! How a model is loaded.

use std::collections::BTreeSet;

use anyhow::Result;
use flashover_backend::{Device, HostMemory};
use flashover_distributed::{Group, Sharding};
use flashover_files::refuse;

use crate::config::Config;
use crate::placement::Placement;

/// Where a model goes, and what of it trains.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Where the weights go.
    pub device: Device,
    /// The zero-based layers that train, with all else frozen; `None` trains everything.
    pub trainable_layers: Option<BTreeSet<usize>>,
    /// Whether trainable weights that the device holds in bf16 also have a float32 master copy.
    pub master_weights: bool,
    /// How the model is divided among ranks.
    pub sharding: Sharding,
    /// Those ranks. All must load the model, and then make the same calls on it in the same order.
    pub world: Group,
    /// What lies on the host between its uses.
    pub placement: Placement,
    /// Where it lies there.
    pub host_memory: HostMemory,
}

impl LoadOptions {
    /// For training every parameter.
    pub fn new(device: Device) -> Self {
        Self {
            device,
            trainable_layers: None,
            master_weights: false,
            sharding: Sharding::default(),
            world: Group::default(),
            placement: Placement::default(),
            host_memory: HostMemory::new(device),
        }
    }

    /// For evaluation and generation: nothing has a gradient.
    pub fn frozen(device: Device) -> Self {
        Self { trainable_layers: Some(BTreeSet::new()), ..Self::new(device) }
    }

    /// Refuses what cannot be done with this model. Loading checks it too.
    pub fn check(&self, config: &Config) -> Result<()> {
        let (experts, degree) = (config.experts.as_ref().map_or(1, |experts| experts.count), self.sharding.ep_degree());
        if !experts.is_multiple_of(degree) {
            refuse!("ep_degree is {degree}, which does not divide the model's {experts} experts");
        }
        config.check_context_size(self.sharding.context_size())?;
        let count = config.layer_count();
        match self.trainable_layers.as_ref().map(BTreeSet::last) {
            Some(None) => Ok(()),
            Some(Some(last)) if *last >= count => {
                refuse!("trainable_layers has layer {last}, but the model's layers are 0 to {}", count - 1)
            }
            _ => config.check_trainable(),
        }
    }
}
