//! Whole studies.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::merging::write_domains;
use crate::sandbox::Sandbox;
use crate::tensors::assert_numbers_close;

const PLAN: &str = "
output_dir: study
job: {model_name_or_path: model, learning_rate: '1e-2', per_device_train_batch_size: 4, max_steps: 12}
domains:
  - {name: low, data_paths: [low.jsonl]}
  - {name: 2024, data_paths: [high.jsonl], validation_paths: [held.jsonl]}
general: {data_paths: [rows.jsonl]}
baselines: true
variations:
  - {name: top, trainable_layers: 1, mix: 0.75, mix_by: tokens, max_examples: 20}
";

pub fn sandbox(plan: &str) -> Sandbox {
    let sandbox = Sandbox::with_fixture("gpt_neox");
    write_domains(&sandbox);
    let high = sandbox.read("high.jsonl");
    let rows: Vec<_> = high.split_inclusive('\n').collect();
    sandbox.write("high.jsonl", rows[..32].concat());
    sandbox.write("held.jsonl", rows[32..].concat());
    sandbox.write("plan.yaml", plan);
    sandbox
}

pub fn results(sandbox: &Sandbox) -> Vec<Value> {
    sandbox.read_json("study/results.json")["models"].as_array().unwrap().clone()
}

fn tokens_of(sandbox: &Sandbox, run: &str) -> u64 {
    sandbox.read_json(&format!("study/top/{run}/run/trainer_state.json"))["num_input_tokens_seen"].as_u64().unwrap()
}

#[test]
fn a_study_trains_merges_and_scores_and_a_rerun_trains_nothing() {
    let sandbox = sandbox(&format!("\u{feff}{}", PLAN.replace('\n', "\r\n")));
    let table = sandbox.run("experts plan.yaml").succeeded().to_owned();
    let models = results(&sandbox);
    let names: Vec<_> = models.iter().map(|row| row["model"].as_str().unwrap()).collect();
    assert_eq!(names, ["base", "top/low", "top/2024", "top/average", "top/cbtm", "top/all_layers", "top/same_layers"]);
    let loss = |row: usize, domain: &str| models[row]["domains"][domain]["loss"].as_f64().unwrap();
    assert!(
        loss(1, "low") < loss(0, "low").min(loss(2, "low")) && loss(2, "2024") < loss(0, "2024").min(loss(1, "2024"))
    );
    let alone =
        sandbox.run("eval --model_name_or_path study/top/average/model --validation_data_path held.jsonl").json();
    assert_eq!(alone["eval_loss"], loss(3, "2024"));
    for baseline in ["all_layers", "same_layers"] {
        assert_eq!(tokens_of(&sandbox, baseline), tokens_of(&sandbox, "low") + tokens_of(&sandbox, "2024"));
    }
    assert!(table == sandbox.read("study/results.md") && !table.contains("(!)"));
    assert!(sandbox.read("study/results.svg").contains(&format!("{:.2}", loss(4, "low").exp())));
    assert!(sandbox.read("study/top/cbtm/model/README.md").contains("config: \"2024\""));

    let again = sandbox.run("experts plan.yaml");
    assert!(again.succeeded() == table && again.stderr.matches("skipping study/top/").count() == 4);
    sandbox.write("plan.yaml", PLAN.replace("max_examples: 20", "max_examples: 21"));
    sandbox.run("experts plan.yaml").failed(1, "was trained with another `data`");
}

#[test]
fn a_study_goes_on_past_a_failure_and_flags_an_expert_that_got_worse() {
    let plan = PLAN
        .replace("baselines: true", "merges: [average]")
        .replace("{name: top,", "{name: top, memory_limit_gib: 0.01,");
    let sandbox = sandbox(&format!("{plan}  - {{name: wild, learning_rate: 20}}"));
    let ran = sandbox.run("experts plan.yaml");
    assert!(ran.status == Some(203) && ran.stderr.contains("no result for top/low, top/2024, top/average"), "{ran:?}");
    assert!(
        ran.stdout.contains("(!) wild/low is worse than the base") && results(&sandbox)[4]["worse_than_base"] == true
    );
    assert!(sandbox.read("study/top/low/error.log").contains("does not fit"));

    sandbox.write("plan.yaml", sandbox.read("plan.yaml").replace("memory_limit_gib: 0.01,", ""));
    let again = sandbox.run("experts plan.yaml");
    assert!(!again.succeeded().contains("none") && again.stderr.matches("skipping study/wild/").count() == 2);
}

#[test]
fn adapters_are_scored_and_merged_beside_whole_models() {
    let plan = PLAN.replace("max_steps: 12", "max_steps: 12, peft_method: lora, r: 4, target_modules: all-linear");
    let plan = plan.replace("trainable_layers: 1", "layers_to_transform: [1]");
    let sandbox = sandbox(&format!("{plan}  - {{name: full, peft_method: none, num_train_epochs: 1}}"));
    let table = sandbox.run("experts plan.yaml").succeeded().to_owned();
    let models = results(&sandbox);
    let loss = |row: usize| models[row]["domains"]["2024"]["loss"].as_f64().unwrap();
    assert!(models.len() == 12 && loss(2) < loss(0) && loss(3) != loss(0), "{table}");
    let alone = |model: &str| {
        let eval = format!("eval --model_name_or_path study/top/{model} --validation_data_path held.jsonl");
        sandbox.run(&eval).json()["eval_loss"].as_f64().unwrap()
    };
    assert_eq!([alone("2024/model"), alone("average/model")], [loss(2), loss(3)]);
    assert_numbers_close(&[alone("2024/merged")], &[loss(2)], 1e-2, "the merged adapter");
    assert!(sandbox.path("study/top/low/model/adapter_config.json").exists());
    assert!(sandbox.path("study/full/low/model/config.json").exists());
    // The variation's epoch takes the place of the job's 12 steps.
    assert_eq!(sandbox.read_json("study/full/2024/run/trainer_state.json")["global_step"], 8);

    let again = sandbox.run("experts plan.yaml");
    assert!(again.succeeded() == table && again.stderr.matches("skipping study/").count() == 7);
}

#[test]
fn a_domain_that_is_scored_on_its_training_file_says_so() {
    let sandbox = sandbox(&PLAN.replace("[held.jsonl]", "[high.jsonl]").replace("baselines: true", "merges: []"));
    let (ran, note) = (sandbox.run("experts plan.yaml"), "The scores on 2024 are not held-out ones");
    assert!(ran.succeeded().contains(note) && sandbox.read("study/top/low/model/README.md").contains(note));
    assert_eq!(sandbox.read_json("study/results.json")["not_held_out"], json!(["2024"]));
    assert!(sandbox.read("study/results.svg").contains("2024 (trained on)"));
}

#[test]
fn domains_are_discovered_in_an_unlabelled_corpus() {
    let head = PLAN.split("domains:").next().unwrap();
    let sandbox = sandbox(&format!("{head}corpus: {{data_paths: [both.jsonl]}}\nclusters: 2\n"));
    sandbox.run("experts plan.yaml").succeeded();
    for cluster in 0..2 {
        let rows = sandbox.read(&format!("study/data/cluster_{cluster}.training.jsonl"));
        let is_low = |row: &str| serde_json::from_str::<Value>(row).unwrap()["input_ids"][0].as_u64() < Some(45);
        assert!(rows.lines().all(is_low) || !rows.lines().any(is_low), "{rows}");
    }
    assert_eq!(results(&sandbox).len(), 5);
}

#[test]
fn mistakes_in_a_plan_are_refused_before_any_training() {
    for (from, to, cause) in [
        ("baselines", "baseline", "did you mean `baselines`?"),
        ("name: low", "name: ../low", "cannot name a folder"),
        ("name: 2024", "name: LOW", "two domains"),
        ("trainable_layers", "trainable_layer", "did you mean `trainable_layers`?"),
        ("mix_by: tokens", "model_name_or_path: other", "one base model"),
        ("general: {data_paths: [rows.jsonl]}", "", "needs `general`"),
        ("max_steps: 12", "output_dir: elsewhere", "sets that itself"),
        ("max_steps: 12", "save_final_model: false", "sets that itself"),
        ("[rows.jsonl]", "[study/data/top.jsonl]", "would write"),
        ("[rows.jsonl]", "['study/data/*.jsonl']", "would write"),
        ("[low.jsonl]", "[low.jsonl, held.jsonl]", "would not be a held-out one"),
        ("[rows.jsonl]", "[absent.jsonl]", "absent.jsonl"),
        ("[low.jsonl]", "[low.jsonl], split: {train: 1}", "holds nothing out"),
    ] {
        let sandbox = sandbox(&PLAN.replace(from, to));
        sandbox.run("experts plan.yaml").failed(1, cause);
        assert!(!sandbox.path("study/top").exists(), "{cause}");
    }
}

#[test]
fn every_variation_holds_out_the_same_rows_whichever_it_leaves_out() {
    let plan = "
output_dir: study
job: {model_name_or_path: model, num_train_epochs: 1, max_skipped_rows: 0.9}
domains: [{name: own, data_paths: [own.jsonl], split: {train: 0.5, validation: 0.5}}]
baselines: true
merges: []
variations: [{name: whole}, {name: short, max_seq_length: 4}]
";
    let sandbox = sandbox(plan);
    // A row is known by its first id. Cut to four tokens, every third has no target.
    let row = |id: i32| {
        let early = if id % 3 == 0 { -100 } else { 5 };
        format!("{}\n", json!({"input_ids": [id, 5, 5, 5, 6, 7], "labels": [-100, early, early, early, 6, 7]}))
    };
    sandbox.write("own.jsonl", (10..40).map(row).collect::<String>());
    sandbox.run("experts plan.yaml").succeeded();
    let [whole, short] = ["whole", "short"].map(|name| {
        let first_id = |row: &str| serde_json::from_str::<Value>(row).unwrap()["input_ids"][0].as_u64().unwrap();
        sandbox.read(&format!("study/data/{name}.jsonl")).lines().map(first_id).collect::<BTreeSet<_>>()
    });
    assert!(whole.len() == 15 && short.len() < 15 && short.is_subset(&whole), "{whole:?} {short:?}");
}
