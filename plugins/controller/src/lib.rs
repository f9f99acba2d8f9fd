//! Flashover plugin: fms-hf-tuning's trainer controller, whose rules stop, save, evaluate or log as a run's metrics move.
//!
//! This crate is internal: linking it registers the plugin.

mod config;
mod controller;
mod expressions;
mod metrics;

use std::path::PathBuf;

use anyhow::{Context, Result};
use flashover_core::{AccelerationPlugin, Callback, PluginKey, Registration, Setup, register_plugin};
use flashover_files::expand_home;
use flashover_model::Model;
use serde::Deserialize;
use serde_json::json;

use crate::config::Config;
use crate::controller::Controller;

const PATH: &str = "training.controller";
const KEYS: &[PluginKey] = &[PluginKey::new::<PathBuf>(
    "trainer_controller_config_file",
    "A file of rules that stop, save, evaluate or log as the run's metrics move (`training.controller`).",
)
.sets(PATH, |path| Ok(json!({"config_file": path})))];

register_plugin!(
    Registration::new::<Settings>("controller")
        .described_as("fms-hf-tuning's trainer controller: rules that stop, save, evaluate or log")
        .any_of(&[PATH])
        .with_keys(KEYS)
        .not_acceleration()
        .changing_results()
);

#[derive(Deserialize)]
struct Settings {
    config_file: String,
}

impl Settings {
    fn controller(&self, setup: &Setup, rank: usize) -> Result<Controller> {
        let config = Config::read(expand_home(&self.config_file).as_ref())?;
        Controller::new(config, &setup.job, rank).with_context(|| self.config_file.clone())
    }
}

impl AccelerationPlugin for Settings {
    fn check(&self, setup: &Setup) -> Result<()> {
        self.controller(setup, 0).map(|controller| controller.warn_of_idle_controls(&setup.job))
    }

    fn callbacks_and_ready_for_train(&self, setup: &Setup, model: &Model) -> Result<Vec<Box<dyn Callback>>> {
        Ok(vec![Box::new(self.controller(setup, model.mesh().world().rank())?)])
    }
}
