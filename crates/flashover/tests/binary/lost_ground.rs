//! Runs whose folders or streamed data change under them.

use std::fs;

use serde_json::json;

use crate::checkpoints::{assert_refused_harmlessly, checkpoints};
use crate::running::Running;
use crate::sandbox::Sandbox;
use crate::tensors::Tensors;

/// Long enough that its log fills the pipe, so it cannot end before the test lets it.
const JOB: &str = "train job.json --per_device_train_batch_size 1 --max_steps 400 --save_model_dir tuned";

/// Starts the job, and stops it at some step while `meddle` runs. Returns its exit status.
fn meddled_with(sandbox: &Sandbox, meddle: impl FnOnce()) -> Option<i32> {
    let mut run =
        Running::start(sandbox, &format!("{JOB} --save_strategy steps --save_steps 200 --save_total_limit 1"));
    run.await_line("{'loss': ");
    run.signal("STOP");
    meddle();
    run.signal("CONT");
    run.status()
}

#[test]
fn folders_that_are_removed_are_made_again_and_never_shared() {
    let sandbox = Sandbox::with_fixture("llama");
    let remove = || ["out", "tuned"].iter().for_each(|name| fs::remove_dir_all(sandbox.path(name)).unwrap());
    assert_eq!(meddled_with(&sandbox, remove), Some(0));
    let first = Tensors::read(&sandbox.path("tuned"));
    assert!(Tensors::read(&sandbox.path("out/checkpoint-400")) == first && sandbox.path("out/.complete").exists());

    remove();
    let intrude = || {
        remove();
        sandbox.run(&format!("{JOB} --max_steps 2 --save_strategy epoch")).succeeded();
    };
    assert_eq!(meddled_with(&sandbox, intrude), Some(1));
    assert!(sandbox.read("error.log").contains("tuned.rescued-1"));
    assert!(Tensors::read(&sandbox.path("tuned.rescued-1")) == first);
    assert!(Tensors::read(&sandbox.path("out.rescued-1/checkpoint-400")) == first);
    assert!(Tensors::read(&sandbox.path("tuned")) == Tensors::read(&sandbox.path("out/checkpoint-2")));
    assert!(checkpoints(&sandbox) == [2] && sandbox.logged("out", "loss").len() == 2);
}

#[test]
fn a_bad_row_late_in_a_stream_saves_and_the_mended_file_resumes() {
    let row = |number: usize| format!("{}\n", json!({"input_ids": [number % 61, number / 61 % 61]}));
    let rows = |numbers: std::ops::Range<usize>| numbers.map(row).collect::<String>();
    let config =
        json!({"dataprocessor": {"streaming": true}, "datasets": [{"name": "all", "data_paths": ["rows.jsonl"]}]});
    let job = "train job.json --training_data_path null --data_config_path data.json --per_device_train_batch_size 1000 \
               --max_steps 6 --acceleration none";
    let [whole, mended] = [(); 2].map(|()| Sandbox::with_fixture("llama"));
    for sandbox in [&whole, &mended] {
        sandbox.write("data.json", config.to_string());
    }
    whole.write("rows.jsonl", rows(0..7000));
    whole.run(job).succeeded();

    mended.write("rows.jsonl", rows(0..6500) + "{oops\n" + &rows(6500..7000));
    let ran = mended.run(job);
    ["stopped after step 4, which is saved", "6501"].iter().for_each(|cause| ran.failed(1, cause));
    assert!(checkpoints(&mended) == [4] && !mended.path("out/.complete").exists());
    mended.write("rows.jsonl", rows(1..7000));
    assert_refused_harmlessly(&mended, job, "differs in its training data");
    mended.write("rows.jsonl", rows(0..7000));
    let ran = mended.run(job);
    assert!(ran.stderr.contains("resuming from out/checkpoint-4"), "{ran:?}");
    assert!(Tensors::read(&mended.path("out")) == Tensors::read(&whole.path("out")));
}
