//! Turns the data's steps into the batches that this rank's model reads.

use anyhow::Result;
use flashover_core::Setup;
use flashover_data::{Batch, BatchLimits, MicroBatch, Step};
use flashover_distributed::Group;

use crate::prefetch::Prefetch;
use crate::run::Plan;

/// One optimizer step, ready for the device. The batches are this rank's, and the counts are of all ranks.
pub(crate) struct StepInput {
    pub(crate) batches: Vec<Batch>,
    pub(crate) micro_batches: usize,
    pub(crate) examples: usize,
    pub(crate) tokens: usize,
    pub(crate) targets: usize,
    pub(crate) epoch: f64,
    pub(crate) ends_epoch: bool,
}

/// The steps that follow `steps_done`, made on another thread.
pub(crate) fn training_steps(plan: &Plan, steps_done: usize) -> Result<Prefetch<Result<StepInput>>> {
    let own_batches = batcher(plan.setup, plan.world, plan.memory.limits);
    let batch = move |step: Step| StepInput {
        micro_batches: step.micro_batches.len(),
        examples: step.example_count(),
        tokens: step.token_count(),
        targets: step.target_count(),
        epoch: step.epoch,
        ends_epoch: step.ends_epoch,
        batches: own_batches(step.micro_batches),
    };
    let steps = plan.training.steps(plan.step_size, plan.setup.sampling.clone(), steps_done);
    Prefetch::new(steps.take(plan.total_steps.saturating_sub(steps_done)).map(move |step| step.map(&batch)))
}

/// Makes this rank's batches of the micro-batches of all ranks.
pub(crate) fn batcher(
    setup: &Setup,
    world: &Group,
    limits: BatchLimits,
) -> impl Fn(Vec<MicroBatch>) -> Vec<Batch> + use<> {
    let (dealing, batching, rank, ranks) = (setup.dealing.clone(), setup.batching.clone(), world.rank(), world.size());
    move |micro_batches| batching.batches(&dealing.deal(micro_batches, ranks, limits.keep_micro_batches)[rank], limits)
}

/// This rank's batches as the model's, and then idle ones until it has as many as any rank.
pub(crate) fn passes<'a>(batches: &'a [Batch], world: &Group) -> Result<Vec<flashover_model::Batch<'a>>> {
    let for_model = |Batch { ids, bounds, padding, target_rows, target_ids, .. }: &'a Batch| flashover_model::Batch {
        ids,
        bounds,
        padding,
        target_rows,
        target_ids,
    };
    let mut passes: Vec<_> = batches.iter().map(for_model).collect();
    passes.resize(world.gather(&batches.len())?.into_iter().max().unwrap_or(0), flashover_model::Batch::IDLE);
    Ok(passes)
}
