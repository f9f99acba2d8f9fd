//! Where metrics go. The ignored tests need MLflow and TensorBoard themselves, from `.ci/requirements.txt`.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::sandbox::{Ran, Sandbox};
use crate::tensors::assert_numbers_close;

#[test]
fn the_file_logger_and_the_scanner_write_their_files() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.run("train job.json --trackers hf_resource_scanner --training_logs_filename logs/own.jsonl").succeeded();
    let lines = sandbox.read("out/logs/own.jsonl");
    let value = |line| serde_json::from_str::<Value>(line).unwrap()["data"]["value"].as_f64().unwrap();
    assert_eq!(lines.lines().map(value).collect::<Vec<_>>(), sandbox.logged("out", "loss"));
    let scanned = sandbox.read_json("out/scanner_output.json");
    assert_eq!(scanned["time_data"]["train_runtime"], sandbox.logged("out", "train_runtime")[0]);
    assert_eq!(scanned["mem_data"]["peak_memory_gib"], sandbox.logged("out", "peak_memory_gib")[4]);
}

#[test]
fn trackers_that_cannot_work_are_refused_or_stay_off() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.run("train job.json --trackers mlflow").failed(1, "MLFLOW_TRACKING_URI");
    sandbox.run("train job.json --trackers mlflow --mlflow_tracking_uri mlruns").failed(1, "mlflow server");
    sandbox.run("train job.json --report_to tensorboard --logging_dir rows.jsonl").failed(1, "logging_dir");

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let hanging_up = std::thread::spawn(move || drop(server.accept()));
    let ran =
        sandbox.run(&format!("train job.json --trackers mlflow --mlflow_tracking_uri http://me:secret@{address}"));
    ran.failed(1, &format!("MLflow server at http://{address}"));
    assert!(!ran.stderr.contains("secret"));
    hanging_up.join().unwrap();

    let ran = sandbox.run("train job.json --dashboard");
    assert!(ran.succeeded().is_empty() && ran.stderr.contains("needs a terminal"));
}

#[test]
fn a_file_name_that_the_system_rejects_is_refused_before_training() {
    let sandbox = Sandbox::with_fixture("llama");
    for key in ["training_logs_filename", "scanner_output_filename", "dump_gradients"] {
        for name in ["a\0b".to_owned(), "long".repeat(100)] {
            let mut job = sandbox.read_json("job.json");
            (job[key], job["trackers"]) = (name.into(), "hf_resource_scanner".into());
            sandbox.write("named.json", job.to_string());
            let ran = sandbox.run("train named.json");
            ran.failed(1, key);
            assert!(!ran.stderr.contains("Training data"), "{}", ran.stderr);
        }
    }
}

#[test]
fn a_checkpoint_keeps_no_password() {
    let sandbox = Sandbox::with_fixture("llama");
    let flags =
        "--max_steps 1 --save_strategy epoch --mlflow_tracking_uri http://me:secret@localhost --hub_token secret";
    sandbox.run(&format!("train job.json {flags}")).succeeded();
    let manifest = sandbox.read("out/checkpoint-1/flashover_checkpoint.json");
    assert!(manifest.contains("mlflow_experiment") && !manifest.contains("secret"));
}

#[test]
#[ignore = "needs python with tensorboard"]
fn tensorboard_reads_the_event_file() {
    let sandbox = Sandbox::with_fixture("llama");
    let job = "train job.json --report_to tensorboard --validation_data_path rows.jsonl --eval_strategy steps";
    sandbox.run(job).succeeded();
    let script = "import sys, json\n\
                  from tensorboard.backend.event_processing.event_accumulator import EventAccumulator\n\
                  events = EventAccumulator(sys.argv[1]).Reload()\n\
                  print(json.dumps({t: [[e.step, e.value] for e in events.Scalars(t)] for t in events.Tags()['scalars']}))";
    let folder = sandbox.path("out/runs").join(&sandbox.names("out/runs")[0]);
    let read = Ran::of(Command::new("python").args(["-c", script]).arg(folder)).json();
    for (tag, key) in [("train/loss", "loss"), ("train/learning_rate", "learning_rate"), ("eval/loss", "eval_loss")] {
        let (steps, values): (Vec<u64>, Vec<f64>) =
            serde_json::from_value::<Vec<(u64, f64)>>(read[tag].clone()).unwrap().into_iter().unzip();
        assert_eq!(steps, [1, 2, 3, 4, 5]);
        assert_numbers_close(&values, &sandbox.logged("out", key), 1e-6, tag);
    }
}

/// A real MLflow server, with its store in a sandbox.
struct MlflowServer {
    process: Child,
    address: String,
}

impl MlflowServer {
    fn start(sandbox: &Sandbox) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        let mut command = Command::new("mlflow");
        command.args(["server", "--backend-store-uri", "sqlite:///mlflow.db", "--workers", "1", "--port", &port]);
        command.env("MLFLOW_DISABLE_TELEMETRY", "true").env("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false");
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let process =
            command.current_dir(sandbox.path("")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let (mut server, started) = (Self { process, address: format!("http://127.0.0.1:{port}") }, Instant::now());
        while reqwest::blocking::get(format!("{}/health", server.address)).is_err() {
            assert!(server.process.try_wait().unwrap().is_none() && started.elapsed().as_secs() < 300, "no server");
            std::thread::sleep(Duration::from_millis(200));
        }
        server
    }

    fn get(&self, method: &str) -> Value {
        reqwest::blocking::get(format!("{}/api/2.0/mlflow/{method}", self.address)).unwrap().json().unwrap()
    }
}

impl Drop for MlflowServer {
    fn drop(&mut self) {
        // Its workers are processes of their own.
        let _ = Command::new("sh").args(["-c", &format!("kill -s KILL -- -{}", self.process.id())]).status();
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[test]
#[ignore = "needs the mlflow command"]
fn a_real_mlflow_server_gets_the_run() {
    let sandbox = Sandbox::with_fixture("llama");
    let server = MlflowServer::start(&sandbox);
    let train = |flags: &str| {
        let job = format!("train job.json --trackers mlflow --mlflow_experiment tuning&co --run_name first {flags}");
        let ran = Ran::of(sandbox.command(&job).env("MLFLOW_TRACKING_URI", &server.address));
        let uri = sandbox.read_json("out/mlflow_tracker.json")["run_uri"].take();
        let id = uri.as_str().unwrap().rsplit('/').next().unwrap().to_owned();
        (ran, server.get(&format!("runs/get?run_id={id}"))["run"].take(), id)
    };

    let (ran, run, id) = train(r#"--exp_metadata {"team(1)":"é"}"#);
    ran.succeeded();
    assert_eq!((&run["info"]["status"], &run["info"]["run_name"]), (&json!("FINISHED"), &json!("first")));
    let parameters = run["data"]["params"].as_array().unwrap();
    assert!(parameters.contains(&json!({"key": "team_1_", "value": "é"})), "{parameters:?}");
    assert!(parameters.contains(&json!({"key": "learning_rate", "value": "0.003"})));
    let history = server.get(&format!("metrics/get-history?run_id={id}&metric_key=loss&max_results=100"));
    let losses: Vec<_> =
        history["metrics"].as_array().unwrap().iter().map(|it| it["value"].as_f64().unwrap()).collect();
    assert_eq!(losses, sandbox.logged("out", "loss"));

    let (ran, failed, _) = train("--learning_rate 1e38 --resume_from_checkpoint false");
    ran.failed(203, "finite");
    assert_eq!(failed["info"]["status"], "FAILED");
    assert_eq!(failed["info"]["experiment_id"], run["info"]["experiment_id"]);
}
