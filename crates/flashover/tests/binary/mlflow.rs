//! The MLflow tracker against a stand-in server that misbehaves as real ones do. `trackers.rs` tries a real one.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tiny_http::{Response, Server};

use crate::sandbox::{Ran, Sandbox};

/// A request that the server has answered with success.
struct Call {
    /// With its query.
    method: String,
    body: Value,
    headers: String,
}

/// Trains against a server at which `fault` may answer a method and body with a status. Returns the calls that passed.
fn train(
    sandbox: &Sandbox,
    flags: &str,
    variables: &[(&str, &str)],
    mut fault: impl FnMut(&str, &Value) -> Option<u16> + Send + 'static,
) -> (Ran, Vec<Call>) {
    let (server, calls) = (Arc::new(Server::http("127.0.0.1:0").unwrap()), Arc::new(Mutex::new(Vec::new())));
    let (its_server, its_calls) = (server.clone(), calls.clone());
    std::thread::spawn(move || {
        for mut request in its_server.incoming_requests() {
            let body = serde_json::from_reader(request.as_reader()).unwrap_or_default();
            let method = request.url().trim_start_matches("/api/2.0/mlflow/").to_owned();
            let status = fault(&method, &body).unwrap_or(200);
            if status == 200 {
                let headers = request.headers().iter().map(|header| format!("{header}\n").to_lowercase()).collect();
                its_calls.lock().unwrap().push(Call { method, body, headers });
            }
            let answer = json!({"experiment": {"experiment_id": "7"}, "experiment_id": "7",
                                "run": {"info": {"run_id": "new", "experiment_id": "7"}}});
            request.respond(Response::from_string(answer.to_string()).with_status_code(status)).unwrap();
        }
    });
    let address = format!("http://{}", server.server_addr());
    let mut command =
        sandbox.command(&format!("train job.json --trackers mlflow --mlflow_tracking_uri {address} {flags}"));
    let ran = Ran::of(command.env("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0").envs(variables.iter().copied()));
    server.unblock();
    (ran, std::mem::take(&mut calls.lock().unwrap()))
}

fn logged<'a>(calls: &'a [Call], group: &'a str) -> impl Iterator<Item = &'a Value> {
    calls.iter().flat_map(move |call| call.body[group].as_array().into_iter().flatten())
}

fn series(calls: &[Call], key: &str) -> Vec<f64> {
    logged(calls, "metrics").filter(|it| it["key"] == key).map(|it| it["value"].as_f64().unwrap()).collect()
}

#[test]
fn every_request_may_fail_once_and_another_job_may_create_the_experiment() {
    let (sandbox, mut requests, mut exists) = (Sandbox::with_fixture("llama"), 0, false);
    let (ran, calls) = train(&sandbox, "", &[], move |method, _| {
        requests += 1;
        match method {
            _ if requests % 2 == 1 => Some(503),
            "experiments/create" => {
                exists = true;
                Some(400)
            }
            _ => (!exists).then_some(404),
        }
    });
    ran.succeeded();
    assert_eq!(series(&calls, "loss"), sandbox.logged("out", "loss"));
    assert_eq!(calls.last().unwrap().body["status"], "FINISHED");
}

#[test]
fn a_value_that_the_server_refuses_costs_only_itself() {
    let sandbox = Sandbox::with_fixture("llama");
    let flags = r#"--exp_metadata {"हिंदी":1,"हुंदा":2,"..":3}"#;
    let (ran, calls) = train(&sandbox, flags, &[], |_, body| {
        (body.to_string().contains("\"grad_norm\"") || body.to_string().contains("\"seed\"")).then_some(400)
    });
    ran.succeeded();
    assert_eq!(series(&calls, "loss"), sandbox.logged("out", "loss"));
    let names: Vec<_> = logged(&calls, "params").map(|it| it["key"].as_str().unwrap()).collect();
    assert!(names.ends_with(&["ह__द_", "ह__द__2", "_."]) && names.contains(&"learning_rate"), "{names:?}");
    assert!(ran.stderr.contains("6 values never reached MLflow"), "{}", ran.stderr);
}

#[test]
fn a_server_that_fails_once_the_run_exists_never_ends_it() {
    let sandbox = Sandbox::with_fixture("llama");
    let is_late = |method: &str, _: &Value| ["runs/log-batch", "runs/update"].contains(&method).then_some(500);
    train(&sandbox, "", &[], is_late).0.succeeded();
    assert_eq!(sandbox.logged("out", "loss").len(), 5);
}

#[test]
fn the_variables_of_mlflows_client_are_honoured() {
    let sandbox = Sandbox::with_fixture("llama");
    let calls = |flags: &str, variables: &[(&str, &str)]| {
        let (ran, calls) = train(&sandbox, flags, variables, |_, _| None);
        ran.succeeded();
        calls
    };
    let variables = [
        ("MLFLOW_EXPERIMENT_NAME", "named"),
        ("MLFLOW_WORKSPACE", "team"),
        ("MLFLOW_TRACKING_USERNAME", "me"),
        ("MLFLOW_TRACKING_TOKEN", "token"),
        ("MLFLOW_TAGS", r#"{"stage": "test"}"#),
    ];
    let named = calls("", &variables);
    assert!(named[0].method.ends_with("experiment_name=named"));
    assert!(
        named.iter().all(|it| it.headers.contains("x-mlflow-workspace: team") && it.headers.contains("bearer token"))
    );
    assert!(logged(&named, "tags").eq([&json!({"key": "stage", "value": "test"})]));
    assert!(calls("--output_dir b --mlflow_experiment own", &variables)[0].method.ends_with("experiment_name=own"));

    let continued = calls("--output_dir c", &[("MLFLOW_RUN_ID", "old")]);
    assert!(continued[1..].iter().all(|call| call.body["run_id"] == "old") && series(&continued, "loss").len() == 5);

    for variable in ["MLFLOW_TRACKING_SERVER_CERT_PATH", "MLFLOW_TRACKING_CLIENT_CERT_PATH"] {
        train(&sandbox, "--output_dir d", &[(variable, "absent.pem")], |_, _| None).0.failed(1, variable);
    }
}

#[test]
fn a_data_set_of_any_name_has_its_loss_logged() {
    let sandbox = Sandbox::with_fixture("llama");
    let entry = json!({"name": "हिंदी", "data_paths": ["rows.jsonl"], "split": {"train": 0.75, "validation": 0.25}});
    let other = json!({"name": "other", "data_paths": ["other.jsonl"], "split": {"train": 0.0, "validation": 1.0}});
    sandbox.write_first_rows("other.jsonl", 2);
    sandbox.write("data.json", json!({"datasets": [entry, other]}).to_string());
    let (ran, calls) = train(&sandbox, "--training_data_path null --data_config_path data.json", &[], |_, _| None);
    ran.succeeded();
    assert_eq!(sandbox.logged("out", "eval_हिंदी_loss").len(), 1);
    assert_eq!(series(&calls, "eval_ह__द__loss"), sandbox.logged("out", "eval_हिंदी_loss"));
}
