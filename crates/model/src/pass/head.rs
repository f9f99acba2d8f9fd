//! The top of a pass: from the last layer's output to each target's loss.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_slots::{Divergence, HeadLoss, HeadWeights, Lesson, Projection, Targets};

use super::Batch;
use crate::blocks::Mode;
use crate::decoder::{Decoder, Stream};
use crate::model::Model;
use crate::ops::RowTable;

/// What a target's loss is. The default is its cross-entropy.
#[derive(Clone, Copy)]
pub struct Criterion<'a> {
    /// Divides the logits.
    pub temperature: f32,
    /// The share of each label's probability that goes to all tokens evenly, in training.
    pub label_smoothing: f32,
    /// With it, the loss is how far the prediction is from this model's, whose ranks share batches in the same way.
    pub teacher: Option<(&'a Model, &'a dyn Divergence)>,
}

impl Default for Criterion<'_> {
    fn default() -> Self {
        Self { temperature: 1.0, label_smoothing: 0.0, teacher: None }
    }
}

/// What one batch is scored against.
pub(super) struct Goal<'a> {
    pub(super) batch: Batch<'a>,
    pub(super) targets: Targets,
    pub(super) criterion: Criterion<'a>,
}

impl Model {
    pub(super) fn head_loss(&self, [residual, hidden]: Stream<Tensor>, goal: &Goal) -> Result<HeadLoss> {
        drop(residual);
        let (blueprint, mut weights) = (&self.config().blueprint, self.head_weights(goal.criterion.temperature));
        // The teacher runs only now, so that a round of many batches keeps nothing of it.
        if let Some((teacher, divergence)) = goal.criterion.teacher {
            let decoder = Decoder::of_batch(teacher, &goal.batch, Mode::Scoring)?;
            let [_, of_teacher] = decoder.infer(teacher.config().layer_count(), &mut [])?;
            let head = teacher.head_weights(goal.criterion.temperature);
            let lesson = Lesson { hidden: rows_of(&of_teacher, goal.batch.target_rows)?, head };
            return divergence.loss(hidden, &weights, &goal.targets, &lesson);
        }
        // An evaluation reports the plain cross-entropy, so that its perplexity means the same in every family.
        let Some(target_weights) = goal.targets.weights() else {
            return self.slots.head.loss(hidden, &weights, &goal.targets);
        };
        (weights.label_smoothing, weights.z_loss) = (blueprint.label_smoothing, blueprint.z_loss);
        if goal.criterion.label_smoothing == 0.0 {
            return self.slots.head.loss(hidden, &weights, &goal.targets);
        }
        // The head spreads its share over the other tokens alone, and takes the labels' entropy off, where transformers does not.
        weights.label_smoothing = goal.criterion.label_smoothing * (1.0 - 1.0 / weights.vocabulary as f32);
        let entropies = vec![weights.labels().entropy; target_weights.len()];
        let loss = self.slots.head.loss(hidden, &weights, &goal.targets)?;
        loss.losses.accumulate(&Tensor::from_slice(self.device(), &[entropies.len()], &entropies)?, None).map(|()| loss)
    }

    /// F32 `[rows, at least vocabulary]`: the logits of those `rows` of `hidden`, before any scale or cap.
    pub(crate) fn head_products(&self, hidden: &Tensor, rows: &[usize]) -> Result<Tensor> {
        let head = Projection::new(self.head().clone(), None).with_float32_output();
        let [products] = self.slots.linear.forward(rows_of(hidden, rows)?, &head)?.outputs;
        Ok(products)
    }

    /// Dividing capped logits is the same as dividing both their scale and their cap.
    fn head_weights(&self, temperature: f32) -> HeadWeights {
        let (config, blueprint) = (self.config(), &self.config().blueprint);
        let mut weights = HeadWeights::new(self.head().clone(), config.vocabulary, blueprint.logit_scale / temperature);
        weights.float32_logits = blueprint.needs_float32;
        weights.soft_cap = blueprint.soft_cap.map(|cap| cap / temperature);
        weights
    }
}

fn rows_of(hidden: &Tensor, rows: &[usize]) -> Result<Tensor> {
    let rows = Vec::from_iter(rows.iter().map(|&row| row as i32));
    RowTable::new(hidden.device(), &rows, 1, hidden.shape()[0])?.apply(hidden)
}
