//! Losses of answers that the rows judge.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use flashover_data::{Answers, Example};
use flashover_slots::formula::Values;

/// A loss of the log-probabilities of whole answers, under the model and under its reference: the model as it was before
/// the run. The trainer scores a step's answers, and burn differentiates the formula.
///
/// Every rank computes it for the whole step, so the result does not depend on how a step is split.
pub trait PreferenceLoss: Send + Sync {
    /// The rows that it learns from.
    fn answers(&self) -> Answers;

    /// The examples that a step must have, on all ranks together.
    fn fewest_examples(&self) -> usize {
        1
    }

    /// More sequences to score beside a step's `examples`, of at most `longest` tokens each. Nothing is learned from them.
    fn probes(&self, _examples: &[&Example], _longest: usize) -> Vec<Example> {
        Vec::new()
    }

    /// The loss of a step or of a validation set, as one value. It may add figures for the log to `metrics`.
    fn loss(&self, scores: &AnswerScores, metrics: &mut BTreeMap<String, f64>) -> Result<Values>;
}

/// A step's answers. A group that has none is `None`, since burn has no empty tensors.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AnswerScores {
    /// The preferred ones.
    pub chosen: Option<Scored>,
    /// The others. With [`Answers::Paired`], each stands at the place of the one that it was rejected for.
    pub rejected: Option<Scored>,
    /// The [`PreferenceLoss::probes`].
    pub probes: Option<Scored>,
}

/// Some answers, with a value for each.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scored {
    /// The sum of its tokens' log-probabilities under the model. The gradient flows through these alone.
    pub log_probs: Values,
    /// The same under the reference.
    pub reference_log_probs: Values,
    /// How many tokens those are.
    pub lengths: Values,
}

impl AnswerScores {
    /// The chosen and the rejected answers of an objective that takes [`Answers::Paired`].
    pub fn pairs(&self) -> Result<[&Scored; 2]> {
        self.chosen.as_ref().zip(self.rejected.as_ref()).map(Into::into).context("the answers are not in pairs")
    }
}

impl Scored {
    /// See the fields.
    pub fn new(log_probs: Values, reference_log_probs: Values, lengths: Values) -> Self {
        Self { log_probs, reference_log_probs, lengths }
    }

    /// How much likelier the model finds each than the reference does, as a logarithm.
    pub fn log_ratios(&self) -> Values {
        self.log_probs.clone() - self.reference_log_probs.clone()
    }
}
