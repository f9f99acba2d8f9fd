//! Keys that decide the same thing.

use anyhow::Result;
use flashover_files::parse_document;
use serde_json::{Value, json};

use crate::testing::{assert_refused, job};
use crate::{Interval, Job};

fn with_flags(keys: &str, flags: &str) -> Result<Job> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, format!("model_name_or_path: m\n{keys}"))?;
    Job::load(Some(file.path()), serde_json::from_value(parse_document(flags, "")?)?)
}

#[test]
fn steps_alone_choose_their_strategy() {
    let job = job("save_steps: 500\neval_steps: 2\nlogging_steps: 3\nvalidation_split: 0.1").unwrap();
    assert_eq!([job.save_strategy, job.eval_strategy, job.logging_strategy], [Interval::Steps; 3]);
    assert!(job.notices().is_empty());
}

#[test]
fn two_keys_at_odds_in_one_source_are_refused() {
    for (keys, cause) in [
        ("save_strategy: epoch\nsave_steps: 2", "save_steps is 2, but save_strategy is `epoch`"),
        ("eval_strategy: no\neval_steps: 2", "eval_steps is 2, but eval_strategy is `no`"),
        ("eval_steps: 2", "eval_steps asks for evaluation"),
        ("warmup_steps: 4\nwarmup_ratio: 0.1", "warmup_steps and warmup_ratio"),
        ("validation_data_path: v\nvalidation_split: 0.1", "both choose the validation data"),
        ("save_final_model: false\nsave_model_dir: m2", "save_final_model and save_model_dir"),
        ("save_final_model: false\npush_to_hub: true", "save_final_model and push_to_hub"),
        ("early_stopping_threshold: 0.1", "set early_stopping_patience"),
        ("use_cpu: true\ndevice: cuda", "`device` is given twice"),
        ("num_processes: 2\naccelerate_launch_args: {num_processes: 4}", "`num_processes` is given twice"),
    ] {
        assert_refused(job(keys), cause);
    }
    assert_eq!(job("save_strategy: epoch\nsave_steps: 500").unwrap().save_strategy, Interval::Epoch);
}

#[test]
fn a_flag_wins_over_the_files_other_key_which_then_leaves_no_trace() {
    for (keys, flags, expected) in [
        ("save_strategy: no", "save_steps: 2", json!({"save_strategy": "steps", "save_steps": 2.0})),
        ("save_steps: 2", "save_strategy: epoch", json!({"save_strategy": "epoch", "save_steps": 500.0})),
        ("warmup_steps: 2", "warmup_ratio: 0.5", json!({"warmup_steps": 0.0, "warmup_ratio": 0.5})),
        ("max_steps: 2", "num_train_epochs: 1", json!({"max_steps": -1})),
        ("validation_split: 0.1", "validation_data_path: v", json!({"validation_split": null})),
        ("save_final_model: false", "save_model_dir: m2", json!({"save_final_model": true})),
        ("peft_method: lora\nr: 4", "peft_method: none", json!({"r": 8})),
        ("model_revision: v1", "model_name_or_path: other", json!({"model_revision": null})),
        ("model_revision: v1", "model_name_or_path: m", json!({"model_revision": "v1"})),
        ("use_cpu: true", "use_cpu: false", json!({"device": "auto"})),
    ] {
        let job = json!(with_flags(keys, flags).unwrap());
        let found: Value = expected.as_object().unwrap().keys().map(|key| (key.clone(), job[key].clone())).collect();
        assert_eq!(found, expected, "{keys}");
    }
}

#[test]
fn lora_settings_need_their_method_unless_they_are_the_defaults() {
    for keys in ["r: 16", "target_modules: [q_proj, v_proj]", "peft_method: none\nuse_rslora: true"] {
        assert_refused(job(keys).unwrap().check_lora_keys(), "add `peft_method: lora`");
    }
    for keys in ["r: 8\nlora_alpha: 32\nlora_dropout: 0.05\ntarget_modules: null", "peft_method: lora\nr: 16"] {
        job(keys).unwrap().check_lora_keys().unwrap();
    }
}

#[test]
fn a_saved_job_can_be_edited_like_the_one_that_was_written() {
    let mut saved = job("seed: 42\nhub_token: secret").unwrap().to_document();
    assert!(!saved.to_string().contains("secret") && saved["save_strategy"] == "epoch");
    saved["save_steps"] = 2.into();
    let job = Job::from_document(&saved, "saved").unwrap();
    assert!(job.save_strategy == Interval::Steps && job.is_given("seed") && !job.is_given("learning_rate"));
    saved["saved_job"]["format_version"] = 2.into();
    assert_refused(Job::from_document(&saved, "saved"), "upgrade Flashover");
}
