//! What the newer families have beyond the losses and gradients that `parity` compares.

use serde_json::{Value, json};

use crate::adapters::loss;
use crate::checkpoints::{JOB, assert_refused_harmlessly, ending, rewind_to};
use crate::sandbox::Sandbox;
use crate::tensors::{Tensors, assert_numbers_close};

const NEWER: [&str; 15] = [
    "qwen3_5_moe",
    "qwen3_next_moe",
    "granite_hybrid_moe",
    "nemotron_h_moe",
    "lfm2_moe",
    "gpt_oss_moe",
    "gemma3",
    "gemma4_edge",
    "gemma4_moe",
    "deepseek_v2_moe",
    "deepseek_v3_moe",
    "glm4_moe",
    "ministral3",
    "mistral4_moe",
    "minimax_m2_moe",
];

fn edit_config(sandbox: &Sandbox, edit: impl FnOnce(&mut Value)) {
    let mut config = sandbox.read_json("model/config.json");
    edit(&mut config);
    sandbox.write("model/config.json", config.to_string());
}

#[test]
fn a_resumed_run_continues_bit_for_bit() {
    for (name, flags) in NEWER.into_iter().zip(["", "--optim adamw_8bit", "--torch_dtype bfloat16", ""].iter().cycle())
    {
        let sandbox = Sandbox::with_fixture(name);
        sandbox.run(&format!("{JOB} {flags}")).succeeded();
        let uninterrupted = ending(&sandbox);
        rewind_to(&sandbox, 6);
        assert_eq!(sandbox.run(&format!("{JOB} {flags}")).stderr.matches("{'loss': ").count(), 6);
        assert!(ending(&sandbox) == uninterrupted, "{name}");
    }
}

#[test]
fn an_adapter_on_4_bit_weights_learns_and_merges() {
    for name in NEWER {
        let sandbox = Sandbox::with_fixture(name);
        sandbox.write_first_rows("first.jsonl", 4);
        let job = "train job.json --peft_method lora --target_modules all-linear --bnb_qlora nf4";
        sandbox.run(&format!("{job} --training_data_path first.jsonl --save_model_dir adapter")).succeeded();
        sandbox.run("merge --adapter adapter --output_dir merged --torch_dtype float32").succeeded();
        let adapted = loss(&sandbox, "adapter");
        assert!(adapted < sandbox.logged("out", "loss")[0] - 0.1, "{name}");
        assert_numbers_close(&[loss(&sandbox, "merged")], &[adapted], 1e-4, name);
    }
}

#[test]
fn a_vision_tower_and_a_routers_bias_reach_every_output_bit_for_bit() {
    for (name, parts) in [
        ("qwen3_5_moe", &["visual", "mtp"][..]),
        ("nemotron_h_moe", &["correction_bias"]),
        ("gemma4_edge", &["vision", "layer_scalar", "4.self_attn.k_"]),
        ("ministral3", &["vision_tower", "projector"]),
        ("deepseek_v3_moe", &["eh_proj", "correction_bias"]),
    ] {
        let sandbox = Sandbox::with_fixture(name);
        sandbox.write("model/preprocessor_config.json", r#"{"patch_size": 2}"#);
        for command in [
            "train job.json --torch_dtype float16 --save_model_dir tuned",
            "train job.json --output_dir lora --peft_method lora --save_model_dir adapter",
            "merge --adapter adapter --output_dir merged --torch_dtype bfloat16",
            "merge --models tuned merged --output_dir mean",
        ] {
            sandbox.run(command).succeeded();
        }
        let untouched = |folder: &str| {
            let bytes = std::fs::read(sandbox.path(&format!("{folder}/model.safetensors"))).unwrap();
            let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
            tensors.retain(|(name, _)| parts.iter().any(|part| name.contains(part)));
            tensors.sort_by(|a, b| a.0.cmp(&b.0));
            Vec::from_iter(tensors.into_iter().map(|(name, view)| (name, view.dtype(), view.data().to_vec())))
        };
        assert!(untouched("model").len() >= 2);
        for folder in ["tuned", "merged", "mean"] {
            assert!(untouched(folder) == untouched("model"), "{name}: {folder}");
            assert_eq!(
                sandbox.path(&format!("{folder}/preprocessor_config.json")).exists(),
                sandbox.read_json("model/config.json")["text_config"].is_object()
            );
            let [saved, read] = [folder, "model"].map(|it| sandbox.read_json(&format!("{it}/config.json")));
            for key in ["/vision_config", "/text_config/rope_parameters", "/architectures"] {
                assert_eq!(saved.pointer(key), read.pointer(key), "{name}: {folder}");
            }
        }
    }
}

#[test]
fn the_published_spellings_of_a_config_mean_the_same() {
    let infinity = json!([0.0, "INFINITY"]);
    for (name, removed, added) in [
        (
            "nemotron_h_moe",
            "layers_block_type",
            json!({"hybrid_override_pattern": "ME*E", "time_step_limit": infinity}),
        ),
        ("granite_hybrid_moe", "", json!({"layer_types": ["mamba", "attention", "mamba"], "mamba_d_head": "auto"})),
        ("qwen3_next_moe", "layer_types", json!({"full_attention_interval": 2})),
        ("lfm2", "layer_types", json!({"full_attn_idxs": [1], "block_ff_dim": 30, "intermediate_size": 7})),
        ("deepseek_v3_moe", "", json!({"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration.Config"}})),
        ("glm4_moe_lite", "mlp_layer_types", json!({"first_k_dense_replace": 1})),
        ("gpt_oss_moe", "layer_types", json!({"swiglu_limit": 7.0})),
        ("gemma4_text", "per_layer_config", json!({"global_head_dim": 16, "num_global_key_value_heads": 1})),
        ("ministral3", "", json!({"tie_word_embeddings": true})),
        ("lfm2_moe", "tie_word_embeddings", json!({"tie_embedding": true})),
    ] {
        let sandbox = Sandbox::with_fixture(name);
        sandbox.write_first_rows("first.jsonl", 4);
        let expected = loss(&sandbox, "model");
        edit_config(&sandbox, |config| {
            config.as_object_mut().unwrap().remove(removed);
            config.as_object_mut().unwrap().extend(added.as_object().unwrap().clone());
        });
        sandbox.write("model/config.json", sandbox.read("model/config.json").replace("\"INFINITY\"", "Infinity"));
        assert_eq!(loss(&sandbox, "model"), expected, "{name}");
        sandbox.run("train job.json --max_steps 1 --save_model_dir saved").succeeded();
        assert_eq!(loss(&sandbox, "saved"), expected, "{name}");
    }
}

#[test]
fn what_would_train_another_model_is_refused() {
    for (name, key, value, flags, cause) in [
        ("nemotron_h_moe", "n_group", json!(2), "", "n_group is 2"),
        ("nemotron_h_moe", "time_step_limit", json!([0.0, 0.1]), "", "time_step_limit clamps"),
        ("nemotron_h_moe", "layers_block_type", json!(["mamba", "rwkv"]), "", "has `rwkv`"),
        ("nemotron_h", "", json!(0), "--peft_method lora --target_modules out_proj", "PEFT would not load"),
        ("lfm2_moe", "", json!(0), "--router_aux_loss_coef 0.01", "no balance loss"),
        ("granite_hybrid", "mamba_n_groups", json!(3), "", "does not divide the 4 heads"),
        ("deepseek_v3_moe", "n_group", json!(5), "", "n_group is 5; it must divide"),
        ("deepseek_v2_moe", "norm_topk_prob", json!(true), "", "norm_topk_prob is true"),
        ("gpt_oss_moe", "swiglu_limit", json!(6.0), "", "swiglu_limit is 6.0"),
        ("gemma3_text", "attn_logit_softcapping", json!(50.0), "", "attn_logit_softcapping is 50.0"),
        ("gemma4_text", "use_bidirectional_attention", json!("all"), "", "use_bidirectional_attention"),
        ("gemma4_text", "num_kv_shared_layers", json!(1), "", "no earlier layer of its type"),
        ("gemma4_text", "per_layer_config", json!({"1": {"sliding_window": 3}}), "", "per_layer_config has `1`"),
        ("gemma4_edge", "", json!(0), "--embedding_size_multiple_of 64", "embed_tokens_per_layer.weight cannot grow"),
        ("gpt_oss_moe", "", json!(0), "--peft_method lora --modules_to_save router", "move it to target_modules"),
        ("gpt_oss_moe", "", json!(0), "--peft_method lora --modules_to_save sinks", "`sinks` is not"),
        ("gpt_oss_moe", "", json!(0), "--peft_method lora --modules_to_save down_proj_bias", "`down_proj_bias` is not"),
        ("gemma4_moe", "", json!(0), "--peft_method lora --modules_to_save scale", "`scale` is not"),
        ("gpt_oss_moe", "", json!(0), "--quantization_method mxfp4", "published in MXFP4, and this one is not"),
        ("minimax_m2_moe", "rotary_dim", json!(2), "", "but rotary_dim comes to"),
        ("qwen3_5", "text_config", json!(null), "", "text_config is missing"),
    ] {
        let sandbox = Sandbox::with_fixture(name);
        edit_config(&sandbox, |config| config[key] = value);
        assert_refused_harmlessly(&sandbox, &format!("train job.json {flags}"), cause);
    }
}

#[test]
fn lora_adapts_the_recurrent_blocks_by_default() {
    let sandbox = Sandbox::with_fixture("granite_hybrid_moe");
    sandbox.run("train job.json --peft_method lora --save_model_dir adapter").succeeded();
    let targets = sandbox.read_json("adapter/adapter_config.json")["target_modules"].take();
    assert_eq!(targets, json!(["in_proj", "k_proj", "o_proj", "q_proj", "v_proj"]));
    assert_eq!(Tensors::read(&sandbox.path("adapter")).0.len(), 2 * 6);
}

#[test]
fn a_multimodal_adapter_takes_the_usual_targets_and_names_nothing_of_the_tower() {
    let sandbox = Sandbox::with_fixture("qwen3_5_moe");
    let job = "train job.json --peft_method lora --target_modules gate_proj up_proj down_proj";
    sandbox.run(&format!("{job} --modules_to_save q_norm --save_model_dir adapter")).succeeded();
    let config = sandbox.read_json("adapter/adapter_config.json");
    assert_eq!(config["target_parameters"], json!(["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]));
    assert_eq!(config["modules_to_save"], json!(["model.language_model.layers.1.self_attn.q_norm"]));
    assert!(sandbox.read("adapter/README.md").contains("AutoModelForImageTextToText"));
}

/// transformers 4 has Gemma 3's two rotations at the top, and only MiniMax's own code reads `rotary_dim`.
#[test]
fn the_published_spellings_of_a_rotation_mean_the_same() {
    let respell_gemma = |config: &mut Value, rope: Value| {
        config["rope_theta"] = rope["full_attention"]["rope_theta"].clone();
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"].clone();
        config["rope_scaling"] = json!({"rope_type": "linear", "factor": rope["full_attention"]["factor"]});
    };
    let respell_minimax = |config: &mut Value, rope: Value| {
        let share = rope["partial_rotary_factor"].as_f64().unwrap();
        config["rotary_dim"] = json!((config["head_dim"].as_f64().unwrap() * share) as u64);
        (config["rope_theta"], config["partial_rotary_factor"]) = (rope["rope_theta"].clone(), Value::Null);
    };
    for (name, respell) in
        [("gemma3_text", respell_gemma as fn(&mut Value, Value)), ("minimax_m2_moe", respell_minimax)]
    {
        let sandbox = Sandbox::with_fixture(name);
        sandbox.write_first_rows("first.jsonl", 4);
        let expected = loss(&sandbox, "model");
        edit_config(&sandbox, |config| {
            let rope = config.as_object_mut().unwrap().remove("rope_parameters").unwrap();
            respell(config, rope);
        });
        sandbox.run("train job.json --max_steps 1 --save_model_dir saved").succeeded();
        assert_eq!([loss(&sandbox, "model"), loss(&sandbox, "saved")], [expected; 2], "{name}");
        let share = sandbox.read_json("saved/config.json")["partial_rotary_factor"].as_f64();
        assert_eq!(share.is_some_and(|share| share < 1.0), name == "minimax_m2_moe");
        for (base, is_missed) in [("model", name == "minimax_m2_moe"), ("saved", false)] {
            let job = format!("train job.json --model_name_or_path {base} --peft_method lora --max_steps 1");
            sandbox.run(&format!("{job} --output_dir {base}-out --save_model_dir {base}-adapter")).succeeded();
            let card = sandbox.read(&format!("{base}-adapter/README.md"));
            assert_eq!(card.contains(r#"rope_parameters["partial_rotary_factor"] = 0.5"#), is_missed, "{name} {base}");
        }
    }
}

#[test]
fn a_saved_config_names_remote_code_unless_transformers_has_replaced_it() {
    for (name, is_kept) in
        [("llama", true), ("deepseek_v3_moe", false), ("minimax_m2_moe", false), ("nemotron_h", false)]
    {
        let sandbox = Sandbox::with_fixture(name);
        edit_config(&sandbox, |config| config["auto_map"] = json!({"AutoConfig": "owner/code--configuration.Config"}));
        sandbox.run("train job.json --max_steps 1 --save_model_dir saved").succeeded();
        assert_eq!(sandbox.read_json("saved/config.json").get("auto_map").is_some(), is_kept, "{name}");
    }
}

#[test]
fn ministral_beside_its_tower_has_its_own_default_padding_id() {
    let gradients = |id: Option<Value>| {
        let sandbox = Sandbox::with_fixture("ministral3");
        edit_config(&sandbox, |config| {
            let decoder = config["text_config"].as_object_mut().unwrap();
            decoder.remove("pad_token_id");
            decoder.extend(id.map(|id| ("pad_token_id".to_owned(), id)));
        });
        sandbox.run("train job.json --max_steps 1 --dump_gradients gradients.safetensors").succeeded();
        Tensors::read(&sandbox.path("gradients.safetensors"))
    };
    let by_default = gradients(None);
    assert!(by_default == gradients(Some(json!(11))) && by_default != gradients(Some(Value::Null)));
}
