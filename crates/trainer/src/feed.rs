//! Turns the data's steps into the batches that the model reads.

use std::sync::Arc;

use anyhow::Result;
use flashover_core::Setup;
use flashover_data::{Batch, BatchLimits, Batching, Step, TrainingData};

use crate::cadence::step_size;
use crate::prefetch::Prefetch;

/// One optimizer step, ready for the device.
pub(crate) struct StepInput {
    pub(crate) batches: Vec<Batch>,
    pub(crate) examples: usize,
    pub(crate) tokens: usize,
    pub(crate) targets: usize,
    pub(crate) epoch: f64,
    pub(crate) ends_epoch: bool,
}

/// The steps that follow `steps_done`, up to `total`, made on another thread.
pub(crate) fn training_steps(
    setup: &Setup,
    data: &TrainingData,
    limits: BatchLimits,
    steps_done: usize,
    total: usize,
) -> Result<Prefetch<Result<StepInput>>> {
    let batching: Arc<dyn Batching> = setup.batching.clone();
    let batch = move |step: Step| StepInput {
        batches: batching.batches(&step.micro_batches, limits),
        examples: step.example_count(),
        tokens: step.token_count(),
        targets: step.target_count(),
        epoch: step.epoch,
        ends_epoch: step.ends_epoch,
    };
    let steps = data.steps(step_size(&setup.job), setup.sampling.clone(), steps_done);
    Prefetch::new(steps.take(total.saturating_sub(steps_done)).map(move |step| step.map(&batch)))
}

/// The data crate's batch as the model's; neither crate knows the other.
pub(crate) fn for_model(batch: &Batch) -> flashover_model::Batch<'_> {
    let Batch { ids, bounds, padding, target_rows, target_ids, .. } = batch;
    flashover_model::Batch { ids, bounds, padding, target_rows, target_ids }
}
