//! Trains on a plugin's [`Objective`]: it scores whole answers, and turns the formula's gradient into the targets' weights.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use flashover_core::{AnswerScores, Objective, Scored, Setup};
use flashover_data::{Batch, Example, IGNORED, MicroBatch, StepSize};
use flashover_files::refuse;
use flashover_model::{Model, Reference};
use flashover_slots::formula::{Values, constant, value_and_gradient};

use crate::feed::passes;
use crate::loss::{Measures, sums_over};

/// The sequences of a step or of a part of an evaluation, on all ranks, in the order of their numbers.
#[derive(Default)]
pub(crate) struct Numbered {
    answers: Vec<Answer>,
    /// This rank's batches of those that are only scored, which have the last numbers.
    probes: Vec<Batch>,
}

#[derive(Clone, Copy)]
struct Answer {
    /// `None` for a probe.
    is_preferred: Option<bool>,
    targets: usize,
}

/// What a model makes of some answers.
#[derive(Clone, Default)]
pub(crate) struct Scores {
    answers: Vec<Answer>,
    log_probs: Vec<f64>,
    /// How many of each one's targets had the largest logit.
    correct: Vec<f64>,
    /// Empty without a reference.
    reference_log_probs: Vec<f64>,
}

pub(crate) fn check_step_size(Setup { job, objective, .. }: &Setup, size: StepSize) -> Result<()> {
    match objective.as_ref().map(|it| it.fewest_examples()).filter(|&fewest| size.examples() < fewest) {
        Some(fewest) => refuse!(
            "the objective {} needs {fewest} or more examples in a step; raise gradient_accumulation_steps",
            job.objective
        ),
        None => Ok(()),
    }
}

impl Numbered {
    /// Numbers the sequences of `micro_batches`, so that each can be found in whichever batch and rank it ends up.
    /// `own_batches` makes this rank's batches, in which no sequence may be longer than `longest`.
    pub(crate) fn new(
        objective: &dyn Objective,
        micro_batches: &mut [MicroBatch],
        longest: usize,
        own_batches: impl Fn(Vec<MicroBatch>) -> Vec<Batch>,
    ) -> Self {
        let mut probes = objective.probes(&Vec::from_iter(micro_batches.iter().flatten()), longest);
        let (batch_size, mut answers) = (micro_batches.first().map_or(1, Vec::len), Vec::new());
        let mut number = |example: &mut Example, is_probe: bool| {
            example.number_from(answers.len());
            answers.extend(example.sequences().map(|sequence| Answer {
                is_preferred: sequence.is_preferred.filter(|_| !is_probe),
                targets: sequence.labels.iter().filter(|&&label| label != IGNORED).count(),
            }));
        };
        micro_batches.iter_mut().flatten().for_each(|example| number(example, false));
        probes.iter_mut().for_each(|probe| number(probe, true));
        Self { answers, probes: own_batches(probes.chunks(batch_size).map(<[_]>::to_vec).collect()) }
    }

    /// From this rank's `batches` of them, of which so many make a round. All ranks call it, and get the same.
    pub(crate) fn score(
        &self,
        (model, reference): (&Model, Option<&Reference>),
        batches: &[Batch],
        in_a_round: usize,
    ) -> Result<Scores> {
        let run = || self.sums(model, [batches, &self.probes], in_a_round);
        let [log_probs, correct] = run()?;
        let under_reference = reference.map(|reference| model.as_reference(reference, run)).transpose()?;
        let [reference_log_probs, _] = under_reference.unwrap_or_default();
        Ok(Scores { answers: self.answers.clone(), log_probs, correct, reference_log_probs })
    }

    /// Of each answer's targets: the log-probabilities, and the ones that had the largest logit.
    fn sums(&self, model: &Model, groups: [&[Batch]; 2], in_a_round: usize) -> Result<[Vec<f64>; 2]> {
        let (world, count) = (model.mesh().world(), self.answers.len());
        let mut sums = vec![0.0; 3 * count];
        for batches in groups {
            let rounds = passes(batches, world)?;
            let outputs = rounds.chunks(in_a_round).map(|round| model.evaluate_round(round));
            for (batch, output) in batches.iter().zip(outputs.collect::<Result<Vec<_>>>()?.into_iter().flatten()) {
                let values = output.losses.to_vec::<f32>()?.into_iter().zip(output.correct.to_vec::<f32>()?);
                for (&number, (loss, correct)) in batch.target_sequences.iter().zip(values) {
                    sums[number] -= f64::from(loss);
                    sums[count + number] += f64::from(correct);
                    sums[2 * count + number] += 1.0;
                }
            }
        }
        let sums = sums_over(world, &sums)?;
        ensure!(
            self.answers.iter().zip(&sums[2 * count..]).all(|(answer, &seen)| answer.targets as f64 == seen),
            "a plugin's batching or dealing has made examples of its own, in which an objective cannot find its answers"
        );
        Ok([sums[..count].to_vec(), sums[count..2 * count].to_vec()])
    }
}

impl Scores {
    pub(crate) fn extend(&mut self, other: &Self) {
        self.answers.extend(&other.answers);
        self.log_probs.extend(&other.log_probs);
        self.correct.extend(&other.correct);
        self.reference_log_probs.extend(&other.reference_log_probs);
    }

    pub(crate) fn has_reference(&self) -> bool {
        !self.reference_log_probs.is_empty()
    }

    /// The cross-entropy and the correct targets of the preferred answers, in all, and how many targets they have.
    pub(crate) fn of_preferred(&self) -> (f64, f64, usize) {
        self.numbers(Some(true)).into_iter().fold((0.0, 0.0, 0), |(loss, correct, targets), at| {
            (loss - self.log_probs[at], correct + self.correct[at], targets + self.answers[at].targets)
        })
    }

    /// The figures that need no reference, under TRL's names.
    pub(crate) fn metrics(&self, objective: &dyn Objective) -> BTreeMap<String, f64> {
        let [chosen, rejected] =
            [true, false].map(|it| Vec::from_iter(self.numbers(Some(it)).into_iter().map(|at| self.log_probs[at])));
        let pairs = chosen.iter().zip(&rejected).filter(|_| objective.answers() == flashover_data::Answers::Paired);
        let wins = Vec::from_iter(pairs.map(|(chosen, rejected)| f64::from(u8::from(chosen > rejected))));
        let groups = [("logps/chosen", chosen), ("logps/rejected", rejected), ("logps/accuracies", wins)];
        let present = groups.into_iter().filter(|(_, values)| !values.is_empty());
        present.map(|(name, values)| (name.to_owned(), crate::state::mean(&values))).collect()
    }

    /// The objective's loss and figures, and its derivative by each answer's cross-entropy. It needs the reference.
    pub(crate) fn judge(&self, objective: &dyn Objective) -> Result<(Measures, Vec<f32>)> {
        let narrow = |values: &[f64]| Vec::from_iter(values.iter().map(|&value| value as f32));
        let (reference, mut metrics) = (narrow(&self.reference_log_probs), self.metrics(objective));
        let (loss, gradient) = value_and_gradient(&narrow(&self.log_probs), |log_probs: Values| {
            let group = |is_preferred| {
                let numbers = Some(self.numbers(is_preferred)).filter(|numbers| !numbers.is_empty())?;
                let of_each =
                    |value: &dyn Fn(usize) -> f32| constant(&Vec::from_iter(numbers.iter().map(|&at| value(at))));
                let own = log_probs.clone().select(0, of_each(&|at| at as f32).int());
                Some(Scored::new(own, of_each(&|at| reference[at]), of_each(&|at| self.answers[at].targets as f32)))
            };
            let mut scores = AnswerScores::default();
            (scores.chosen, scores.rejected, scores.probes) = (group(Some(true)), group(Some(false)), group(None));
            objective.loss(&scores, &mut metrics)
        })?;
        let (_, correct, targets) = self.of_preferred();
        let measures = Measures { loss, correct, targets, metrics };
        Ok((measures, gradient.into_iter().map(|by_log_prob| -by_log_prob).collect()))
    }

    fn numbers(&self, is_preferred: Option<bool>) -> Vec<usize> {
        (0..self.answers.len()).filter(|&at| self.answers[at].is_preferred == is_preferred).collect()
    }
}
