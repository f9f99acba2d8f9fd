//! What a step minimizes. A loss owns the step's normalizing and its metrics; the model only adds up the gradient of
//! weighted targets.

use std::collections::BTreeMap;

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_core::{Objective, Setup};
use flashover_distributed::Group;
use flashover_model::{Model, PassOutput, Reference};

use crate::feed::StepInput;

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

pub(crate) enum Loss<'a> {
    /// Next-token prediction, in which all targets count alike.
    CrossEntropy {
        is_summed: bool,
    },
    Preference(&'a dyn Objective, &'a Reference),
}

/// A step's loss, ready for its passes.
pub(crate) enum Weighed {
    /// Each target has this weight.
    Evenly(f64),
    /// Each has that of its sequence. Finding those has measured the step.
    BySequence(Vec<f32>, Measures),
}

impl<'a> Loss<'a> {
    pub(crate) fn of(setup: &'a Setup, reference: Option<&'a Reference>) -> Self {
        match setup.objective.as_deref().zip(reference) {
            Some((objective, reference)) => Self::Preference(objective, reference),
            None => Self::CrossEntropy { is_summed: setup.job.enable_reduce_loss_sum },
        }
    }

    /// The weights rest on the whole step, so that how it is split does not change the gradient.
    pub(crate) fn weigh(&self, model: &Model, input: &StepInput, batches_in_a_round: usize) -> Result<Weighed> {
        match *self {
            Self::CrossEntropy { is_summed } => {
                Ok(Weighed::Evenly(if is_summed { 1.0 } else { 1.0 / input.targets as f64 }))
            }
            Self::Preference(objective, reference) => {
                let scores = input.numbered.score((model, Some(reference)), &input.batches, batches_in_a_round)?;
                scores.judge(objective).map(|(measures, weights)| Weighed::BySequence(weights, measures))
            }
        }
    }
}

impl Weighed {
    /// For each of a batch's targets, the loss's derivative by its cross-entropy.
    pub(crate) fn weights(&self, batch: &flashover_data::Batch) -> Vec<f32> {
        match self {
            Self::Evenly(weight) => vec![*weight as f32; batch.target_ids.len()],
            Self::BySequence(weights, _) => batch.target_sequences.iter().map(|&number| weights[number]).collect(),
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
            Self::BySequence(_, measures) => Ok(measures),
        }
    }
}

/// Each number's sum over the ranks, to the same bit on all of them.
pub(crate) fn sums_over(world: &Group, numbers: &[f64]) -> Result<Vec<f64>> {
    // As bits, since JSON has no NaN.
    let all = world.gather(&Vec::from_iter(numbers.iter().map(|number| number.to_bits())))?;
    Ok((0..numbers.len()).map(|index| all.iter().map(|bits| f64::from_bits(bits[index])).sum()).collect())
}

pub(crate) fn sum_over<const N: usize>(world: &Group, numbers: [f64; N]) -> Result<[f64; N]> {
    Ok(sums_over(world, &numbers)?.try_into().expect("there is a sum for each"))
}

/// Of all the values of float32 tensors, in a fixed order.
pub(crate) fn sum<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<f64> {
    tensors.into_iter().map(|tensor| Ok(tensor.to_vec::<f32>()?.into_iter().map(f64::from).sum::<f64>())).sum()
}
