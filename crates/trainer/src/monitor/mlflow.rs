//! A run in MLflow, over its REST API. Once the run exists, a slow or absent server costs metrics and never the training.

use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use flashover_core::{Job, Metrics};
use flashover_files::{Blame, refuse, write_atomically};
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::{StatusCode, Url};
use serde_json::{Map, Value, json};

use crate::Outcome;

const TIMEOUT: Duration = Duration::from_secs(20);
/// The server's limits on one `log-batch` request, and on a parameter's value.
const MOST_METRICS: usize = 1000;
const MOST_PARAMETERS: usize = 100;
const LONGEST_VALUE: usize = 6000;
const LONGEST_NAME: usize = 250;

pub(super) struct Mlflow {
    server: Server,
    run_id: Value,
    /// The queue of metrics, and the thread that empties it.
    sender: Option<(Sender<Value>, JoinHandle<()>)>,
    status: &'static str,
}

#[derive(Clone)]
struct Server {
    client: Client,
    address: Url,
}

impl Mlflow {
    pub(super) fn start(job: &Job, output: &Path) -> Result<Self> {
        let server = Server::of(job)?;
        let failure = || format!("cannot start a run on the MLflow server at {}", server.public_address());
        let experiment_id = server.experiment(&job.mlflow_experiment).with_context(failure).users_mistake()?;
        let request = json!({"experiment_id": experiment_id, "run_name": job.run_name, "start_time": now()});
        let run_id =
            server.post("runs/create", &request).with_context(failure).users_mistake()?["run"]["info"]["run_id"].take();

        let (queue, queued) = channel();
        let (its_server, its_id) = (server.clone(), run_id.clone());
        let thread = std::thread::spawn(move || send_metrics(&its_server, &its_id, &queued));
        let run = Self { server: server.clone(), run_id, sender: Some((queue, thread)), status: "FAILED" };
        for parameters in parameters(job)?.chunks(MOST_PARAMETERS) {
            server
                .post("runs/log-batch", &json!({"run_id": run.run_id, "params": parameters}))
                .with_context(failure)?;
        }

        let [experiment, id] = [&experiment_id, &run.run_id].map(|id| id.as_str().unwrap_or_default());
        let run_uri = format!("{}/#/experiments/{experiment}/runs/{id}", server.public_address());
        tracing::info!("MLflow run: {run_uri}");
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
            let _ = queue.send(json!({"key": as_key(name), "value": value, "timestamp": now(), "step": step}));
        }
    }

    pub(super) fn end(mut self, outcome: Outcome) {
        self.status = if outcome == Outcome::Finished { "FINISHED" } else { "KILLED" };
    }
}

impl Drop for Mlflow {
    fn drop(&mut self) {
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

/// What fails to arrive is tried again with the next metrics.
fn send_metrics(server: &Server, run_id: &Value, queued: &Receiver<Value>) {
    let (mut unsent, mut has_warned) = (Vec::new(), false);
    while let Ok(first) = queued.recv() {
        unsent.extend(std::iter::once(first).chain(queued.try_iter()));
        while !unsent.is_empty() {
            let count = unsent.len().min(MOST_METRICS);
            match server.post("runs/log-batch", &json!({"run_id": run_id, "metrics": unsent[..count]})) {
                Ok(_) => drop(unsent.drain(..count)),
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("MLflow does not take metrics, and training goes on: {error:#}");
                    }
                    break;
                }
            }
        }
    }
    if !unsent.is_empty() {
        tracing::warn!("{} metrics never reached MLflow; trainer_state.json has them", unsent.len());
    }
}

/// The job's keys and its `exp_metadata`.
fn parameters(job: &Job) -> Result<Vec<Value>> {
    let mut keys: Map<String, Value> = serde_json::from_value(serde_json::to_value(job)?)?;
    keys.retain(|key, value| !value.is_null() && key != "exp_metadata");
    keys.extend(job.exp_metadata.iter().map(|(key, value)| (as_key(key), value.clone())));
    let parameter = |(key, value): (String, Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        json!({"key": key, "value": text[..text.floor_char_boundary(LONGEST_VALUE)]})
    };
    Ok(keys.into_iter().map(parameter).collect())
}

/// MLflow refuses a whole request for one name with other characters.
fn as_key(name: &str) -> String {
    let allowed =
        |character: char| if character.is_alphanumeric() || "_-. ".contains(character) { character } else { '_' };
    name.chars().take(LONGEST_NAME).map(allowed).collect()
}

fn now() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Server {
    fn of(job: &Job) -> Result<Self> {
        let Some(address) = job.mlflow_tracking_uri.clone().or_else(|| variable("MLFLOW_TRACKING_URI")) else {
            refuse!("the mlflow tracker needs mlflow_tracking_uri or MLFLOW_TRACKING_URI");
        };
        let Some(address) = Url::parse(address.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()))
        else {
            refuse!("mlflow_tracking_uri must be an http or https address; to use a folder, run `mlflow server` on it");
        };
        Ok(Self { client: Client::builder().timeout(TIMEOUT).build()?, address })
    }

    /// Without any user name and password.
    fn public_address(&self) -> String {
        self.address.origin().ascii_serialization() + self.address.path().trim_end_matches('/')
    }

    /// The id of the experiment, which is created if there is none of that name.
    fn experiment(&self, name: &str) -> Result<Value> {
        let request = self.client.get(self.endpoint("experiments/get-by-name")).query(&[("experiment_name", name)]);
        Ok(match self.send(request)? {
            Some(mut found) => found["experiment"]["experiment_id"].take(),
            None => self.post("experiments/create", &json!({"name": name}))?["experiment_id"].take(),
        })
    }

    fn post(&self, method: &str, body: &Value) -> Result<Value> {
        self.send(self.client.post(self.endpoint(method)).json(body))?.with_context(|| format!("{method} answered 404"))
    }

    fn endpoint(&self, method: &str) -> String {
        format!("{}/api/2.0/mlflow/{method}", self.address.as_str().trim_end_matches('/'))
    }

    /// `None` stands for 404. Credentials come from the variables that MLflow's own client reads.
    fn send(&self, request: RequestBuilder) -> Result<Option<Value>> {
        let request = match (variable("MLFLOW_TRACKING_USERNAME"), variable("MLFLOW_TRACKING_TOKEN")) {
            (Some(user), _) => request.basic_auth(user, variable("MLFLOW_TRACKING_PASSWORD")),
            (None, Some(token)) => request.bearer_auth(token),
            (None, None) => request,
        };
        let response = request.send().map_err(reqwest::Error::without_url)?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            status if status.is_success() => {
                let answer: Map<String, Value> = response.json().context("its answer is not a JSON object")?;
                Ok(Some(answer.into()))
            }
            status => bail!("it answered {status}: {:.300}", response.text().unwrap_or_default()),
        }
    }
}
