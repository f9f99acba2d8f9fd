//! Runs on several data sets: their own losses, extra saves, and online mixing.

use serde_json::{Value, json};

use crate::checkpoints::ending;
use crate::merging::write_domains;
use crate::sandbox::Sandbox;
use crate::tensors::{Tensors, assert_numbers_close};

const JOB: &str = "train job.json --training_data_path null --data_config_path data.json --save_model_dir tuned";

fn sandbox(odm: Value, names: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with_fixture("granite_moe");
    write_domains(&sandbox);
    let data_set = |name: &&str| json!({"name": name, "data_paths": [format!("{name}.jsonl")], "split": {"train": 0.8, "validation": 0.2}});
    let processor = if odm.is_null() { json!({}) } else { json!({"type": "odm", "odm": odm}) };
    let config = json!({"dataprocessor": processor, "datasets": Value::from_iter(names.iter().map(data_set))});
    sandbox.write("data.json", config.to_string());
    sandbox
}

#[test]
fn each_source_has_its_own_validation_loss_and_listed_steps_are_saved() {
    let sandbox = sandbox(Value::Null, &["low", "rows"]);
    sandbox.run(&format!("{JOB} --eval_strategy steps --eval_steps 5 --save_at_steps 1 3")).succeeded();
    let [low, rows, all] = ["eval_low_loss", "eval_rows_loss", "eval_loss"].map(|key| sandbox.logged("out", key)[0]);
    assert!(low.min(rows) < all && all < low.max(rows));
    let saved = sandbox.names("out").into_iter().filter(|name| name.starts_with("checkpoint"));
    assert_eq!(saved.collect::<Vec<_>>(), ["checkpoint-1", "checkpoint-3"]);
}

#[test]
fn ids_that_half_precision_would_merge_reach_their_own_rows() {
    let sandbox = Sandbox::with_fixture("gpt_neox");
    sandbox.write("rows.jsonl", json!({"input_ids": [2049, 257, 4095, 5]}).to_string());
    for dtype in ["float16", "bfloat16", "float32"] {
        let job = "train job.json --embedding_size_multiple_of 4096 --dump_gradients gradients.safetensors";
        sandbox.run(&format!("{job} --torch_dtype {dtype}")).succeeded();
        let gradient = &Tensors::read(&sandbox.path("gradients.safetensors")).0["gpt_neox.embed_in.weight"];
        let used = gradient.chunks(32).enumerate().filter(|(_, row)| row.iter().any(|&value| value != 0.0));
        assert_eq!(used.map(|(id, _)| id).collect::<Vec<_>>(), [257, 2049, 4095], "{dtype}");
    }
}

#[test]
fn online_weights_follow_exp3_on_the_validation_losses() {
    let sandbox = sandbox(json!({"reward_type": "validation_loss", "gamma": 0.2, "eta": "0.05"}), &["low", "rows"]);
    sandbox.run(&format!("{JOB} --eval_strategy steps --eval_steps 1 --torch_dtype float32")).succeeded();
    let losses = ["low", "rows"].map(|name| sandbox.logged("out", &format!("eval_{name}_loss")));
    let (mut weights, mut chances, mut expected) = ([1.0; 2], [0.5; 2], Vec::new());
    for (low, rows) in losses[0].iter().zip(&losses[1]) {
        weights = [0, 1].map(|arm| weights[arm] * f64::exp(0.05 * [low, rows][arm] / (2.0 * chances[arm])));
        chances = weights.map(|weight| 0.8 * weight / (weights[0] + weights[1]) + 0.1);
        expected.push(chances[0]);
    }
    assert_numbers_close(&sandbox.logged("out", "odm_low_weight"), &expected, 1e-6, "weights");
}

#[test]
fn the_entropy_rewards_are_those_of_transformers() {
    let expected = &crate::sandbox::fixture_json("granite_moe/expected.json")["uncertainty"];
    for reward in ["entropy", "entropy3_varent1", "entropy_last_token"] {
        let sandbox = sandbox(json!({"reward_type": reward}), &[]);
        sandbox.write("data/train.jsonl", sandbox.read("low.jsonl"));
        sandbox.write("data/test.jsonl", sandbox.read("rows.jsonl"));
        let mut config = sandbox.read_json("data.json");
        config["datasets"] = json!([{"name": "a", "data_paths": ["data"]}, {"name": "b", "data_paths": ["data"]}]);
        sandbox.write("data.json", config.to_string());
        sandbox.run(&format!("{JOB} --max_steps 1 --learning_rate 0")).succeeded();
        assert_numbers_close(
            &sandbox.logged("out", "odm_a_reward"),
            &[expected[reward].as_f64().unwrap()],
            1e-5,
            reward,
        );
    }
}

#[test]
fn draws_follow_the_weights_and_a_resumed_run_mixes_alike() {
    for reward in ["entropy", "train_loss", "gradnorm"] {
        let odm = json!({"reward_type": reward, "update_interval": 2, "sampling_interval": 3});
        let [whole, halves] = [(); 2].map(|()| sandbox(odm.clone(), &["low", "high", "rows"]));
        let job = format!("{JOB} --save_strategy steps --lr_scheduler_type constant");
        whole.run(&format!("{job} --max_steps 40")).succeeded();
        halves.run(&format!("{job} --max_steps 7")).succeeded();
        halves.run(&format!("{job} --max_steps 40")).succeeded();
        assert!(Tensors::read(&whole.path("tuned")) == Tensors::read(&halves.path("tuned")), "{reward}");
        assert_eq!(whole.logged("out", "odm_low_weight"), halves.logged("out", "odm_low_weight"));
    }
    let sandbox = sandbox(json!({"reward_type": "train_loss", "eta": 0}), &["low", "high"]);
    let mut config = sandbox.read_json("data.json");
    (config["datasets"][0]["sampling"], config["datasets"][1]["sampling"]) = (0.9.into(), 0.1.into());
    sandbox.write("data.json", config.to_string());
    sandbox.run(&format!("{JOB} --max_steps 100")).succeeded();
    assert_numbers_close(&sandbox.logged("out", "odm_low_examples")[99..], &[0.86 * 400.0], 0.06, "draws");
}

#[test]
fn a_lone_data_set_is_mixed_as_its_clusters() {
    let odm = json!({"auto_categorize_input_column": "input_ids", "auto_categorize_num_categories": "2"});
    let [first, second] = [(); 2].map(|()| sandbox(odm.clone(), &["both"]));
    first.run(JOB).succeeded();
    first.write(
        "framework.yaml",
        "plugins: {training: {odm: {odm: {update_interval: 1, resume_from_checkpoint: false}}}}",
    );
    second.run(JOB).succeeded();
    assert!(ending(&first) == ending(&second));
    assert_eq!(first.logged("out", "odm_auto_category_1_weight").len(), 5);
    first.run(&format!("{JOB} --acceleration_framework_config_file framework.yaml")).succeeded();
    first.run("train job.json --acceleration_framework_config_file framework.yaml").failed(1, "`dataprocessor.type`");
}

#[test]
fn online_mixing_that_cannot_work_is_refused() {
    for (odm, flags, cause) in [
        (json!({"reward_type": "entropie"}), "", "entropy"),
        (json!({"gama": 0.1}), "", "did you mean `gamma`?"),
        (json!({"sampling_interval": 0}), "", "above 0"),
        (json!({}), "--acceleration none", "training.odm.odm"),
    ] {
        sandbox(odm, &["low", "high"]).run(&format!("{JOB} {flags}")).failed(1, cause);
    }
}

#[test]
#[cfg(all(unix, feature = "mpi"))]
fn ranks_mix_as_one_process_does() {
    let [alone, together] = [(); 2].map(|()| sandbox(json!({}), &["low", "rows"]));
    alone.run(JOB).succeeded();
    together.run(&format!("{JOB} --num_processes 2 --fast_moe 2 --per_device_train_batch_size 2")).succeeded();
    for key in ["loss", "odm_low_weight", "odm_low_examples"] {
        assert_numbers_close(&together.logged("out", key), &alone.logged("out", key), 1e-4, key);
    }
}
