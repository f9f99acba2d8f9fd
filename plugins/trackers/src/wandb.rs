//! Weights & Biases. As in transformers, its client's own variables say where a run goes.

use anyhow::Result;
use flashover_core::{AccelerationPlugin, Registration, Setup, Tracker, register_plugin};
use serde::Deserialize;
use serde_json::Value;

use crate::client::{Client, export_file};

const NAME: &str = "wandb";

register_plugin!(
    Registration::new::<Wandb>(NAME)
        .described_as("Sends the job and its metrics to Weights & Biases")
        .any_of(&["training.trackers.wandb"])
        .tracker_named(NAME)
);

#[derive(Deserialize)]
struct Wandb {
    timeout_seconds: Option<u32>,
}

impl AccelerationPlugin for Wandb {
    fn tracker(&self, setup: &Setup) -> Result<Option<Box<dyn Tracker>>> {
        let export = export_file(&setup.job, NAME);
        Ok(Some(Box::new(Client::open(NAME, &setup.job, Value::Null, &export, self.timeout_seconds)?)))
    }
}
