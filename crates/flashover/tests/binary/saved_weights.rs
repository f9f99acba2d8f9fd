//! What a save does to the weights, and what goes with them.

use serde_json::json;

use crate::adapter_forms::edit;
use crate::cli;
use crate::sandbox::Sandbox;
use crate::tensors::Tensors;

/// How much of the `exact` change the `saved` one has, along it. The norms' few large steps would only add noise.
fn share_kept(saved: &Tensors, exact: &Tensors) -> f64 {
    let dot = |one: &Tensors| -> f64 {
        let matrices = one.0.iter().filter(|(name, _)| !name.contains("norm"));
        matrices.flat_map(|(name, values)| values.iter().zip(&exact.0[name])).map(|(a, b)| f64::from(a * b)).sum()
    };
    dot(saved) / dot(exact)
}

#[test]
fn small_changes_survive_in_bf16_when_a_model_is_saved_averaged_or_merged() {
    let sandbox = Sandbox::with_fixture("mixtral");
    let change = |folder: &str| Tensors::read(&sandbox.path(folder)).minus(&Tensors::read(&sandbox.path("model")));
    let train = |name: &str, flags: &str| {
        let job = "train job.json --learning_rate 2e-5 --weight_decay 0";
        sandbox.run(&format!("{job} --output_dir out/{name} --save_model_dir {name} {flags}")).succeeded();
        change(name)
    };
    let (exact, saved) = (train("exact", "--torch_dtype float32"), train("saved", ""));
    assert!((share_kept(&saved, &exact) - 1.0).abs() < 0.2, "{}", share_kept(&saved, &exact));
    assert!(train("same", "") == saved && train("other", "--seed 1") != saved);
    sandbox.run("merge --models saved model --weights 1 2 --output_dir mean").succeeded();
    let share = share_kept(&change("mean"), &saved);
    assert!((3.0 * share - 1.0).abs() < 0.2, "{share}");

    let job = "train job.json --peft_method lora --target_modules all-linear --learning_rate 1e-5";
    sandbox.run(&format!("{job} --save_model_dir adapter")).succeeded();
    sandbox.run("merge --adapter adapter --output_dir merged").succeeded();
    sandbox.run("merge --adapter adapter --output_dir wide --torch_dtype float32").succeeded();
    let share = share_kept(&change("merged"), &change("wide"));
    assert!((share - 1.0).abs() < 0.2, "{share}");
}

#[test]
fn weights_that_are_not_finite_are_never_saved() {
    for flags in
        ["--weight_decay 1e30", "--weight_decay 1e30 --peft_method lora", "--weight_decay 0.1 --torch_dtype float16"]
    {
        let sandbox = Sandbox::with_fixture("llama");
        let job = "train job.json --max_steps 1 --warmup_steps 0 --learning_rate 1e12 --save_model_dir tuned";
        sandbox.run(&format!("{job} {flags}")).failed(203, "not finite");
        assert!(["model", "adapter_model"].iter().all(|it| !sandbox.path(&format!("tuned/{it}.safetensors")).exists()));
    }
}

#[test]
fn frozen_float32_weights_keep_their_bits_through_resumes_in_bf16() {
    let [whole, thirds] = [(); 2].map(|()| Sandbox::with_fixture("llama_biased"));
    let job = "train job.json --torch_dtype bfloat16 --trainable_layers 1 --lr_scheduler_type constant --warmup_steps 0 \
               --save_strategy steps --save_steps 2 --save_model_dir tuned --max_steps";
    whole.run(&format!("{job} 6")).succeeded();
    ["2", "4", "6"].iter().for_each(|steps| _ = thirds.run(&format!("{job} {steps}")).succeeded());
    assert_eq!(thirds.logged("out", "loss"), whole.logged("out", "loss"));
    assert!(Tensors::read(&thirds.path("tuned")) == Tensors::read(&whole.path("tuned")));
}

#[test]
fn the_jobs_coefficient_turns_the_balance_loss_on_and_the_saved_model_generates_without_it() {
    let [by_config, by_job] = [(); 2].map(|()| Sandbox::with_fixture("mixtral_balanced"));
    let coefficient = by_config.read_json("model/config.json")["router_aux_loss_coef"].as_f64().unwrap();
    edit(&by_job, "model/config.json", &json!({"output_router_logits": false, "router_aux_loss_coef": 0.5}));
    by_config.run("train job.json --save_model_dir tuned").succeeded();
    by_job.run(&format!("train job.json --save_model_dir tuned --router_aux_loss_coef {coefficient}")).succeeded();
    assert_eq!(by_job.logged("out", "loss"), by_config.logged("out", "loss"));
    assert_eq!(by_config.read_json("tuned/config.json")["output_router_logits"], false);
    assert_eq!(by_job.read_json("tuned/config.json")["router_aux_loss_coef"], 0.5);

    by_config.run("train job.json --router_aux_loss_coef 0 --output_dir plain").succeeded();
    let [with, without] = ["out", "plain"].map(|folder| by_config.logged(folder, "loss")[0]);
    assert!((with - without - coefficient * by_config.logged("out", "aux_loss")[0]).abs() < 1e-5 && with > without);
    Sandbox::with_fixture("llama").run("train job.json --router_aux_loss_coef 0.1").failed(1, "no experts");
}

#[test]
fn a_sentencepiece_model_is_carried_into_every_output() {
    let sandbox = cli::sandbox();
    sandbox.write("moe/tokenizer.model", "pieces");
    sandbox.run("train job.yaml --save_model_dir tuned").succeeded();
    sandbox.run("train job.yaml --peft_method lora --output_dir lora --save_model_dir adapter").succeeded();
    sandbox.run("merge --adapter adapter --output_dir merged").succeeded();
    sandbox.run("merge --models tuned merged --output_dir mean").succeeded();
    for folder in ["tuned", "adapter", "merged", "mean"] {
        assert_eq!(sandbox.read(&format!("{folder}/tokenizer.model")), "pieces");
    }
}
