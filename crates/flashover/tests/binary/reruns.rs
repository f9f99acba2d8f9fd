//! Jobs that meet an earlier run, or other files, in their folders.

use std::fs;

use crate::checkpoints::{append, assert_refused_harmlessly, checkpoints, files_under, rewind_to};
use crate::sandbox::Sandbox;
use crate::tensors::Tensors;

pub const JOB: &str =
    "train job.json --max_steps 4 --lr_scheduler_type constant --warmup_steps 0 --save_model_dir tuned";
pub const SAVING: &str = "--save_strategy steps --save_steps 2";

fn steps_taken(sandbox: &Sandbox, job: &str) -> usize {
    let ran = sandbox.run(job);
    ran.succeeded();
    ran.stderr.matches("{'loss': ").count()
}

#[test]
fn a_finished_job_with_another_key_is_refused_and_the_same_one_changes_nothing() {
    let (sandbox, job) = (Sandbox::with_fixture("llama"), format!("{JOB} {SAVING}"));
    sandbox.run(&job).succeeded();
    for (key, value) in
        [("learning_rate", "0.1"), ("weight_decay", "0"), ("torch_dtype", "float32"), ("optim", "adamw_8bit")]
    {
        assert_refused_harmlessly(&sandbox, &format!("{job} --{key} {value}"), &format!("differs in its {key} ("));
    }
    assert_refused_harmlessly(&sandbox, &format!("{job} --adam_beta1 0"), "resume_from_checkpoint to false");
    assert_refused_harmlessly(&sandbox, &format!("{job} --max_steps 3"), "has already taken 4 steps");

    append(&sandbox, "tuned/generation_config.json", "\n");
    let before = files_under(&sandbox.path(""));
    sandbox.run(&format!("{job} --acceleration none --logging_steps 2 --save_total_limit 1")).succeeded();
    assert!(files_under(&sandbox.path("")) == before);
    fs::remove_dir_all(sandbox.path("tuned")).unwrap();
    assert_eq!(steps_taken(&sandbox, &job), 0);
    assert_eq!(Tensors::read(&sandbox.path("tuned")), Tensors::read(&sandbox.path("out/checkpoint-4")));

    // Its last steps are in no checkpoint, and only in the model.
    rewind_to(&sandbox, 2);
    assert_refused_harmlessly(&sandbox, &format!("{job} --learning_rate 0.1"), "finished at step 4");
}

#[test]
fn an_abandoned_run_is_neither_resumed_nor_deleted() {
    for leaving in ["false", "out/checkpoint-2"] {
        let sandbox = Sandbox::with_fixture("llama");
        sandbox.run(&format!("{JOB} {SAVING}")).succeeded();
        let (first, other) = (Tensors::read(&sandbox.path("tuned")), format!("{JOB} --learning_rate 0.01"));
        let steps = steps_taken(&sandbox, &format!("{other} --resume_from_checkpoint {leaving}"));
        let second = Tensors::read(&sandbox.path("tuned"));
        assert_eq!(steps_taken(&sandbox, &format!("{other} {SAVING} --save_total_limit 1")), steps);
        assert!(Tensors::read(&sandbox.path("tuned")) == second && second != first && checkpoints(&sandbox) == [4]);
        for kept in ["out/abandoned-1/checkpoint-4", "out/replaced-model-1"] {
            assert_eq!(Tensors::read(&sandbox.path(kept)), first);
        }
        assert!(!sandbox.path("out/replaced-model-2").exists());
    }
}

#[test]
fn the_last_steps_model_is_saved_in_output_dir_unless_the_job_declines() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.run("train job.json --save_final_model false").succeeded();
    assert!(sandbox.path("out/.complete").exists() && !sandbox.path("out/config.json").exists());
    sandbox.run("train job.json").succeeded();
    sandbox.run("train job.json --output_dir other --save_model_dir tuned").succeeded();
    assert_eq!(Tensors::read(&sandbox.path("out")), Tensors::read(&sandbox.path("tuned")));
    assert!(!sandbox.path("other/config.json").exists());
}

#[test]
fn only_the_model_of_the_same_output_dir_is_replaced() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.run(JOB).succeeded();
    sandbox.copy_fixture("mixtral/model", "foreign");
    for flags in ["--save_model_dir foreign", "--save_model_dir foreign --peft_method lora", "--output_dir other"] {
        assert_refused_harmlessly(&sandbox, &format!("{JOB} {flags}"), "overwrite_output_dir");
    }
    assert_refused_harmlessly(&sandbox, "train job.json --output_dir foreign", "output_dir foreign holds a model");
    assert_refused_harmlessly(&sandbox, "train job.json --output_dir model --overwrite_output_dir", "would be lost");

    fs::remove_dir_all(sandbox.path("out")).unwrap();
    sandbox.run(&format!("{JOB} --peft_method lora")).succeeded();
    assert!(!sandbox.path("tuned/config.json").exists() && sandbox.path("out/replaced-model-1/config.json").exists());
    sandbox.copy_fixture("mixtral/model", "tuned");
    assert_refused_harmlessly(&sandbox, JOB, "overwrite_output_dir");
    sandbox.run(&format!("{JOB} --overwrite_output_dir")).succeeded();
    assert_eq!(Tensors::read(&sandbox.path("tuned")), Tensors::read(&sandbox.path("out/replaced-model-1")));
    assert!(!sandbox.path("out/replaced-model-2").exists());
}

#[test]
fn a_merge_replaces_only_a_merge() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.run(&format!("{JOB} --peft_method lora")).succeeded();
    sandbox.run("train job.json --output_dir trained").succeeded();
    for merge in ["merge --adapter tuned --output_dir", "merge --models model model --output_dir"] {
        assert_refused_harmlessly(&sandbox, &format!("{merge} trained"), "overwrite_output_dir");
        sandbox.run(&format!("{merge} merged")).succeeded();
        sandbox.write("merged/README.md", "Mine");
    }
    assert_refused_harmlessly(&sandbox, "train job.json --save_model_dir merged", "overwrite_output_dir");
    sandbox.run("merge --adapter tuned --output_dir trained --overwrite_output_dir").succeeded();
}

#[test]
fn an_output_that_is_an_input_is_refused() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.run("train job.json --do_dataprocessing_only --output_dir data").succeeded();
    sandbox.write("tuned/config.json", sandbox.read("job.json"));
    for job in [
        "train job.json --do_dataprocessing_only --output_dir data --training_data_path data/train_dataset/ds_00000.parquet",
        "train tuned/config.json --save_model_dir tuned --overwrite_output_dir",
        "train job.json --training_logs_filename ../rows.jsonl",
        "train job.json --dump_gradients job.json",
        "train job.json --dump_gradients model/model-00001-of-00003.safetensors",
    ] {
        assert_refused_harmlessly(&sandbox, job, "is an input");
    }
}

#[test]
fn the_log_file_loses_the_steps_that_a_kill_lost() {
    let (sandbox, job) = (Sandbox::with_fixture("llama"), format!("{JOB} {SAVING} --validation_data_path rows.jsonl"));
    let steps = || {
        let step = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["data"]["step"].as_u64().unwrap();
        sandbox.read("out/training_logs.jsonl").lines().map(step).collect::<Vec<_>>()
    };
    sandbox.run(&job).succeeded();
    for saved in [2, 0] {
        rewind_to(&sandbox, saved);
        fs::remove_file(sandbox.path("out/.complete")).unwrap();
        append(&sandbox, "out/training_logs.jsonl", "{\"data\": {\"ep");
        sandbox.run(&job).succeeded();
        assert_eq!(steps(), [1, 2, 3, 4, 4]);
    }
}

#[test]
fn training_on_keeps_a_model_whose_files_were_edited() {
    let (sandbox, job) = (Sandbox::with_fixture("llama"), format!("{JOB} {SAVING}"));
    sandbox.run(&job).succeeded();
    sandbox.write("tuned/generation_config.json", r#"{"temperature": 0.3}"#);
    sandbox.run(&format!("{job} --max_steps 6")).succeeded();
    assert_eq!(sandbox.read_json("out/replaced-model-1/generation_config.json")["temperature"], 0.3);
}

#[test]
fn eval_holds_out_no_more_rows_than_training_did() {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.run(&format!("{JOB} --validation_split 0.2")).succeeded();
    let eval = "eval job.json --save_model_dir tuned --validation_split";
    sandbox.run(&format!("{eval} 0.2")).succeeded();
    sandbox.run(&format!("{eval} 0.5")).failed(1, "would not be a held-out one");

    sandbox.run(&format!("{eval} 0.1")).succeeded();
    let rows = sandbox.read("rows.jsonl");
    sandbox.write("rows.jsonl", rows.replace('\n', "\r\n"));
    sandbox.run(&format!("{eval} 0.2")).succeeded();
    sandbox.write("rows.jsonl", Vec::from_iter(rows.lines().rev()).join("\n"));
    sandbox.run(&format!("{eval} 0.2")).failed(1, "rows.jsonl has changed since");
    sandbox.run(&format!("{eval} 0.2 --model_name_or_path model")).succeeded();
}

#[test]
fn an_adapter_is_scored_as_it_was_trained_where_its_base_has_another_stop() {
    let sandbox = crate::cli::sandbox();
    let chat =
        serde_json::json!({"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]});
    sandbox.write("chats.jsonl", format!("{chat}\n").repeat(4));
    let template = "{% for turn in messages %}{{ turn.role }} : {{ turn.content }} <s>{% endfor %}\
                    {% if add_generation_prompt %}assistant :{% endif %}";
    let job = serde_json::json!({
        "model_name_or_path": "dense", "training_data_path": "chats.jsonl", "validation_split": 0.25,
        "chat_template": template, "peft_method": "lora", "output_dir": "out", "max_steps": 1,
    });
    sandbox.write("chats.json", job.to_string());
    sandbox.run("train chats.json").succeeded();
    let history = sandbox.read_json("out/trainer_state.json")["log_history"].take();
    let trained = history.as_array().unwrap().iter().find_map(|entry| entry["eval_loss"].as_f64()).unwrap();
    assert!((sandbox.run("eval chats.json").json()["eval_loss"].as_f64().unwrap() - trained).abs() < 1e-4);
}
