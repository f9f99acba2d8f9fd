//! Tokens that are new or were never trained, where the embedding and the head are otherwise frozen.

use serde_json::{Value, json};

use crate::adapter_forms::edit;
use crate::cli;
use crate::sandbox::{Ran, Sandbox};
use crate::tensors::{Tensors, assert_numbers_close, edit_weights};

const WIDTH: usize = 32;
/// The id of `</s>`, which ends every answer.
const END: usize = 2;
const EMBEDDING: &str = "model.embed_tokens.weight";
const JOB: &str = "train job.yaml --model_name_or_path base --learning_rate 0.02 --lr_scheduler_type constant";

/// With a `base` in which `spoil` has seen each token matrix.
fn sandbox(fixture: &str, spoil: fn(&mut [f32])) -> Sandbox {
    let sandbox = cli::sandbox();
    sandbox.copy_fixture(&format!("{fixture}/model"), "base");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        sandbox.write(&format!("base/{name}"), sandbox.read(&format!("moe/{name}")));
    }
    edit_weights(&sandbox.path("base/model.safetensors"), |name, values| {
        if name == EMBEDDING || name == "lm_head.weight" {
            spoil(values);
        }
    });
    sandbox
}

/// Of equal logits the first wins, and so it is never the end.
fn equal(matrix: &mut [f32]) {
    matrix.copy_within(WIDTH..2 * WIDTH, END * WIDTH);
}

fn all_but_equal(matrix: &mut [f32]) {
    equal(matrix);
    matrix[END * WIDTH..][..WIDTH].iter_mut().step_by(2).for_each(|value| *value *= 1.03);
}

fn zero(matrix: &mut [f32]) {
    matrix[END * WIDTH..][..WIDTH].fill(0.0);
}

fn loss(sandbox: &Sandbox, model: &str) -> f64 {
    let eval = format!("eval job.yaml --validation_data_path rows.jsonl --model_name_or_path {model}");
    sandbox.run(&eval).json()["eval_loss"].as_f64().unwrap()
}

/// The ids whose rows differ between two models' token matrices, for each matrix.
fn changed_rows(sandbox: &Sandbox, models: [&str; 2]) -> Vec<Vec<usize>> {
    let [one, other] = models.map(|model| Tensors::read(&sandbox.path(model)).0);
    let changed = |name: &str| {
        let rows = one[name].chunks(WIDTH).zip(other[name].chunks(WIDTH)).enumerate();
        rows.filter(|(_, (one, other))| one != other).map(|(id, _)| id).collect()
    };
    [EMBEDDING, "lm_head.weight"].into_iter().filter(|name| one.contains_key(*name)).map(changed).collect()
}

#[test]
fn lora_learns_to_stop_with_a_token_that_the_base_never_saw() {
    for (fixture, spoil) in
        [("granite_moe", equal as fn(&mut [f32])), ("qwen3_moe", all_but_equal), ("qwen3_moe", zero)]
    {
        let sandbox = sandbox(fixture, spoil);
        let lora = "--peft_method lora --target_modules all-linear --lora_dropout 0 --learning_rate 0.005";
        sandbox.run(&format!("{JOB} {lora} --max_steps 60 --logging_steps 5 --save_model_dir tuned")).succeeded();
        let mut generate = sandbox.command("generate --model_name_or_path tuned --max_new_tokens 9 --prompt");
        let ran = Ran::of(generate.arg("### Question: what is one plus one?\n### Response:"));
        assert_eq!(ran.succeeded().trim(), "two", "{fixture}");
        assert_eq!(sandbox.logged("out", "mean_token_accuracy").last(), Some(&1.0), "{fixture}");

        sandbox.run("merge --adapter tuned --output_dir merged --torch_dtype float32").succeeded();
        assert_numbers_close(&[loss(&sandbox, "merged")], &[loss(&sandbox, "tuned")], 1e-3, fixture);
        // An untied embedding's row of the last token gets no gradient.
        let rows = if fixture == "granite_moe" { vec![vec![END]] } else { vec![vec![], vec![END]] };
        assert_eq!(changed_rows(&sandbox, ["merged", "base"]), rows, "{fixture}");
    }
}

#[test]
fn tokens_that_were_trained_stay_out_of_the_adapter() {
    let sandbox = sandbox("qwen3_moe", |_| ());
    sandbox.run(&format!("{JOB} --peft_method lora --save_model_dir tuned")).succeeded();
    assert!(Tensors::read(&sandbox.path("tuned")).0.keys().all(|name| name.contains(".layers.")));
}

#[test]
fn a_rows_gradient_is_that_of_a_full_fine_tune() {
    for fixture in ["granite_moe", "qwen3_moe"] {
        let sandbox = sandbox(fixture, equal);
        sandbox.write("rows.jsonl", sandbox.read("rows.jsonl").replace("what", "</s> what"));
        let gradients = |name: &str, flags: &str| {
            sandbox.run(&format!("{JOB} --output_dir {name} --dump_gradients {name}.safetensors {flags}")).succeeded();
            Tensors::read(&sandbox.path(&format!("{name}.safetensors"))).0
        };
        let (full, mut rows) = (gradients("full", ""), gradients("rows", "--trainable_layers 1 --token_budget 1"));
        rows.retain(|name, _| !name.contains(".layers."));
        let names = [(EMBEDDING, "model.embed_tokens.lora_embedding_B"), ("lm_head.weight", "lm_head.lora_A.weight")];
        let row_of = |(whole, own): (&str, &str)| {
            Some((format!("base_model.model.{own}"), full.get(whole)?[END * WIDTH..][..WIDTH].to_vec()))
        };
        Tensors(rows).assert_close(&Tensors(names.into_iter().filter_map(row_of).collect()), 1e-4, fixture);
    }
}

#[test]
fn new_tokens_train_beside_some_layers_and_no_other_rows_do() {
    let sandbox = sandbox("qwen3_moe", |_| ());
    let rows = sandbox.read("rows.jsonl").replace("Response: ", "Response: <a> <b> ");
    sandbox.write("rows.jsonl", rows);
    sandbox
        .run(&format!("{JOB} --frozen_parameters embed_tokens --add_special_tokens <a>"))
        .failed(1, "keeps their rows");
    let job = format!("{JOB} --trainable_layers 1 --add_special_tokens <a> <b> --max_steps 3 --save_model_dir tuned");
    sandbox.run(&job).succeeded();
    assert_eq!(changed_rows(&sandbox, ["tuned", "base"]), [[16, 17], [16, 17]]);
    let change = Tensors::read(&sandbox.path("tuned")).minus(&Tensors::read(&sandbox.path("base"))).0;
    assert!(change.iter().filter(|(name, _)| name.contains("layers.0.")).flat_map(|(_, it)| it).all(|&it| it == 0.0));
}

#[test]
fn rows_resume_bit_for_bit_and_train_on_in_a_saved_adapter() {
    for (fixture, flags) in [("granite_moe", "--peft_method lora"), ("qwen3_moe", "--trainable_layers 1")] {
        let [whole, halves] = [(); 2].map(|()| sandbox(fixture, equal));
        let job = format!("{JOB} {flags} --save_strategy steps --save_steps 2 --save_model_dir tuned --max_steps");
        whole.run(&format!("{job} 6")).succeeded();
        ["2", "4", "6"].iter().for_each(|steps| _ = halves.run(&format!("{job} {steps}")).succeeded());
        assert!(Tensors::read(&halves.path("tuned")) == Tensors::read(&whole.path("tuned")), "{flags}");
    }

    // The second run's data has another untrained token, `<s>`.
    let sandbox = sandbox("granite_moe", equal);
    let job = format!("{JOB} --peft_method lora --max_steps 3");
    sandbox.run(&format!("{job} --save_model_dir first")).succeeded();
    sandbox.write("rows.jsonl", sandbox.read("rows.jsonl").replace("Response: ", "Response: <s> "));
    let again = format!("{job} --model_name_or_path first --output_dir again --logging_steps 1 --lora_dropout 0.05");
    sandbox.run(&format!("{again} --save_model_dir second")).succeeded();
    sandbox.run("merge --adapter second --output_dir merged --torch_dtype float32").succeeded();
    assert_eq!(changed_rows(&sandbox, ["merged", "base"]), [[1, END]]);
    assert!(loss(&sandbox, "second") < loss(&sandbox, "first"));
}

#[test]
fn an_adapter_says_where_its_texts_end_and_its_merge_does_too() {
    let sandbox = sandbox("granite_moe", |_| ());
    for file in ["base/config.json", "base/generation_config.json"] {
        edit(&sandbox, file, &json!({"eos_token_id": 0}));
    }
    sandbox.run(&format!("{JOB} --peft_method lora --save_model_dir tuned")).succeeded();
    sandbox.run("merge --adapter tuned --output_dir merged").succeeded();
    for file in ["tuned/generation_config.json", "merged/generation_config.json", "merged/config.json"] {
        assert_eq!(sandbox.read_json(file)["eos_token_id"], Value::from([END, 0]), "{file}");
    }
}

#[test]
#[cfg(all(unix, feature = "mpi"))]
fn rows_train_on_several_ranks_as_on_one() {
    for flags in ["--peft_method lora --lora_dropout 0", "--trainable_layers 1"] {
        let [alone, shared] = [(); 2].map(|()| sandbox("qwen3_moe", equal));
        let job = format!("{JOB} {flags} --max_steps 3 --torch_dtype float32 --save_model_dir tuned");
        alone.run(&format!("{job} --per_device_train_batch_size 4")).succeeded();
        shared.run(&format!("{job} --per_device_train_batch_size 2 --num_processes 2 --zero_stage 2")).succeeded();
        assert_numbers_close(&[loss(&shared, "tuned")], &[loss(&alone, "tuned")], 1e-3, flags);
    }
}

#[test]
fn an_answer_that_is_an_added_token_is_printed() {
    let sandbox = sandbox("qwen3_moe", |_| {});
    sandbox.write("labels.jsonl", json!({"input": "what is one", "output": "<odd>"}).to_string());
    let keys = "--model_name_or_path base --training_data_path labels.jsonl --add_special_tokens <odd>";
    sandbox
        .run(&format!("train {keys} --learning_rate 0.02 --max_steps 30 --save_strategy no --output_dir tuned"))
        .succeeded();
    let mut generate = sandbox.command("generate --model_name_or_path tuned --max_new_tokens 9 --prompt");
    assert_eq!(Ran::of(generate.arg("what is one")).succeeded().trim(), "<odd>");
}
