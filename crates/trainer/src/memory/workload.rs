//! What a run's data asks of memory and of time.

use std::cell::OnceCell;

use anyhow::Result;
use flashover_core::Setup;
use flashover_data::{StepSize, TrainingData, ValidationSet};
use flashover_distributed::{Group, Sharding};

use super::extent::{Extent, Grouping};
use super::scoring::undivided_of;
use crate::checkpoint::{RecordedLayout, RunRecord};

/// Of examples whose length nothing says.
const ASSUMED_LENGTH: usize = 4096;
/// A token's example is about this much longer than the mean one, since long examples have more tokens.
const LENGTH_SKEW: f64 = 1.4;

pub(crate) struct Workload<'a> {
    /// Without it, all examples are taken to be as long as they may.
    training: Option<&'a TrainingData>,
    pub(super) validation: &'a [ValidationSet],
    /// In a step, on all ranks together.
    micro_batches: usize,
    /// The run that is being resumed.
    recorded: Option<&'a RunRecord>,
    /// Each takes a pass over the data, and is the same in every layout.
    measured: OnceCell<Extent>,
    scored: OnceCell<Option<(Extent, usize)>>,
}

impl<'a> Workload<'a> {
    pub(crate) fn new(
        training: Option<&'a TrainingData>,
        validation: &'a [ValidationSet],
        micro_batches: usize,
        recorded: Option<&'a RunRecord>,
    ) -> Self {
        Self { training, validation, micro_batches, recorded, measured: OnceCell::new(), scored: OnceCell::new() }
    }

    /// That of the run being resumed. It stays if it can fit, so that steps are split as before.
    pub(super) fn recorded_budget(&self) -> Option<usize> {
        self.recorded.map(|run| run.token_budget)
    }

    /// Whether that run had this layout.
    pub(crate) fn ran_in(&self, sharding: Sharding) -> bool {
        self.recorded.is_some_and(|run| run.layout.is_none_or(|layout| layout == RecordedLayout::from(sharding)))
    }

    /// How many passes a rank takes for a step of so many `tokens`.
    pub(super) fn passes(&self, setup: &Setup, tokens: usize, token_budget: usize) -> usize {
        match Grouping::in_training(setup).follows_budget {
            true => tokens.div_ceil(token_budget.max(1)).min(self.examples_in_a_step(setup)),
            false => self.micro_batches.div_ceil(setup.data_ranks()),
        }
    }

    /// The largest pass that no budget divides, if its examples were all of the longest.
    pub(super) fn worst_pass(&self, setup: &Setup) -> Extent {
        let grouping = Grouping::in_training(setup);
        grouping.of_sequences(grouping.inseparable().min(self.examples()), self.longest(setup))
    }

    /// The same for the batches that the run really has. All ranks call it.
    pub(super) fn real_pass(&self, setup: &Setup, world: &Group) -> Result<Extent> {
        let (Some(data), None) = (self.training, self.measured.get()) else {
            return Ok(self.measured.get().copied().unwrap_or_else(|| self.worst_pass(setup)));
        };
        let size = StepSize::new(setup.job.per_device_train_batch_size, self.micro_batches);
        let measured = world.agree(Grouping::in_training(setup).measure_training(setup, data, size))?;
        Ok(*self.measured.get_or_init(|| measured))
    }

    /// The same of evaluation, with the most tokens that it has to fill one.
    pub(super) fn scored_pass(&self, setup: &Setup, world: &Group) -> Result<Option<(Extent, usize)>> {
        let scored =
            self.scored.get().copied().map_or_else(|| world.agree(undivided_of(setup, self.validation)), Ok)?;
        Ok(*self.scored.get_or_init(|| scored))
    }

    /// The most tokens that a rank has in a step.
    pub(super) fn largest_step(&self, setup: &Setup) -> usize {
        self.examples_in_a_step(setup).saturating_mul(self.longest(setup)).div_ceil(setup.context_size)
    }

    /// And those that it has on average.
    pub(crate) fn usual_step(&self, setup: &Setup) -> f64 {
        self.examples_in_a_step(setup) as f64 * self.mean_length(setup) / setup.context_size as f64
    }

    /// The mean length of the example that a token is in.
    pub(crate) fn context_length(&self, setup: &Setup) -> f64 {
        (LENGTH_SKEW * self.mean_length(setup)).min(self.longest(setup) as f64)
    }

    /// Of the tokens, those that are learned.
    pub(crate) fn target_share(&self) -> f64 {
        self.training.and_then(TrainingData::counts).map_or(1.0, |it| it.targets as f64 / it.tokens.max(1) as f64)
    }

    /// Of every example, if there is no data.
    pub(crate) fn assumed_length(setup: &Setup) -> usize {
        setup.job.max_seq_length.unwrap_or(ASSUMED_LENGTH.min(setup.config.max_positions))
    }

    fn examples_in_a_step(&self, setup: &Setup) -> usize {
        let batch_size = setup.job.per_device_train_batch_size.min(self.examples());
        batch_size.saturating_mul(self.micro_batches.div_ceil(setup.data_ranks()))
    }

    fn examples(&self) -> usize {
        self.training.and_then(TrainingData::examples_in_an_epoch).unwrap_or(usize::MAX)
    }

    fn longest(&self, setup: &Setup) -> usize {
        self.training.map_or(Self::assumed_length(setup), TrainingData::longest)
    }

    fn mean_length(&self, setup: &Setup) -> f64 {
        let counts = self.training.and_then(TrainingData::counts);
        counts.map_or(self.longest(setup) as f64, |it| it.tokens as f64 / it.examples.max(1) as f64)
    }
}
