//! Studies that are run again, killed, or given secrets.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::experts::{results, sandbox};
use crate::running::Running;
use crate::sandbox::Sandbox;

const PLAN: &str = "
output_dir: study
job: {model_name_or_path: model, learning_rate: 0.01, per_device_train_batch_size: 4, max_steps: 2}
domains: [{name: low, data_paths: [low.jsonl]}]
merges: []
";

fn change_the_base(sandbox: &Sandbox) {
    sandbox.copy_fixture("gpt_neox/model", "old");
    let weights = fs::read(sandbox.path("study/experts/low/model/model.safetensors")).unwrap();
    sandbox.write("model/model.safetensors", weights);
}

#[track_caller]
fn assert_nothing_trains(sandbox: &Sandbox, plan: &str) {
    let before = results(sandbox);
    sandbox.write("plan.yaml", plan);
    let ran = sandbox.run("experts plan.yaml");
    ran.succeeded();
    assert!(ran.stderr.contains("skipping study/experts/low") && results(sandbox) == before, "{ran:?}");
}

#[test]
fn a_rerun_is_refused_if_a_finished_model_no_longer_follows_from_the_plan() {
    let sandbox = sandbox(PLAN);
    sandbox.run("experts plan.yaml").succeeded();
    let table = sandbox.read("study/results.md");
    for (keys, cause) in [("dtype: float32", "another `torch_dtype`"), ("seed: 1", "another `seed`, 42")] {
        sandbox.write("plan.yaml", PLAN.replace("max_steps", &format!("{keys}, max_steps")));
        sandbox.run("experts plan.yaml").failed(1, cause);
    }
    change_the_base(&sandbox);
    sandbox.write("plan.yaml", PLAN);
    sandbox.run("experts plan.yaml").failed(1, "the base model's weights or config have changed");
    assert_eq!(sandbox.read("study/results.md"), table);

    // The old weights may be anywhere, the logs may go, and a key may say what was so anyway.
    fs::remove_dir_all(sandbox.path("study/experts/low/run")).unwrap();
    assert_nothing_trains(&sandbox, &PLAN.replace(": model,", ": old, seed: 42, max_seq_length: 60, save_steps: 1,"));
    fs::remove_file(sandbox.path("study/experts/low/settings.json")).unwrap();
    sandbox.run("experts plan.yaml").failed(1, "no settings.json");

    fs::remove_dir_all(sandbox.path("study/experts/low")).unwrap();
    sandbox.run("experts plan.yaml").succeeded();
    assert!(sandbox.path("study/experts/low/run/checkpoint-1").exists());
    let before = results(&sandbox);
    fs::remove_dir_all(sandbox.path("study/experts/low/model")).unwrap();
    sandbox.run("experts plan.yaml").succeeded();
    assert_eq!(results(&sandbox), before);
}

#[test]
fn settings_of_the_first_format_go_on_and_lose_their_password() {
    let sandbox = sandbox(PLAN);
    sandbox.run("experts plan.yaml").succeeded();
    let [settings, job] = ["settings", "job"].map(|name| format!("study/experts/low/{name}.json"));
    let first = json!({"model_name_or_path": "model", "max_steps": 2, "per_device_train_batch_size": 4, "r": 16,
                       "learning_rate": 0.01, "data": sandbox.read_json(&settings)["data"], "format_version": 1});
    sandbox.write(&settings, first.to_string());
    sandbox.write(&job, json!({"max_steps": 2, "mlflow_tracking_uri": "http://me:hunter2@localhost"}).to_string());
    assert_nothing_trains(&sandbox, PLAN);
    assert!(sandbox.read_json(&settings)["format_version"] == 2 && sandbox.read_json(&job) == json!({"max_steps": 2}));

    sandbox.write(&settings, first.to_string());
    change_the_base(&sandbox);
    sandbox.run("experts plan.yaml").failed(1, "the base model's weights or config have changed");
    sandbox.write(&settings, json!({"format_version": 3}).to_string());
    sandbox.run("experts plan.yaml").failed(1, "upgrade Flashover");
}

#[test]
fn a_signal_saves_the_job_at_hand_and_a_kill_ends_it() {
    let sandbox = sandbox(&PLAN.replace("max_steps: 2", "max_steps: 1000000, logging_steps: 1, hub_token: hf_mine"));
    let mut study = Running::start(&sandbox, "experts plan.yaml");
    study.await_line("{'loss': ");
    study.signal("INT");
    assert_eq!(study.status(), Some(130));

    let mut study = Running::start(&sandbox, "experts plan.yaml");
    study.await_line("resuming from");
    study.await_line("{'loss': ");
    let environment = fs::read(format!("/proc/{}/environ", study.descendants()[0])).unwrap();
    assert!(String::from_utf8_lossy(&environment).contains("HF_TOKEN=hf_mine"));
    study.kill_and_outlast(1);
}

fn any_file_has(path: &Path, text: &str) -> bool {
    match path.read_dir() {
        Ok(mut entries) => entries.any(|entry| any_file_has(&entry.unwrap().path(), text)),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap()).contains(text),
    }
}

#[test]
fn secrets_reach_the_jobs_and_no_file() {
    let server = tiny_http::Server::http("127.0.0.1:0").unwrap();
    let address = format!("http://me:hunter2@{}", server.server_addr());
    let keys = format!("trackers: [mlflow], mlflow_tracking_uri: '{address}', hub_token: hf_hunter2, save_steps: 2");
    let sandbox = sandbox(&PLAN.replace("max_steps", &format!("{keys}, max_steps")));
    let (ran, credentials) = std::thread::scope(|scope| {
        let serving = scope.spawn(|| {
            let answer = json!({"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "2"}}}).to_string();
            let serve = |request: tiny_http::Request| {
                let header = request.headers().iter().find(|header| header.field.equiv("Authorization"));
                let credentials = header.map(|header| header.value.to_string());
                request.respond(tiny_http::Response::from_string(&answer)).unwrap();
                credentials
            };
            server.incoming_requests().map(serve).collect::<Vec<_>>()
        });
        let ran = sandbox.run("experts plan.yaml");
        server.unblock();
        (ran, serving.join().unwrap())
    });
    ran.succeeded();
    let expected = Some(format!("Basic {}", BASE64_STANDARD.encode("me:hunter2")));
    assert!(!credentials.is_empty() && credentials.iter().all(|sent| *sent == expected), "{credentials:?}");
    assert!(!any_file_has(&sandbox.path("study"), "hunter2") && !ran.stderr.contains("hunter2"));
}
