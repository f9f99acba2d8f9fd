//! Four-bit weights against bitsandbytes and auto-gptq.

use flashover_backend::Device;
use flashover_core::{Framework, Job};
use flashover_model::{LoadOptions, ModelSource};
use flashover_quantization as _;
use flashover_samples::FRAMEWORKS;
use serde_json::json;

use crate::sandbox::{Sandbox, fixture, fixture_json};
use crate::tensors::{Tensors, assert_numbers_close};

/// The model's folder, and the job's `bnb_qlora`.
const KINDS: [(&str, &str, &str); 3] = [("nf4", "model", "nf4"), ("fp4", "model", "fp4"), ("gptq", "gptq", "false")];

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_fixture("mixtral");
    ["model", "gptq"].iter().for_each(|name| sandbox.copy_fixture(&format!("../quantized/{name}"), name));
    sandbox
}

#[test]
fn unpacked_weights_are_those_of_the_libraries() {
    for (kind, folder, flag) in KINDS {
        let source = ModelSource::local(&fixture(&format!("../quantized/{folder}"))).unwrap();
        let job = Job::from_document(&json!({"model_name_or_path": folder, "bnb_qlora": flag}), "job").unwrap();
        let framework = Framework::new(&job, source.config(), Device::Cpu, 1).unwrap();
        let model = framework.load_model(&source.checkpoint().unwrap(), &LoadOptions::frozen(Device::Cpu)).unwrap();
        let packed = model.parameters().zip(source.config().parameters()).filter(|(_, spec)| spec.is_packable);
        let values: Vec<_> = packed.map(|(parameter, _)| (parameter, parameter.value().unwrap())).collect();
        let sandbox = Sandbox::new();
        model.write_tensors(&sandbox.path("unpacked.safetensors"), &values).unwrap();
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
        let loss = |model: &str| {
            let eval =
                format!("eval --validation_data_path rows.jsonl --bnb_qlora {flag} --model_name_or_path {model}");
            sandbox.run(&eval).json()["eval_loss"].as_f64().unwrap()
        };
        assert!(loss("tuned") < loss(folder) - 0.1, "{kind}");
        if kind == "gptq" {
            sandbox.run("merge --adapter tuned --output_dir merged --torch_dtype float32").succeeded();
            assert_numbers_close(&[loss("merged")], &[loss("tuned")], 1e-5, "merged");
        }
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
    assert!(ran.succeeded().is_empty() && ran.stderr.contains("plain activation, head, norm, rotary"), "{ran:?}");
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
