//! Adapters that other tools wrote or that people edited, and what an adapter knows of its base.

use serde_json::{Value, json};

use crate::adapters::{loss, sandbox};
use crate::sandbox::{Sandbox, fixture, fixture_json};
use crate::tensors::{Tensors, assert_numbers_close, edit_weights};

const EVAL: &str = "eval --validation_data_path first.jsonl --model_name_or_path";

fn expected() -> Value {
    fixture_json("../adapter_forms/expected.json")
}

fn with_form(name: &str) -> Sandbox {
    let sandbox = Sandbox::with_fixture(expected()["forms"][name]["base"].as_str().unwrap());
    sandbox.copy_fixture(&format!("../adapter_forms/{name}"), "adapter");
    sandbox.write_first_rows("first.jsonl", 4);
    sandbox
}

/// Sets some keys of a JSON file.
pub fn edit(sandbox: &Sandbox, file: &str, keys: &Value) {
    let mut json = sandbox.read_json(file);
    json.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    sandbox.write(file, json.to_string());
}

#[test]
fn every_form_has_pefts_loss_when_it_is_loaded_saved_again_and_merged() {
    for (name, form) in expected()["forms"].as_object().unwrap() {
        let sandbox = with_form(name);
        // The first step's rate is zero.
        sandbox.run("train job.json --model_name_or_path adapter --max_steps 1 --save_model_dir again").succeeded();
        sandbox.run("merge --adapter adapter --output_dir merged --torch_dtype float32").succeeded();
        let losses = ["adapter", "again", "merged"].map(|model| loss(&sandbox, model));
        assert_numbers_close(&losses, &[form["loss"].as_f64().unwrap(); 3], 1e-5, name);
    }
}

#[test]
fn factors_on_the_embedding_and_the_head_have_pefts_gradients_and_resume() {
    let [whole, halves] = [(); 2].map(|()| with_form("token_factors"));
    let job = "train job.json --model_name_or_path adapter --lr_scheduler_type constant --warmup_steps 0";
    whole.run(&format!("{job} --max_steps 1 --output_dir one --dump_gradients gradients.safetensors")).succeeded();
    let theirs = Tensors::read(&fixture("../adapter_forms/token_factors.safetensors"));
    Tensors::read(&whole.path("gradients.safetensors")).assert_close(&theirs, 1e-4, "gradients");

    let job = format!("{job} --save_strategy steps --save_steps 2 --save_model_dir tuned");
    whole.run(&job).succeeded();
    halves.run(&format!("{job} --max_steps 2")).succeeded();
    halves.run(&job).succeeded();
    assert!(Tensors::read(&halves.path("tuned")) == Tensors::read(&whole.path("tuned")));
    assert!(loss(&whole, "tuned") < loss(&whole, "adapter") - 0.01);
}

#[test]
fn a_config_that_was_edited_means_what_it_does_to_peft() {
    for case in expected()["edits"].as_array().unwrap() {
        let (sandbox, _) = sandbox("experts");
        edit(&sandbox, "adapter/adapter_config.json", &case[0]);
        assert_numbers_close(&[loss(&sandbox, "adapter")], &[case[1].as_f64().unwrap()], 1e-5, &case[0].to_string());
    }
}

#[test]
fn a_field_that_changes_the_mathematics_otherwise_is_refused_by_name() {
    let (sandbox, _) = sandbox("experts");
    let config = sandbox.read("adapter/adapter_config.json");
    let fields = json!({
        "use_bdlora": {"nblocks": 2}, "kasa_config": {}, "velora_config": {}, "monteclora_config": {},
        "megatron_config": {"size": 2}, "lora_bias": true, "trainable_token_indices": [1], "init_lora_weights": "pissa",
        "task_type": "SEQ_CLS", "a_later_variant": true, "r": 4,
    });
    for (key, value) in fields.as_object().unwrap() {
        sandbox.write("adapter/adapter_config.json", &config);
        edit(&sandbox, "adapter/adapter_config.json", &json!({key: value}));
        sandbox.run(&format!("{EVAL} adapter")).failed(1, &format!("adapter_config.json: {key} "));
    }
    let sandbox = with_form("each_expert");
    edit(&sandbox, "adapter/adapter_config.json", &json!({"use_rslora": true}));
    sandbox.run(&format!("{EVAL} adapter")).failed(1, "another scale");
}

#[test]
fn an_adapter_goes_on_only_with_its_own_settings() {
    let (sandbox, expected) = sandbox("experts");
    let job = "train job.json --model_name_or_path adapter --peft_method lora --dry_run";
    for (key, value) in [
        ("r", "8"),
        ("lora_alpha", "6"),
        ("use_rslora", "true"),
        ("target_modules", "q_proj"),
        ("target_parameters", "experts.down_proj"),
        ("exclude_modules", "o_proj"),
        ("layers_to_transform", "1"),
        ("modules_to_save", "norm"),
        ("rank_pattern", r#"{"k_proj":3}"#),
        ("alpha_pattern", r#"{"k_proj":3}"#),
    ] {
        sandbox.run(&format!("{job} --{key} {value}")).failed(1, &format!("is an adapter, whose {key}"));
    }
    edit(&sandbox, "job.json", &expected["keys"]);
    sandbox.run(job).succeeded();
}

#[test]
fn a_new_adapter_leaves_out_the_modules_and_layers_that_the_job_does() {
    let (sandbox, _) = sandbox("experts");
    let job = "train job.json --peft_method lora --target_modules all-linear --save_model_dir tuned";
    sandbox.run(&format!("{job} --exclude_modules k_proj o_proj w2 lm_head --layers_to_transform 1")).succeeded();
    let names = Tensors::read(&sandbox.path("tuned")).0.into_keys();
    let in_layer = |name: String| Some(name.split_once("layers.")?.1.strip_suffix(".lora_A.weight")?.to_owned());
    let modules: Vec<_> = names.filter_map(in_layer).collect();
    assert_eq!(modules, ["1.block_sparse_moe.experts", "1.self_attn.q_proj", "1.self_attn.v_proj"]);
    assert!(loss(&sandbox, "tuned") < loss(&sandbox, "model"));
    for (flags, cause) in [
        ("--exclude_modules k_porj", "did you mean `k_proj`?"),
        ("--layers_to_transform 2", "layers are 0 to 1"),
        ("--layers_to_transform 0 --trainable_layers 1", "no matrix is left"),
    ] {
        sandbox.run(&format!("{job} {flags}")).failed(1, cause);
    }
}

#[test]
fn a_base_that_has_changed_is_refused_unless_it_is_named() {
    let (sandbox, _) = sandbox("experts");
    sandbox.run("train job.json --peft_method lora --save_model_dir tuned").succeeded();
    let before = loss(&sandbox, "tuned");
    edit_weights(&sandbox.path("model/model.safetensors"), |name, values| {
        values.iter_mut().filter(|_| name.contains("v_proj")).for_each(|value| *value *= 2.0);
    });
    sandbox.run(&format!("{EVAL} tuned")).failed(1, "has changed since");
    sandbox.run("merge --adapter tuned --output_dir merged").failed(1, "base_model_name_or_path");
    assert!(loss(&sandbox, "tuned --base_model_name_or_path model") != before);
}

#[test]
fn a_revision_pins_the_base_of_a_job_and_of_an_adapter() {
    let (sandbox, expected) = sandbox("experts");
    let (cache, [old, new]) = ("hub/hub/models--owner--base", ["a", "b"].map(|digit| digit.repeat(40)));
    for (branch, commit) in [("old", &old), ("main", &new)] {
        sandbox.write(&format!("{cache}/refs/{branch}"), commit);
        sandbox.copy_fixture("mixtral/model", &format!("{cache}/snapshots/{commit}"));
    }
    edit_weights(&sandbox.path(&format!("{cache}/snapshots/{new}/model.safetensors")), |_, values| values.reverse());
    edit(&sandbox, "adapter/adapter_config.json", &json!({"base_model_name_or_path": "owner/base", "revision": "old"}));
    assert_numbers_close(&[loss(&sandbox, "adapter")], &[expected["loss"].as_f64().unwrap()], 1e-5, "the adapter's");

    let job = "train job.json --peft_method lora --model_name_or_path owner/base --model_revision old --max_steps 1";
    sandbox.run(&format!("{job} --save_model_dir tuned")).succeeded();
    assert_eq!(sandbox.read_json("tuned/adapter_config.json")["revision"], old);
    assert_numbers_close(&[loss(&sandbox, "tuned")], &[loss(&sandbox, "model")], 1e-6, "the job's");
}
