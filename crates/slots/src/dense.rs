//! The slots that treat every token alike: projections, norms and activations.

use std::any::Any;

use anyhow::Result;
use flashover_backend::{DType, Parameter, Tensor, product};

use crate::{ExpertActivation, Feature, Footprint, Hardware, Plain, Precision, Traced};

/// A dense projection's parameters.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Projection {
    /// `[outputs, inputs]`.
    pub weight: Parameter,
    /// `[outputs]`.
    pub bias: Option<Parameter>,
    /// Whether the output stays in float32, as a router's must: bf16 would change which experts win.
    pub float32_output: bool,
    /// That of its products.
    pub precision: Precision,
}

impl Projection {
    /// A projection whose output is in the compute format.
    pub fn new(weight: Parameter, bias: Option<Parameter>) -> Self {
        Self { weight, bias, float32_output: false, precision: Precision::default() }
    }

    /// Keeps the output in float32, and the operands as they are.
    pub fn with_float32_output(self) -> Self {
        Self { float32_output: true, precision: Precision::default(), ..self }
    }

    /// The plain backward pass: it adds to the parameters' gradients, and returns the input's, on top of any `earlier` one.
    pub fn backward(&self, input: &Tensor, upstream: Tensor, earlier: Option<Tensor>) -> Result<Tensor> {
        let (upstream, Self { weight, float32_output, precision, .. }) = (upstream.cast(input.dtype())?, self);
        self.add_gradients(input, &upstream)?;
        let name = if *float32_output { "float32 projection, input gradient" } else { "projection, input gradient" };
        let (rows, matrix) = (precision.of_rows(&upstream)?, precision.of_weights(&weight.value()?)?);
        let gradient = product(&rows, &matrix).named(name);
        let Some(sum) = earlier.map(Tensor::into_unique).transpose()? else { return gradient.compute() };
        gradient.store(&sum, true)?;
        Ok(sum)
    }

    /// Adds the gradients of its weight and bias. `upstream` is that of the output, in the format of `input`.
    pub fn add_gradients(&self, input: &Tensor, upstream: &Tensor) -> Result<()> {
        let name =
            if self.float32_output { "float32 projection, weight gradient" } else { "projection, weight gradient" };
        self.weight.add_gradient_product(product(upstream.t(), input).named(name))?;
        let Some(bias) = self.bias.as_ref().filter(|bias| bias.is_trainable()) else { return Ok(()) };
        let tokens = input.shape()[0];
        let ones = Tensor::from_slice(input.device(), &[1, tokens], &vec![1f32; tokens])?.cast(input.dtype())?;
        bias.add_gradient(&product(&ones, upstream).named("bias").compute_as(DType::F32)?)
    }
}

/// Dense projections.
pub trait Linear: Any + Send + Sync {
    /// `input * weightᵀ + bias`: `[tokens, inputs]` to `[tokens, outputs]`.
    fn forward(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 1>>;

    /// `[forward(input), input]`, for an input that has another use, as a router's has. Override it to accumulate the
    /// input's gradient into that of the other use, which saves a separate sum.
    fn forward_passing_on(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 2>> {
        Ok(self.forward(input.clone(), projection)?.passing_on(input))
    }

    /// Whether it takes a model with `feature`. By default it takes none that has any.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }
}

/// A norm's parameters.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct NormWeights {
    /// `[hidden]`.
    pub weight: Parameter,
    /// `[hidden]`. Only a LayerNorm has one, and it must.
    pub bias: Option<Parameter>,
    /// Added to the mean square, or to the variance.
    pub epsilon: f32,
    /// Added to the weight, in float32. It is zero unless the model has [`Feature::OffsetNorm`].
    pub offset: f32,
}

impl NormWeights {
    /// A norm without a bias.
    pub fn new(weight: Parameter, epsilon: f32) -> Self {
        Self { weight, bias: None, epsilon, offset: 0.0 }
    }

    /// Makes them a LayerNorm's.
    pub fn with_bias(self, bias: Parameter) -> Self {
        Self { bias: Some(bias), ..self }
    }
}

/// Normalization of `[tokens, hidden]` rows.
pub trait Norm: Any + Send + Sync {
    /// `weight * input / sqrt(mean(input²) + epsilon)`.
    fn rms(&self, input: Tensor, weights: &NormWeights) -> Result<Traced<1, 1>>;

    /// `[sum, rms(sum)]`, where `sum = residual + branch_scale * branch`. Override it to fuse the two.
    fn add_rms(
        &self,
        residual: Tensor,
        branch: Tensor,
        branch_scale: f32,
        weights: &NormWeights,
    ) -> Result<Traced<2, 2>> {
        add_then(residual, branch, branch_scale, |sum| self.rms(sum, weights))
    }

    /// `weight * (input - mean(input)) / sqrt(variance(input) + epsilon) + bias`.
    fn layer(&self, input: Tensor, weights: &NormWeights) -> Result<Traced<1, 1>> {
        Plain.layer(input, weights)
    }

    /// As [`Norm::add_rms`], with [`Norm::layer`].
    fn add_layer(
        &self,
        residual: Tensor,
        branch: Tensor,
        branch_scale: f32,
        weights: &NormWeights,
    ) -> Result<Traced<2, 2>> {
        add_then(residual, branch, branch_scale, |sum| self.layer(sum, weights))
    }

    /// Whether it takes a model with `feature`. By default it takes none that has any.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }

    /// What it needs for rows of `hidden`, for the memory plan. By default that is what [`Plain`] needs.
    fn memory(&self, hardware: Hardware, hidden: usize) -> Footprint {
        Norm::memory(&Plain, hardware, hidden)
    }
}

fn add_then(
    residual: Tensor,
    branch: Tensor,
    branch_scale: f32,
    norm: impl FnOnce(Tensor) -> Result<Traced<1, 1>>,
) -> Result<Traced<2, 2>> {
    let sum = residual.add_scaled(&branch, branch_scale)?;
    let Traced { outputs: [normed], backward } = norm(sum.clone())?;
    Ok(Traced::new([sum, normed], move |[sum_gradient, normed_gradient]| {
        let [through_norm] = backward([normed_gradient])?;
        let gradient = sum_gradient.add_scaled(&through_norm, 1.0)?;
        let branch_gradient = if branch_scale == 1.0 { gradient.clone() } else { gradient.scaled(branch_scale)? };
        Ok([gradient, branch_gradient])
    }))
}

/// How GELU finds the normal distribution's `Φ(x)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub enum Gelu {
    /// `(1 + erf(x / sqrt(2))) / 2`.
    Exact,
    /// `(1 + tanh(sqrt(2 / π) * (x + 0.044715 * x³))) / 2`.
    Tanh,
}

/// The activation between the two projections of a dense feed-forward block.
pub trait Activation: Any + Send + Sync {
    /// `silu(gate) * up`: `[tokens, 2 * intermediate]`, the gate half first, to `[tokens, intermediate]`.
    fn swiglu(&self, gate_up: Tensor) -> Result<Traced<1, 1>>;

    /// The same with the gate through [`Gelu::Tanh`].
    fn geglu(&self, gate_up: Tensor) -> Result<Traced<1, 1>> {
        Plain.geglu(gate_up)
    }

    /// A whole MLP: the first of the `projections`, an activation of this `kind`, and the second. Override it to fuse the
    /// activation into their products. It is asked only about plain products without adapters, and `None` declines.
    fn gated_mlp(
        &self,
        _input: &Tensor,
        _projections: &[Projection; 2],
        _kind: ExpertActivation,
    ) -> Result<Option<Traced<1, 1>>> {
        Ok(None)
    }

    /// `input * Φ(input)`, of `[tokens, intermediate]`.
    fn gelu(&self, input: Tensor, form: Gelu) -> Result<Traced<1, 1>> {
        Plain.gelu(input, form)
    }

    /// `max(input, 0)²`, of `[tokens, intermediate]`.
    fn squared_relu(&self, input: Tensor) -> Result<Traced<1, 1>> {
        Plain.squared_relu(input)
    }

    /// Whether it takes a model with `feature`. By default it takes none that has any.
    fn supports(&self, _feature: Feature) -> bool {
        false
    }

    /// What it needs for outputs of `intermediate`, for the memory plan. By default that is what [`Plain`] needs.
    fn memory(&self, hardware: Hardware, intermediate: usize) -> Footprint {
        Activation::memory(&Plain, hardware, intermediate)
    }
}
