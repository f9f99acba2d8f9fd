//! What a run writes must not grow faster than its steps.

use std::fs;

use serde_json::{Value, json};

use crate::checkpoints::rewind_to;
use crate::sandbox::Sandbox;
use crate::tensors::Tensors;

#[test]
fn a_long_runs_checkpoints_stay_as_small_and_its_log_stays_whole() {
    let sandbox = Sandbox::with_fixture("llama");
    let job = "train job.json --per_device_train_batch_size 1 --max_steps 750 --save_strategy steps --save_steps 250";
    sandbox.run(job).succeeded();
    let (log, weights) = (sandbox.logged("out", "loss"), Tensors::read(&sandbox.path("out")));
    let entries = |step: usize| sandbox.logged(&format!("out/checkpoint-{step}"), "loss").len();
    assert!(log.len() == 750 && entries(750) == entries(250) && entries(250) < 250);

    let mean = sandbox.logged("out", "train_loss");
    for (flags, whole) in [("", true), ("--resume_from_checkpoint moved", false)] {
        rewind_to(&sandbox, 500);
        if !whole {
            fs::rename(sandbox.path("out/checkpoint-500"), sandbox.path("moved")).unwrap();
        }
        sandbox.run(&format!("{job} {flags}")).succeeded();
        let again = sandbox.logged("out", "loss");
        assert!(log.ends_with(&again) && (again == log) == whole && again.len() > 250);
        assert!(Tensors::read(&sandbox.path("out")) == weights && sandbox.logged("out", "train_loss") == mean);
    }
}

#[test]
fn mixing_hundreds_of_data_sets_logs_their_weights_only_now_and_then() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.write_first_rows("rows.jsonl", 2);
    let sets = (0..200).map(|number| json!({"name": format!("set{number}"), "data_paths": ["rows.jsonl"]}));
    let processor = json!({"type": "odm", "odm": {"reward_type": "train_loss"}});
    sandbox.write("data.json", json!({"dataprocessor": processor, "datasets": Value::from_iter(sets)}).to_string());
    sandbox.run("train job.json --training_data_path null --data_config_path data.json --max_steps 30").succeeded();
    let log = sandbox.read_json("out/trainer_state.json")["log_history"].take();
    let with_weights = log.as_array().unwrap().iter().filter(|entry| entry["odm_set199_weight"].is_f64());
    assert_eq!(with_weights.map(|entry| entry["step"].as_u64().unwrap()).collect::<Vec<_>>(), [13, 26, 30]);
    assert_eq!(sandbox.logged("out", "loss").len(), 30);
}
