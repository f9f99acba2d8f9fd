//! A frozen parameter of which some tensors train. Those are a small parameter of their own, which alone has a lasting
//! gradient and optimizer state, and is copied into the whole after each update.

use std::ops::Range;

use anyhow::Result;
use flashover_backend::{Parameter, Tensor};

use crate::config::ChosenPart;

pub(crate) struct PartlyTrained {
    /// What passes compute with. It has a gradient from a contribution until [`PartlyTrained::pass_gradient_on`].
    pub(crate) whole: Parameter,
    pub(crate) part: Parameter,
    /// Of the whole.
    runs: Runs,
    /// What holds the values between passes: the whole, or this rank's part of it.
    kept: (Parameter, Runs),
    /// The chosen runs, in the whole parameter of all ranks.
    chosen: Vec<Range<usize>>,
}

/// The chosen values that a tensor has: where each run is in the part, and where in that tensor.
type Runs = Vec<[Range<usize>; 2]>;

/// `holder` has the parameter's values from number `first` on.
fn runs_in(chosen: &[Range<usize>], holder: &Parameter, first: usize) -> Runs {
    let (end, mut runs, mut in_part) = (first + holder.shape().iter().product::<usize>(), Vec::new(), 0);
    for run in chosen {
        let held = run.start.max(first)..run.end.min(end);
        if !held.is_empty() {
            let start = in_part + held.start - run.start;
            runs.push([start..start + held.len(), held.start - first..held.end - first]);
        }
        in_part += run.len();
    }
    runs
}

impl PartlyTrained {
    /// `frozen` is what this rank holds of the parameter, from its value number `first` on.
    pub(super) fn new(frozen: &Parameter, first: usize, part: Parameter, chosen: &ChosenPart) -> Result<Self> {
        let whole = if part.is_trainable() { frozen.clone().trainable()? } else { frozen.clone() };
        whole.take_gradient()?;
        let runs = runs_in(&chosen.runs, frozen, first);
        let partly = Self { whole, part, kept: (frozen.clone(), runs.clone()), runs, chosen: chosen.runs.clone() };
        partly.refresh()?;
        Ok(partly)
    }

    /// For a rank that keeps only this `shard` of the whole, from its value number `first` on.
    pub(super) fn keep_in(&mut self, shard: &Parameter, first: usize) {
        self.kept = (shard.clone(), runs_in(&self.chosen, shard, first));
    }

    /// After the part has been updated.
    pub(super) fn refresh(&self) -> Result<()> {
        self.copy_part(&self.part.value()?, &self.kept.0.value()?)
    }

    /// From a tensor like the part into one like what this rank keeps of the whole.
    pub(crate) fn copy_part(&self, part: &Tensor, kept: &Tensor) -> Result<()> {
        let kept = kept.reshape(&[kept.len()]);
        self.kept.1.iter().cloned().try_for_each(|[own, in_kept]| kept.rows(in_kept).assign(&part.rows(own)))
    }

    /// Hands the chosen tensors' gradients to the part, and frees the whole's. Other ranks' experts get zeros.
    pub(super) fn pass_gradient_on(&self) -> Result<()> {
        let Some(whole) = self.whole.take_gradient()? else { return Ok(()) };
        let (gathered, whole) =
            (Tensor::zeros(whole.device(), self.part.shape(), whole.dtype())?, whole.reshape(&[whole.len()]));
        self.runs
            .iter()
            .cloned()
            .try_for_each(|[own, in_whole]| gathered.rows(own).copy_from(&whole.rows(in_whole)))?;
        self.part.add_gradient(&gathered)
    }
}
