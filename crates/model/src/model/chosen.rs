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
    /// The runs of values that this rank holds: where each is in the part, and where in the whole.
    runs: Vec<[Range<usize>; 2]>,
}

impl PartlyTrained {
    /// `frozen` is what this rank holds of the parameter, from its value number `first` on.
    pub(super) fn new(frozen: &Parameter, first: usize, part: Parameter, chosen: &ChosenPart) -> Result<Self> {
        let (end, mut runs, mut in_part) = (first + frozen.shape().iter().product::<usize>(), Vec::new(), 0);
        for run in &chosen.runs {
            let held = run.start.max(first)..run.end.min(end);
            if !held.is_empty() {
                let start = in_part + held.start - run.start;
                runs.push([start..start + held.len(), held.start - first..held.end - first]);
            }
            in_part += run.len();
        }
        let whole = if part.is_trainable() { frozen.clone().trainable()? } else { frozen.clone() };
        whole.take_gradient()?;
        let partly = Self { whole, part, runs };
        partly.refresh()?;
        Ok(partly)
    }

    /// After the part has been updated.
    pub(super) fn refresh(&self) -> Result<()> {
        self.copy_part(&self.part.value()?, &self.whole.value()?)
    }

    /// From a tensor like the part into one like the whole.
    pub(crate) fn copy_part(&self, part: &Tensor, whole: &Tensor) -> Result<()> {
        let whole = whole.reshape(&[whole.len()]);
        self.runs.iter().cloned().try_for_each(|[own, in_whole]| whole.rows(in_whole).assign(&part.rows(own)))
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
