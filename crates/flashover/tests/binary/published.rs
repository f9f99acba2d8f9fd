//! The configs of real models, without their weights.

use std::path::Path;

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, fixture_json};

const HEADER: &str =
    "| Model | Billions of weights | Published in | LoRA | QLoRA | Full fine-tune |\n|---|--:|---|--:|--:|--:|\n";
const TOKENS: usize = 2048;

/// Plans the job of the table in `docs/models.md`, and returns its GiB with the log.
fn plan(sandbox: &Sandbox, flags: &str) -> (f64, String) {
    let ran = sandbox.run(&format!(
        "train --model_name_or_path model --training_data_path rows.jsonl --output_dir out --dry_run --device cuda \
         --per_device_train_batch_size 1 --gradient_checkpointing true --memory_limit_gib 10000 {flags}"
    ));
    (ran.number_after("it needs about "), ran.stderr)
}

fn row_of(name: &str, model: &Value) -> String {
    let (sandbox, count) = (Sandbox::new(), model["parameters"].as_f64().unwrap());
    sandbox.write("model/config.json", model["config"].to_string());
    sandbox.write("rows.jsonl", json!({"input_ids": vec![5; TOKENS], "labels": vec![5; TOKENS]}).to_string());
    let (full, log) = plan(&sandbox, "");
    assert!(log.contains(&format!(" {:.1} million parameters", count / 1e6)), "{name}: {log}");
    assert!(!log.contains("WARN"), "{name}: {log}");
    // An advertised size may include towers.
    assert!((0.9..1.04).contains(&(count / 1e9 / model["advertised_billions"].as_f64().unwrap())), "{name}");

    let form = model["config"]["quantization_config"]["quant_method"].as_str().map(str::to_uppercase);
    let lora = |flags: &str| plan(&sandbox, &format!("--peft_method lora {flags}")).0.ceil().to_string();
    let packed = if form.as_deref() == Some("MXFP4") { String::new() } else { lora("--bnb_qlora nf4") };
    format!(
        "| {name} | {:.1} | {} | {} | {packed} | {} |\n",
        count / 1e9,
        form.unwrap_or("16 bits".into()),
        lora(""),
        full.ceil()
    )
}

/// `UPDATE_DOCS=1` rewrites the table.
#[test]
fn each_is_planned_with_transformers_count_and_no_plain_slot_as_the_manual_says() {
    let models = fixture_json("../published_models.json");
    let table: String = models.as_object().unwrap().iter().map(|(name, model)| row_of(name, model)).collect();
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/models.md");
    let page = std::fs::read_to_string(&path).unwrap();
    let (before, rest) = page.split_once(HEADER).expect("the page has the table");
    let (found, after) = rest.split_at(rest.find("\n\n").unwrap() + 1);
    match std::env::var_os("UPDATE_DOCS") {
        Some(_) => std::fs::write(&path, [before, HEADER, &table, after].concat()).unwrap(),
        None => assert_eq!(found, table, "docs/models.md is out of date; run `UPDATE_DOCS=1 cargo test published`"),
    }
}
