//! Four-bit weights against bitsandbytes and auto-gptq.

use flashover_backend::Device;
use flashover_core::{Framework, Job};
use flashover_model::{LoadOptions, ModelSource};
use flashover_quantization as _;
use flashover_samples::FRAMEWORKS;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, fixture, fixture_json};
use crate::tensors::{Tensors, assert_numbers_close};

/// The model's folder, and the job's `bnb_qlora`.
const KINDS: [(&str, &str, &str); 3] = [("nf4", "model", "nf4"), ("fp4", "model", "fp4"), ("gptq", "gptq", "false")];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_fixture("mixtral");
    ["model", "gptq"].iter().for_each(|name| sandbox.copy_fixture(&format!("../quantized/{name}"), name));
    sandbox
}

fn loss_of(sandbox: &Sandbox, model: &str) -> f64 {
    let eval = format!("eval --validation_data_path rows.jsonl --model_name_or_path {model}");
    sandbox.run(&eval).json()["eval_loss"].as_f64().unwrap()
}

/// Gives the model `gptq` the fixture's settings with these `keys` over them.
fn set_quantization(sandbox: &Sandbox, keys: &Value) {
    let mut config = fixture_json("../quantized/gptq/config.json");
    config["quantization_config"].as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    sandbox.write("gptq/config.json", config.to_string());
}

/// Gives it the fixture's weights, with each word of zero points changed.
fn set_zeros(sandbox: &Sandbox, change: impl Fn(u32) -> u32) {
    let mut bytes = std::fs::read(fixture("../quantized/gptq/model.safetensors")).unwrap();
    let (length, header) = SafeTensors::read_metadata(&bytes).unwrap();
    for (_, info) in header.tensors().into_iter().filter(|(name, _)| name.ends_with("qzeros")) {
        let words = bytes[8 + length..][info.data_offsets.0..info.data_offsets.1].as_chunks_mut().0;
        words.iter_mut().for_each(|word| *word = change(u32::from_le_bytes(*word)).to_le_bytes());
    }
    sandbox.write("gptq/model.safetensors", bytes);
}

#[test]
fn both_formats_of_gptq_give_one_model_even_with_zero_points_of_0() {
    let sandbox = sandbox();
    let usual = loss_of(&sandbox, "gptq");
    set_zeros(&sandbox, |word| word + 0x1111_1111);
    set_quantization(&sandbox, &json!({"format": "gptq_v2"}));
    assert_eq!(loss_of(&sandbox, "gptq"), usual);

    let with_zeros = |word: u32| word & 0x0ff0_ff0f;
    set_zeros(&sandbox, with_zeros);
    let second = loss_of(&sandbox, "gptq");
    // As GPTQModel writes the first format.
    set_zeros(&sandbox, |word| with_zeros(word).wrapping_sub(0x1111_1111));
    set_quantization(&sandbox, &json!({"format": "gptq", "lm_head": false, "rotation": null, "dynamic": {}}));
    assert_eq!(loss_of(&sandbox, "gptq"), second);
}

#[test]
fn gptq_settings_that_change_the_mathematics_are_refused_by_key() {
    let (sandbox, eval) = (sandbox(), "eval --validation_data_path rows.jsonl --model_name_or_path gptq");
    let keys = json!({
        "rotation": "hadamard", "lm_head": true, "dynamic": {"+:.*q_proj": {"bits": 8}}, "pack_dtype": "int16",
        "activation": "fp8", "adapter": {"rank": 8}, "format": "marlin",
    });
    for (key, value) in keys.as_object().unwrap() {
        set_quantization(&sandbox, &json!({key: value}));
        sandbox.run(eval).failed(1, key);
    }
    set_quantization(&sandbox, &json!({}));
    sandbox.write("gptq/quantize_config.json", r#"{"bits": 4, "rotation": "random"}"#);
    sandbox.run(eval).failed(1, "rotation");
}

#[test]
fn unpacked_weights_are_those_of_the_libraries() {
    for (kind, folder, flag) in KINDS {
        let source = ModelSource::local(&fixture(&format!("../quantized/{folder}"))).unwrap();
        let job = Job::from_document(&json!({"model_name_or_path": folder, "bnb_qlora": flag}), "job").unwrap();
        let framework = Framework::new(&job, source.config(), Device::Cpu, 1).unwrap();
        let model =
            framework.load_model(&source.checkpoint().unwrap(), &LoadOptions::frozen(Device::Cpu), |_| ()).unwrap();
        let packed = model.parameters().zip(source.config().parameters()).filter(|(_, spec)| spec.is_packable);
        let packed = Vec::from_iter(packed.map(|(parameter, _)| parameter));
        let sandbox = Sandbox::new();
        model.write_tensors(&sandbox.path("unpacked.safetensors"), &packed, |at| packed[at].value()).unwrap();
        let expected = Tensors::read(&fixture(&format!("../quantized/{kind}.safetensors")));
        Tensors::read(&sandbox.path("unpacked.safetensors")).assert_close(&expected, 3e-7, kind);
    }
}

#[test]
fn an_adapter_trains_on_packed_weights_from_the_loss_of_transformers() {
    for (kind, folder, flag) in KINDS {
        let sandbox = sandbox();
        let job = format!("train job.json --model_name_or_path {folder} --bnb_qlora {flag} --save_model_dir tuned");
        sandbox.run(&job).failed(1, "set peft_method to lora");
        sandbox.run(&format!("{job} --peft_method lora --target_modules all-linear")).succeeded();
        let expected = fixture_json("../quantized/expected.json")[kind].as_f64().unwrap();
        assert_numbers_close(&sandbox.logged("out", "loss")[..1], &[expected], 1e-5, kind);
        let loss = |model: &str| loss_of(&sandbox, &format!("{model} --bnb_qlora {flag}"));
        assert!(loss("tuned") < loss(folder) - 0.1, "{kind}");

        // Unasked, the adapter runs on the weights that it was trained on.
        sandbox.run("merge --adapter tuned --output_dir merged --torch_dtype float32").succeeded();
        let unasked = ["tuned", "merged"].map(|model| loss_of(&sandbox, model));
        assert_numbers_close(&unasked, &[loss("tuned"); 2], 1e-5, kind);
        assert_eq!(loss_of(&sandbox, "tuned --bnb_qlora false") == loss("tuned"), kind == "gptq");
    }
}

#[test]
fn every_quantized_sample_trains() {
    for sample in FRAMEWORKS.iter().filter(|sample| sample.text.contains("quantization")) {
        let (sandbox, model) = (sandbox(), if sample.name.contains("gptq") { "gptq" } else { "model" });
        sandbox.write("plugins.yaml", sample.text);
        let job = "train job.json --peft_method lora --acceleration_framework_config_file plugins.yaml --fp16";
        sandbox.run(&format!("{job} --model_name_or_path {model}")).succeeded();
        assert_eq!(sandbox.logged("out", "loss").len(), 5);
    }
    let flags = "--peft_method lora --bnb_qlora nf4 --fused_lora bitsandbytes true --fast_kernels true true true";
    let ran = sandbox().run(&format!("train job.json {flags} --acceleration listed"));
    assert!(ran.succeeded().is_empty() && ran.stderr.contains("plain head, norm, rotary"), "{ran:?}");
}

#[test]
fn loaders_that_do_not_fit_the_model_are_refused() {
    let sandbox = sandbox();
    let run = |flags: &str| sandbox.run(&format!("train job.json --peft_method lora {flags}"));
    run("--bnb_qlora int4").failed(1, "nf4");
    run("--auto_gptq triton_v2").failed(1, "this is none");
    run("--model_name_or_path gptq --auto_gptq exllama").failed(1, "triton_v2");
    run("--model_name_or_path gptq --bnb_qlora nf4").failed(1, "quantized already");
    run("--model_name_or_path gptq --acceleration none").failed(1, "no active plugin loads it");
    let config = sandbox.read("gptq/config.json");
    for (from, to, cause) in [
        ("\"bits\": 4", "\"bits\": 8", "8-bit gptq"),
        ("\"gptq\"", "\"awq\"", "(awq)"),
        ("\"head_dim\": 32", "\"head_dim\": 16", "does not fit"),
    ] {
        sandbox.write("gptq/config.json", config.replace(from, to));
        run("--model_name_or_path gptq").failed(1, cause);
    }
}

/// Qwen3.5's experts are published stacked, and GPTQ libraries pack them one by one. The twin has the same values dense.
#[test]
fn gptq_experts_load_one_by_one_where_the_family_stacks_them() {
    use safetensors::Dtype;
    use safetensors::tensor::TensorView;

    let (sandbox, [mut packed, mut dense]) = (Sandbox::with_fixture("qwen3_5_moe_text"), [Vec::new(), Vec::new()]);
    let bytes = std::fs::read(fixture("qwen3_5_moe_text/stacked/model.safetensors")).unwrap();
    for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
        let Some(module) = name.strip_suffix(".weight").filter(|module| module.contains(".experts.")) else {
            let tensor = (name, view.dtype(), view.shape().to_vec(), view.data().to_vec());
            packed.push(tensor.clone());
            dense.push(tensor);
            continue;
        };
        let (outputs, inputs) = (view.shape()[0], view.shape()[1]);
        let codes = |word: usize| flashover_backend::host::noise(u32::from(view.data()[0]), word);
        let value =
            |at: usize| (((codes(at % inputs / 8 * outputs + at / inputs) >> (at % 8 * 4)) & 15) as f32 - 8.0) / 16.0;
        dense.push((
            name.clone(),
            Dtype::F32,
            vec![outputs, inputs],
            (0..outputs * inputs).flat_map(|at| value(at).to_le_bytes()).collect(),
        ));
        let parts = [
            (
                "qweight",
                Dtype::I32,
                vec![inputs / 8, outputs],
                (0..inputs / 8 * outputs).flat_map(|at| codes(at).to_le_bytes()).collect(),
            ),
            ("qzeros", Dtype::I32, vec![1, outputs / 8], vec![0x77; outputs / 2]),
            ("scales", Dtype::F16, vec![1, outputs], half::f16::from_f32(1.0 / 16.0).to_le_bytes().repeat(outputs)),
            ("g_idx", Dtype::I32, vec![inputs], vec![0; 4 * inputs]),
        ];
        packed.extend(parts.map(|(end, dtype, shape, data)| (format!("{module}.{end}"), dtype, shape, data)));
    }
    assert!(packed.len() > dense.len());
    let mut config = sandbox.read_json("model/config.json");
    for (folder, tensors) in [("dense", dense), ("packed", packed)] {
        let views = tensors
            .iter()
            .map(|(name, dtype, shape, data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
        sandbox.write(&format!("{folder}/model.safetensors"), safetensors::serialize(views, None).unwrap());
        sandbox.write(&format!("{folder}/config.json"), config.to_string());
        config["quantization_config"] = json!({"quant_method": "gptq", "bits": 4, "group_size": -1});
    }
    assert_numbers_close(&[loss_of(&sandbox, "packed")], &[loss_of(&sandbox, "dense")], 1e-6, "GPTQ");
}
