//! What the first release stored, from `tests/make_released_fixtures.py`.

use std::fs;

use crate::cards::assert_card;
use crate::checkpoints::{assert_refused_harmlessly, files_under};
use crate::sandbox::{Sandbox, fixture};
use crate::tensors::{Tensors, assert_numbers_close};

const RUNS: [&str; 2] = ["layer", "adapter"];

fn sandbox() -> Sandbox {
    let (sandbox, released) = (Sandbox::new(), fixture("../released"));
    sandbox.copy_fixture("llama/model", "model");
    for (path, contents) in files_under(&released) {
        sandbox.write(path.strip_prefix(&released).unwrap().to_str().unwrap(), contents);
    }
    sandbox
}

fn remove(sandbox: &Sandbox, folders: &[&str]) {
    folders.iter().for_each(|folder| fs::remove_dir_all(sandbox.path(folder)).unwrap());
}

#[test]
fn an_unfinished_run_resumes_to_the_end_that_it_had() {
    for run in RUNS {
        let (sandbox, out) = (sandbox(), format!("{run}/out"));
        let log = || ["loss", "train_loss"].map(|key| sandbox.logged(&out, key)).concat();
        let moments = || Tensors::read(&sandbox.path(&format!("{out}/checkpoint-4/resume/first_moments.safetensors")));
        let (old_log, old_moments) = (log(), moments());
        remove(&sandbox, &[&format!("{out}/checkpoint-4"), &format!("{run}/tuned")]);
        let ran = sandbox.run(&format!("train {run}.json"));
        ran.succeeded();
        assert!(ran.stderr.contains("checkpoint-2") && !ran.stderr.contains("start anew"), "{ran:?}");
        assert_numbers_close(&log(), &old_log, 1e-5, run);
        moments().assert_close(&old_moments, 1e-2, run);
        assert_card(&sandbox, &format!("{run}/tuned/README.md"), &["| learning_rate | 0.003 |"], &["in steps"]);
    }
}

#[test]
fn a_finished_run_is_still_its_jobs_and_goes_on() {
    for run in RUNS {
        let (sandbox, job) = (sandbox(), format!("train {run}.json"));
        assert_refused_harmlessly(&sandbox, &format!("{job} --learning_rate 0.1"), "finished at step 4");
        assert_refused_harmlessly(&sandbox, &format!("{job} --output_dir other"), "overwrite_output_dir");
        let ran = sandbox.run(&job);
        assert!(ran.status == Some(0) && !ran.stderr.contains("{'loss'"), "{ran:?}");
        sandbox.run(&format!("{job} --max_steps 6")).succeeded();
        assert_eq!(sandbox.logged(&format!("{run}/out"), "loss").len(), 2);
    }
}

#[test]
fn its_models_and_merges_are_known_without_a_record() {
    let sandbox = sandbox();
    sandbox.run("merge --adapter adapter/tuned --output_dir merged").succeeded();
    assert_refused_harmlessly(&sandbox, "merge --adapter adapter/tuned --output_dir layer/tuned", "no merge");
    sandbox.write("layer/tuned/README.md", "Mine");
    sandbox.run("train layer.json --max_steps 6").succeeded();
    remove(&sandbox, &["adapter/out/checkpoint-2", "adapter/out/checkpoint-4"]);
    sandbox.run("train adapter.json").succeeded();
}

#[test]
fn other_validation_data_and_other_weights_are_noticed() {
    let sandbox = sandbox();
    assert_refused_harmlessly(&sandbox, "train adapter.json --bnb_qlora false", "4-bit weights (nf4 then, none now)");
    sandbox.write("held_out.jsonl", sandbox.read("held_out.jsonl").split_once('\n').unwrap().1);
    let ran = sandbox.run("train layer.json --max_steps 6");
    assert!(ran.status == Some(0) && ran.stderr.contains("start anew"), "{ran:?}");
    assert_eq!(sandbox.read_json("layer/out/trainer_state.json")["best_global_step"], 6);
}

#[test]
fn data_that_tokenizes_otherwise_is_refused_with_the_way_to_go_on() {
    let sandbox = sandbox();
    sandbox.write_first_rows("rows.jsonl", 15);
    for cause in ["tokenizes some rows differently", "set model_name_or_path to layer/out/checkpoint-4"] {
        assert_refused_harmlessly(&sandbox, "train layer.json --max_steps 6", cause);
    }
    let flags = "--model_name_or_path layer/out/checkpoint-4 --output_dir next --save_model_dir next";
    sandbox.run(&format!("train layer.json {flags}")).succeeded();
}
