//! What a saved model says of how it was made: its card and its job.

use serde_json::json;

use crate::checkpoints::append;
use crate::reruns::{JOB, SAVING};
use crate::sandbox::{Ran, Sandbox};
use crate::tensors::Tensors;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.write("held_out.jsonl", sandbox.read("rows.jsonl").split_inclusive('\n').skip(16).collect::<String>());
    sandbox.write_first_rows("rows.jsonl", 16);
    sandbox
}

#[track_caller]
pub fn assert_card(sandbox: &Sandbox, file: &str, has: &[&str], lacks: &[&str]) {
    let card = sandbox.read(file);
    has.iter().for_each(|part| assert!(card.contains(part), "`{part}` is not in {card}"));
    lacks.iter().for_each(|part| assert!(!card.contains(part), "`{part}` is in {card}"));
}

#[test]
fn a_key_changed_midway_is_told_with_its_steps() {
    let (sandbox, job) = (sandbox(), format!("{JOB} {SAVING}"));
    sandbox.run(&job).succeeded();
    sandbox.run(&format!("{job} --max_steps 6 --learning_rate 0.001")).succeeded();
    let rows = ["| learning_rate | 0.003 in steps 1 to 4, 0.001 in steps 5 to 6 |", "| Steps | 6 of 6 |"];
    assert_card(&sandbox, "tuned/README.md", &rows, &["num_train_epochs"]);
    assert!(!sandbox.path("out/replaced-model-1").exists());

    append(&sandbox, "tuned/README.md", "My notes.");
    let edited = sandbox.read("tuned/README.md");
    sandbox.run(&format!("{job} --max_steps 8 --learning_rate 0.001")).succeeded();
    assert_eq!(sandbox.read("tuned/README.md"), edited);
    assert_card(&sandbox, "tuned/README.flashover.md", &["0.001 in steps 5 to 8 |"], &[]);
}

#[test]
fn the_card_scores_the_weights_as_they_were_saved() {
    let sandbox = sandbox();
    let scoring = "--validation_data_path held_out.jsonl";
    sandbox.run(&format!("{JOB} {SAVING} {scoring} --eval_strategy steps --learning_rate 1e-4")).succeeded();
    for (folder, entry) in [("out/checkpoint-2", 1), ("tuned", 3)] {
        let loss = sandbox.run(&format!("eval --model_name_or_path {folder} {scoring}")).json()["eval_loss"].take();
        let loss = loss.as_f64().unwrap();
        assert!((sandbox.logged("out", "eval_loss")[entry] - loss).abs() < 1e-6);
        assert_card(&sandbox, &format!("{folder}/README.md"), &[&format!("| {loss:.4} |"), "Held-out data"], &[]);
    }
}

#[test]
fn an_adapters_card_has_its_own_settings_and_a_merge_keeps_them() {
    let sandbox = sandbox();
    sandbox.run("train job.json --peft_method lora --r 2 --lora_alpha 3 --output_dir first").succeeded();
    let flags = "--model_name_or_path first --validation_data_path held_out.jsonl";
    sandbox.run(&format!("{JOB} {flags}")).succeeded();
    let loss = format!("| {:.4} |", sandbox.logged("out", "eval_loss")[0]);
    let rows = ["| r | 2 |", "| lora_alpha | 3", "| rows.jsonl | training |", "| learning_rate | 0.003 |", &loss];
    assert_card(&sandbox, "tuned/README.md", &rows, &[]);
    append(&sandbox, "tuned/README.md", "My notes.");
    sandbox.run("merge --adapter tuned --output_dir merged").succeeded();
    assert_card(&sandbox, "merged/README.md", &rows, &["peft\""]);
    assert_eq!(sandbox.read("merged/flashover_job.json"), sandbox.read("tuned/flashover_job.json"));
}

#[test]
fn the_card_names_no_folder_or_filter_value() {
    let sandbox = sandbox();
    let tagged = |row: &str| row.replacen('{', "{\"author\": \"ann@example.com\", ", 1);
    sandbox.write(
        "clients/acme/rows.jsonl",
        sandbox.read("rows.jsonl").split_inclusive('\n').map(tagged).collect::<String>(),
    );
    let sets = json!([{"name": "mail", "data_paths": ["clients/acme/rows.jsonl"], "where": {"author": "ann@example.com"}},
                      {"name": "all", "data_paths": [sandbox.path("clients/acme")]}]);
    sandbox.write("data.json", json!({"datasets": sets}).to_string());
    let flags = format!(
        "--training_data_path null --data_config_path data.json --model_name_or_path {}",
        sandbox.path("model").display()
    );
    sandbox.run(&format!("{JOB} {flags}")).succeeded();
    let root = sandbox.path("").file_name().unwrap().to_str().unwrap().to_owned();
    let rows =
        ["| mail | rows.jsonl | training, filtered by author |", "| all | a local folder |", "version of model,"];
    assert_card(&sandbox, "tuned/README.md", &rows, &[&root, "acme", "clients", "ann@"]);
}

#[test]
fn the_card_tells_what_was_held_out_left_out_and_cut() {
    let sandbox = sandbox();
    sandbox.run(&format!("{JOB} --validation_split 0.25")).succeeded();
    assert_card(&sandbox, "tuned/README.md", &["a share of 0.25 held out", "Held-out data"], &["Rows left out"]);
    sandbox.run(&format!("{JOB} --validation_data_path rows.jsonl")).succeeded();
    assert_card(&sandbox, "tuned/README.md", &["Data that it was trained on"], &["Held-out", "split: \"validation\""]);

    let rows = [vec![1, 2, 3], vec![1, 2, 3, 4, 5, 6], vec![1, 2, 3, 4, 5]]
        .map(|ids| json!({"input_ids": ids, "labels": ids}));
    let unusable = json!({"input_ids": [1, 2], "labels": [-100, -100]});
    sandbox.write("rows.jsonl", rows.iter().chain([&unusable]).map(|row| format!("{row}\n")).collect::<String>());
    sandbox.run(&format!("{JOB} --max_seq_length 4")).succeeded();
    assert_card(&sandbox, "tuned/README.md", &["| Rows left out | 1 |", "| Rows cut short | 2 |"], &[]);
}

#[test]
fn the_saved_job_trains_the_same_model_from_anywhere_and_has_no_secret() {
    let sandbox = sandbox();
    let secrets = "--hub_token secret --mlflow_tracking_uri http://me:secret@localhost";
    sandbox
        .run(&format!("{JOB} {SAVING} {secrets} --peft_method lora --r 2 --resume_from_checkpoint false"))
        .succeeded();
    let saved = sandbox.read_json("tuned/flashover_job.json");
    let recorded = sandbox.read_json("out/checkpoint-4/flashover_checkpoint.json");
    assert!(saved["saved_model"]["trained_on"] == recorded["identity"] && !saved.to_string().contains("secret"));

    let before = Tensors::read(&sandbox.path("tuned"));
    for flags in ["", "--output_dir again --save_model_dir again"] {
        let mut command = sandbox.command(&format!("train ../tuned/flashover_job.json {flags}"));
        Ran::of(command.current_dir(sandbox.path("model"))).succeeded();
    }
    assert!(Tensors::read(&sandbox.path("model/again")) == before && !sandbox.path("out/abandoned-1").exists());
}

#[test]
fn the_saved_job_pins_the_commit_of_a_hub_model() {
    let (sandbox, commit) = (sandbox(), "1".repeat(40));
    sandbox.copy_fixture("llama/model", &format!("hub/hub/models--acme--tiny/snapshots/{commit}"));
    sandbox.write("hub/hub/models--acme--tiny/refs/main", &commit);
    sandbox.run(&format!("{JOB} --model_name_or_path acme/tiny")).succeeded();
    let saved = sandbox.read_json("tuned/flashover_job.json");
    assert!(saved["model_name_or_path"] == "acme/tiny" && saved["model_revision"] == commit, "{saved}");
    assert_card(&sandbox, "tuned/README.md", &[&format!("acme/tiny at commit {commit}")], &[]);
}
