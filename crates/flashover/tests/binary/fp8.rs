//! The FP8 plugin, which on the CPU runs its plain version.

use flashover_backend::check::Finding;
use serde_json::json;

use crate::encoded;
use crate::preferences::sandbox_of;
use crate::sandbox::{Sandbox, fixture, fixture_json};
use crate::tensors::{Tensors, assert_numbers_close, edit_weights};

const DUMPING: &str = "train job.json --max_steps 1 --dump_gradients gradients.safetensors";

fn joined(tensors: Tensors) -> Vec<f32> {
    tensors.0.into_values().flatten().collect()
}

fn gradients(sandbox: &Sandbox, flags: &str) -> Vec<f32> {
    sandbox.run(&format!("{DUMPING} --overwrite_output_dir {flags}")).succeeded();
    joined(Tensors::read(&sandbox.path("gradients.safetensors")))
}

fn distance(ours: &[f32], theirs: &[f32]) -> f64 {
    Finding::of_values("gradients", ours, theirs, 0.0).error
}

#[test]
fn gradients_are_as_near_the_exact_ones_as_four_bits_allow() {
    let (sandbox, exact) =
        (Sandbox::with_fixture("granite"), joined(Tensors::read(&fixture("granite/gradients.safetensors"))));
    assert!(distance(&gradients(&sandbox, "--fp8 false"), &exact) < 1e-4);
    let (error, of_bf16) =
        (distance(&gradients(&sandbox, "--fp8"), &exact), fixture_json("bf16_errors.json")["granite"].as_f64());
    assert!((1.0..16.0).contains(&(error / of_bf16.unwrap())), "{error}");
}

#[test]
fn without_outliers_the_split_of_a_step_hardly_matters() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let apart = distance(&gradients(&sandbox, "--fp8 --token_budget 5"), &gradients(&sandbox, "--fp8"));
    assert!(apart < 0.01, "{apart}");
}

#[test]
fn the_plan_takes_larger_passes_and_counts_what_trained_experts_keep() {
    let sandbox = Sandbox::new();
    sandbox.write("model/config.json", fixture_json("../benchmark_speeds.json")["granite-3b"]["config"].to_string());
    sandbox.write("rows.jsonl", format!("{}\n", json!({"input_ids": vec![5; 4096]})).repeat(8));
    let plan = |flags: &str| {
        let job = "train --model_name_or_path model --training_data_path rows.jsonl --per_device_train_batch_size 8";
        let ran = sandbox.run(&format!("{job} --dry_run --device cuda --memory_limit_gib 79 {flags}"));
        ["needs about ", "passes of up to "].map(|phrase| ran.number_after(phrase))
    };
    // An H100's driver reported 70.3 GiB.
    let [gib, tokens] = plan("--fp8");
    assert!((70.3..75.0).contains(&gib) && tokens == 32768.0 && plan("")[1] < tokens, "{gib}, {tokens}");
    let extra = |flags: &str| {
        let [with, without] = [true, false].map(|fp8| plan(&format!("--token_budget 16384 --fp8 {fp8} {flags}"))[0]);
        with - without
    };
    assert!(extra("") > 3.0);
    assert!(extra("--peft_method lora") < 0.3);
}

#[test]
fn its_checkpoints_resume_without_it() {
    let sandbox = Sandbox::with_fixture("mixtral");
    sandbox.run("train job.json --fp8 --fast_moe 1 --max_steps 2 --save_strategy steps --save_steps 1").succeeded();
    let ran = sandbox.run("train job.json --max_steps 2 --resume_from_checkpoint out/checkpoint-1 --output_dir again");
    ran.succeeded();
    assert_eq!(sandbox.logged("again", "loss")[0], sandbox.logged("out", "loss")[0]);
}

#[test]
fn the_card_tells_of_it_and_evaluations_score_without_it() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.write_first_rows("first.jsonl", 4);
    sandbox.write("fp8.yaml", "plugins: {training: {precision: {fp8: {}}}}");
    for (flags, folder) in [("--fp8", "tuned"), ("--acceleration_framework_config_file fp8.yaml", "of_file")] {
        let job = "train job.json --max_steps 1 --validation_data_path first.jsonl";
        sandbox.run(&format!("{job} {flags} --output_dir {folder}")).succeeded();
        assert!(sandbox.read(&format!("{folder}/README.md")).contains("| fp8 | true |"), "{folder}");
    }
    let [plain, of_file, asked] = ["", "--acceleration_framework_config_file fp8.yaml", "--fp8"].map(|flags| {
        let scoring = format!("eval --model_name_or_path tuned --validation_data_path first.jsonl {flags}");
        sandbox.run(&scoring).json()["eval_loss"].as_f64().unwrap()
    });
    assert!(plain == of_file && plain != asked, "{plain}, {of_file}, {asked}");
    assert_numbers_close(&sandbox.logged("tuned", "eval_loss"), &[plain], 1e-6, "the run's own evaluation");
}

#[test]
fn it_is_refused_where_it_would_not_act_or_would_do_harm() {
    Sandbox::with_fixture("gpt_neox").run("train job.json --fp8").failed(1, "needs float32");
    Sandbox::with_fixture("llama").run("train job.json --fp8 --acceleration none").failed(1, "changes the result");
    sandbox_of("rollouts/dapo").0.run("train job.json --fp8").failed(1, "samples without FP8");
    ["mxfp4", "fp8"].map(encoded::sandbox).iter().for_each(|sandbox| {
        sandbox.run("train job.json --fp8").failed(1, "would undo small updates");
    });
    let plain = "train job.json --fp8 --acceleration listed --dry_run --device cuda --memory_limit_gib 8";
    let sandbox = Sandbox::with_fixture("mixtral");
    sandbox
        .run("train job.json --fp8 --peft_method lora --target_parameters experts.down_proj --lora_dropout 0")
        .failed(1, "nothing in this job would use FP8");
    let with_width = |width: usize| {
        let mut config = fixture_json("mixtral/model/config.json");
        config["intermediate_size"] = width.into();
        sandbox.write("shape/config.json", config.to_string());
        sandbox.run(&format!("{plain} --model_name_or_path shape"))
    };
    with_width(32).failed(1, "turn on the plugin scattermoe");
    with_width(40).failed(1, "needs multiples of 16");
}

#[test]
fn attention_and_adapted_experts_are_not_rounded() {
    // The shared experts are rounded, so they are silenced.
    let sandbox = Sandbox::with_fixture("qwen2_moe");
    sandbox.write_first_rows("first.jsonl", 4);
    edit_weights(&sandbox.path("model/model.safetensors"), |name, values| {
        if name.contains("shared_expert.down_proj") {
            values.fill(0.0);
        }
    });
    let [exact, rounded] = ["false", "true"].map(|fp8| {
        let adapter = "--peft_method lora --target_parameters experts.gate_up_proj experts.down_proj --lora_dropout 0";
        let steps = "--training_data_path first.jsonl --learning_rate 1e-4 --max_steps 12";
        sandbox.run(&format!("train job.json {adapter} {steps} --fp8 {fp8} --output_dir with_{fp8}")).succeeded();
        sandbox.logged(&format!("with_{fp8}"), "loss")
    });
    assert!(exact[11] < exact[0], "{exact:?}");
    assert_numbers_close(&rounded, &exact, 1e-6, "the losses");
}

#[test]
fn a_named_reference_rounds_as_the_model_does() {
    let (sandbox, _) = sandbox_of("dpo");
    sandbox.run("train job.json --fp8 --max_steps 1 --ref_model_name_or_path model").succeeded();
    assert_numbers_close(&sandbox.logged("out", "loss"), &[2f64.ln()], 1e-5, "the first loss");
}
