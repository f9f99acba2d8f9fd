//! A job's real batches decide whether it fits its memory.

use serde_json::json;

use crate::sandbox::{Ran, Sandbox};

fn rows(lengths: impl IntoIterator<Item = usize>) -> String {
    lengths
        .into_iter()
        .map(|length| format!("{}\n", json!({"input_ids": vec![1; length], "labels": vec![1; length]})))
        .collect()
}

/// A config without weights, so that a refusal about memory shows that none were looked for. Its balance loss keeps
/// micro-batches whole.
fn weightless() -> Sandbox {
    let sandbox = Sandbox::new();
    let config = json!({
        "architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "vocab_size": 128, "hidden_size": 1024,
        "intermediate_size": 2048, "num_hidden_layers": 3, "num_attention_heads": 16, "num_key_value_heads": 16,
        "num_local_experts": 4, "output_router_logits": true, "max_position_embeddings": 65536,
    });
    sandbox.write("model/config.json", config.to_string());
    sandbox
}

fn train(sandbox: &Sandbox, flags: &str) -> Ran {
    sandbox.run(&format!(
        "train --model_name_or_path model --training_data_path rows.jsonl --output_dir out --memory_limit_gib 3 \
         --per_device_train_batch_size 16 --train_sampling_strategy sequential {flags}"
    ))
}

/// The `max_seq_length` that a refusal proposes.
fn proposed_length(ran: &Ran) -> &str {
    ran.stderr.split_once("`max_seq_length: ").expect(&ran.stderr).1.split_once('`').unwrap().0
}

#[test]
fn a_job_is_refused_only_if_a_batch_that_it_really_takes_does_not_fit() {
    let sandbox = weightless();
    let spread_out = (0..64).map(|row| if row % 16 == 0 { 4000 } else { 10 });
    sandbox.write("rows.jsonl", rows(spread_out));
    assert!(train(&sandbox, "--dry_run").succeeded().contains("passes of up to 4150 tokens"));

    sandbox.write("rows.jsonl", rows([10; 48]) + &rows([4000; 16]));
    let refused = train(&sandbox, "");
    refused.failed(1, "passes of up to 64000 tokens");
    refused.failed(1, "lower per_device_train_batch_size");
    for remedy in ["--max_steps 3", &format!("--max_seq_length {}", proposed_length(&refused))] {
        train(&sandbox, &format!("--dry_run {remedy}")).succeeded();
    }
}

#[test]
fn an_example_that_cannot_fit_alone_is_refused_with_a_length_that_does() {
    let sandbox = weightless();
    sandbox.write("rows.jsonl", rows([10, 60_000]));
    let refused = train(&sandbox, "--max_seq_length 65536");
    refused.failed(1, "the longest has 60000");
    assert!(!refused.stderr.contains("per_device_train_batch_size"), "{}", refused.stderr);
    train(&sandbox, &format!("--dry_run --max_seq_length {}", proposed_length(&refused))).succeeded();
}

#[test]
fn validation_batches_are_checked_too() {
    let sandbox = weightless();
    sandbox.write("rows.jsonl", rows([10; 16]));
    sandbox.write("held.jsonl", rows([4000; 16]));
    let padded = "--validation_data_path held.jsonl --padding_free false --per_device_eval_batch_size";
    train(&sandbox, &format!("{padded} 16")).failed(1, "lower per_device_eval_batch_size");
    train(&sandbox, &format!("{padded} 16 --dry_run")).failed(1, "the validation data `validation` does not fit");
    train(&sandbox, &format!("{padded} 1 --dry_run")).succeeded();
    let eval = format!("eval --model_name_or_path model --memory_limit_gib 3 {padded} 16");
    sandbox.run(&eval).failed(1, "lower per_device_eval_batch_size");
}

#[test]
fn a_streamed_batch_that_cannot_fit_stops_the_run_with_a_checkpoint() {
    let sandbox = Sandbox::with_fixture("mixtral_balanced");
    sandbox.write("rows.jsonl", rows([2; 4096]) + &rows([40; 4096]));
    sandbox.write("data.yaml", "dataprocessor: {streaming: true}\ndatasets: [{name: rows, data_paths: [rows.jsonl]}]");
    let stopped = sandbox.run(
        "train job.json --training_data_path null --data_config_path data.yaml --max_steps 2 --memory_limit_gib 0.4 \
         --per_device_train_batch_size 4096 --gradient_accumulation_steps 1",
    );
    stopped.failed(1, "a batch of 163840 tokens");
    assert!(sandbox.path("out/checkpoint-1").exists());
}

#[test]
fn pythia_is_planned_in_float32_on_a_gpu() {
    let resident = |model_type: &str, architecture: &str, device: &str| {
        let sandbox = Sandbox::new();
        let config = json!({
            "architectures": [architecture], "model_type": model_type, "vocab_size": 128, "hidden_size": 2048,
            "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 16,
        });
        sandbox.write("model/config.json", config.to_string());
        sandbox.write("rows.jsonl", rows([10]));
        let job = "train --model_name_or_path model --training_data_path rows.jsonl --dry_run --memory_limit_gib 80";
        let ran = sandbox.run(&format!("{job} --device {device}"));
        ran.number_after("allowed, ")
    };
    assert_eq!(["cpu", "cuda"].map(|device| resident("gpt_neox", "GPTNeoXForCausalLM", device)), [12.0, 12.0]);
    assert_eq!(["cpu", "cuda"].map(|device| resident("llama", "LlamaForCausalLM", device)), [16.0, 8.0]);
}
