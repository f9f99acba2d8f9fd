//! Validation during a run, and which weights it ends with.

use std::fs;

use crate::checkpoints::{assert_refused_harmlessly, checkpoints};
use crate::sandbox::Sandbox;
use crate::tensors::{Tensors, assert_numbers_close};

const JOB: &str = "train job.json --validation_data_path held_out.jsonl --learning_rate 2e-2 --warmup_steps 0 \
                   --lr_scheduler_type constant --eval_strategy steps --eval_steps 2 --save_model_dir tuned";
const KEEPING_BEST: &str = "--save_strategy steps --save_steps 2 --load_best_model_at_end";

/// The rows are random, so learning four of them by heart soon hurts the others.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_fixture("llama");
    sandbox.write("held_out.jsonl", sandbox.read("rows.jsonl").split_inclusive('\n').skip(4).collect::<String>());
    sandbox.write_first_rows("rows.jsonl", 4);
    sandbox
}

/// Asserts that the saved model is that of `step`, by its card and by its loss on `data`.
#[track_caller]
fn assert_ends_with(sandbox: &Sandbox, step: usize, data: &str, loss: f64) {
    let scored = sandbox.run(&format!("eval --model_name_or_path tuned --validation_data_path {data}")).json();
    assert_numbers_close(&[scored["eval_loss"].as_f64().unwrap()], &[loss], 1e-6, "the saved model's loss");
    let card = sandbox.read("tuned/README.md");
    assert!(card.contains(&format!("weights of step {step},")) && card.contains(&format!("| {loss:.4} |")), "{card}");
    assert_eq!(sandbox.read_json("out/trainer_state.json")["best_global_step"], step);
}

/// The evaluated steps with their losses, best first.
fn ranking(sandbox: &Sandbox) -> Vec<(usize, f64)> {
    let mut all: Vec<_> = (2..).step_by(2).zip(sandbox.logged("out", "eval_loss")).collect();
    all.sort_by(|(_, one), (_, other)| one.total_cmp(other));
    all
}

#[test]
fn validation_data_is_scored_at_the_end_before_the_summary() {
    let sandbox = sandbox();
    sandbox.run("train job.json --validation_data_path held_out.jsonl").succeeded();
    let log = sandbox.read_json("out/trainer_state.json")["log_history"].take();
    assert!(log[5]["eval_loss"].is_f64() && log[5]["step"] == 5 && log[6]["train_loss"].is_f64(), "{log}");
    assert_eq!(sandbox.logged("out", "eval_loss").len(), 1);
}

#[test]
fn early_stopping_ends_with_the_best_weights_whatever_is_saved() {
    for saving in ["", "--save_strategy steps --save_steps 5 --save_total_limit 1"] {
        let (sandbox, job) = (sandbox(), format!("{JOB} --max_steps 100 --early_stopping_patience 2 {saving}"));
        sandbox.run(&job).succeeded();
        let (step, loss) = ranking(&sandbox)[0];
        assert_ends_with(&sandbox, step, "held_out.jsonl", loss);
        assert_eq!(checkpoints(&sandbox), [step, step + 4][..if saving.is_empty() { 1 } else { 2 }]);
        assert_refused_harmlessly(&sandbox, &format!("{job} --learning_rate 1e-3"), "finished at step");
    }
}

#[test]
fn without_the_best_checkpoint_the_best_that_remains_is_saved() {
    let (sandbox, job) = (sandbox(), format!("{JOB} {KEEPING_BEST}"));
    sandbox.run(&format!("{job} --max_steps 12")).succeeded();
    let (ranking, best_weights) = (ranking(&sandbox), Tensors::read(&sandbox.path("tuned")));
    fs::remove_dir_all(sandbox.path(&format!("out/checkpoint-{}", ranking[0].0))).unwrap();
    sandbox.write(&format!("out/checkpoint-{}/model.safetensors", ranking[1].0), "damaged");
    sandbox.run(&format!("{job} --max_steps 14")).succeeded();
    assert_ends_with(&sandbox, ranking[2].0, "held_out.jsonl", ranking[2].1);
    assert_eq!(Tensors::read(&sandbox.path("out/replaced-model-1")), best_weights);
}

#[test]
fn with_other_validation_data_the_best_starts_anew() {
    let (sandbox, job) = (sandbox(), format!("{JOB} {KEEPING_BEST}"));
    sandbox.run(&format!("{job} --max_steps 8")).succeeded();
    let (_, old_best) = ranking(&sandbox)[0];
    sandbox.write("held_out.jsonl", sandbox.read("held_out.jsonl").split_inclusive('\n').skip(3).collect::<String>());
    for (steps, best, entry) in [(8, 8, 4), (12, 10, 4)] {
        sandbox.run(&format!("{job} --max_steps {steps}")).succeeded();
        let loss = sandbox.logged("out", "eval_loss")[entry];
        assert!(loss > old_best);
        assert_ends_with(&sandbox, best, "held_out.jsonl", loss);
    }
}
