//! The parts of a session that an ensemble of models or a study of several runs is built from.

use anyhow::{Context, Result};
use flashover_data::{Example, PreparedData, Purpose, StepSize, TrainingData, ValidationSet};
use flashover_model::Config;

use crate::cadence::total_steps;
use crate::evaluation::score;
use crate::memory::evaluation_budget;
use crate::{Evaluation, Session};

impl Session {
    /// The model's shape.
    pub fn model_config(&self) -> &Config {
        &self.setup().config
    }

    /// The job's data.
    pub fn data(&mut self, purpose: Purpose) -> Result<PreparedData> {
        self.prepare_data(&self.framework.data_settings(), purpose)
    }

    /// Every example that training takes from `data`, as often and in the order that it does.
    pub fn examples_trained_on(&self, data: &TrainingData) -> Result<impl Iterator<Item = Result<Example>> + use<>> {
        let setup = self.setup();
        let micro_batches = setup.job.gradient_accumulation_steps * setup.ranks;
        let size = StepSize::new(setup.job.per_device_train_batch_size, micro_batches);
        let steps = data.steps(size, setup.sampling.clone(), 0).take(total_steps(&setup.job, data, size)?);
        Ok(steps.flat_map(|step| match step {
            Ok(step) => step.micro_batches.into_iter().flatten().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }))
    }

    /// The most tokens that an evaluation puts through the model at once. Ask before loading it.
    pub fn evaluation_budget(&self) -> Result<usize> {
        evaluation_budget(self.setup(), &self.frozen_options()?)
    }

    /// Loads the model and scores `sets`.
    pub fn score(&self, sets: &[ValidationSet]) -> Result<Evaluation> {
        let budget = self.evaluation_budget()?;
        score(&self.load_frozen()?, self.setup(), sets, budget, || false)?.context("the evaluation was cut short")
    }
}
