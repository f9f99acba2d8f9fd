//! A run in MLflow. Once the run exists, a slow or absent server costs metrics and never the training.

mod delivery;
mod server;

use std::cell::RefCell;
use std::path::Path;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flashover_core::{Job, Metrics};
use flashover_files::{Blame, from_value, parse_document, write_atomically};
use reqwest::StatusCode;
use serde_json::{Map, Value, json};

use self::delivery::{Item, Names, deliver};
use self::server::{Rejection, Server, variable};
use crate::Outcome;

/// The server's limit on a parameter's value.
const LONGEST_VALUE: usize = 6000;
/// How long a run that has ended goes on retrying a server that fails.
const LAST_RETRIES: Duration = Duration::from_secs(15);

pub(super) struct Mlflow {
    server: Server,
    run_id: String,
    /// The queue of what is to be logged, and the thread that empties it.
    sender: Option<(Sender<Item>, JoinHandle<()>)>,
    metric_names: RefCell<Names>,
    status: &'static str,
}

impl Mlflow {
    pub(super) fn start(job: &Job, output: &Path) -> Result<Self> {
        let server = Server::of(job)?;
        let tags =
            variable("MLFLOW_TAGS").map(|text| from_value(&parse_document(&text, "MLFLOW_TAGS")?, "MLFLOW_TAGS"));
        let described = [("params", parameters(job)?), ("tags", tags.transpose()?.unwrap_or_default())];
        let info = open_run(&server, job)
            .with_context(|| format!("cannot start a run on the MLflow server at {}", server.public_address()))
            .users_mistake()?;
        let [experiment, run_id] = ["experiment_id", "run_id"].map(|key| text_of(&info[key]));
        let run_uri = format!("{}/#/experiments/{experiment}/runs/{run_id}", server.public_address());
        tracing::info!("MLflow run: {run_uri}");

        let (queue, queued) = channel();
        for (group, values) in described {
            let mut names = Names::default();
            for (key, value) in &values {
                let text = text_of(value);
                let value = &text[..text.floor_char_boundary(LONGEST_VALUE)];
                queue.send((group, json!({"key": names.of(key), "value": value})))?;
            }
        }
        let (its_server, its_id) = (server.clone(), run_id.clone());
        let sender = Some((queue, std::thread::spawn(move || deliver(&its_server, &its_id, &queued))));
        let run = Self { server, run_id, sender, metric_names: RefCell::default(), status: "FAILED" };

        let folder = job.mlflow_run_uri_export_path.as_deref().unwrap_or(output);
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))
            .users_mistake()?;
        write_atomically(&folder.join("mlflow_tracker.json"), json!({"run_uri": run_uri}).to_string())?;
        Ok(run)
    }

    pub(super) fn record(&self, entry: &Metrics) {
        let (Some((queue, _)), (step, numbers)) = (&self.sender, super::numbers(entry)) else { return };
        for (name, value) in numbers {
            let key = self.metric_names.borrow_mut().of(name);
            let _ = queue.send(("metrics", json!({"key": key, "value": value, "timestamp": now(), "step": step})));
        }
    }

    pub(super) fn end(mut self, outcome: Outcome) {
        self.status = if outcome == Outcome::Finished { "FINISHED" } else { "KILLED" };
    }
}

impl Drop for Mlflow {
    fn drop(&mut self) {
        self.server.give_up_after(LAST_RETRIES);
        if let Some((queue, thread)) = self.sender.take() {
            drop(queue);
            let _ = thread.join();
        }
        let request = json!({"run_id": self.run_id, "status": self.status, "end_time": now()});
        if let Err(error) = self.server.post("runs/update", &request) {
            tracing::warn!("MLflow was not told that the run has ended: {error:#}");
        }
    }
}

/// The `info` of the run that `MLFLOW_RUN_ID` names, or else of a new one.
fn open_run(server: &Server, job: &Job) -> Result<Value> {
    let Some(id) = variable("MLFLOW_RUN_ID") else {
        let experiment_id = experiment(server, job)?;
        let request = json!({"experiment_id": experiment_id, "run_name": job.run_name, "start_time": now()});
        let run_id = server.post("runs/create", &request)?["run"]["info"]["run_id"].clone();
        ensure!(run_id.is_string(), "its answer names no run");
        return Ok(json!({"experiment_id": experiment_id, "run_id": run_id}));
    };
    let info = server.get("runs/get", ["run_id", &id]).context("MLFLOW_RUN_ID")?["run"]["info"].clone();
    ensure!(info["lifecycle_stage"] != "deleted", "the run of MLFLOW_RUN_ID is deleted; restore it, or unset that");
    server.post("runs/update", &json!({"run_id": id, "status": "RUNNING", "run_name": job.run_name}))?;
    Ok(json!({"experiment_id": info["experiment_id"], "run_id": id}))
}

/// The id of the experiment, which is created if there is none of that name.
fn experiment(server: &Server, job: &Job) -> Result<Value> {
    let name = match (variable("MLFLOW_EXPERIMENT_NAME"), variable("MLFLOW_EXPERIMENT_ID")) {
        _ if job.is_given("mlflow_experiment") => job.mlflow_experiment.clone(),
        (None, Some(id)) => return Ok(id.into()),
        (name, _) => name.unwrap_or_else(|| job.mlflow_experiment.clone()),
    };
    let find = || -> Result<Value> {
        Ok(server.get("experiments/get-by-name", ["experiment_name", &name])?["experiment"]["experiment_id"].clone())
    };
    match find() {
        Err(error) if error.downcast_ref::<Rejection>().is_some_and(|it| it.status == StatusCode::NOT_FOUND) => {
            // If that fails, another job may have created it since.
            let created = server.post("experiments/create", &json!({"name": name}));
            created.map(|it| it["experiment_id"].clone()).or_else(|error| find().or(Err(error)))
        }
        found => found,
    }
}

/// The job's keys and its `exp_metadata`.
fn parameters(job: &Job) -> Result<Map<String, Value>> {
    let mut keys: Map<String, Value> = serde_json::from_value(serde_json::to_value(job)?)?;
    keys.retain(|key, value| !value.is_null() && key != "exp_metadata");
    keys.extend(job.exp_metadata.clone());
    Ok(keys)
}

fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn now() -> i64 {
    chrono::Utc::now().timestamp_millis()
}
