//! Trains on a plugin's [`PreferenceLoss`]: it adds up each answer's scores, and differentiates the formula.

use std::collections::BTreeMap;

use anyhow::Result;
use flashover_core::{AnswerScores, PreferenceLoss, Scored};
use flashover_slots::formula::{Values, constant, value_and_gradient};

use crate::answers::{Answer, TargetScores};
use crate::loss::Measures;

/// What a model makes of some whole answers.
#[derive(Clone, Default)]
pub(crate) struct Scores(Vec<Score>);

#[derive(Clone, Copy)]
struct Score {
    answer: Answer,
    log_prob: f64,
    /// How many of its targets had the largest logit.
    correct: usize,
    reference_log_prob: Option<f64>,
}

impl Scores {
    pub(crate) fn new(answers: &[Answer], own: &TargetScores, reference: Option<&[f32]>) -> Self {
        let mut end = 0;
        let score = |&answer: &Answer| {
            end += answer.targets;
            let sum = |log_probs: &[f32]| log_probs[end - answer.targets..end].iter().copied().map(f64::from).sum();
            let correct = own.correct[end - answer.targets..end].iter().filter(|&&it| it).count();
            Score { answer, log_prob: sum(&own.log_probs), correct, reference_log_prob: reference.map(sum) }
        };
        Self(answers.iter().map(score).collect())
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }

    pub(crate) fn has_reference(&self) -> bool {
        self.0.iter().any(|score| score.reference_log_prob.is_some())
    }

    /// The cross-entropy and the correct targets of the preferred answers, in all, and how many targets they have.
    pub(crate) fn of_preferred(&self) -> (f64, f64, usize) {
        self.numbers(Some(true)).into_iter().fold((0.0, 0.0, 0), |(loss, correct, targets), at| {
            (loss - self.0[at].log_prob, correct + self.0[at].correct as f64, targets + self.0[at].answer.targets)
        })
    }

    /// The figures that need no reference, under TRL's names.
    pub(crate) fn metrics(&self, objective: &dyn PreferenceLoss) -> BTreeMap<String, f64> {
        let [chosen, rejected] =
            [true, false].map(|it| Vec::from_iter(self.numbers(Some(it)).into_iter().map(|at| self.0[at].log_prob)));
        let pairs = chosen.iter().zip(&rejected).filter(|_| objective.answers() == flashover_data::Answers::Paired);
        let wins = Vec::from_iter(pairs.map(|(chosen, rejected)| f64::from(u8::from(chosen > rejected))));
        let groups = [("logps/chosen", chosen), ("logps/rejected", rejected), ("logps/accuracies", wins)];
        let present = groups.into_iter().filter(|(_, values)| !values.is_empty());
        present.map(|(name, values)| (name.to_owned(), crate::state::mean(&values))).collect()
    }

    /// The objective's loss and figures, and its derivative by each target's log-probability. It needs the reference.
    pub(crate) fn judge(&self, objective: &dyn PreferenceLoss) -> Result<(Measures, Vec<f32>)> {
        let (log_probs, mut metrics) =
            (Vec::from_iter(self.0.iter().map(|it| it.log_prob as f32)), self.metrics(objective));
        let reference = |at: usize| self.0[at].reference_log_prob.expect("there is a reference") as f32;
        let (loss, gradient) = value_and_gradient(&log_probs, |log_probs: Values| {
            let group = |is_preferred| {
                let numbers = Some(self.numbers(is_preferred)).filter(|numbers| !numbers.is_empty())?;
                let of_each =
                    |value: &dyn Fn(usize) -> f32| constant(&Vec::from_iter(numbers.iter().map(|&at| value(at))));
                let own = log_probs.clone().select(0, of_each(&|at| at as f32).int());
                Some(Scored::new(own, of_each(&reference), of_each(&|at| self.0[at].answer.targets as f32)))
            };
            let mut scores = AnswerScores::default();
            (scores.chosen, scores.rejected, scores.probes) = (group(Some(true)), group(Some(false)), group(None));
            objective.loss(&scores, &mut metrics)
        })?;
        let (_, correct, targets) = self.of_preferred();
        let measures = Measures { loss, correct, targets, metrics };
        Ok((measures, self.0.iter().zip(gradient).flat_map(|(it, slope)| vec![slope; it.answer.targets]).collect()))
    }

    fn numbers(&self, is_preferred: Option<bool>) -> Vec<usize> {
        (0..self.0.len()).filter(|&at| self.0[at].answer.is_preferred == is_preferred).collect()
    }
}
