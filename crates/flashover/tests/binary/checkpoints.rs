//! Saving and resuming.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::sandbox::Sandbox;
use crate::tensors::Tensors;

/// 3 epochs of 4 shuffled steps, on a cosine schedule.
pub const JOB: &str = "train job.json --per_device_train_batch_size 5 --max_steps 12 --train_sampling_strategy random \
                       --lr_scheduler_type cosine --warmup_steps 4 --save_strategy steps --save_steps 2 \
                       --save_model_dir tuned";

/// What a run ends with, apart from its timings.
#[derive(Debug, PartialEq)]
pub struct Ending(Tensors, [Vec<f64>; 6]);

pub fn ending(sandbox: &Sandbox) -> Ending {
    let keys = ["loss", "grad_norm", "learning_rate", "num_tokens", "eval_loss", "train_loss"];
    Ending(Tensors::read(&sandbox.path("tuned")), keys.map(|key| sandbox.logged("out", key)))
}

fn finished(flags: &str) -> (Sandbox, Ending) {
    let sandbox = Sandbox::with_fixture("granite_moe");
    sandbox.run(&format!("{JOB} {flags}")).succeeded();
    let ending = ending(&sandbox);
    fs::remove_dir_all(sandbox.path("tuned")).unwrap();
    (sandbox, ending)
}

pub fn checkpoints(sandbox: &Sandbox) -> Vec<usize> {
    let names = sandbox.names("out");
    let mut steps: Vec<_> = names.iter().filter_map(|name| name.strip_prefix("checkpoint-")?.parse().ok()).collect();
    steps.sort_unstable();
    steps
}

/// Every file under `folder`, with its contents.
pub fn files_under(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|it| if it.is_dir() { files_under(&it) } else { [(it.clone(), fs::read(it).unwrap())].into() })
        .collect()
}

/// Runs a job that must be refused for this `cause`, and change no file.
#[track_caller]
pub fn assert_refused_harmlessly(sandbox: &Sandbox, job: &str, cause: &str) {
    let files =
        || Vec::from_iter(files_under(&sandbox.path("")).into_iter().filter(|(it, _)| !it.ends_with("error.log")));
    let before = files();
    sandbox.run(job).failed(1, cause);
    assert!(files() == before, "`{job}` changed some file");
}

pub fn append(sandbox: &Sandbox, name: &str, text: &str) {
    sandbox.write(name, sandbox.read(name) + text);
}

/// Leaves the checkpoints that a kill after `step` would.
pub fn rewind_to(sandbox: &Sandbox, step: usize) {
    for later in checkpoints(sandbox).into_iter().filter(|&saved| saved > step) {
        fs::remove_dir_all(sandbox.path(&format!("out/checkpoint-{later}"))).unwrap();
    }
}

#[test]
fn a_resumed_run_continues_bit_for_bit() {
    // Saving in bf16 rounds the weights, which resuming must not.
    for flags in
        ["", "--torch_dtype bfloat16", "--acceleration none", "--trainable_layers 1 --packing --max_seq_length 32"]
    {
        let (sandbox, uninterrupted) = finished(flags);
        for step in [6, 2] {
            rewind_to(&sandbox, step);
            let ran = sandbox.run(&format!("{JOB} {flags}"));
            ran.succeeded();
            assert_eq!(ran.stderr.matches("{'loss': ").count(), 12 - step);
            assert!(ending(&sandbox) == uninterrupted, "{flags} from step {step}");
            assert_eq!(sandbox.read("out/training_logs.jsonl").lines().count(), 12);
        }
    }
}

#[test]
fn a_path_resumes_there_and_false_starts_afresh() {
    let (sandbox, uninterrupted) = finished("");
    fs::rename(sandbox.path("out/checkpoint-4"), sandbox.path("kept")).unwrap();
    for (resume, steps) in [("kept", 8), ("false", 12), ("true", 0)] {
        let ran = sandbox.run(&format!("{JOB} --resume_from_checkpoint {resume}"));
        ran.succeeded();
        assert_eq!(ran.stderr.matches("{'loss': ").count(), steps);
        assert!(ending(&sandbox) == uninterrupted, "{resume}");
    }
    assert_eq!(sandbox.read("out/training_logs.jsonl").lines().count(), 12 + 8 + 12);
    sandbox.run(&format!("{JOB} --resume_from_checkpoint model")).failed(1, "cannot resume from model");
}

#[test]
fn damaged_checkpoints_are_skipped_with_a_warning() {
    let (sandbox, uninterrupted) = finished("");
    let alter = |name: &str, change: fn(&mut Vec<u8>)| {
        let mut bytes = fs::read(sandbox.path(name)).unwrap();
        change(&mut bytes);
        sandbox.write(name, bytes);
    };
    alter("out/checkpoint-12/model.safetensors", |bytes| bytes.truncate(1000));
    alter("out/checkpoint-10/resume/first_moments.safetensors", |bytes| *bytes.last_mut().unwrap() ^= 1);
    alter("out/checkpoint-8/flashover_checkpoint.json", Vec::clear);
    let ran = sandbox.run(JOB);
    ran.succeeded();
    assert_eq!(ran.stderr.matches("skipping").count(), 3, "{}", ran.stderr);
    assert!(ran.stderr.contains("resuming from out/checkpoint-6") && ending(&sandbox) == uninterrupted);
    assert_eq!(fs::read(sandbox.path("out/abandoned-1/checkpoint-12/model.safetensors")).unwrap().len(), 1000);
}

#[test]
fn another_model_other_data_and_a_later_format_are_refused() {
    let (sandbox, _) = finished("");
    sandbox.copy_fixture("mixtral/model", "other");
    sandbox.write("fewer.jsonl", sandbox.read("rows.jsonl").split_once('\n').unwrap().1);
    for (flags, cause) in [
        ("--model_name_or_path other", "differs in its model"),
        ("--training_data_path fewer.jsonl", "training data"),
        ("--seed 7", "data seed"),
        ("--model_name_or_path out/checkpoint-2", "could replace"),
        ("--save_model_dir model", "would be lost"),
    ] {
        sandbox.run(&format!("{JOB} {flags}")).failed(1, cause);
    }
    let manifest = "out/checkpoint-12/flashover_checkpoint.json";
    sandbox.write(manifest, sandbox.read(manifest).replace("\"format_version\": 2", "\"format_version\": 99"));
    sandbox.run(JOB).failed(1, "upgrade Flashover");
    assert!(sandbox.path("out/.complete").exists() && checkpoints(&sandbox).len() == 6);
}

#[test]
fn a_checkpoint_is_a_model_with_or_without_its_optimizer() {
    let (sandbox, Ending(tuned, _)) = finished("--save_only_model --save_total_limit 2");
    assert_eq!(checkpoints(&sandbox), [10, 12]);
    assert!(!sandbox.path("out/checkpoint-12/resume").exists());
    assert_eq!(Tensors::read(&sandbox.path("out/checkpoint-12")), tuned);
    sandbox.run("eval --model_name_or_path out/checkpoint-12 --validation_data_path rows.jsonl").succeeded();
    sandbox.run(&format!("{JOB} --resume_from_checkpoint out/checkpoint-10")).failed(1, "save_only_model");
    assert_refused_harmlessly(&sandbox, JOB, "none can be resumed");
}

#[test]
fn saving_into_used_folders_replaces_the_old_weights_and_nothing_else() {
    let (sandbox, Ending(tuned, _)) = finished("");
    sandbox.copy_fixture("llama/model", "tuned");
    let foreign = ["tuned/notes.txt", "out/checkpoint-2/notes.txt", "out/checkpoint-99/notes.txt"];
    foreign.iter().for_each(|name| sandbox.write(name, "mine"));
    rewind_to(&sandbox, 4);
    sandbox.write(foreign[2], "mine");
    sandbox.run(&format!("{JOB} --save_total_limit 1 --overwrite_output_dir")).succeeded();
    assert_eq!(Tensors::read(&sandbox.path("tuned")), tuned);
    assert!(!sandbox.names("tuned").iter().any(|name| name.contains("-of-") || name.contains("index")));
    assert!(foreign.iter().all(|name| sandbox.read(name) == "mine"));
    assert_eq!(sandbox.names("out/checkpoint-2"), ["notes.txt"]);
}

#[test]
fn a_non_finite_loss_saves_nothing_over_good_files() {
    let (sandbox, _) = finished("");
    sandbox.copy_fixture("llama/model", "tuned");
    rewind_to(&sandbox, 6);
    let good = ["tuned", "out/checkpoint-6"].map(|folder| Tensors::read(&sandbox.path(folder)));
    sandbox
        .run(&format!("{JOB} --learning_rate 1e38 --save_total_limit 1 --overwrite_output_dir"))
        .failed(203, "finite");
    assert_eq!(["tuned", "out/checkpoint-6"].map(|folder| Tensors::read(&sandbox.path(folder))), good);
    assert!(!sandbox.path("out/.complete").exists());
}

#[test]
fn weights_that_the_last_step_made_non_finite_are_never_saved() {
    for saving in ["no", "epoch"] {
        let sandbox = Sandbox::with_fixture("llama");
        let flags = "--max_steps 1 --warmup_steps 0 --learning_rate 1e30 --weight_decay 1e30";
        let ran = sandbox.run(&format!("train job.json {flags} --save_strategy {saving}"));
        ran.failed(203, "finite");
        assert_eq!(sandbox.names("out"), ["training_logs.jsonl"]);
    }
}

#[test]
fn an_edited_checkpoint_resumes_and_outlives_the_limit() {
    let (sandbox, uninterrupted) = finished("");
    rewind_to(&sandbox, 6);
    for name in ["6/README.md", "6/trainer_state.json", "6/generation_config.json", "2/config.json"] {
        append(&sandbox, &format!("out/checkpoint-{name}"), "\n");
    }
    let edited = [2, 6].map(|step| files_under(&sandbox.path(&format!("out/checkpoint-{step}"))));
    let ran = sandbox.run(&format!("{JOB} --save_total_limit 1"));
    assert!(ran.stderr.contains("resuming from out/checkpoint-6") && ending(&sandbox) == uninterrupted, "{ran:?}");
    assert_eq!(checkpoints(&sandbox), [2, 6, 12]);
    assert!([2, 6].map(|step| files_under(&sandbox.path(&format!("out/checkpoint-{step}")))) == edited);
}

#[test]
fn a_job_that_can_resume_none_of_the_checkpoints_is_refused() {
    let sandbox = Sandbox::with_fixture("llama");
    let job = "train job.json --save_strategy epoch";
    sandbox.copy_fixture("llama/model", "out/checkpoint-5");
    assert_refused_harmlessly(&sandbox, job, "none can be resumed (out/checkpoint-5: cannot read its flashover_check");
    sandbox.run(&format!("{job} --resume_from_checkpoint false")).succeeded();
    assert!(sandbox.path("out/abandoned-1/checkpoint-5/config.json").exists());
    sandbox.write("out/checkpoint-5/resume/state.json", "{}");
    assert_refused_harmlessly(&sandbox, job, "its resume/state.json has 2 bytes");
}

#[test]
fn listed_steps_outlive_the_limit_and_must_be_reached() {
    let (sandbox, _) = finished("--save_at_steps 1 4 --save_total_limit 2");
    assert_eq!(checkpoints(&sandbox), [1, 4, 10, 12]);
    assert_refused_harmlessly(&sandbox, &format!("{JOB} --save_at_steps 13"), "the run ends at step 12");
}

#[test]
fn switching_four_bit_weights_is_refused() {
    for (first, others) in [("nf4", ["false", "fp4"]), ("false", ["nf4", "fp4"])] {
        let (sandbox, job) = (Sandbox::with_fixture("granite_moe"), format!("{JOB} --peft_method lora --bnb_qlora"));
        sandbox.run(&format!("{job} {first} --max_steps 2")).succeeded();
        others.iter().for_each(|other| assert_refused_harmlessly(&sandbox, &format!("{job} {other}"), "4-bit weights"));
    }
}
