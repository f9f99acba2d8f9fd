//! What a step minimizes. A loss owns the step's normalizing and its metrics; the model only adds up the gradient of
//! weighted targets.

use std::collections::BTreeMap;

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_core::{Objective, Setup, TokenScores};
use flashover_data::{Batch, MicroBatch};
use flashover_distributed::Group;
use flashover_model::{Criterion, Model, PassOutput, Reference};
use flashover_slots::formula::{constant, value_and_gradient};

use crate::answers::{Numbered, TargetScores};
use crate::feed::StepInput;
use crate::preference::Scores;
use crate::rollout::{Rollout, Writer};

/// Of some targets, on all ranks.
#[derive(Clone, Default)]
pub(crate) struct Measures {
    pub(crate) loss: f64,
    /// How many of so many `targets` had the largest logit.
    pub(crate) correct: f64,
    pub(crate) targets: usize,
    /// An objective's own figures.
    pub(crate) metrics: BTreeMap<String, f64>,
}

/// What the job's objective needs beside the model.
#[derive(Default)]
pub(crate) struct Companions {
    pub(crate) reference: Option<Reference>,
    /// A teacher, or a reference that is another model.
    pub(crate) second: Option<Model>,
    pub(crate) writer: Option<Writer>,
}

/// The job's loss, of one model.
#[derive(Clone, Copy)]
pub(crate) struct Loss<'a> {
    pub(crate) setup: &'a Setup,
    pub(crate) model: &'a Model,
    pub(crate) companions: &'a Companions,
}

/// A step's loss, ready for its passes.
pub(crate) enum Weighed {
    /// Each target has this weight.
    Evenly(f64),
    /// Each of this rank's targets has its own. Finding those has measured the step.
    ByTarget(Vec<f32>, Measures),
}

impl<'a> Loss<'a> {
    /// What each target's loss is.
    pub(crate) fn criterion(self) -> Result<Criterion<'a>> {
        let teacher = match self.setup.objective.as_deref() {
            None => {
                return Ok(Criterion {
                    label_smoothing: self.setup.job.label_smoothing_factor as f32,
                    ..Default::default()
                });
            }
            Some(Objective::Preference(_)) => return Ok(Criterion::default()),
            Some(Objective::Distillation(it)) => self.companions.second.as_ref().zip(Some(&*it.divergence)),
            Some(_) => None,
        };
        Ok(Criterion { temperature: self.setup.rollout_options()?.temperature as f32, teacher, label_smoothing: 0.0 })
    }

    /// If the objective has the model write its own answers, puts those in place of the prompts. `first_stream` is the
    /// first one's [`Request::stream`](flashover_model::Request::stream).
    pub(crate) fn roll_out(self, micro_batches: &mut [MicroBatch], first_stream: u64) -> Result<Rollout> {
        match self.companions.writer.as_ref().zip(self.setup.objective.as_deref()) {
            Some((writer, objective)) => writer.answer(self.model, objective, micro_batches, first_stream),
            None => Ok(Rollout::default()),
        }
    }

    /// Under the model, and the log-probabilities under any reference.
    pub(crate) fn score(
        self,
        numbered: &Numbered,
        batches: &[Batch],
        in_a_round: usize,
    ) -> Result<(TargetScores, Option<Vec<f32>>)> {
        let run = |model| numbered.score(model, self.criterion()?, batches, in_a_round);
        let under_reference = match self.companions {
            Companions { reference: Some(first), .. } => Some(self.model.as_reference(first, || run(self.model))?),
            Companions { second, .. } => second.as_ref().map(run).transpose()?,
        };
        Ok((run(self.model)?, under_reference.map(|scores| scores.log_probs)))
    }

    /// The weights rest on the whole step, so that how it is split does not change the gradient.
    pub(crate) fn weigh(self, input: &StepInput, in_a_round: usize) -> Result<Weighed> {
        let score = || self.score(&input.numbered, &input.batches, in_a_round);
        let (places, (measures, gradient)) = match self.setup.objective.as_deref() {
            Some(Objective::Preference(objective)) => {
                let (own, reference) = score()?;
                let judged = Scores::new(&input.numbered.answers, &own, reference.as_deref()).judge(&**objective)?;
                (own.places, judged)
            }
            Some(Objective::Policy(objective)) => {
                let ((own, reference), mut metrics) = (score()?, BTreeMap::new());
                let Rollout { completions, advantages, log_probs: sampled, .. } = &input.rollout;
                let (loss, gradient) = value_and_gradient(&own.log_probs, |log_probs| {
                    let (sampler_log_probs, reference_log_probs) =
                        (constant(sampled), reference.as_deref().map(constant));
                    let scores =
                        TokenScores { log_probs, sampler_log_probs, reference_log_probs, completions, advantages };
                    objective.loss(&scores, &mut metrics)
                })?;
                let correct = own.correct.iter().filter(|&&it| it).count() as f64;
                (own.places, (Measures { loss, correct, targets: input.targets, metrics }, gradient))
            }
            _ if self.setup.job.enable_reduce_loss_sum => return Ok(Weighed::Evenly(1.0)),
            _ => return Ok(Weighed::Evenly(1.0 / input.targets as f64)),
        };
        // A cross-entropy is the negative of a log-probability.
        Ok(Weighed::ByTarget(places.into_iter().map(|place| -gradient[place]).collect(), measures))
    }
}

impl Weighed {
    /// For each target of each of this rank's batches, the loss's derivative by its own.
    pub(crate) fn weights(&self, batches: &[Batch]) -> Vec<Vec<f32>> {
        let counts = batches.iter().map(|batch| batch.target_ids.len());
        match self {
            Self::Evenly(weight) => counts.map(|count| vec![*weight as f32; count]).collect(),
            Self::ByTarget(weights, _) => {
                let mut weights = weights.iter().copied();
                counts.map(|count| weights.by_ref().take(count).collect()).collect()
            }
        }
    }

    /// From this rank's passes, over so many `targets` on all ranks. It may wait for the device and for the other ranks.
    pub(crate) fn measure(self, world: &Group, passes: &[PassOutput], targets: usize) -> Result<Measures> {
        match self {
            Self::Evenly(weight) => {
                let loss = weight * sum(passes.iter().map(|pass| &pass.losses))?;
                let [loss, correct] = sum_over(world, [loss, sum(passes.iter().map(|pass| &pass.correct))?])?;
                Ok(Measures { loss, correct, targets, metrics: BTreeMap::new() })
            }
            Self::ByTarget(_, measures) => Ok(measures),
        }
    }
}

/// Each number's sum over the ranks, to the same bit on all of them.
pub(crate) fn sum_over<const N: usize>(world: &Group, numbers: [f64; N]) -> Result<[f64; N]> {
    // As bits, since JSON has no NaN.
    let all = world.gather(&Vec::from_iter(numbers.iter().map(|number| number.to_bits())))?;
    Ok(std::array::from_fn(|index| all.iter().map(|bits| f64::from_bits(bits[index])).sum()))
}

/// Of all the values of float32 tensors, in a fixed order.
pub(crate) fn sum<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<f64> {
    tensors.into_iter().map(|tensor| Ok(tensor.to_vec::<f32>()?.into_iter().map(f64::from).sum::<f64>())).sum()
}
