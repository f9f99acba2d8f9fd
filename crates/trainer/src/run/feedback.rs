//! What a plugin that mixes the data is told after each step.

use anyhow::Result;
use flashover_core::Feedback;
use flashover_data::Example;
use flashover_model::{Batch, Model};

use super::Plan;
use crate::feed::{passes, scoring_batches};

pub(super) struct StepFeedback<'a> {
    pub(super) plan: &'a Plan<'a>,
    pub(super) model: &'a Model,
    pub(super) step: usize,
    pub(super) loss: f64,
    pub(super) gradient_norm: f64,
}

impl Feedback for StepFeedback<'_> {
    fn step(&self) -> usize {
        self.step
    }

    fn total_steps(&self) -> usize {
        self.plan.total_steps
    }

    fn loss(&self) -> f64 {
        self.loss
    }

    fn gradient_norm(&self) -> f64 {
        self.gradient_norm
    }

    fn model(&self) -> &Model {
        self.model
    }

    fn for_each_batch(
        &self,
        examples: Box<dyn Iterator<Item = Result<Example>> + Send>,
        pass: &mut dyn FnMut(&Batch) -> Result<()>,
    ) -> Result<()> {
        let Plan { setup, world, memory, .. } = self.plan;
        for batches in scoring_batches(examples, setup, world, memory.limits.token_budget)? {
            passes(&world.agree(batches)?.0, world)?.iter().try_for_each(&mut *pass)?;
        }
        Ok(())
    }
}
