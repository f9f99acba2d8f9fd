//! How large a job's passes are: by a bound that costs nothing, or by making its real batches.

use anyhow::Result;
use flashover_core::Setup;
use flashover_data::{Batch, BatchLimits, Example, MicroBatch, StepSize, TrainingData, ValidationSet};
use serde::{Deserialize, Serialize};

use crate::cadence::total_steps;

/// How many of a stream's examples are measured. Its later steps are checked as they come.
const STREAM_START: usize = 4096;

/// What the memory of a pass depends on.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Extent {
    /// Those of one rank, with any padding.
    pub(super) tokens: usize,
    /// Of its sequences.
    pub(super) longest: usize,
}

impl Extent {
    /// Covers each of `batches`.
    pub(super) fn of_batches(batches: &[Batch]) -> Self {
        let lengths = batches.iter().flat_map(|batch| batch.bounds.windows(2)).map(|pair| pair[1] - pair[0]);
        let tokens = batches.iter().map(|batch| batch.ids.len()).max().unwrap_or(0);
        Self { tokens, longest: lengths.max().unwrap_or(0) }
    }

    pub(super) fn max(self, other: Self) -> Self {
        Self { tokens: self.tokens.max(other.tokens), longest: self.longest.max(other.longest) }
    }
}

/// How the examples of training, or those of evaluation, become passes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grouping {
    pub(super) keeps_micro_batches: bool,
    /// Whether sequences are regrouped to the token budget. Otherwise a pass is a micro-batch.
    pub(super) follows_budget: bool,
    batch_size: usize,
    /// How many ranks share each batch.
    context_size: usize,
}

impl Grouping {
    pub(super) fn in_training(setup: &Setup) -> Self {
        Self::new(setup, setup.config.depends_on_batch(), setup.job.per_device_train_batch_size)
    }

    pub(super) fn in_evaluation(setup: &Setup) -> Self {
        Self::new(setup, setup.config.has_capacity(), setup.job.per_device_eval_batch_size)
    }

    fn new(setup: &Setup, keeps_micro_batches: bool, batch_size: usize) -> Self {
        let follows_budget = !keeps_micro_batches && regroups(setup);
        Self { keeps_micro_batches, follows_budget, batch_size: batch_size.max(1), context_size: setup.context_size }
    }

    /// A rank's pass of `count` sequences of one length.
    pub(super) fn of_sequences(self, count: usize, length: usize) -> Extent {
        Extent { tokens: count.saturating_mul(length).div_ceil(self.context_size), longest: length }
    }

    /// The most examples that no budget can part.
    pub(super) fn inseparable(self) -> usize {
        if self.follows_budget { 1 } else { self.batch_size }
    }

    /// The largest pass, if that of a budget of one token is `undivided` and there are `available` tokens to fill it.
    pub(super) fn pass(self, undivided: Extent, budget: usize, available: usize) -> Extent {
        let filled = if self.follows_budget { budget.min(available) } else { 0 };
        Extent { tokens: undivided.tokens.max(filled), ..undivided }
    }

    /// The largest pass that no budget divides, over all the steps that the job takes. That reads them once.
    pub(super) fn measure_training(self, setup: &Setup, data: &TrainingData, size: StepSize) -> Result<Extent> {
        let total = total_steps(&setup.job, data, size)?;
        let count = match data.steps_per_epoch(size) {
            None => total.min(STREAM_START.div_ceil(size.examples())),
            // A mixer may draw any example. And if each sequence can run alone, their order changes nothing.
            Some(epoch) if data.online().is_some() => epoch,
            Some(epoch) if self.follows_budget => total.min(epoch),
            Some(_) => total,
        };
        let mut steps = data.steps(size, setup.sampling.clone(), 0).take(count);
        steps.try_fold(Extent::default(), |most, step| Ok(most.max(self.measure(setup, step?.micro_batches))))
    }

    /// The same over a validation set.
    pub(super) fn measure_validation(self, setup: &Setup, set: &ValidationSet) -> Result<Extent> {
        let (mut examples, mut most) = (set.pool().examples().peekable(), Extent::default());
        while examples.peek().is_some() {
            let micro_batch = examples.by_ref().take(self.batch_size).collect::<Result<_>>()?;
            most = most.max(self.measure(setup, vec![micro_batch]));
        }
        Ok(most)
    }

    /// Over the shares of all ranks, so that each of them finds the same.
    fn measure(self, setup: &Setup, micro_batches: Vec<MicroBatch>) -> Extent {
        let limits = BatchLimits::new(1, self.keeps_micro_batches);
        let shares = setup.dealing.deal(micro_batches, setup.data_ranks(), self.keeps_micro_batches);
        let extents = shares.iter().map(|share| Extent::of_batches(&setup.batching.batches(share, limits)));
        let whole = extents.fold(Extent::default(), Extent::max);
        Extent { tokens: whole.tokens.div_ceil(self.context_size), ..whole }
    }
}

/// Whether the batching splits a micro-batch to keep to the budget.
pub(super) fn regroups(setup: &Setup) -> bool {
    let micro_batch = vec![Example::new(vec![0, 0], vec![0, 0]); 2];
    setup.batching.batches(&[micro_batch], BatchLimits::new(2, false)).len() > 1
}
