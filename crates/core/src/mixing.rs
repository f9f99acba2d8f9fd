//! The slot that chooses each step's examples from what training has shown so far.

use anyhow::Result;
use flashover_data::{Example, OnlineData, ValidationSet};
use flashover_model::{Batch, Model};
use serde_json::Value;

use crate::{Metrics, Setup};

/// The slot that takes over the data of a `data_config` whose `dataprocessor.type` is `odm`.
pub trait Mixing: Send + Sync {
    /// Called on every rank when the data is tokenized, before any weight loads, and in a `dry_run` too.
    fn start(&self, setup: &Setup, training: &OnlineData, validation: &[ValidationSet]) -> Result<Box<dyn Mixer>>;
}

/// Chooses the examples of one run. Each rank has its own, and they must all choose alike.
pub trait Mixer: Send {
    /// The next step's `count` examples, for all ranks together.
    fn draw(&mut self, count: usize) -> Result<Vec<Example>>;

    /// After each step, before it is logged or saved.
    fn learn(&mut self, feedback: &dyn Feedback) -> Result<()>;

    /// Added to each log entry that has the training loss.
    fn metrics(&self) -> Metrics;

    /// All that a resumed run needs to choose as this one would. Checkpoints keep it.
    fn state(&self) -> Result<Value>;

    /// Takes a checkpoint's state, before the first draw.
    fn restore(&mut self, state: Value) -> Result<()>;
}

/// What the trainer tells a [`Mixer`] after a step. Its numbers are the same on all ranks.
pub trait Feedback {
    /// Optimizer steps done, this one included.
    fn step(&self) -> usize;

    /// Optimizer steps in the whole run.
    fn total_steps(&self) -> usize;

    /// The step's loss.
    fn loss(&self) -> f64;

    /// The norm of its gradient, before clipping.
    fn gradient_norm(&self) -> f64;

    /// The model after the step, with its ranks in [`Model::mesh`].
    fn model(&self) -> &Model;

    /// Batches `examples` as an evaluation does, and gives `pass` this rank's share.
    ///
    /// All ranks must call it alike, and put every batch through the model: some batches only keep them in step. With
    /// [`Setup::context_size`](crate::Setup::context_size) above one, a batch has only a part of its sequences' tokens.
    fn for_each_batch(
        &self,
        examples: Box<dyn Iterator<Item = Result<Example>> + Send>,
        pass: &mut dyn FnMut(&Batch) -> Result<()>,
    ) -> Result<()>;
}
