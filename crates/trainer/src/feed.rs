//! Turns the data's steps into the batches that this rank's model reads.

use anyhow::{Context, Result, ensure};
use flashover_core::{Mixer, Setup};
use flashover_data::{Batch, BatchLimits, Example, MicroBatch, Step, Steps, TrainingData, ValidationSet};
use flashover_distributed::Group;
use flashover_files::refuse;

use crate::answers::Numbered;
use crate::loss::Loss;
use crate::prefetch::Prefetch;
use crate::rollout::Rollout;
use crate::run::Plan;

/// Each rank's batching sees this many micro-batches of an evaluation at a time, so that it can fill its token budget.
const MICRO_BATCHES_AT_ONCE: usize = 64;

/// An evaluation has the model write about so many answers at a time, on all ranks together.
const ANSWERS_AT_ONCE: usize = 1024;

/// This rank's batches, and the sequences of all ranks' for an objective.
pub(crate) type NumberedBatches = (Vec<Batch>, Numbered);

/// One optimizer step, ready for the device. The batches are this rank's, and the counts are of all ranks.
pub(crate) struct StepInput {
    pub(crate) batches: Vec<Batch>,
    pub(crate) numbered: Numbered,
    pub(crate) rollout: Rollout,
    pub(crate) micro_batches: usize,
    pub(crate) examples: usize,
    pub(crate) tokens: usize,
    pub(crate) targets: usize,
    pub(crate) epoch: f64,
    pub(crate) ends_epoch: bool,
    pub(crate) stream_fingerprint: Option<String>,
}

/// Where a run's steps come from.
pub(crate) enum Feed {
    /// Made ahead, on another thread.
    Ordered(Prefetch<Result<StepInput>>),
    /// Prompts, which the model answers when they are due.
    Prompted(Box<Steps>),
    /// Drawn when they are due, since each may depend on the one before.
    Mixed(Box<dyn Mixer>),
}

impl Feed {
    /// The `steps` that follow `steps_done`, in the data's own order.
    pub(crate) fn ordered(plan: &Plan, steps: Steps, steps_done: usize) -> Result<Self> {
        if plan.setup.objective.as_ref().is_some_and(|objective| objective.generations().is_some()) {
            return Ok(Self::Prompted(Box::new(steps)));
        }
        let prepare = preparer(plan);
        let steps = steps.take(plan.total_steps.saturating_sub(steps_done));
        Prefetch::new(steps.map(move |step| step.map(&prepare))).map(Self::Ordered)
    }

    /// Step `number`, which follows the last one asked for. All ranks call it, and fail together.
    pub(crate) fn next(&mut self, plan: &Plan, loss: Loss, number: usize) -> Result<StepInput> {
        let ended = "the training data ended early";
        match self {
            Self::Ordered(steps) => plan.world.agree(steps.next().context(ended).flatten()),
            Self::Prompted(steps) => {
                let mut step = plan.world.agree(steps.next().context(ended).flatten())?;
                let rollout = loss.roll_out(&mut step.micro_batches, (number as u64) << 32)?;
                Ok(StepInput { rollout, ..preparer(plan)(step) })
            }
            Self::Mixed(mixer) => plan.world.agree(draw(&mut **mixer, plan, number).map(preparer(plan))),
        }
    }

    pub(crate) fn mixer(&mut self) -> Option<&mut Box<dyn Mixer>> {
        if let Self::Mixed(mixer) = self { Some(mixer) } else { None }
    }
}

fn draw(mixer: &mut dyn Mixer, plan: &Plan, number: usize) -> Result<Step> {
    let (count, longest) = (plan.step_size.examples(), plan.training.longest_allowed());
    let examples = mixer.draw(count)?;
    let fits = |example: &Example| example.token_count() <= longest && example.target_count() > 0;
    ensure!(
        examples.len() == count && examples.iter().all(fits),
        "the mixing plugin must give {count} examples, each with a target and at most {longest} tokens"
    );
    let per_epoch = plan.training.steps_per_epoch(plan.step_size).context("mixed data is stored")?;
    Ok(Step::of(examples, plan.step_size, number, per_epoch))
}

/// The plugin's mixer, if the data is to be mixed during training.
pub(crate) fn mixer_for(
    setup: &Setup,
    training: &TrainingData,
    validation: &[ValidationSet],
) -> Result<Option<Box<dyn Mixer>>> {
    let Some(online) = training.online() else { return Ok(None) };
    let Some(mixing) = &setup.mixing else {
        refuse!(
            "the data_config has `type: odm`, and the plugin at `training.odm.odm` is off; set acceleration to auto or \
             listed and do not turn the plugin off, or use `type: default`"
        );
    };
    mixing.start(setup, online, validation).map(Some)
}

fn preparer(plan: &Plan) -> impl Fn(Step) -> StepInput + use<> {
    let own_batches = numbering_batcher(plan.setup, plan.world, plan.memory.limits);
    move |step| {
        let (examples, tokens, targets) = (step.example_count(), step.token_count(), step.target_count());
        let Step { micro_batches, epoch, ends_epoch, stream_fingerprint, .. } = step;
        let (micro_batches, (batches, numbered)) = (micro_batches.len(), own_batches(micro_batches));
        let rollout = Rollout::default();
        StepInput {
            batches,
            numbered,
            rollout,
            micro_batches,
            examples,
            tokens,
            targets,
            epoch,
            ends_epoch,
            stream_fingerprint,
        }
    }
}

/// This rank's batches of examples that are scored and not learned, some at a time.
pub(crate) fn scoring_batches(
    examples: impl Iterator<Item = Result<Example>> + Send + 'static,
    setup: &Setup,
    world: &Group,
    token_budget: usize,
) -> Result<Prefetch<Result<NumberedBatches>>> {
    let own_batches = numbering_batcher(setup, world, BatchLimits::new(token_budget, setup.config.has_capacity()));
    let micro_batches = in_groups(examples, setup.job.per_device_eval_batch_size.max(1));
    Prefetch::new(
        in_groups(micro_batches, MICRO_BATCHES_AT_ONCE * setup.data_ranks()).map(move |it| it.map(&own_batches)),
    )
}

/// The same for prompts, which the model answers first. Each part comes with its answers.
pub(crate) fn answered_batches<'a>(
    prompts: impl Iterator<Item = Result<Example>> + 'a,
    loss @ Loss { setup, model, .. }: Loss<'a>,
    generations: usize,
    token_budget: usize,
) -> impl Iterator<Item = Result<(NumberedBatches, Rollout)>> + 'a {
    let world = model.mesh().world();
    let own_batches = numbering_batcher(setup, world, BatchLimits::new(token_budget, false));
    (0..).zip(in_groups(prompts, ANSWERS_AT_ONCE.div_ceil(generations))).map(move |(part, prompts): (u64, _)| {
        let repeated = world.agree(prompts)?.into_iter().flat_map(|prompt| vec![prompt; generations]);
        let repeated = Vec::from_iter(repeated);
        let mut micro_batches =
            Vec::from_iter(repeated.chunks(setup.job.per_device_eval_batch_size.max(1)).map(<[_]>::to_vec));
        // Every evaluation draws alike, and unlike any step.
        let rollout = loss.roll_out(&mut micro_batches, 1 << 63 | part << 32)?;
        Ok((own_batches(micro_batches), rollout))
    })
}

fn in_groups<T>(items: impl Iterator<Item = Result<T>>, size: usize) -> impl Iterator<Item = Result<Vec<T>>> {
    let mut items = items.peekable();
    std::iter::from_fn(move || {
        items.peek()?;
        Some(items.by_ref().take(size).collect())
    })
}

/// A [`batcher`] that first numbers the sequences, if the job has an objective.
fn numbering_batcher(
    setup: &Setup,
    world: &Group,
    limits: BatchLimits,
) -> impl Fn(Vec<MicroBatch>) -> NumberedBatches + use<> {
    let (own_batches, objective) = (batcher(setup, world, limits), setup.objective.clone());
    let longest = setup.config.max_positions.min(setup.job.max_seq_length.unwrap_or(usize::MAX));
    move |mut micro_batches| {
        let numbered = objective.as_deref().map(|it| Numbered::new(it, &mut micro_batches, longest, &own_batches));
        (own_batches(micro_batches), numbered.unwrap_or_default())
    }
}

/// Makes this rank's batches of the micro-batches of all ranks. The budget is that of its own part of each.
fn batcher(setup: &Setup, world: &Group, limits: BatchLimits) -> impl Fn(Vec<MicroBatch>) -> Vec<Batch> + use<> {
    let (dealing, batching, data_ranks) = (setup.dealing.clone(), setup.batching.clone(), setup.data_ranks());
    let (sharing, rank) = (setup.context_size, world.rank());
    let limits = BatchLimits::new(limits.token_budget.saturating_mul(sharing), limits.keep_micro_batches);
    move |micro_batches| {
        let own = &dealing.deal(micro_batches, data_ranks, limits.keep_micro_batches)[rank / sharing];
        batching.batches(own, limits).iter().map(|batch| batch.part(rank % sharing, sharing)).collect()
    }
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
