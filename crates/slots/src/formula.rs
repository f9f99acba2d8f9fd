//! A slot's forward pass as ordinary burn operations, from which burn derives its backward pass on either device.
//!
//! A formula computes in float32 and keeps only its inputs. Its backward pass runs it again under burn's autodiff, so
//! no graph outlives a call.

mod values;

use anyhow::Result;
pub use burn;
use burn::backend::Autodiff;
use burn::tensor::{Int, Tensor as BurnTensor};
use flashover_backend::{DType, Device, Parameter, Tensor, product};
pub use flashover_bridge::Backend;
use flashover_bridge::{Cpu, Cuda, backward_from, catching, operation, or_fail, release, take};

pub use self::values::{Values, constant, mean_of, value_and_gradient};
use crate::Traced;
use crate::indices::upload_indices;

/// One of burn's float32 matrices.
pub type Matrix<B> = BurnTensor<B, 2>;

/// A function from matrices to one matrix. The first input and the output have a row for each token.
pub trait Formula: Sized {
    /// It may be called more than once, and must give the same result each time.
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B>;

    /// Its value in the format of the first input, with its backward pass.
    ///
    /// `apply` gets `inputs` and then `parameters`. A vector among those is repeated for each token, and a stack's
    /// matrices lie one below the other.
    fn trace<const N: usize>(self, inputs: [Tensor; N], parameters: &[&Parameter]) -> Result<Traced<N, 1>>
    where
        Self: 'static,
    {
        let parameters: Vec<Parameter> = parameters.iter().copied().cloned().collect();
        let operands = |inputs: &[Tensor], parameters: &[Parameter]| -> Result<Vec<Tensor>> {
            inputs.iter().cloned().map(Ok).chain(parameters.iter().map(Parameter::value)).collect()
        };
        Ok(Traced::new([evaluate(&self, &operands(&inputs, &parameters)?)?], move |[upstream]| {
            if inputs[0].is_empty() {
                return gradients_for(&inputs, vec![None; N]);
            }
            let wanted: Vec<_> = [true; N].into_iter().chain(parameters.iter().map(Parameter::is_trainable)).collect();
            let (_, mut gradients) = differentiate(&self, &operands(&inputs, &parameters)?, &wanted, &upstream, false)?;
            for (parameter, gradient) in parameters.iter().zip(gradients.split_off(N)) {
                gradient.iter().try_for_each(|gradient| parameter.add_gradient(gradient))?;
            }
            gradients_for(&inputs, gradients)
        }))
    }
}

/// `left * rightᵀ`, of matrices or of batches of them, on cuBLASLt or faer: burn's `matmul` is many times slower. The
/// factors are rounded to the device's compute format, and the sums are float32.
pub fn times_transposed<B: Backend, const RANK: usize>(
    left: BurnTensor<B, RANK>,
    right: BurnTensor<B, RANK>,
) -> BurnTensor<B, RANK> {
    let computed = |product: flashover_backend::Product| product.named("in a formula").compute_as(DType::F32);
    operation([left, right], |[left, right], wanted| {
        let (left, right) = (in_compute_format(&left)?, in_compute_format(&right)?);
        let output = computed(product(&left, right.t()))?;
        let pullback = move |upstream| {
            let upstream = in_compute_format(&upstream)?;
            let of_left = wanted[0].then(|| computed(product(&upstream, &right))).transpose()?;
            Ok([of_left, wanted[1].then(|| computed(product(upstream.t(), &left))).transpose()?])
        };
        Ok((output, Box::new(pullback)))
    })
}

/// `tensor` in burn, as a constant. One in bf16 is widened to float32.
pub fn share<B: Backend, const RANK: usize>(tensor: &Tensor) -> BurnTensor<B, RANK> {
    flashover_bridge::share(&or_fail(with_a_row(tensor)))
}

/// The same for an I32 tensor, such as a batch's positions.
pub fn share_indices<B: Backend, const RANK: usize>(tensor: &Tensor) -> BurnTensor<B, RANK, Int> {
    flashover_bridge::share_indices(&or_fail(with_a_row(tensor)))
}

/// burn's operations take no empty tensor, so one without rows enters a formula as a row of zeros.
fn with_a_row(tensor: &Tensor) -> Result<Tensor> {
    match tensor.shape() {
        [0, others @ ..] => Tensor::zeros(tensor.device(), &[&[1], others].concat(), tensor.dtype()),
        _ => Ok(tensor.clone()),
    }
}

/// `values` for `select` and `gather`, on the device of `beside`.
pub fn indices<B: Backend>(values: impl IntoIterator<Item = usize>, beside: &Matrix<B>) -> BurnTensor<B, 1, Int> {
    let uploaded = B::our_device(&beside.device()).and_then(|device| upload_indices(device, values));
    share_indices(&or_fail(uploaded))
}

/// A slot's call as one of burn's operations. `forward` gets float32 tensors, and must not trace a formula.
#[doc(hidden)]
pub fn differentiable<B: Backend, const N: usize>(
    inputs: [Matrix<B>; N],
    forward: impl FnOnce([Tensor; N]) -> Result<Traced<N, 1>>,
) -> Matrix<B> {
    operation(inputs, |inputs, _| {
        let Traced { outputs: [output], backward } = forward(inputs)?;
        let format = output.dtype();
        Ok((output, Box::new(move |upstream: Tensor| Ok(backward([upstream.cast(format)?])?.map(Some)))))
    })
}

#[doc(hidden)]
pub fn in_compute_format(tensor: &Tensor) -> Result<Tensor> {
    tensor.cast(tensor.device().compute_dtype())
}

/// One of [`differentiate`]'s results, in the format of its input.
pub(crate) fn gradient_for(input: &Tensor, gradient: Option<Tensor>) -> Result<Tensor> {
    gradient.map_or_else(|| input.zeros_like(), |gradient| gradient.cast(input.dtype()))
}

fn gradients_for<const N: usize>(inputs: &[Tensor; N], gradients: Vec<Option<Tensor>>) -> Result<[Tensor; N]> {
    let formatted = inputs.iter().zip(gradients).map(|(input, gradient)| gradient_for(input, gradient));
    Ok(formatted.collect::<Result<Vec<_>>>()?.try_into().expect("there is one for each"))
}

fn as_matrix<B: Backend>(operand: &Tensor, tokens: usize) -> Matrix<B> {
    let width = operand.shape()[operand.shape().len() - 1];
    let matrix: Matrix<B> = share(&operand.reshape(&[operand.len() / width, width]));
    if operand.shape().len() == 1 { matrix.expand([tokens, width]) } else { matrix }
}

/// The formula's value, in the format of its first operand. If that has no rows, a row of zeros shows the width.
pub(crate) fn evaluate(formula: &impl Formula, operands: &[Tensor]) -> Result<Tensor> {
    fn run<B: Backend>(formula: &impl Formula, operands: &[Tensor]) -> Result<Tensor> {
        let inputs: Vec<_> = operands.iter().map(|it| as_matrix::<B>(it, operands[0].shape()[0].max(1))).collect();
        let output = formula.apply(&inputs);
        drop(inputs);
        take(output)
    }
    let output = catching(|| match operands[0].device() {
        Device::Cpu => run::<Cpu>(formula, operands),
        Device::Cuda(_) => run::<Cuda>(formula, operands),
    })?;
    if operands[0].is_empty() { output.rows(0..0) } else { output }.cast(operands[0].dtype())
}

/// The formula's float32 value if `keeps_value`, and the float32 gradient of each operand that is `wanted` and that the
/// value depends on.
pub(crate) fn differentiate(
    formula: &impl Formula,
    operands: &[Tensor],
    wanted: &[bool],
    upstream: &Tensor,
    keeps_value: bool,
) -> Result<(Option<Tensor>, Vec<Option<Tensor>>)> {
    fn run<B: Backend>(
        formula: &impl Formula,
        operands: &[Tensor],
        wanted: &[bool],
        upstream: &Tensor,
        keeps_value: bool,
    ) -> Result<(Option<Tensor>, Vec<Option<Tensor>>)> {
        let tokens = operands[0].shape()[0];
        let leaf = |(it, &wanted)| Matrix::<Autodiff<B>>::from_inner(as_matrix(it, tokens)).set_require_grad(wanted);
        let leaves: Vec<_> = operands.iter().zip(wanted).map(leaf).collect();
        let output = formula.apply(&leaves);
        let value = keeps_value.then(|| take(output.clone())).transpose()?;
        let mut gradients = backward_from(output, share(upstream))?;
        let gradient_of = |(leaf, operand): (&Matrix<Autodiff<B>>, &Tensor)| {
            let gradient = gradients.as_mut().and_then(|gradients| leaf.grad_remove(gradients));
            gradient.map(|gradient| fitted(gradient, operand)).transpose()
        };
        Ok((value, leaves.iter().zip(operands).map(gradient_of).collect::<Result<_>>()?))
    }
    let found = catching(|| match upstream.device() {
        Device::Cpu => run::<Cpu>(formula, operands, wanted, upstream, keeps_value),
        Device::Cuda(_) => run::<Cuda>(formula, operands, wanted, upstream, keeps_value),
    });
    release(upstream.device());
    found
}

/// A vector's gradient is summed over the tokens by a product, since burn would give each column a single thread.
fn fitted<B: Backend>(gradient: Matrix<B>, operand: &Tensor) -> Result<Tensor> {
    if operand.shape().len() > 1 {
        return Ok(take(gradient)?.reshape(operand.shape()));
    }
    let ones = take(Matrix::<B>::ones([1, gradient.dims()[0]], &gradient.device()))?;
    Ok(product(&ones, &take(gradient)?).named("in a formula").compute()?.reshape(operand.shape()))
}

#[cfg(test)]
mod tests;
