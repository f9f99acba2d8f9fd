//! Plain gates.

use anyhow::Result;
use burn::tensor::activation::{sigmoid, silu};
use flashover_backend::Tensor;

use super::{COPIES, FLOAT, Plain};
use crate::formula::{Backend, Formula, Matrix};
use crate::{Feature, Footprint, Gate, GatedNormWeights, Gating, Hardware, Traced};

/// Of `[input, gate]`.
impl Formula for Gating {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        inputs[0].clone() * if *self == Self::Sigmoid { sigmoid(inputs[1].clone()) } else { inputs[1].clone() }
    }
}

/// Of `[input, gate, weight]`.
impl Formula for GatedNormWeights {
    fn apply<B: Backend>(&self, inputs: &[Matrix<B>]) -> Matrix<B> {
        let [tokens, width] = inputs[0].dims();
        let [input, gate, weight] =
            [0, 1, 2].map(|at| inputs[at].clone().reshape([tokens, inputs[at].dims()[1] / self.group, self.group]));
        let (input, gate) = if self.gates_first { (input * silu(gate), None) } else { (input, Some(silu(gate))) };
        let mean_square = (input.clone() * input.clone()).mean_dim(2);
        let normed = input * (mean_square + self.epsilon).sqrt().recip() * weight;
        gate.into_iter().fold(normed, |normed, gate| normed * gate).reshape([tokens, width])
    }
}

impl Gate for Plain {
    fn multiply(&self, input: Tensor, gate: Tensor, gating: Gating) -> Result<Traced<2, 1>> {
        gating.trace([input, gate], &[])
    }

    fn gated_rms(&self, input: Tensor, gate: Tensor, weights: &GatedNormWeights) -> Result<Traced<2, 1>> {
        weights.clone().trace([input, gate], &[&weights.weight])
    }

    fn supports(&self, _: Feature) -> bool {
        true
    }

    fn memory(&self, _: Hardware, width: usize, _: usize) -> Footprint {
        Footprint::per_token(0, 2 * COPIES * FLOAT * width)
    }
}
