//! Averages and c-BTM ensembles.

use flashover_files::card::ModelCard;
use serde_json::{Value, json};

use crate::cli;
use crate::sandbox::{Sandbox, fixture};
use crate::tensors::{Tensors, assert_numbers_close, edit_weights};

/// Rows of ids from 30 to 44 in `low`, and from 45 to 59 in `high`, each domain with a rule of its own.
pub fn write_domains(sandbox: &Sandbox) {
    for (name, first, stride) in [("low", 30, 1), ("high", 45, 4)] {
        let row = |start: u32| json!({"input_ids": Vec::from_iter((0..9 + start % 4).map(|at| first + (start + at * stride) % 15))});
        sandbox.write(&format!("{name}.jsonl"), (0..40).map(|start| format!("{}\n", row(start))).collect::<String>());
    }
    sandbox.write("both.jsonl", sandbox.read("low.jsonl") + &sandbox.read("high.jsonl"));
}

/// With the experts `low` and `high` of the model `moe`, trained in layer 1 only.
fn with_experts() -> Sandbox {
    let sandbox = cli::sandbox();
    write_domains(&sandbox);
    for name in ["low", "high"] {
        let job = "train --model_name_or_path moe --learning_rate 0.03 --trainable_layers 1 --save_strategy no";
        sandbox.run(&format!("{job} --training_data_path {name}.jsonl --save_model_dir {name}")).succeeded();
    }
    sandbox
}

fn loss(sandbox: &Sandbox, model: &str, data: &str) -> f64 {
    let scores = sandbox.run(&format!("eval --model_name_or_path {model} --validation_data_path {data}.jsonl")).json();
    scores["eval_loss"].as_f64().unwrap()
}

#[test]
fn an_average_is_the_weighted_mean_and_copies_what_is_equal() {
    let sandbox = with_experts();
    sandbox.copy_fixture("granite_moe/stacked", "stacked");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        sandbox.write(&format!("stacked/{name}"), sandbox.read(&format!("moe/{name}")));
    }
    sandbox.run("merge --models low high stacked --weights 1 2 4 --output_dir mean").succeeded();
    let [low, high, base, mean] = ["low", "high", "moe", "mean"].map(|name| Tensors::read(&sandbox.path(name)).0);
    assert!(mean.keys().eq(base.keys()));
    for (name, values) in mean {
        let expected = |at: usize| {
            [(1.0, &low), (2.0, &high), (4.0, &base)].map(|(share, all)| (share / 7f64) as f32 * all[&name][at])
        };
        let expected = (0..values.len()).map(|at| half::bf16::from_f32(expected(at).iter().sum()).to_f32());
        assert!(values == if name.contains("layers.1.") { expected.collect() } else { base[&name].clone() }, "{name}");
    }
    assert!(loss(&sandbox, "mean", "both") < loss(&sandbox, "moe", "both"));
    assert!(sandbox.read("mean/README.md").contains("| high | 0.2857 |"));
}

#[test]
fn thirds_of_one_float32_model_are_that_model() {
    let (sandbox, model) = (Sandbox::new(), fixture("llama_biased/model"));
    sandbox.run(&format!("merge --output_dir mean --models {0} {0} {0}", model.display())).succeeded();
    assert!(Tensors::read(&sandbox.path("mean")) == Tensors::read(&model));
}

#[test]
fn models_that_do_not_fit_each_other_are_refused() {
    let sandbox = cli::sandbox();
    let variant = |name: &str, file: &str, from: &str, to: &str| {
        for file in sandbox.names("moe") {
            sandbox.write(&format!("{name}/{file}"), std::fs::read(sandbox.path(&format!("moe/{file}"))).unwrap());
        }
        sandbox.write(&format!("{name}/{file}"), sandbox.read(&format!("moe/{file}")).replace(from, to));
    };
    variant("wider", "config.json", "\"intermediate_size\": 8", "\"intermediate_size\": 16");
    variant("scaled", "config.json", "\"logits_scaling\": 2.0", "\"logits_scaling\": 4.0");
    variant("reworded", "tokenizer.json", "three", "four");
    for (flags, cause) in [
        ("moe dense", "architecture"),
        ("moe wider", "intermediate (8 against 16)"),
        ("moe scaled", "logit scale"),
        ("moe reworded", "tokenizers"),
        ("moe moe --weights 1", "1 weights for 2"),
        ("moe moe --weights 1 -1", "not negative"),
        ("moe moe --top_k 1", "--method cbtm"),
        ("moe moe --method cbtm", "--domains"),
        ("moe --output_dir moe", "would be lost"),
    ] {
        sandbox.run(&format!("merge --output_dir mean --models {flags}")).failed(1, cause);
    }
    assert!(!sandbox.path("mean").exists());
}

#[test]
fn unrelated_models_of_one_shape_are_not_averaged() {
    let sandbox = Sandbox::with_fixture("mixtral");
    sandbox.copy_fixture("mixtral/model", "other");
    edit_weights(&sandbox.path("other/model.safetensors"), |_, values| values.reverse());
    sandbox.run("merge --models model other --output_dir mean").failed(1, "unrelated");
    sandbox.run("train job.json --learning_rate 0.05 --max_steps 30 --save_model_dir far").succeeded();
    sandbox.run("merge --models model far --output_dir mean").succeeded();
}

#[test]
fn an_ensemble_of_one_expert_is_that_expert() {
    let sandbox = with_experts();
    sandbox.run("merge --method cbtm --models low --domains low.jsonl --output_dir one").succeeded();
    assert_numbers_close(&[loss(&sandbox, "one", "both")], &[loss(&sandbox, "low", "both")], 1e-6, "loss");
    let text = |model| sandbox.run(&format!("generate --model_name_or_path {model} --prompt one --max_new_tokens 9"));
    assert_eq!(text("one").succeeded(), text("low").succeeded());
    sandbox.run("train job.yaml --model_name_or_path one").failed(1, "c-BTM ensemble");

    sandbox.write("one/cbtm.json", sandbox.read("one/cbtm.json").replace("version\": 1", "version\": 2"));
    text("one").failed(1, "upgrade Flashover");
}

#[test]
fn named_and_discovered_domains_both_route_to_the_right_expert() {
    let sandbox = with_experts();
    for source in ["--domains high.jsonl low.jsonl", "--corpus both.jsonl"] {
        sandbox.run(&format!("merge --method cbtm --models high low {source} --top_k 1 --output_dir pair")).succeeded();
        for name in ["low", "high"] {
            assert_numbers_close(&[loss(&sandbox, "pair", name)], &[loss(&sandbox, name, name)], 1e-5, source);
        }
    }
}

/// If routing saw the token being predicted, each token would get the expert that likes it, and the sum would pass one.
#[test]
fn an_ensembles_chances_of_all_next_tokens_add_up_to_one() {
    let sandbox = with_experts();
    let merge =
        "merge --method cbtm --models low high --domains low.jsonl high.jsonl --temperature 3 --output_dir pair";
    sandbox.run(merge).succeeded();
    let data_set = |id: u32| {
        sandbox
            .write(&format!("{id}.jsonl"), json!({"input_ids": [31, 50, id], "labels": [-100, -100, id]}).to_string());
        json!({"data_paths": [format!("{id}.jsonl")], "split": {"validation": 1}})
    };
    sandbox.write("all.json", json!({"datasets": Value::from_iter((0..67).map(data_set))}).to_string());
    let scores = sandbox.run("eval --model_name_or_path pair --data_config_path all.json").json();
    let chances = scores["datasets"].as_object().unwrap().values().map(|it| 1.0 / it["perplexity"].as_f64().unwrap());
    assert_numbers_close(&[chances.sum()], &[1.0], 1e-5, "the sum");
}

#[test]
fn a_merge_names_the_base_model_if_all_of_its_experts_do() {
    let sandbox = Sandbox::new();
    for (name, base) in [("a", "owner/base"), ("b", "owner/base"), ("c", "owner/other")] {
        sandbox.copy_fixture("llama/model", name);
        let mut card = ModelCard::new(name, "transformers");
        card.base_models("finetune", [base]);
        card.write(&sandbox.path(name)).unwrap();
    }
    for (models, base) in [("a b", Some("owner/base")), ("a c", None)] {
        sandbox.run(&format!("merge --models {models} --output_dir mean")).succeeded();
        assert_eq!(ModelCard::read(&sandbox.path("mean")).unwrap().base_model(), base);
    }
}
