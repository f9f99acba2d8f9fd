//! Plain projections, norms and activations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use anyhow::Result;
use burn::tensor::activation::{relu, silu};
use flashover_backend::{DType, Tensor, product};

use super::{COPIES, FLOAT, Plain};
use crate::formula::{Backend, Formula, Matrix};
use crate::{Activation, Feature, Footprint, Gelu, Hardware, Linear, Norm, NormWeights, Projection, Traced};

/// Nothing but the backend's products, so every configuration uses it.
impl Linear for Plain {
    fn forward(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 1>> {
        let (output, projection) = (project(&input, projection)?, projection.clone());
        Ok(Traced::new([output], move |[upstream]| Ok([projection.backward(&input, upstream, None)?])))
    }

    fn forward_passing_on(&self, input: Tensor, projection: &Projection) -> Result<Traced<1, 2>> {
        let (output, projection) = (project(&input, projection)?, projection.clone());
        Ok(Traced::new([output, input.clone()], move |[upstream, passed]| {
            Ok([projection.backward(&input, upstream, Some(passed))?])
        }))
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }
}

fn project(input: &Tensor, projection: &Projection) -> Result<Tensor> {
    let Projection { weight, bias, float32_output, precision } = projection;
    let (name, dtype) =
        if *float32_output { ("float32 projection", DType::F32) } else { ("projection", input.dtype()) };
    let output = Tensor::empty(input.device(), &[input.shape()[0], weight.shape()[0]], dtype)?;
    let (rows, matrix) = (precision.of_rows(input)?, precision.of_weights(&weight.value()?)?);
    let unbiased = product(&rows, matrix.t()).named(name);
    match bias {
        Some(bias) => unbiased.store_biased(&output, &bias.value()?),
        None => unbiased.store(&output, false),
    }?;
    Ok(output)
}

/// Of `[input, weight]`.
struct RmsNorm {
    epsilon: f32,
    offset: f32,
}

impl Formula for RmsNorm {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let (input, weight) = (inputs[0].clone(), inputs[1].clone());
        let weight = if self.offset == 0.0 { weight } else { weight + self.offset };
        let mean_square = (input.clone() * input.clone()).mean_dim(1);
        input * (mean_square + self.epsilon).sqrt().recip() * weight
    }
}

/// Of `[input, weight, bias]`.
struct LayerNorm(RmsNorm);

impl Formula for LayerNorm {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let centred = inputs[0].clone() - inputs[0].clone().mean_dim(1);
        self.0.apply(&[centred, inputs[1].clone()]) + inputs[2].clone()
    }
}

impl Norm for Plain {
    fn rms(&self, input: Tensor, weights: &NormWeights) -> Result<Traced<1, 1>> {
        RmsNorm { epsilon: weights.epsilon, offset: weights.offset }.trace([input], &[&weights.weight])
    }

    fn layer(&self, input: Tensor, weights: &NormWeights) -> Result<Traced<1, 1>> {
        let bias = weights.bias.as_ref().expect("a LayerNorm has a bias");
        LayerNorm(RmsNorm { epsilon: weights.epsilon, offset: weights.offset }).trace([input], &[&weights.weight, bias])
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }

    fn memory(&self, _: Hardware, hidden: usize) -> Footprint {
        Footprint::per_token(0, COPIES * FLOAT * hidden)
    }
}

pub(super) fn halves<B: Backend>(gate_up: Matrix<B>) -> [Matrix<B>; 2] {
    let half = gate_up.dims()[1] / 2;
    [0, half].map(|start| gate_up.clone().narrow(1, start, half))
}

pub(super) fn swiglu<B: Backend>(gate_up: Matrix<B>) -> Matrix<B> {
    let [gate, up] = halves(gate_up);
    silu(gate) * up
}

pub(super) struct GeGlu;

impl Formula for GeGlu {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let [gate, up] = halves(inputs[0].clone());
        Gelu::Tanh.apply(&[gate]) * up
    }
}

struct SwiGlu;

impl Formula for SwiGlu {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        swiglu(inputs[0].clone())
    }
}

pub(super) struct SquaredRelu;

impl Formula for SquaredRelu {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        relu(inputs[0].clone()) * inputs[0].clone()
    }
}

impl Formula for Gelu {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let x = || inputs[0].clone();
        let signed = match self {
            Self::Exact => (x() * FRAC_1_SQRT_2).erf(),
            // It has reached one by ten, and a GPU's tanh may overflow far beyond.
            Self::Tanh => ((x() + x() * x() * x() * 0.044715) * FRAC_2_PI.sqrt()).clamp(-10.0, 10.0).tanh(),
        };
        x() * (signed + 1.0) * 0.5
    }
}

impl Activation for Plain {
    fn gelu(&self, input: Tensor, form: Gelu) -> Result<Traced<1, 1>> {
        form.trace([input], &[])
    }

    fn geglu(&self, gate_up: Tensor) -> Result<Traced<1, 1>> {
        GeGlu.trace([gate_up], &[])
    }

    fn squared_relu(&self, input: Tensor) -> Result<Traced<1, 1>> {
        SquaredRelu.trace([input], &[])
    }

    fn swiglu(&self, gate_up: Tensor) -> Result<Traced<1, 1>> {
        SwiGlu.trace([gate_up], &[])
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }

    fn memory(&self, _: Hardware, intermediate: usize) -> Footprint {
        Footprint::per_token(0, COPIES * FLOAT * 2 * intermediate)
    }
}
