//! LoRA beside a dense projection: `y + dropout(x) Aᵀ B`, with the factors of all its parts joined into one pair.
//!
//! `R` is the sum of their ranks. The parts of one projection share a dropout mask.

use anyhow::Result;
use flashover_backend::{DType, Parameter, Tensor, product};
use flashover_slots::Traced;

use crate::config::Target;

const NAME: &str = "LoRA";
/// `R` is padded to a multiple of this, for the products.
const ALIGNMENT: usize = 8;

#[derive(Clone)]
pub(crate) struct Factors {
    pub(crate) target: Target,
    pub(crate) a: Parameter,
    pub(crate) b: Parameter,
    /// Under DoRA.
    pub(crate) magnitude: Option<Parameter>,
}

#[derive(Clone, Copy)]
pub(crate) struct Dropout {
    pub(crate) rate: f32,
    pub(crate) seed: u32,
}

impl Dropout {
    /// Drops the same places each time, so that it serves an input and its gradient.
    pub(super) fn mask(dropout: Option<Self>) -> impl Fn(&Tensor) -> Result<Tensor> {
        move |x| dropout.map_or(Ok(x.clone()), |Self { rate, seed }| x.dropout(rate, seed))
    }
}

/// Adds to what the frozen projection made of `input`.
pub(crate) fn with_factors(
    input: Tensor,
    Traced { outputs: [output], backward }: Traced<1, 1>,
    parts: &[Factors],
    dropout: Option<Dropout>,
) -> Result<Traced<1, 1>> {
    let drop = Dropout::mask(dropout);
    let (output, parts) = (output.into_unique()?, parts.to_vec());
    let [a, b] = join(&parts, output.shape()[1])?;
    let thin = product(&drop(&input)?, a.t()).named(NAME).compute()?; // [T, R]
    product(&thin, &b).named(NAME).store(&output, true)?;
    Ok(Traced::new([output], move |[upstream]| {
        let [to_input] = backward([upstream.clone()])?;
        let (to_input, upstream) = (to_input.into_unique()?, upstream.cast(input.dtype())?);
        let to_thin = product(&upstream, b.t()).named(NAME).compute()?;
        let through_factors = product(&to_thin, &a).named(NAME);
        match dropout {
            Some(_) => to_input.accumulate(&drop(&through_factors.compute()?)?, None)?,
            None => through_factors.store(&to_input, true)?,
        }
        if parts[0].a.is_trainable() {
            let to_a = product(to_thin.t(), &drop(&input)?).named(NAME).compute_as(DType::F32)?;
            split_gradients(&parts, &to_a, &product(thin.t(), &upstream).named(NAME).compute_as(DType::F32)?)?;
        }
        Ok([to_input])
    }))
}

/// Each part with its rows among the `R`.
fn places(parts: &[Factors]) -> impl Iterator<Item = (&Factors, std::ops::Range<usize>)> {
    parts.iter().scan(0, |end, part| Some((part, std::mem::replace(end, *end + part.target.rank)..*end)))
}

/// `[R, inputs]`, scaled, and `[R, outputs]`, in which a part is zero outside its own columns.
fn join(parts: &[Factors], outputs: usize) -> Result<[Tensor; 2]> {
    let (device, inputs) = (parts[0].a.device(), parts[0].a.shape()[1]);
    let ranks = parts.iter().map(|part| part.target.rank).sum::<usize>().next_multiple_of(ALIGNMENT);
    let zeros = |width| Tensor::zeros(device, &[ranks, width], device.compute_dtype());
    let (a, b) = (zeros(inputs)?, zeros(outputs)?);
    for (Factors { target, a: own_a, b: own_b, .. }, ranks) in places(parts) {
        a.rows(ranks.clone()).assign(&own_a.value()?.scaled(target.scale)?)?;
        b.rows(ranks).copy_columns(target.rows.start, &own_b.value()?, 0..target.rows.len())?;
    }
    Ok([a, b])
}

fn split_gradients(parts: &[Factors], to_a: &Tensor, to_b: &Tensor) -> Result<()> {
    for (Factors { target, a, b, .. }, ranks) in places(parts) {
        a.add_gradient(&to_a.rows(ranks.clone()).scaled(target.scale)?)?;
        let own = Tensor::empty(to_b.device(), b.shape(), DType::F32)?;
        own.copy_columns(0, &to_b.rows(ranks), target.rows.clone())?;
        b.add_gradient(&own)?;
    }
    Ok(())
}
