//! What a run does between its steps, and what it does in place of them.

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, fixture_json};
use crate::tensors::{Tensors, assert_numbers_close};

#[test]
fn an_epochs_last_partial_step_is_taken_and_scheduled() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.write_first_rows("rows.jsonl", 5);
    let batches = "--per_device_train_batch_size 1 --gradient_accumulation_steps 4";
    let schedule = "--max_steps -1 --num_train_epochs 2 --warmup_steps 0 --learning_rate 4e-3";
    sandbox.run(&format!("train job.json {batches} {schedule}")).succeeded();
    assert_numbers_close(&sandbox.logged("out", "learning_rate"), &[4e-3, 3e-3, 2e-3, 1e-3], 1e-12, "rates");
    assert_eq!(sandbox.logged("out", "epoch"), [0.8, 1.0, 1.8, 2.0, 2.0]);
    let tokens = sandbox.logged("out", "num_tokens");
    assert_eq!((tokens[2], tokens[3]), (tokens[0] + tokens[1], 2.0 * tokens[1]));
}

#[test]
fn a_log_entry_averages_the_steps_since_the_last() {
    let sandbox = Sandbox::with_fixture("mixtral");
    let ran = sandbox.run("train job.json --logging_steps 2");
    ran.succeeded();
    let steps = fixture_json("mixtral/expected.json")["steps"].take();
    let mean = |range: std::ops::Range<usize>| {
        range.clone().map(|step| steps[step]["loss"].as_f64().unwrap()).sum::<f64>() / range.len() as f64
    };
    assert_numbers_close(&sandbox.logged("out", "loss"), &[mean(0..2), mean(2..4)], 1e-4, "loss");
    assert_numbers_close(&sandbox.logged("out", "train_loss"), &[mean(0..5)], 1e-4, "train_loss");
    for key in ["tokens_per_second", "peak_memory_gib", "train_runtime", "train_samples_per_second"] {
        assert!(sandbox.logged("out", key)[0] > 0.0, "{key}");
    }
    assert!(sandbox.logged("out", "expert_imbalance")[1] > 1.0);
    assert_eq!(sandbox.read_json("out/trainer_state.json")["global_step"], 5);
    assert_eq!(ran.stderr.lines().filter(|line| line.starts_with("{'loss': ")).count(), 2);
    assert!(["Loss", "Expert load"].iter().all(|title| sandbox.read("out/training.svg").contains(title)));
}

#[test]
fn a_summed_loss_is_the_mean_times_the_targets() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.run("train job.json --enable_reduce_loss_sum --max_steps 1").succeeded();
    let first = fixture_json("llama/expected.json")["steps"][0].take();
    for key in ["loss", "grad_norm"] {
        let expected = first[key].as_f64().unwrap() * first["targets"].as_f64().unwrap();
        assert_numbers_close(&sandbox.logged("out", key), &[expected], 1e-4, key);
    }
}

#[test]
fn early_stopping_ends_with_the_best_checkpoint() {
    let sandbox = Sandbox::with_fixture("llama");
    // The rows are random, so learning four of them by heart soon hurts the others.
    sandbox.write("held_out.jsonl", sandbox.read("rows.jsonl").split_inclusive('\n').skip(4).collect::<String>());
    sandbox.write_first_rows("rows.jsonl", 4);
    let job = "train job.json --validation_data_path held_out.jsonl --max_steps 200 --learning_rate 2e-2 \
               --eval_strategy steps --eval_steps 2 --save_strategy steps --save_steps 2 --save_total_limit 1 \
               --early_stopping_patience 3 --load_best_model_at_end --eval_on_start --save_model_dir tuned";
    sandbox.run(job).succeeded();

    let (losses, state) = (sandbox.logged("out", "eval_loss"), sandbox.read_json("out/trainer_state.json"));
    let (last, best) = (state["global_step"].as_u64().unwrap(), state["best_global_step"].as_u64().unwrap());
    assert_eq!((last, losses.len() as u64), (best + 6, last / 2 + 1), "{losses:?}");
    assert_eq!(state["best_metric"], losses.iter().copied().fold(f64::INFINITY, f64::min));
    assert_eq!(sandbox.names("out").iter().filter(|name| name.starts_with("checkpoint-")).count(), 2);
    assert_eq!(Tensors::read(&sandbox.path("tuned")), Tensors::read(&sandbox.path(&format!("out/checkpoint-{best}"))));
    assert_eq!(sandbox.read("out/training_logs.jsonl").matches("validation_loss").count(), losses.len());

    sandbox.run(job).succeeded();
    assert_eq!(sandbox.read_json("out/trainer_state.json")["global_step"], last);
}

#[test]
fn a_dry_run_needs_no_weights_and_writes_nothing() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    std::fs::remove_file(sandbox.path("model/model.safetensors")).unwrap();
    let ran = sandbox.run("train job.json --dry_run");
    for part in ["scattermoe", "20 examples", "Steps: 5", "GiB", "⟦"] {
        assert!(ran.succeeded().contains(part), "{part} is not in: {}", ran.stdout);
    }
    assert!(!sandbox.path("out").exists());
}

#[test]
fn the_jobs_file_may_follow_a_switch_or_a_list_and_patterns_add_up() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let frozen = |flags: &str| {
        let ran = sandbox.run(&format!("train {flags}"));
        assert!(ran.succeeded().contains("Steps: 5"));
        ran.stderr
            .lines()
            .find_map(|line| line.split_once(" million parameters train")?.0.rsplit(' ').next())
            .map(String::from)
    };
    let both = frozen("--dry_run --frozen_parameters experts embed_tokens job.json");
    assert_ne!(frozen("--frozen_parameters embed_tokens --dry_run job.json"), both);
    assert_eq!(frozen("job.json --dry_run --frozen_parameters experts --frozen_parameters embed_tokens"), both);
    let misspelt = sandbox.run("train job.json --dry_run --frozen_parameters (routr|embed_tokens)");
    misspelt.failed(1, "`routr` matches no tensor; did you mean `router`?");
}

#[test]
fn a_dry_run_refuses_what_training_would_and_leaves_no_folder() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.copy_fixture("mixtral/model", "other");
    sandbox.write("logs/training_logs.jsonl", sandbox.read("job.json"));
    for (flags, cause) in [
        ("job.json --save_model_dir model", "the folder of the model being tuned"),
        ("job.json --save_model_dir other", "save_model_dir other holds a model's files"),
        ("job.json --output_dir job.json/out", "cannot write in output_dir"),
        ("job.json --save_model_dir job.json", "cannot write in save_model_dir"),
        ("job.json --dump_gradients logs", "is a folder"),
        ("job.json --save_at_steps 99", "the run ends at step 5"),
        ("job.json --save_model_dir out/checkpoint-2", "checkpoints could replace"),
        ("logs/training_logs.jsonl --output_dir logs", "is an input (the job)"),
    ] {
        for dry_run in [true, false] {
            sandbox.run(&format!("train {flags} --dry_run {dry_run}")).failed(1, cause);
            assert!(!sandbox.path("out").exists(), "{flags}");
        }
    }
}

#[test]
fn memory_is_fitted_to_the_limit_and_a_job_that_cannot_fit_says_what_would_help() {
    let sandbox = Sandbox::new();
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128, "hidden_size": 1024,
        "intermediate_size": 4096, "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 16,
    });
    sandbox.write("model/config.json", config.to_string());
    sandbox.write("rows.jsonl", format!("{}\n", json!({"input_ids": vec![1; 500], "labels": vec![1; 500]})).repeat(8));
    let run =
        |flags: &str| sandbox.run(&format!("train --model_name_or_path model --training_data_path rows.jsonl {flags}"));
    let plan = |flags: &str| {
        let ran = run(&format!("--dry_run {flags}"));
        (ran.number_after("needs about "), ran.number_after("passes of up to "), ran.number_after("tokens and "))
    };
    let (roomy, tight, tighter) =
        (plan("--memory_limit_gib 30"), plan("--memory_limit_gib 6"), plan("--memory_limit_gib 4.7"));
    assert!(roomy.1 == 2048.0 && roomy.2 == 0.0, "{roomy:?}");
    assert!(tight.0 <= 6.0 && (512.0..2048.0).contains(&tight.1) && tight.2 == 0.0, "{tight:?}");
    assert!(tighter.0 <= 4.7 && (1.0..16.0).contains(&tighter.2), "{tighter:?}");
    assert_eq!(plan("--memory_limit_gib 30 --gradient_checkpointing true").2, 16.0);

    run("--memory_limit_gib 2").failed(1, "trainable_layers");
    run("--memory_limit_gib 4.7 --gradient_checkpointing false").failed(1, "set gradient_checkpointing to true");
    run("--memory_limit_gib 4.7 --padding_free false").failed(1, "lower per_device_train_batch_size");
}

#[test]
fn processed_data_trains_as_the_original_does() {
    let sandbox = crate::cli::sandbox();
    sandbox.run("train job.yaml --do_dataprocessing_only --output_dir data").succeeded();
    assert_eq!(sandbox.names("data"), [".complete", "train_dataset"]);
    sandbox.run("train job.yaml").succeeded();
    let pretokenized = "--training_data_path data/train_dataset --dataset_text_field null --response_template null";
    sandbox.run(&format!("train job.yaml {pretokenized} --output_dir again")).succeeded();
    assert_eq!(sandbox.logged("again", "loss"), sandbox.logged("out", "loss"));
}

#[test]
fn embeddings_grow_only_when_new_tokens_need_rows() {
    let sandbox = crate::cli::sandbox();
    let rows_after = |flags: &str| {
        sandbox.run(&format!("train job.yaml --save_strategy no --save_model_dir tuned {flags}")).succeeded();
        let config: Value = sandbox.read_json("tuned/config.json");
        let tensors = Tensors::read(&sandbox.path("tuned")).0;
        assert!(!tensors.contains_key("lm_head.weight"));
        let rows = tensors["model.embed_tokens.weight"].len() as u64 / config["hidden_size"].as_u64().unwrap();
        assert_eq!(config["vocab_size"], rows);
        rows
    };
    assert_eq!(rows_after("--add_special_tokens <a> <b>"), 67);
    assert!(sandbox.read("tuned/tokenizer.json").contains("<b>"));
    let many: Vec<_> = (0..60).map(|number| format!("<{number}>")).collect();
    assert_eq!(rows_after(&format!("--add_special_tokens {}", many.join(" "))), 76);
    assert_eq!(rows_after("--embedding_size_multiple_of 16"), 80);
}
