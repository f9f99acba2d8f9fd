//! Reading weights: layouts, tying, and files that are wrong.

use std::fs;
use std::path::Path;

use anyhow::Result;
use flashover_backend::{Device, Parameter, Role};
use flashover_model::{Checkpoint, LoadOptions, Model, ModelSource};
use proptest::prelude::*;
use safetensors::Dtype;

use crate::configs::seeded;
use crate::fixture::*;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn open(folder: impl AsRef<Path>) -> Result<Checkpoint> {
    ModelSource::local(folder.as_ref())?.checkpoint()
}

#[test]
fn both_expert_layouts_give_the_same_model() {
    for name in ["mixtral", "granite_moe", "qwen3_moe"] {
        let stacked = path(name).join("stacked");
        assert!(read_folder(&stacked).keys().any(|tensor| tensor.ends_with("experts.gate_up_proj")));
        assert_eq!(losses(&load(&stacked)), losses(&load(&model_folder(name))), "{name}");
    }
}

#[test]
fn a_tied_matrix_is_one_parameter_under_either_name_or_both() {
    let original = load(&model_folder("llama"));
    for keep_embedding in [false, true] {
        let model = load(
            altered("llama", |_, tensors| {
                tensors.insert(HEAD.into(), tensors[EMBEDDING].clone());
                tensors.retain(|name, _| keep_embedding || name != EMBEDDING);
            })
            .path(),
        );
        assert_eq!(losses(&model), losses(&original));
        step(&model, &rows(), WHOLE);
        assert_close("tied", &gradients(&model), &read_file(&path("llama/gradients.safetensors")), 1e-4);
    }
    assert_refused(
        open(altered("mixtral", |config, _| config["tie_word_embeddings"] = true.into())),
        "lm_head.weight differs",
    );
    assert_refused(
        open(altered("llama", |config, _| config["tie_word_embeddings"] = false.into())),
        "missing: lm_head.weight",
    );
}

#[test]
fn every_kind_of_wrong_tensor_is_named_at_once() {
    let message = refusal(open(altered("mixtral", |_, tensors| {
        let removed = tensors.remove("model.layers.1.block_sparse_moe.experts.0.w1.weight").unwrap();
        tensors.insert("model.layers.1.block_sparse_moe.experts.4.w1.weight".into(), removed);
        tensors.get_mut("model.layers.0.self_attn.k_proj.weight").unwrap().shape.reverse();
        tensors.get_mut("model.norm.weight").unwrap().dtype = Dtype::I16;
    })));
    let faults = [
        "  missing: model.layers.1.block_sparse_moe.experts.0.w1.weight",
        "  of the wrong shape: model.layers.0.self_attn.k_proj.weight is [32, 16], not [16, 32]",
        "  not float32, float16 or bfloat16: model.norm.weight is I16",
        "  not part of the model: model.layers.1.block_sparse_moe.experts.4.w1.weight",
    ];
    assert_eq!(message.lines().skip(1).collect::<Vec<_>>(), faults);
}

#[test]
fn a_config_for_a_larger_model_is_refused_briefly_and_without_allocating_it() {
    let message = refusal(open(altered("mixtral", |config, _| {
        (config["num_hidden_layers"], config["hidden_size"]) = (64.into(), 4096.into());
        (config["num_local_experts"], config["intermediate_size"]) = (256.into(), 200_000.into());
    })));
    assert!(message.contains("more") && message.len() < 1500, "{message}");
}

#[test]
fn stored_rotary_frequencies_are_passed_over() {
    let folder = altered("llama", |_, tensors| {
        tensors.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), tensors["model.norm.weight"].clone());
    });
    assert_eq!(losses(&load(folder.path())), losses(&load(&model_folder("llama"))));
}

#[test]
fn pythias_stored_buffers_are_passed_over() {
    let folder = altered("gpt_neox", |_, tensors| {
        for (buffer, dtype) in [("bias", Dtype::BOOL), ("masked_bias", Dtype::U8), ("rotary_emb.inv_freq", Dtype::U8)] {
            let mut tensor = tensors["gpt_neox.final_layer_norm.bias"].clone();
            (tensor.dtype, tensor.shape) = (dtype, vec![tensor.bytes.len()]);
            tensors.insert(format!("gpt_neox.layers.1.attention.{buffer}"), tensor);
        }
    });
    assert_eq!(losses(&load(folder.path())), losses(&load(&model_folder("gpt_neox"))));
}

#[test]
fn damaged_files_are_refused_with_the_cause() {
    let folder = altered("llama", |_, _| ());
    let file = folder.path().join("model.safetensors");
    let whole = fs::read(&file).unwrap();
    let cases: [(&[u8], &str); 5] = [
        (&whole[..whole.len() - 1], "cut short"),
        (&whole[..100], "cut short"),
        (b"", "not safetensors"),
        (&(33u64 << 20).to_le_bytes(), "limit of 32 MiB"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ];
    for (bytes, cause) in cases {
        fs::write(&file, bytes).unwrap();
        assert_refused(open(&folder), cause);
        assert_refused(open(&folder), "model.safetensors");
    }
    fs::rename(&file, folder.path().join("pytorch_model.bin")).unwrap();
    assert_refused(open(&folder), "pytorch_model.bin");
    fs::create_dir(folder.path().join("checkpoint-5")).unwrap();
    fs::rename(folder.path().join("config.json"), folder.path().join("checkpoint-5/config.json")).unwrap();
    assert_refused(open(&folder), "did you mean its folder checkpoint-5?");
}

#[test]
fn an_index_must_name_shards_beside_it_that_share_no_tensor() {
    let folder = altered("llama", |_, _| ());
    let file = |name: &str| folder.path().join(name);
    fs::rename(file("model.safetensors"), file("a")).unwrap();
    fs::copy(file("a"), file("b")).unwrap();
    let outside = model_folder("mixtral").join("model.safetensors");
    for (second, cause) in [("b", "too"), ("c", "the shard c"), (outside.to_str().unwrap(), "not beside it")] {
        let index = serde_json::json!({"weight_map": {"x": "a", "y": second}});
        fs::write(file("model.safetensors.index.json"), index.to_string()).unwrap();
        assert_refused(open(&folder), cause);
    }
}

#[test]
fn parameters_are_marked_for_decay_and_as_experts() {
    let model = load(&model_folder("qwen2_moe"));
    let names = |wanted: fn(&Parameter) -> bool| -> Vec<_> {
        model
            .parameters()
            .filter(|&parameter| wanted(parameter))
            .filter_map(|parameter| parameter.name().strip_prefix("layers.0."))
            .collect()
    };
    assert_eq!(names(|parameter| !parameter.decays()), ["attention_norm", "qkv.bias", "mlp_norm"]);
    assert_eq!(names(|parameter| parameter.role() == Role::Expert), ["experts.gate_up", "experts.down"]);
}

#[test]
fn a_loader_may_supply_its_own_parameters() {
    let (checkpoint, options) = (open(model_folder("mixtral")).unwrap(), LoadOptions::new(Device::Cpu));
    let model = Model::load_with(&checkpoint, &options, |spec| match spec.is_expert() {
        true => {
            Ok(Parameter::new(&spec.name, checkpoint.read(spec, &options, Device::Cpu.compute_dtype())?, Role::Expert))
        }
        false => checkpoint.parameter(spec, &options),
    })
    .unwrap();
    step(&model, &rows(), WHOLE);
    let mut expected = read_file(&path("mixtral/gradients.safetensors"));
    expected.retain(|name, _| !name.contains(".experts."));
    assert_close("frozen experts", &gradients(&model), &expected, 1e-4);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_changed_header_byte_is_refused_or_harmless(at in 0..2000usize, byte in any::<u8>()) {
        let folder = altered("llama", |_, _| ());
        let file = folder.path().join("model.safetensors");
        let mut bytes = fs::read(&file).unwrap();
        bytes[at] = byte;
        fs::write(&file, bytes).unwrap();
        if let Err(error) = load_with(folder.path(), &LoadOptions::frozen(Device::Cpu)) {
            prop_assert!(flashover_files::is_mistake(&error), "{error:#}");
        }
    }
}
