//! How much the model still has to learn from a category.

use anyhow::Result;
use flashover_core::Feedback;
use flashover_data::{Example, Pool};
use flashover_model::{Batch, Model, Uncertainty};
use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reward {
    /// The mean entropy of an example's predictions, over that of a uniform guess.
    Entropy,
    /// Three parts of that, and one of their varentropy.
    Entropy3Varent1,
    EntropyLastToken,
    ValidationLoss,
    /// The loss of the last step that drew from the category.
    TrainLoss,
    /// One over that step's gradient norm.
    Gradnorm,
}

impl Reward {
    pub(crate) fn reads_validation_data(self) -> bool {
        !matches!(self, Self::TrainLoss | Self::Gradnorm)
    }

    pub(crate) fn scores_each_sequence(self) -> bool {
        self.reads_validation_data() && self != Self::ValidationLoss
    }

    /// For the rewards that read no data.
    pub(crate) fn of_step(self, feedback: &dyn Feedback) -> f64 {
        if self == Self::Gradnorm { 1.0 / (feedback.gradient_norm() + 1e-4) } else { feedback.loss() }
    }

    /// For the others. It is the same on all ranks.
    pub(crate) fn on(self, pool: &Pool, feedback: &dyn Feedback) -> Result<f64> {
        let (model, mut scores) = (feedback.model(), Vec::new());
        // Entropy is of every prediction, the prompt's too.
        let whole = |example: Example| {
            Example::packed(example.sequences().map(|sequence| Example::learned_whole(sequence.ids.to_vec())))
        };
        let examples = pool.examples().map(move |it| if self == Self::ValidationLoss { it } else { it.map(whole) });
        feedback.for_each_batch(Box::new(examples), &mut |batch| {
            scores.extend(match self {
                Self::ValidationLoss => model.evaluate(batch)?.losses.to_vec::<f32>()?,
                _ => self.of_sequences(model, batch)?,
            });
            Ok(())
        })?;
        let own = (scores.iter().copied().map(f64::from).sum::<f64>(), scores.len());
        let all = model.mesh().world().gather(&(own.0.to_bits(), own.1))?;
        let sum: f64 = all.iter().map(|(bits, _)| f64::from_bits(*bits)).sum();
        Ok(sum / all.iter().map(|(_, count)| count).sum::<usize>() as f64)
    }

    fn of_sequences(self, model: &Model, batch: &Batch) -> Result<Vec<f32>> {
        let (predictions, uniform) = (model.uncertainty(batch)?, (model.config().vocabulary as f32).ln());
        let first_from = |row: usize| batch.target_rows.partition_point(|&target| target < row);
        let sequences = batch.bounds.windows(2).map(|rows| &predictions[first_from(rows[0])..first_from(rows[1])]);
        let score = |own: &[Uncertainty]| {
            let mean = |pick: fn(&Uncertainty) -> f32| own.iter().map(pick).sum::<f32>() / own.len() as f32;
            let (entropy, varentropy) = (mean(|it| it.entropy) / uniform, mean(|it| it.varentropy) / uniform.powi(2));
            match self {
                Self::EntropyLastToken => own[own.len() - 1].entropy / uniform,
                Self::Entropy3Varent1 => 0.75 * entropy + 0.25 * varentropy.min(1.0),
                _ => entropy,
            }
        };
        Ok(sequences.filter(|own| !own.is_empty()).map(score).collect())
    }
}
