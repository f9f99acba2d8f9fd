//! The example's own binary, on one of Flashover's tiny test models.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

/// Standard output and standard error of a run that succeeds.
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{text}");
    text
}

fn trainer(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_example-plugin"));
    command.args(arguments.split(' ')).args(["--device", "cpu"]);
    command
}

/// Each step's loss and gradient norm, and the log.
fn train(settings: Value) -> (Vec<[f64; 2]>, String) {
    let (folder, fixtures) =
        (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures"));
    let job = json!({
        "model_name_or_path": fixtures.join("mixtral/model"), "training_data_path": fixtures.join("rows.jsonl"),
        "output_dir": "out", "max_steps": 8, "learning_rate": 0.01, "logging_strategy": "steps", "logging_steps": 1,
        "acceleration_framework_config_file": "framework.json", "acceleration": "auto",
    });
    let framework = json!({"plugins": {"custom": {"simple_norm": settings}}});
    std::fs::write(folder.path().join("job.json"), job.to_string()).unwrap();
    std::fs::write(folder.path().join("framework.json"), framework.to_string()).unwrap();
    let log = run(trainer("train job.json").current_dir(&folder));
    let state: Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("out/trainer_state.json")).unwrap()).unwrap();
    let step = |entry: &Value| Some([entry["loss"].as_f64()?, entry["grad_norm"].as_f64()?]);
    (state["log_history"].as_array().unwrap().iter().filter_map(step).collect(), log)
}

#[test]
fn it_trains_beside_the_bundled_plugins_and_stops_at_its_loss() {
    let (without, _) = train(false.into());
    let lowest_before = without[..4].iter().map(|[loss, _]| *loss).fold(f64::INFINITY, f64::min);
    let (with, log) = train(json!({"stop_below_loss": (lowest_before + without[4][0]) / 2.0}));
    assert!(log.contains("plugin simple_norm is active (named) and replaces the plain norm"), "{log}");
    assert!(log.contains("plugin scattermoe is active") && log.contains("plugin fused_ops_and_kernels is active"));
    assert_eq!((without.len(), with.len()), (8, 5));
    for (ours, theirs) in with.concat().into_iter().zip(without.concat()) {
        assert!((ours / theirs - 1.0).abs() < 1e-4, "{with:?} against {without:?}");
    }
}

#[test]
fn selftest_checks_its_slot() {
    let table = run(&mut trainer("selftest --only simple_norm"));
    assert!(table.lines().any(|line| line.starts_with("simple_norm") && line.ends_with(" ok")), "{table}");
}
