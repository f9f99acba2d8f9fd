//! Adapters on models that have towers beside their decoder.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::adapter_forms::edit;
use crate::adapters::loss;
use crate::sandbox::Sandbox;

const LAYER: &str = "model.language_model.layers.";
const TOWER: &str = "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear";

fn with_adapter(name: &str) -> Sandbox {
    let sandbox = Sandbox::with_fixture(name);
    sandbox.write_first_rows("first.jsonl", 4);
    sandbox.run("train job.json --peft_method lora --target_modules all-linear --save_model_dir adapter").succeeded();
    sandbox
}

/// Gives the adapter factors on `module`, with `b` for every value of the second.
fn add_factors(sandbox: &Sandbox, module: &str, b: f32) {
    let path = sandbox.path("adapter/adapter_model.safetensors");
    let (bytes, values) = (std::fs::read(&path).unwrap(), [1.0, b].map(|value| value.to_le_bytes().repeat(32)));
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    for ((factor, shape), values) in [("A", [8, 4]), ("B", [4, 8])].into_iter().zip(&values) {
        let view = TensorView::new(Dtype::F32, shape.into(), values).unwrap();
        tensors.push((format!("base_model.model.{module}.lora_{factor}.weight"), view));
    }
    safetensors::serialize_to_file(tensors, None, &path).unwrap();
}

#[test]
fn saved_targets_match_nothing_of_a_tower() {
    for name in ["gemma3", "gemma4_edge", "ministral3"] {
        let sandbox = with_adapter(name);
        let targets =
            |folder: &str| sandbox.read_json(&format!("{folder}/adapter_config.json"))["target_modules"].take();
        let fresh = targets("adapter");
        assert!(fresh.as_array().unwrap().iter().all(|it| it.as_str().unwrap().starts_with(LAYER)), "{fresh}");
        edit(&sandbox, "adapter/adapter_config.json", &json!({"target_modules": "all-linear"}));
        sandbox.run("train job.json --model_name_or_path adapter --output_dir more --save_model_dir again").succeeded();
        assert_eq!(targets("again"), fresh, "{name}");
    }
}

#[test]
fn factors_on_a_tower_are_left_out_if_they_change_nothing() {
    let sandbox = with_adapter("gemma4_edge");
    let expected = loss(&sandbox, "adapter");
    add_factors(&sandbox, TOWER, 0.0);
    assert_eq!(loss(&sandbox, "adapter"), expected);
    sandbox.run("train job.json --model_name_or_path adapter --output_dir more --save_model_dir again").succeeded();
    assert_eq!(sandbox.read_json("again/adapter_config.json")["exclude_modules"], json!([TOWER]));
}

#[test]
fn other_factors_outside_the_layers_are_refused_by_name() {
    for module in [TOWER, "model.language_model.per_layer_model_projection"] {
        let sandbox = with_adapter("gemma4_edge");
        add_factors(&sandbox, module, 0.5);
        let ran = sandbox.run("eval --validation_data_path first.jsonl --model_name_or_path adapter");
        ran.failed(1, module);
        ran.failed(1, "merge_and_unload");
    }
}
