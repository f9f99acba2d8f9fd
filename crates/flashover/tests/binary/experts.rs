//! Whole studies.

use serde_json::Value;

use crate::merging::write_domains;
use crate::sandbox::Sandbox;

const PLAN: &str = "
output_dir: study
job: {model_name_or_path: model, learning_rate: '1e-2', per_device_train_batch_size: 4, max_steps: 12}
domains:
  - {name: low, data_paths: [low.jsonl]}
  - {name: 2024, data_paths: [high.jsonl], validation_paths: [high.jsonl]}
general: {data_paths: [rows.jsonl]}
baselines: true
variations:
  - {name: top, trainable_layers: 1, mix: 0.75, mix_by: tokens, max_examples: 20}
";

fn sandbox(plan: &str) -> Sandbox {
    let sandbox = Sandbox::with_fixture("gpt_neox");
    write_domains(&sandbox);
    sandbox.write("plan.yaml", plan);
    sandbox
}

fn results(sandbox: &Sandbox) -> Vec<Value> {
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
        sandbox.run("eval --model_name_or_path study/top/average/model --validation_data_path high.jsonl").json();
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
        ("[rows.jsonl]", "[absent.jsonl]", "absent.jsonl"),
        ("[low.jsonl]", "[low.jsonl], split: {train: 1}", "holds nothing out"),
    ] {
        let sandbox = sandbox(&PLAN.replace(from, to));
        sandbox.run("experts plan.yaml").failed(1, cause);
        assert!(!sandbox.path("study/top").exists(), "{cause}");
    }
    let sandbox = sandbox(&PLAN.replace("[low.jsonl]", "[rows.jsonl]").replace("mix_by: tokens", "max_seq_length: 6"));
    sandbox.run("experts plan.yaml").failed(1, "would train on held-out");
}
