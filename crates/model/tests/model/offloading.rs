//! Models of which parts lie on the host, against resident ones.

use flashover_backend::check::{Finding, assert_passed};
use flashover_backend::{AdamWSettings, Device};
use flashover_model::{Config, LoadOptions, Model, OnHost, StepOptions};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::fixture::*;

/// Four bits for each layer, and the lowest one of what is left for the other parameters.
fn placed(name: &str, mut bits: u64) -> Model {
    let (mut options, folder) = (LoadOptions::new(Device::Cpu), model_folder(name));
    let mut next = || {
        bits = bits.rotate_right(1);
        bits & 1 == 1
    };
    for _ in 0..Config::read(&folder).unwrap().layer_count() {
        let mut layer = OnHost::default();
        (layer.weights, layer.gradients, layer.state, layer.inputs) = (next(), next(), next(), next());
        options.placement.layers.push(layer);
    }
    options.placement.other_state = next();
    load_with(&folder, &options).unwrap()
}

/// Takes a step of four batches, and returns its gradients and their norm.
fn train(model: &Model, optimizer: &mut flashover_backend::AdamW, options: &StepOptions) -> (Tensors, Vec<f32>) {
    let batches = Vec::from_iter(rows().chunks(1).map(|row| OwnedBatch::new(row, 0)));
    let weighted = Vec::from_iter(batches.iter().map(|it| (it.view(), vec![0.1; it.view().target_ids.len()])));
    let squares = model.train_step(&weighted, options).unwrap().gradient_squares;
    (gradients(model), values(&model.update(optimizer, 1e-3, &squares).unwrap()))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 40, ..Default::default() })]

    #[test]
    fn any_placement_and_any_rounds_train_as_a_resident_model_does(
        name in select(names()),
        bits: u64,
        batches_in_a_round in 1..=4usize,
        recomputed_layers in select(vec![0, 1, 99]),
    ) {
        let (mut options, mut settings) = (StepOptions::default(), AdamWSettings::default());
        // With a small epsilon, Adam would magnify the rounding of gradients that are nearly zero.
        (options.recomputed_layers, settings.epsilon) = (recomputed_layers, 1e-3);
        let models = [placed(&name, bits), placed(&name, 0)];
        let mut optimizers = models.each_ref().map(|model| model.optimizer(settings).unwrap());
        for _ in 0..2 {
            let [(gradients, norm), (expected, expected_norm)] = [0, 1].map(|at| {
                options.batches_in_a_round = [batches_in_a_round, 1][at];
                train(&models[at], &mut optimizers[at], &options)
            });
            assert_close(&name, &gradients, &expected, 1e-4);
            assert_passed(&[Finding::of_values("norm", &norm, &expected_norm, 1e-5)]);
        }
        assert_passed(&[Finding::of_values("losses", &losses(&models[0]), &losses(&models[1]), 1e-5)]);
    }
}
