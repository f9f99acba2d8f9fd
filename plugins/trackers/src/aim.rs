//! Aim, with fms-hf-tuning's keys.

use std::path::PathBuf;

use anyhow::{Result, bail};
use flashover_core::{AccelerationPlugin, Job, PluginKey, Registration, Setup, Tracker, register_plugin};
use serde::Deserialize;
use serde_json::json;

use crate::client::{Client, export_file};

const NAME: &str = "aim";
const KEYS: &[PluginKey] = &[
    PluginKey::new::<String>("aim_experiment", "The Aim experiment. Unset, it is `mlflow_experiment`.").about_logging(),
    PluginKey::new::<PathBuf>("aim_repo", "The folder of Aim's repository, which is created if need be.")
        .about_logging(),
    PluginKey::new::<String>("aim_url", "An Aim server, as `aim://HOST:PORT`. It comes before `aim_repo`.")
        .about_logging(),
    PluginKey::new::<String>("aim_remote_server_ip", "An Aim server's host. With its port, it comes before `aim_url`.")
        .about_logging(),
    PluginKey::new::<u64>("aim_remote_server_port", "The port of `aim_remote_server_ip`.").about_logging(),
    PluginKey::new::<PathBuf>(
        "aim_run_id_export_path",
        "A folder for `aimstack_tracker.json`, which then holds the run's hash in place of `aim_tracker.json`.",
    )
    .about_logging(),
];

register_plugin!(
    Registration::new::<Aim>(NAME)
        .described_as("Sends the job and its metrics to Aim")
        .any_of(&["training.trackers.aim"])
        .with_keys(KEYS)
        .tracker_named(NAME)
);

#[derive(Deserialize)]
struct Aim {
    timeout_seconds: Option<u32>,
}

impl AccelerationPlugin for Aim {
    fn check(&self, setup: &Setup) -> Result<()> {
        repository(&setup.job).map(drop)
    }

    fn tracker(&self, setup: &Setup) -> Result<Option<Box<dyn Tracker>>> {
        let job = &setup.job;
        // Upstream's `experiment`, which serves both trackers, is read as MLflow's key.
        let experiment = job.plugin_key::<String>("aim_experiment").unwrap_or_else(|| job.mlflow_experiment.clone());
        let settings = json!({"repo": repository(job)?, "experiment": experiment});
        // The releases of fms-hf-tuning that have this key give the file that name.
        let export = match job.plugin_key::<PathBuf>("aim_run_id_export_path") {
            Some(folder) => folder.join("aimstack_tracker.json"),
            None => export_file(job, NAME),
        };
        Ok(Some(Box::new(Client::open(NAME, job, settings, &export, self.timeout_seconds)?)))
    }
}

/// A server's address or a folder, by upstream's order of the keys.
fn repository(job: &Job) -> Result<String> {
    let text = |key: &str| job.plugin_key::<String>(key);
    match (text("aim_remote_server_ip"), job.plugin_key::<u64>("aim_remote_server_port"), text("aim_url")) {
        (Some(host), Some(port), _) => Ok(format!("aim://{host}:{port}")),
        (Some(_), None, _) | (None, Some(_), _) => {
            bail!("aim_remote_server_ip and aim_remote_server_port need each other; set both, or neither")
        }
        (None, None, Some(url)) if url.starts_with("aim://") => Ok(url),
        // The client would take it for the name of a folder.
        (None, None, Some(_)) => bail!("aim_url must start with aim://, and name the port of `aim server`"),
        (None, None, None) => match text("aim_repo") {
            Some(folder) => Ok(folder),
            None => bail!("Aim needs a place for the run; set aim_repo to a folder, or aim_url to a server"),
        },
    }
}
