//! ClearML, with fms-hf-tuning's keys and transformers' variables.

use anyhow::Result;
use flashover_core::{AccelerationPlugin, PluginKey, Registration, Setup, Tracker, register_plugin};
use serde::Deserialize;
use serde_json::json;

use crate::client::{Client, export_file};
use crate::variable;

const NAME: &str = "clearml";
const KEYS: &[PluginKey] = &[
    PluginKey::new::<String>(
        "clearml_project",
        "The ClearML project. Unset, it is `CLEARML_PROJECT`, or else `fms-hf-tuning`.",
    )
    .about_logging(),
    PluginKey::new::<String>(
        "clearml_task",
        "The name of the ClearML task. Unset, it is `CLEARML_TASK`, or else `run_name`, or else `SFTTrainer`.",
    )
    .about_logging(),
];

register_plugin!(
    Registration::new::<ClearMl>(NAME)
        .described_as("Sends the job and its metrics to ClearML")
        .any_of(&["training.trackers.clearml"])
        .with_keys(KEYS)
        .tracker_named(NAME)
);

#[derive(Deserialize)]
struct ClearMl {
    timeout_seconds: Option<u32>,
}

impl AccelerationPlugin for ClearMl {
    fn tracker(&self, setup: &Setup) -> Result<Option<Box<dyn Tracker>>> {
        let job = &setup.job;
        let project = job.plugin_key::<String>("clearml_project").or_else(|| variable("CLEARML_PROJECT"));
        let task = job.plugin_key::<String>("clearml_task").or_else(|| variable("CLEARML_TASK"));
        let settings = json!({
            "project": project.as_deref().unwrap_or("fms-hf-tuning"),
            "task": task.as_deref().or(job.run_name.as_deref()).unwrap_or("SFTTrainer"),
        });
        Ok(Some(Box::new(Client::open(NAME, job, settings, &export_file(job, NAME), self.timeout_seconds)?)))
    }
}
