//! Losses of answers that the model writes, and the rewards that judge those.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use flashover_data::{Grading, Prompt};
use flashover_slots::formula::Values;

use crate::Job;

/// A step samples answers to its prompts, has them judged, and takes one update on this loss of their tokens.
///
/// Every rank computes it for the whole step, so the result does not depend on how a step is split.
pub trait PolicyLoss: Send + Sync {
    /// How many answers each prompt gets. They follow each other.
    fn generations(&self) -> usize;

    /// Whether it needs [`TokenScores::reference_log_probs`].
    fn needs_reference(&self) -> bool {
        false
    }

    /// The ways in which it compares answers with the rows' own. Rows that lack one are then refused before the run.
    fn gradings(&self) -> Vec<Grading> {
        Vec::new()
    }

    /// Judges a step's answers, or some of an evaluation's. Only rank 0 is asked, and an error ends the run with a checkpoint.
    fn judge(&self, completions: &[Completion]) -> Result<Rewarded>;

    /// The loss of a step, as one value. It may add figures for the log to `metrics`.
    fn loss(&self, scores: &TokenScores, metrics: &mut BTreeMap<String, f64>) -> Result<Values>;
}

/// An answer that the model has written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What it answers.
    pub prompt: Arc<Prompt>,
    /// Without the token that ended it.
    pub text: String,
    /// With that token.
    pub ids: Vec<u32>,
    /// Whether it reached the limit on its length instead.
    pub is_truncated: bool,
    /// Whether all of it lies in a reasoning that the prompt opened.
    pub is_only_reasoning: bool,
}

impl Completion {
    /// See the fields.
    pub fn new(prompt: Arc<Prompt>, text: String, ids: Vec<u32>, is_truncated: bool) -> Self {
        Self { prompt, text, ids, is_truncated, is_only_reasoning: false }
    }

    /// Whether it gives its row's answer, if the row has one.
    pub fn is_right(&self, grading: Grading) -> Option<bool> {
        let (text, answer) = (&self.text, self.prompt.answer.as_ref()?);
        Some(match self.is_truncated {
            true => !self.is_only_reasoning && grading.accepts_unfinished(text, answer),
            false => grading.accepts(text, answer),
        })
    }
}

/// What some answers are worth.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Rewarded {
    /// How much better each is than was to be expected.
    pub advantages: Vec<f64>,
    /// Figures for the log. An evaluation's loss is the negative of the one named `reward`.
    pub metrics: BTreeMap<String, f64>,
}

/// The tokens of a step's answers, end to end. All log-probabilities are at the sampling temperature.
#[derive(Clone, Debug)]
pub struct TokenScores<'a> {
    /// Under the model. The gradient flows through these alone.
    pub log_probs: Values,
    /// As the sampler had them. They differ by rounding, and where that changed a mixture's routing.
    pub sampler_log_probs: Values,
    /// Under the model as it was before the run, if the loss needs that.
    pub reference_log_probs: Option<Values>,
    /// The answers.
    pub completions: &'a [Completion],
    /// One for each of those.
    pub advantages: &'a [f64],
}

impl TokenScores<'_> {
    /// For each token, what `of_answer` gives for the number of its answer.
    pub fn for_each_token(&self, of_answer: impl Fn(usize) -> f64) -> Values {
        let repeated = |(at, it): (usize, &Completion)| std::iter::repeat_n(of_answer(at) as f32, it.ids.len());
        flashover_slots::formula::constant(&Vec::from_iter(self.completions.iter().enumerate().flat_map(repeated)))
    }
}

/// Says how good answers are.
pub trait Reward: Send + Sync {
    /// One for each, or `None` where it does not apply.
    fn score(&self, completions: &[Completion]) -> Result<Vec<Option<f64>>>;

    /// How it compares answers with the rows' own, if it does.
    fn grading(&self) -> Option<Grading> {
        None
    }
}

impl<F: Fn(&Completion) -> Option<f64> + Send + Sync> Reward for F {
    fn score(&self, completions: &[Completion]) -> Result<Vec<Option<f64>>> {
        Ok(completions.iter().map(self).collect())
    }
}

/// A name for `reward_funcs`. [`register_plugin!`](crate::register_plugin) makes it available.
pub struct RewardFunction {
    /// As the job spells it.
    pub name: &'static str,
    /// An error refuses the job.
    pub build: fn(&Job) -> Result<Box<dyn Reward>>,
}

inventory::collect!(RewardFunction);
