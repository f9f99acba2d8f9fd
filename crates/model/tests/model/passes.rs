//! Losses and gradients.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use flashover_backend::check::{Finding, assert_passed};
use flashover_backend::{Device, Tensor};
use flashover_model::{Config, LoadOptions, PassOutput, StepOptions, check_kernels};
use flashover_slots::{ExpertWeights, Experts, Plain, Traced};

use crate::fixture::*;

fn transformers_gradients(name: &str) -> Tensors {
    read_file(&path(name).join("gradients.safetensors"))
}

fn balance_losses(outputs: &[PassOutput]) -> Vec<f32> {
    outputs.iter().filter_map(|output| output.balance_loss.as_ref()).flat_map(values).collect()
}

fn expert_load(output: &PassOutput) -> Vec<i32> {
    output.expert_load.as_ref().unwrap().to_vec().unwrap()
}

#[test]
fn every_family_has_a_fixture() {
    let covered: Vec<_> =
        names().iter().map(|name| Config::read(&model_folder(name)).unwrap().architecture()).collect();
    // transformers has no OpenMoE, which has a reference and tests of its own.
    let missing: Vec<_> = Config::architectures().filter(|architecture| !covered.contains(architecture)).collect();
    assert_eq!(missing, ["OpenMoeForCausalLM"]);
}

#[test]
fn losses_and_gradients_match_transformers_padded_or_recomputed() {
    for name in names() {
        let (model, expected) = (load(&model_folder(&name)), expected(&name));
        let (first, rows_per_pass) = (&expected.steps[0], expected.per_device_train_batch_size);
        for (padded_width, recomputed_layers) in [(0, 0), (40, 0), (0, 1), (40, 99)] {
            let split = Split { rows_per_pass, padded_width, recomputed_layers };
            let (label, outputs) = (format!("{name}, {split:?}"), step(&model, &rows(), split));
            let (losses, balance) =
                (outputs.iter().flat_map(|output| values(&output.losses)), balance_losses(&outputs));
            let coefficient = model.config().balance_coefficient().unwrap_or(0.0);
            let loss = losses.sum::<f32>() / first.targets as f32
                + coefficient * balance.iter().sum::<f32>() / outputs.len() as f32;
            assert_passed(&[
                Finding::of_values(format!("{label}: loss"), &[loss], &[first.loss], 1e-5),
                Finding::of_values(format!("{label}: balance"), &balance, &first.balance_losses, 1e-5),
            ]);
            assert_close(&label, &gradients(&model), &transformers_gradients(&name), 1e-4);
        }
    }
}

#[test]
fn splitting_a_step_changes_nothing_without_the_balance_loss() {
    for name in ["granite_moe", "qwen2_moe", "olmoe", "llama_biased"] {
        let model = load(&model_folder(name));
        for rows_per_pass in [1, 3] {
            step(&model, &rows(), Split { rows_per_pass, ..WHOLE });
            assert_close(name, &gradients(&model), &transformers_gradients(name), 1e-4);
        }
    }
}

#[test]
fn evaluation_gives_trainings_losses() {
    let model = load(&model_folder("granite_moe"));
    let frozen = load_with(&model_folder("granite_moe"), &LoadOptions::frozen(Device::Cpu)).unwrap();
    assert_eq!(losses(&frozen), values(&step(&model, &rows(), WHOLE)[0].losses));
    assert_eq!(gradients(&frozen).len(), 0);
}

#[test]
fn a_batch_without_targets_adds_nothing() {
    let model = load(&model_folder("qwen2_moe"));
    step(&model, &rows(), WHOLE);
    let before = gradients(&model);
    for rows in [vec![], vec![Row { input_ids: vec![3, 4], labels: vec![-100, -100] }]] {
        let batch = OwnedBatch::new(&rows, 0);
        assert!(
            model.train_step(&[(batch.view(), Vec::new())], &StepOptions::default()).unwrap().passes[0]
                .losses
                .is_empty()
        );
        assert_close("no targets", &gradients(&model), &before, 0.0);
    }
}

/// Plain experts that count their forward runs, their backward runs, and the most closures alive at once.
#[derive(Default)]
struct Counting {
    forwards: AtomicUsize,
    backwards: Arc<AtomicUsize>,
    most_kept: AtomicUsize,
}

impl Experts for Counting {
    fn forward(&self, hidden: Tensor, logits: Tensor, weights: &ExpertWeights) -> Result<Traced<2, 1>> {
        let (Traced { outputs, backward }, backwards) =
            (Plain.forward(hidden, logits, weights)?, self.backwards.clone());
        self.forwards.fetch_add(1, Ordering::Relaxed);
        self.most_kept.fetch_max(Arc::strong_count(&backwards) - 1, Ordering::Relaxed);
        Ok(Traced::new(outputs, move |upstream| {
            backwards.fetch_add(1, Ordering::Relaxed);
            backward(upstream)
        }))
    }
}

#[test]
fn only_what_the_trainable_layers_need_is_kept_and_run() {
    // Of three layers: those that train, how many are recomputed, then forward runs, backward runs and layers kept.
    let cases: [(&[usize], usize, [usize; 3]); 6] = [
        (&[2], 0, [3, 1, 1]),
        (&[1], 0, [3, 2, 2]),
        (&[1], 1, [4, 2, 1]),
        (&[0, 2], 0, [3, 3, 3]),
        (&[0, 2], 1, [4, 3, 2]),
        (&[0, 1, 2], 3, [6, 3, 1]),
    ];
    for (layers, recomputed_layers, counts) in cases {
        let mut options = LoadOptions::new(Device::Cpu);
        options.trainable_layers = Some(layers.iter().copied().collect());
        let (mut model, counting) =
            (load_with(&model_folder("granite_moe"), &options).unwrap(), Arc::new(Counting::default()));
        model.slots.experts = counting.clone();
        step(&model, &rows(), Split { recomputed_layers, ..WHOLE });
        let seen =
            [&counting.forwards, &counting.backwards, &counting.most_kept].map(|count| count.load(Ordering::Relaxed));
        assert_eq!(seen, counts, "{layers:?}, {recomputed_layers} recomputed");

        let mut expected = transformers_gradients("granite_moe");
        expected.retain(|name, _| layers.iter().any(|layer| name.starts_with(&format!("model.layers.{layer}."))));
        assert_close(&format!("{layers:?}"), &gradients(&model), &expected, 1e-4);
    }
}

#[test]
fn frozen_layers_count_in_the_balance_loss() {
    let mut options = LoadOptions::new(Device::Cpu);
    options.trainable_layers = Some([1].into());
    let model = load_with(&model_folder("mixtral_balanced"), &options).unwrap();
    step(&model, &rows(), WHOLE);
    let mut expected = transformers_gradients("mixtral_balanced");
    expected.retain(|name, _| name.starts_with("model.layers.1."));
    assert_close("top layer", &gradients(&model), &expected, 1e-4);
}

#[test]
fn padding_counts_in_neither_the_balance_loss_nor_the_load() {
    let model = load(&model_folder("mixtral_balanced"));
    let row = [Row { input_ids: vec![7, 8, 9], labels: vec![7, 8, 9] }];
    let [short, long] = [4, 64].map(|padded_width| step(&model, &row, Split { padded_width, ..WHOLE }));
    assert_passed(&[Finding::of_values("balance loss", &balance_losses(&long), &balance_losses(&short), 1e-6)]);
    assert_eq!(expert_load(&long[0]), expert_load(&short[0]));
    assert_eq!(expert_load(&long[0]).chunks(4).map(|layer| layer.iter().sum()).collect::<Vec<i32>>(), [6, 6]);
}

#[test]
fn the_balance_loss_does_not_grow_with_accumulation() {
    let (model, rows) = (load(&model_folder("mixtral_balanced")), vec![rows()[0].clone(); 4]);
    step(&model, &rows, WHOLE);
    let at_once = gradients(&model);
    step(&model, &rows, Split { rows_per_pass: 1, ..WHOLE });
    assert_close("four passes", &gradients(&model), &at_once, 1e-5);
}

#[test]
fn the_balance_loss_applies_only_with_output_router_logits() {
    let [off, on] = [false, true].map(|output_router_logits| {
        let model = load(
            altered("granite_moe", |config, _| {
                config["router_aux_loss_coef"] = 0.02.into();
                config["output_router_logits"] = output_router_logits.into();
            })
            .path(),
        );
        assert_eq!(model.config().balance_coefficient(), output_router_logits.then_some(0.02));
        assert_eq!(step(&model, &rows(), WHOLE)[0].balance_loss.is_some(), output_router_logits);
        gradients(&model)
    });
    assert_close("off", &off, &transformers_gradients("granite_moe"), 1e-4);
    let router = "model.layers.2.block_sparse_moe.router.layer.weight";
    assert!(Finding::of_values(router, &on[router].values(), &off[router].values(), 0.0).error > 1e-3);
}

#[test]
fn recomputing_with_tied_router_scores_keeps_the_routing_and_counts_it_once() {
    let tied = altered("mixtral_balanced", |_, tensors| {
        tensors
            .iter_mut()
            .filter(|(name, _)| name.ends_with(".gate.weight"))
            .for_each(|(_, router)| router.bytes.fill(0));
    });
    let model = load(tied.path());
    let [kept, recomputed] = [0, 2].map(|recomputed_layers| {
        let outputs = step(&model, &rows(), Split { recomputed_layers, ..WHOLE });
        (expert_load(&outputs[0]), balance_losses(&outputs), gradients(&model))
    });
    assert_eq!(kept.0, [70, 70, 0, 0, 70, 70, 0, 0]);
    assert!(kept == recomputed);
}

#[test]
fn ids_outside_the_vocabulary_are_refused_even_within_its_padding() {
    let model = load(&model_folder("llama"));
    for (input_ids, labels) in [(vec![1, 67], vec![1, 2]), (vec![1, 2], vec![1, 67])] {
        assert_refused(model.evaluate(&OwnedBatch::new(&[Row { input_ids, labels }], 0).view()), "token id 67");
    }
}

#[test]
fn the_kernel_checks_give_finite_results_on_the_cpu() {
    assert_passed(&check_kernels(Device::Cpu).unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn the_kernels_match_the_cpu() {
    assert_passed(&check_kernels(Device::cuda().unwrap()).unwrap());
}
