//! What a step minimizes. An objective owns the step's normalizing and its metrics; the model only adds up the gradient
//! of weighted targets.

use anyhow::Result;
use flashover_backend::Tensor;
use flashover_distributed::Group;
use flashover_model::{Batch, Model, PassOutput};

/// Of some targets, on all ranks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Measures {
    pub(crate) loss: f64,
    /// How many had the largest logit.
    pub(crate) correct: f64,
}

pub(crate) trait Objective {
    /// For each of this rank's batches, each target's weight: the objective's derivative by its cross-entropy. It may
    /// score the batches with `model` first.
    fn weigh(&self, model: &Model, batches: &[Batch]) -> Result<Vec<Vec<f32>>>;

    /// From this rank's passes. It waits for the device and for the other ranks.
    fn measure(&self, world: &Group, passes: &[PassOutput]) -> Result<Measures>;
}

/// Next-token prediction, in which all targets count alike.
pub(crate) struct CrossEntropy {
    weight: f64,
}

impl CrossEntropy {
    pub(crate) const SUM: Self = Self { weight: 1.0 };

    /// `targets` are those of the whole step, so that how it is split does not change the gradient.
    pub(crate) fn mean_over(targets: usize) -> Self {
        Self { weight: 1.0 / targets as f64 }
    }
}

impl Objective for CrossEntropy {
    fn weigh(&self, _: &Model, batches: &[Batch]) -> Result<Vec<Vec<f32>>> {
        Ok(batches.iter().map(|batch| vec![self.weight as f32; batch.target_ids.len()]).collect())
    }

    fn measure(&self, world: &Group, passes: &[PassOutput]) -> Result<Measures> {
        let loss = self.weight * sum(passes.iter().map(|pass| &pass.losses))?;
        let [loss, correct] = sum_over(world, [loss, sum(passes.iter().map(|pass| &pass.correct))?])?;
        Ok(Measures { loss, correct })
    }
}

/// Each number's sum over the ranks, to the same bit on all of them.
pub(crate) fn sum_over<const N: usize>(world: &Group, numbers: [f64; N]) -> Result<[f64; N]> {
    // As bits, since JSON has no NaN.
    let all = world.gather(&numbers.map(f64::to_bits).to_vec())?;
    Ok(std::array::from_fn(|index| all.iter().map(|bits| f64::from_bits(bits[index])).sum()))
}

/// Of all the values of float32 tensors, in a fixed order.
pub(crate) fn sum<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<f64> {
    tensors.into_iter().map(|tensor| Ok(tensor.to_vec::<f32>()?.into_iter().map(f64::from).sum::<f64>())).sum()
}
