//! A formula of a few numbers on the host, such as an objective's loss of a step's answers.

use anyhow::{Result, anyhow, ensure};
use burn::backend::Autodiff;
use burn::tensor::Tensor as BurnTensor;
use flashover_bridge::{Cpu, catching};

/// One of burn's float32 vectors on the CPU, which it can differentiate.
pub type Values = BurnTensor<Autodiff<Cpu>, 1>;

/// The mean of `values`, as a number.
pub fn mean_of(values: Values) -> f64 {
    values.mean().into_scalar().into()
}

/// `numbers` as a constant. There is at least one.
pub fn constant(numbers: &[f32]) -> Values {
    Values::from_floats(numbers, &Default::default())
}

/// The one value of `formula` at `numbers`, and its derivative by each of them.
#[doc(hidden)]
pub fn value_and_gradient(numbers: &[f32], formula: impl FnOnce(Values) -> Result<Values>) -> Result<(f64, Vec<f32>)> {
    catching(|| {
        let leaf = constant(numbers).require_grad();
        let value = formula(leaf.clone())?;
        ensure!(value.dims() == [1], "a loss must be one value, and this has {}", value.dims()[0]);
        // Adding the leaf gives a graph even to a formula that has not used it.
        let gradient = leaf.grad(&(value.clone() + leaf.clone().sum() * 0.0).backward()).expect("the sum has used it");
        Ok((mean_of(value), gradient.into_data().into_vec().map_err(|error| anyhow!("{error:?}"))?))
    })
}
