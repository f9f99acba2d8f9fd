//! Whole runs against transformers and PyTorch's AdamW, for each family, plugin combination and split of the step.

use flashover_backend::check::{Finding, assert_passed};

use crate::sandbox::{Ran, Sandbox, fixture, fixture_json};
use crate::tensors::{Tensors, assert_numbers_close};

const PLUGINS: [&str; 3] = ["--padding_free huggingface", "--fast_kernels true true true", "--fast_moe 1"];

/// Each fixture's name, and whether it has experts.
pub fn families() -> Vec<(String, bool)> {
    let folders = fixture("").read_dir().unwrap().map(Result::unwrap).filter(|entry| entry.path().is_dir());
    let names = folders.map(|entry| entry.file_name().into_string().unwrap());
    names.map(|name| (name.clone(), name.contains("moe") || name.contains("mixtral"))).collect()
}

#[track_caller]
pub fn assert_matches_transformers(name: &str, flags: &str) {
    assert_matches_transformers_with(name, flags, &[]);
}

#[track_caller]
pub fn assert_matches_transformers_with(name: &str, flags: &str, variables: &[(&str, &str)]) {
    let (sandbox, label) = (Sandbox::with_fixture(name), format!("{name} {flags}"));
    let outputs = "--dump_gradients gradients.safetensors --save_model_dir tuned --torch_dtype float32";
    Ran::of(sandbox.command(&format!("train job.json {outputs} {flags}")).envs(variables.iter().copied())).succeeded();

    let expected = fixture_json(&format!("{name}/expected.json"));
    for key in ["loss", "grad_norm", "learning_rate"] {
        let steps: Vec<_> =
            expected["steps"].as_array().unwrap().iter().map(|step| step[key].as_f64().unwrap()).collect();
        assert_numbers_close(&sandbox.logged("out", key), &steps, 1e-4, &format!("{label}: {key}"));
    }
    let of_fixture = |file: &str| Tensors::read(&fixture(name).join(file));
    Tensors::read(&sandbox.path("gradients.safetensors")).assert_close(
        &of_fixture("gradients.safetensors"),
        1e-4,
        &label,
    );
    let (start, tuned) = (of_fixture("model"), Tensors::read(&sandbox.path("tuned")));
    let (mut change, expected) = (tuned.minus(&start), of_fixture("trained.safetensors").minus(&start));
    // The bias of a key's unrotated part has no gradient at all. Adam scales up the rounding noise in its place.
    for (name, gradient) in
        of_fixture("gradients.safetensors").0.iter().filter(|(name, _)| name.ends_with("value.bias"))
    {
        let entries = change.0.get_mut(name).unwrap().iter_mut().zip(&expected.0[name]).zip(gradient);
        entries.filter(|(_, gradient)| gradient.abs() < 1e-7).for_each(|((own, theirs), _)| *own = *theirs);
    }
    change.assert_close(&expected, 1e-3, &label);
}

#[test]
fn the_plain_loop_matches_transformers() {
    for (name, _) in families() {
        assert_matches_transformers(&name, "--acceleration none");
    }
}

#[test]
fn every_combination_of_plugins_matches_transformers() {
    for (name, has_experts) in families() {
        for chosen in 0..if has_experts { 8 } else { 4 } {
            let flags: Vec<_> = (0..3).filter(|bit| chosen >> bit & 1 == 1).map(|bit| PLUGINS[bit]).collect();
            assert_matches_transformers(&name, &format!("--acceleration listed {}", flags.join(" ")));
        }
    }
}

#[test]
fn how_a_step_is_split_changes_nothing() {
    for (name, _) in families().into_iter().filter(|(name, _)| !name.ends_with("balanced")) {
        for split in [
            "--acceleration none --per_device_train_batch_size 1 --gradient_accumulation_steps 4",
            "--padding_free false --per_device_train_batch_size 2 --gradient_accumulation_steps 2",
            "--token_budget 1",
            "--token_budget 30 --per_device_train_batch_size 1 --gradient_accumulation_steps 4",
        ] {
            assert_matches_transformers(&name, split);
        }
    }
}

#[test]
fn recomputation_changes_nothing() {
    for (name, _) in families() {
        assert_matches_transformers(&name, "--gradient_checkpointing true");
    }
    assert_matches_transformers("mixtral_balanced", "--gradient_checkpointing true --acceleration none");
}

#[test]
fn the_balance_loss_sees_the_jobs_micro_batches_whatever_the_budget() {
    assert_matches_transformers("mixtral_balanced", "--token_budget 1");
    let log_of = |name| Sandbox::with_fixture(name).run("train job.json --dry_run").stderr;
    assert!(log_of("mixtral_balanced").contains("balance loss applies"));
    assert!(log_of("mixtral").contains("balance loss does not apply"));
}

#[test]
fn frozen_layers_stay_and_the_others_get_their_gradients() {
    let sandbox = Sandbox::with_fixture("granite_moe");
    let job = "train job.json --trainable_layers 1 --dump_gradients gradients.safetensors --save_model_dir tuned";
    sandbox.run(job).succeeded();
    let mut expected = Tensors::read(&fixture("granite_moe/gradients.safetensors"));
    expected.0.retain(|name, _| name.contains("layers.1."));
    Tensors::read(&sandbox.path("gradients.safetensors")).assert_close(&expected, 1e-4, "layer 1");
    let start = Tensors::read(&sandbox.path("model"));
    for (name, values) in Tensors::read(&sandbox.path("tuned")).0 {
        assert_eq!(values != start.0[&name], name.contains("layers.1."), "{name}");
    }
}

#[test]
fn eval_gives_the_loss_of_transformers() {
    for (name, _) in families().into_iter().filter(|(name, _)| !name.ends_with("balanced")) {
        let sandbox = Sandbox::with_fixture(&name);
        sandbox.write_first_rows("first.jsonl", 4);
        let ran = sandbox.run("eval job.json --validation_data_path first.jsonl --per_device_eval_batch_size 3");
        let scores = ran.json();
        let expected = &fixture_json(&format!("{name}/expected.json"))["steps"][0];
        let loss = expected["loss"].as_f64().unwrap();
        let printed = ["eval_loss", "perplexity"].map(|key| scores[key].as_f64().unwrap());
        assert_numbers_close(&printed, &[loss, loss.exp()], 1e-4, &name);
        assert_eq!(scores["num_targets"], expected["targets"]);
        assert_eq!(scores["datasets"]["validation"]["eval_loss"], scores["eval_loss"]);
    }
}

/// In bf16, with the default plugins and with none. Each tensor may be three times as far from float32 as the worst of
/// transformers' own bf16 gradients is, and never further than 0.4. In a tiny mixture one changed choice alters an
/// expert's whole gradient, so there the tensors are compared as one; `bench/gradients.py` has them one by one.
#[test]
#[ignore = "needs a GPU"]
fn every_family_follows_transformers_on_a_gpu() {
    let findings_of = |(name, has_experts): &(String, bool), plugins: &str| {
        let sandbox = Sandbox::with_fixture(name);
        let flags = "--device cuda --max_steps 1 --dump_gradients gradients.safetensors";
        let mut command = sandbox.command(&format!("train job.json {flags} --acceleration {plugins}"));
        Ran::of(command.env_remove("CUDA_VISIBLE_DEVICES")).succeeded();
        let [ours, expected] = [sandbox.path(""), fixture(name)].map(|folder| {
            let tensors = Tensors::read(&folder.join("gradients.safetensors")).0;
            if *has_experts { [("all".to_owned(), tensors.into_values().flatten().collect())].into() } else { tensors }
        });
        let tolerance = (3.0 * fixture_json("bf16_errors.json")[name].as_f64().unwrap()).min(0.4);
        let compare = |(tensor, expected): (&String, &Vec<f32>)| {
            Finding::of_values(format!("{name}, {plugins}: {tensor}"), &ours[tensor], expected, tolerance)
        };
        Vec::from_iter(expected.iter().map(compare))
    };
    let families = families();
    let findings = std::thread::scope(|scope| {
        let of_family = |family| ["auto", "none"].map(|plugins| findings_of(family, plugins)).concat();
        let threads =
            families.chunks(3).map(|some| scope.spawn(move || Vec::from_iter(some.iter().flat_map(of_family))));
        Vec::from_iter(Vec::from_iter(threads).into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    assert_passed(&findings);
}

#[test]
fn dispatch_on_one_rank_changes_nothing() {
    for fixture in ["granite_moe", "gpt_oss_moe", "moonlight_moe"] {
        assert_matches_transformers_with(fixture, "--padding_free false", &[("FLASHOVER_FORCE_DISPATCH", "1")]);
    }
}
