//! A Flashover plugin as a third party writes one: typed settings, a slot with a kernel, a callback and a check.

mod norm;

use std::sync::Arc;

use anyhow::{Result, ensure};
use flashover_backend::Device;
use flashover_core::{AccelerationPlugin, Callback, Metrics, Progress, Registration, Setup, register_plugin};
use flashover_model::Model;
use flashover_slots::check::{self, Finding};

use crate::norm::SimpleNorm;

register_plugin!(
    Registration::new::<Settings>("simple_norm")
        .described_as("a simple RMSNorm, and a stop once the loss is low enough")
        .any_of(&["custom.simple_norm"])
);

#[derive(serde::Deserialize)]
#[serde(default)]
struct Settings {
    /// How many share a row on the GPU.
    threads: usize,
    /// Ends the run at the first logged loss below this.
    stop_below_loss: Option<f64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { threads: 256, stop_below_loss: None }
    }
}

impl AccelerationPlugin for Settings {
    fn check(&self, _: &Setup) -> Result<()> {
        let are_whole_warps = self.threads.is_multiple_of(32) && (32..=1024).contains(&self.threads);
        ensure!(are_whole_warps, "threads must be a multiple of 32, up to 1024");
        Ok(())
    }

    fn augmentation(&self, setup: &mut Setup) -> Result<()> {
        setup.slots.norm = Arc::new(SimpleNorm { threads: self.threads });
        Ok(())
    }

    fn callbacks_and_ready_for_train(&self, _: &Setup, _: &Model) -> Result<Vec<Box<dyn Callback>>> {
        Ok(self.stop_below_loss.into_iter().map(|loss| Box::new(StopBelow(loss)) as _).collect())
    }

    fn self_test(device: Device) -> Result<Vec<Finding>> {
        check::norm(&SimpleNorm { threads: Self::default().threads }, device)
    }
}

struct StopBelow(f64);

impl Callback for StopBelow {
    fn on_log(&mut self, progress: &mut Progress, metrics: &Metrics) -> Result<()> {
        if metrics.get("loss").and_then(|loss| loss.as_f64()).is_some_and(|loss| loss < self.0) {
            progress.request_stop();
        }
        Ok(())
    }
}

/// Compiles and runs the code of the manual's page.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/writing-plugins.md")]
struct Manual;
