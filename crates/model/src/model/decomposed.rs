//! DoRA (Liu et al. 2024, arXiv 2402.09353) beside a dense projection: `y + dropout(x) Δᵀ`, where `W + Δ` is the adapted matrix
//! with each row scaled to a length that trains.
//!
//! `Δ` is as large as the weight, and so is built anew for the backward pass.

use anyhow::Result;
use flashover_backend::{Parameter, Tensor, product};
use flashover_slots::Traced;
use flashover_slots::formula::{Backend, Formula, Matrix, times_transposed};

use super::factors::{Dropout, Factors};

const NAME: &str = "DoRA";

/// `Δ`, from some rows of the weight, the two factors and the lengths.
struct Change {
    scale: f32,
}

impl Formula for Change {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let [weight, a, b, magnitude] = [0, 1, 2, 3].map(|at| inputs[at].clone());
        let weight = weight.detach();
        let adapted = weight.clone() + times_transposed(b.transpose(), a.transpose()) * self.scale;
        // As in the paper and in PEFT, no gradient flows through the rows' present lengths. A row of zeros stays one.
        let lengths = adapted.clone().detach().square().sum_dim(1).sqrt().clamp_min(1e-12);
        adapted * (magnitude / lengths) - weight
    }
}

impl Factors {
    /// What DoRA adds to its rows of `weight`. The backward pass adds to the gradients of all that trains.
    pub(crate) fn change(&self, weight: &Tensor) -> Result<Traced<1, 1>> {
        let parameters = [&self.a, &self.b, self.magnitude.as_ref().expect("the adapter is DoRA")];
        Change { scale: self.target.scale }.trace([weight.rows(self.target.rows.clone()).into_unique()?], &parameters)
    }
}

/// Adds to what the frozen `weight` made of `input`.
pub(crate) fn with_decomposed_factors(
    (input, weight): (Tensor, Parameter),
    Traced { outputs: [output], backward }: Traced<1, 1>,
    parts: &[Factors],
    dropout: Option<Dropout>,
) -> Result<Traced<1, 1>> {
    let drop = Dropout::mask(dropout);
    let (output, parts) = (output.into_unique()?, parts.to_vec());
    product(&drop(&input)?, joined(&weight, &parts)?.0.t()).named(NAME).store(&output, true)?;
    Ok(Traced::new([output], move |[upstream]| {
        let [to_input] = backward([upstream.clone()])?;
        let (to_input, upstream) = (to_input.into_unique()?, upstream.cast(input.dtype())?);
        let (change, of_parts) = joined(&weight, &parts)?;
        to_input.accumulate(&drop(&product(&upstream, &change).named(NAME).compute()?)?, None)?;
        let to_change = product(upstream.t(), &drop(&input)?).named(NAME).compute()?;
        for (Factors { target, a, .. }, Traced { backward, .. }) in parts.iter().zip(of_parts) {
            if a.is_trainable() {
                backward([to_change.rows(target.rows.clone()).into_unique()?])?;
            }
        }
        Ok([to_input])
    }))
}

/// `Δ` for all of the weight, and each part's own.
fn joined(weight: &Parameter, parts: &[Factors]) -> Result<(Tensor, Vec<Traced<1, 1>>)> {
    let weight = weight.value()?;
    let (change, of_parts) =
        (weight.zeros_like()?, parts.iter().map(|it| it.change(&weight)).collect::<Result<Vec<_>>>()?);
    parts
        .iter()
        .zip(&of_parts)
        .try_for_each(|(it, own)| change.rows(it.target.rows.clone()).copy_from(&own.outputs[0]))?;
    Ok((change, of_parts))
}
