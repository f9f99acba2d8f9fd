//! The trainer controller's rules, on runs whose epochs have two steps.

use serde_json::{Value, json};

use crate::checkpoints::{checkpoints, rewind_to};
use crate::sandbox::{Ran, Sandbox};

const JOB: &str = "train job.json --max_steps 12 --per_device_train_batch_size 2 --gradient_accumulation_steps 1 \
                   --lr_scheduler_type constant --trainer_controller_config_file rules.json";
const STOP: &str = "hfcontrols.should_training_stop";

/// `control` has all of a controller's keys but its name.
fn sandbox(mut control: Value) -> Sandbox {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.write_first_rows("rows.jsonl", 4);
    control["name"] = "watch".into();
    let metrics = json!([
        {"name": "state", "class": "TrainingState"},
        {"name": "latest", "class": "Loss"},
        {"name": "scores", "class": "EvalMetrics"},
        {"name": "process", "class": "PerProcessState"},
        {"name": "window", "class": "HistoryBasedMetric", "arguments": {"window_size": 3}},
    ]);
    let format = "{event_name} of rank {process[rank]} in epoch {state[epoch]:.1f}: {path}";
    let say = json!({"name": "say", "class": "LogControl", "arguments": {"log_format": format, "log_level": "info"}});
    sandbox.write(
        "rules.json",
        json!({"controller_metrics": metrics, "operations": [say], "controllers": [control]}).to_string(),
    );
    sandbox
}

fn on(trigger: &str, rule: &str, operation: &str) -> Value {
    json!({"triggers": [trigger], "rule": rule, "operations": [operation]})
}

fn train(sandbox: &Sandbox, flags: &str) -> Ran {
    sandbox.run(&format!("{JOB} {flags}"))
}

fn last_step(sandbox: &Sandbox, flags: &str) -> u64 {
    train(sandbox, flags).succeeded();
    sandbox.read_json("out/trainer_state.json")["global_step"].as_u64().unwrap()
}

#[test]
fn a_rule_stops_the_run_where_it_does_in_transformers() {
    let is_full = "len(window['training_loss']['loss']) == window['window_size']";
    let by_epochs = "--validation_data_path rows.jsonl --eval_strategy epoch";
    for (trigger, rule, flags, step) in [
        ("on_log", "latest['loss'] > 0", "--logging_steps 3", 3),
        ("on_log", "latest['loss'] < 0", "", 12),
        ("on_step_end", is_full, "--acceleration none", 4),
        ("on_log", "window['training_loss']['steps'][0] == 5", "", 7),
        ("on_epoch_end", "state['epoch'] > 2", "", 6),
        ("on_log", "state['global_step'] > 4 or scores['eval_loss'] < 0", "", 5),
        // An epoch's own evaluation comes after its end.
        ("on_epoch_end", "scores['eval_loss'] > 0", by_epochs, 4),
        ("on_evaluate", "window['metrics']['eval_loss'][-1] > 0", by_epochs, 2),
    ] {
        let sandbox = sandbox(on(trigger, rule, STOP));
        assert_eq!(last_step(&sandbox, flags), step, "{rule}");
        assert!(sandbox.path("out/model.safetensors").exists());
    }
}

#[test]
fn rules_save_evaluate_and_log() {
    let each = ["hfcontrols.should_save", "hfcontrols.should_evaluate", "hfcontrols.should_log"];
    let asking = sandbox(json!({"triggers": ["on_step_end"], "rule": "state['global_step'] == 3", "operations": each}));
    train(&asking, "--validation_data_path rows.jsonl --logging_steps 100").succeeded();
    let counts = ["loss", "eval_loss"].map(|key| asking.logged("out", key).len());
    assert_eq!((checkpoints(&asking), counts), (vec![3], [1, 2]));

    let ran = train(&sandbox(on("on_save", "state['is_final'] == False", "say.should_log")), "--save_at_steps 3");
    assert!(ran.stderr.contains("on_save of rank 0 in epoch 1.5: out/checkpoint-3"), "{ran:?}");
    assert_eq!(ran.stderr.matches("on_save of").count(), 1);
}

#[test]
fn a_rule_that_lacks_its_metric_for_the_whole_run_is_reported() {
    let ran = train(&sandbox(on("on_log", "scores['eval_loss'] > 0", STOP)), "");
    assert!(ran.stderr.contains("`watch` needs evaluations") && ran.stderr.contains("`watch` did nothing"), "{ran:?}");
}

#[test]
fn patience_and_a_stop_outlast_a_resume() {
    let mut control = on("on_epoch_end", "True", STOP);
    control["patience"] = json!({"patience_threshold": 2});
    let (sandbox, saving) = (sandbox(control), "--save_strategy epoch");
    assert_eq!([last_step(&sandbox, saving), last_step(&sandbox, saving)], [6, 6]);
    train(&sandbox, &format!("{saving} --learning_rate 0.5")).succeeded();
    assert!(!sandbox.read("out/README.md").contains("| learning_rate | 0.5"));
    rewind_to(&sandbox, 4);
    assert_eq!(last_step(&sandbox, saving), 6);
    assert_eq!(last_step(&sandbox, &format!("{saving} --trainer_controller_config_file null")), 12);
}

#[test]
fn a_rule_that_could_never_be_evaluated_is_refused_before_training() {
    for (control, cause) in [
        (on("on_log", "lates['loss'] < 1", STOP), "did you mean `latest`?"),
        (on("on_log", "scores['eval_los'] < 1", STOP), "its rule `scores['eval_los'] < 1`"),
        (on("on_log", "latest < 4", STOP), "compares the map `latest` with the number `4`"),
        (on("on_log", "latest['loss'] <", STOP), "syntax error"),
        (on("on_log", "latest['loss']", STOP), "true or false"),
        (on("on_log", "__import__('os').system('true') == 0", STOP), "`__import__`"),
        (on("on_logs", "True", STOP), "did you mean `on_log`?"),
        (on("on_log", "True", "hfcontrols.should_stop"), "is none of"),
        (on("on_log", "True", "say.should_log"), "the format"),
    ] {
        train(&sandbox(control), "--dry_run").failed(1, cause);
    }
}
