//! DPO and KTO against TRL's trainers, however a step is split, and what they refuse.

use serde_json::{Value, json};

use crate::offloading::rehearsing;
use crate::sandbox::{Sandbox, fixture, fixture_json};
use crate::tensors::{Tensors, assert_numbers_close};

/// Those of a folder of fixtures, each as `folder/case`.
pub fn cases(folder: &str) -> Vec<String> {
    let expected = fixture_json(&format!("../{folder}/expected.json"));
    expected.as_object().unwrap().keys().map(|case| format!("{folder}/{case}")).collect()
}

/// With the case's models, its rows and its `job.json`, and what TRL logged.
pub fn sandbox_of(case: &str) -> (Sandbox, Value) {
    let (folder, case) = case.split_once('/').unwrap_or(("preferences", case));
    let (sandbox, mut expected) = (Sandbox::new(), fixture_json(&format!("../{folder}/expected.json"))[case].take());
    expected["gradients"] = format!("../{folder}/{case}.safetensors").into();
    expected["teacher"].as_str().iter().for_each(|name| sandbox.copy_fixture(&format!("{name}/model"), "teacher"));
    // The fixtures' second reward: the last token's id, unless that is below 20.
    sandbox.write("counted.sh", r"sed -E 's/.*[[,]([0-9]+)\]\}$/\1/; s/^1?[0-9]$/null/'");
    sandbox.copy_fixture(&format!("{}/model", expected["base"].as_str().unwrap()), "model");
    sandbox.copy_fixture("../preferences/tokenizer", "tokenizer");
    if let Some(adapter) = expected["adapter"].as_str() {
        sandbox.copy_fixture(&format!("../adapters/{adapter}/adapter"), "adapter");
    }
    let rows = fixture(&format!("../{folder}/{}.jsonl", expected["rows"].as_str().unwrap()));
    sandbox.write("rows.jsonl", std::fs::read(rows).unwrap());
    let own = json!({
        "model_name_or_path": if expected["adapter"].is_null() { "model" } else { "adapter" },
        "tokenizer_name_or_path": "tokenizer", "training_data_path": "rows.jsonl", "output_dir": "out",
        "logging_strategy": "steps", "logging_steps": 1, "save_strategy": "steps", "save_steps": 2, "torch_dtype": "float32",
    });
    expected["keys"].as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    sandbox.write("job.json", expected["keys"].to_string());
    (sandbox, expected)
}

/// The last step is that of a resumed run, and the model has left its reference by then.
pub fn assert_matches_trl(case: &str, flags: &str) {
    let ((sandbox, expected), label) = (sandbox_of(case), format!("{case} {flags}"));
    sandbox.run(&format!("train job.json {flags} --max_steps 2")).succeeded();
    let resumed = sandbox.run(&format!("train job.json {flags} --dump_gradients gradients.safetensors"));
    assert!(resumed.status == Some(0) && resumed.stderr.contains("resuming from"), "{resumed:?}");
    for (key, values) in expected["logged"].as_object().unwrap() {
        let values: Vec<f64> = serde_json::from_value(values.clone()).unwrap();
        let (own, scale) = (sandbox.logged("out", key), values.iter().fold(1e-2, |most: f64, it| most.max(it.abs())));
        let is_close = own.len() == values.len() && own.iter().zip(&values).all(|(a, b)| (a - b).abs() < 1e-3 * scale);
        assert!(is_close, "{label}: {key} is {own:?}, and TRL's {values:?}");
    }
    if expected["has_gradients"] == true {
        let theirs = Tensors::read(&fixture(expected["gradients"].as_str().unwrap()));
        Tensors::read(&sandbox.path("gradients.safetensors")).assert_close(&theirs, 1e-3, &label);
    }
}

#[test]
fn each_objective_and_loss_matches_trl() {
    cases("preferences").iter().for_each(|case| assert_matches_trl(case, ""));
}

#[test]
fn the_split_of_a_step_and_offloading_change_nothing() {
    let small = "--per_device_train_batch_size 2 --gradient_accumulation_steps 4";
    for case in ["dpo", "dpo_adapter", "kto"] {
        for flags in [&format!("{small} --acceleration none"), "--token_budget 1", &rehearsing("all")] {
            assert_matches_trl(case, flags);
        }
    }
}

#[cfg(all(unix, feature = "mpi"))]
#[test]
fn several_ranks_match_trl() {
    for (case, flags) in [
        ("dpo", "--per_device_train_batch_size 4 --num_processes 2 --multipack 16 --padding_free huggingface"),
        ("dpo", "--per_device_train_batch_size 4 --num_processes 4 --zero_stage 3 --context_parallel_size 2"),
        ("dpo_adapter", "--per_device_train_batch_size 2 --num_processes 4 --zero_stage 3 --fast_moe 2"),
        ("kto", "--per_device_train_batch_size 2 --num_processes 4 --zero_stage 3 --fast_moe 2"),
    ] {
        assert_matches_trl(case, flags);
    }
}

/// Whatever trains, the reference stays the model that the run began with.
#[test]
fn the_reference_does_not_move() {
    for flags in [
        "",
        "--peft_method lora --target_modules all-linear --add_special_tokens q: --lora_dropout 0.5",
        "--peft_method lora --target_parameters gate_up_proj down_proj --modules_to_save lm_head",
        "--trainable_parameters layers.0.*.experts.(1|2) k_proj",
    ] {
        let (sandbox, _) = sandbox_of("kto");
        sandbox.run(&format!("train job.json --validation_data_path rows.jsonl --max_steps 4 {flags}")).succeeded();
        let [log_probs, rewards] = ["logps/chosen", "rewards/chosen"].map(|key| sandbox.logged("out", key));
        let reference = Vec::from_iter(log_probs.iter().zip(&rewards).map(|(own, reward)| own - reward / 0.1));
        assert!(rewards[0] == 0.0 && rewards[3].abs() > 1e-3, "{flags}: {rewards:?}");
        assert_numbers_close(&reference, &[log_probs[0]; 4], 1e-5, flags);
        let [own, reward] = ["eval_logps/chosen", "eval_rewards/chosen"].map(|key| sandbox.logged("out", key)[0]);
        assert_numbers_close(&[own - reward / 0.1], &log_probs[..1], 1e-5, flags);
    }
}

#[test]
fn a_named_reference_takes_the_place_of_the_model_as_it_was() {
    assert_matches_trl("dpo", "--ref_model_name_or_path model");
    let (sandbox, expected) = sandbox_of("dpo");
    sandbox.run("train job.json --max_steps 2 --save_model_dir tuned").succeeded();
    let job =
        "train job.json --max_steps 1 --model_name_or_path tuned --output_dir next --ref_model_name_or_path model";
    sandbox.run(job).succeeded();
    assert_numbers_close(
        &sandbox.logged("next", "loss"),
        &[expected["logged"]["loss"][2].as_f64().unwrap()],
        1e-3,
        job,
    );
    sandbox.run(&format!("{job} --objective sft")).failed(1, "no use for ref_model_name_or_path");
}

#[test]
fn an_evaluation_gives_what_the_next_step_would_log_and_eval_needs_no_reference() {
    let (sandbox, expected) = sandbox_of("dpo");
    let job = "job.json --validation_data_path rows.jsonl --save_model_dir tuned --per_device_eval_batch_size 3";
    sandbox.run(&format!("train {job} --max_steps 2")).succeeded();
    let third = |key: &str| [expected["logged"][key][2].as_f64().unwrap()];
    for key in ["loss", "rewards/margins", "rewards/accuracies", "mean_token_accuracy"] {
        assert_numbers_close(&sandbox.logged("out", &format!("eval_{key}")), &third(key), 1e-3, key);
    }
    let card = sandbox.read("tuned/README.md");
    assert!(card.contains(r#""dpo"]"#) && card.contains(r#"type: "loss""#) && !card.contains("perplexity"), "{card}");
    let scored = sandbox.run(&format!("eval {job} --max_steps 2")).json();
    assert_numbers_close(&[scored["logps/chosen"].as_f64().unwrap()], &third("logps/chosen"), 1e-3, "eval");
    assert!(scored["rewards/margins"].is_null() && scored["logps/accuracies"].is_number(), "{scored}");
}

#[test]
fn keys_that_do_not_go_together_are_refused() {
    let (sandbox, _) = sandbox_of("dpo");
    for (flags, cause) in [
        ("--objective sft", "set `objective: dpo`"),
        ("--objective ppo", "one of sft, distillation, dpo, grpo, kto"),
        ("--objective sft --loss_type dft", "other than cross-entropy"),
        ("--objective sft --beta 0.1", "beta is not for supervised tuning"),
        ("--beta 0", "must be above 0"),
        ("--loss_type sigmod", "sigmoid"),
        ("--loss_type sigmoid sft --loss_weights 1", "one for each of the 2 losses"),
        ("--label_smoothing 0.1", "robust or exo_pair"),
        ("--desirable_weight 2", "is for `objective: kto`"),
        ("--packing", "packing is for supervised tuning"),
        ("--response_template :", "is for supervised tuning"),
        ("--objective kto --per_device_train_batch_size 1", "raise gradient_accumulation_steps"),
    ] {
        sandbox.run(&format!("train job.json --dry_run {flags}")).failed(1, cause);
    }
}

#[test]
fn the_default_learning_rate_is_trls() {
    let (sandbox, mut expected) = sandbox_of("dpo");
    expected["keys"].as_object_mut().unwrap().remove("learning_rate");
    sandbox.write("job.json", expected["keys"].to_string());
    sandbox.run("train job.json --max_steps 1").succeeded();
    assert_eq!(sandbox.logged("out", "learning_rate"), [1e-6]);
}
